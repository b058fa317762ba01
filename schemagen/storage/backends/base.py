"""What every kind of storage offers. None means "there is none", and never "I could not tell"."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

Entries = dict[str, bool]  # For each name in it, whether that is a folder.


class File(NamedTuple):
    size: int
    time: float  # Of the last change, in seconds since the epoch.


class Backend(Protocol):
    is_remote: bool

    def list(self, path: str) -> Entries | None: ...

    def walk(self, path: str) -> dict[str, File]:
        """Every file below `path`, by its path from there. A file itself is at ""."""

    def read(self, path: str, limit: int | None) -> bytes | None: ...

    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        """At least one byte of a file that is known to hold them. A disk maps them."""

    def write_with(self, path: str, produce: Callable[[str], object]) -> None:
        """Stores a file of any size, which `produce` writes at the local path that it is given."""

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        """Writes files below `path`, in any order."""

    def create(self, path: str, data: bytes) -> None:
        """Writes the file unless it exists. Only reading it back tells who did."""

    def make_folder(self, path: str) -> None: ...

    def sync(self, path: str, deep: bool) -> None:
        """Makes the names in a folder survive a power cut; if `deep`, those below it too."""

    def move(self, path: str, new: str) -> None:
        """Moves a file that exists. On a disk it also renames a folder."""

    def move_files(self, path: str, new: str, last: str) -> None:
        """Moves a folder's files one by one, ending with `last`. It renames no folder."""

    def remove(self, path: str, spare: str | None = None) -> None:
        """Removes a file or a folder but for its file `spare`; of a link, only the link."""

    def has_room(self, path: str, nbytes: int) -> bool:
        """Whether so many more bytes fit in a folder that exists."""
        return True

    def is_link(self, path: str) -> bool: ...

    def is_transient(self, error: Exception) -> bool:
        """Whether a retry can help, for an error of its client's that `retries` cannot sort."""
        return False

    def key_store(self, path: str) -> dict[str, object]:
        """TensorStore's spec of a folder."""
