"""The interface that every kind of storage implements."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

Entries = dict[str, bool]  # A folder's listing: for each name, whether it is a subfolder.


class File(NamedTuple):
    """The size of a stored file, and when it last changed."""

    size: int
    time: float  # Of the last change, in seconds since the epoch.


class Backend(Protocol):
    """The operations of one kind of storage.

    A result of None means that the file or folder is absent. A backend that cannot tell raises.
    """

    is_remote: bool

    def list(self, path: str) -> Entries | None:
        """Returns the entries of a folder, or None if there is no such folder."""

    def walk(self, path: str) -> dict[str, File]:
        """Returns every file below `path`, by relative path. A file itself is at ""."""

    def read(self, path: str, limit: int | None) -> bytes | None:
        """Returns at most `limit` bytes of a file, or None if there is no such file."""

    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        """Returns a non-empty range that the file is known to hold. A disk maps it into memory."""

    def write_with(self, path: str, produce: Callable[[str], object]) -> None:
        """Stores a file of any size, which `produce` writes at the local path that it is given."""

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        """Writes files below `path`, in any order."""

    def create(self, path: str, data: bytes) -> None:
        """Writes the file unless it exists. The caller reads it back to learn who wrote it."""

    def make_folder(self, path: str) -> None:
        """Creates a folder and its parents, unless they exist."""

    def sync(self, path: str, deep: bool) -> None:
        """Makes the names in a folder survive a power cut; if `deep`, those below it too."""

    def move(self, path: str, new: str) -> None:
        """Moves a file that exists. On a disk it also renames a folder."""

    def move_files(self, path: str, new: str, last: str) -> None:
        """Moves a folder's files one by one, ending with `last`. It renames no folder."""

    def remove(self, path: str, spare: str | None = None) -> None:
        """Removes a file, or a folder except for its file `spare`. It follows no link."""

    def has_room(self, path: str, nbytes: int) -> bool:
        """Returns whether `nbytes` more fit in a folder that exists."""
        return True

    def is_link(self, path: str) -> bool:
        """Returns whether `path` is a symbolic link."""

    def is_transient(self, error: Exception) -> bool:
        """Returns whether a retry can help, for a client's error that `retries` does not know."""
        return False

    def key_store(self, path: str) -> dict[str, object]:
        """Returns TensorStore's spec of a folder as a key-value store."""
