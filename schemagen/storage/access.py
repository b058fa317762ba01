"""Who may read a file. An output gets no readers that its sources lack. Buckets have no modes."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from schemagen.storage.files import Place


class Access(NamedTuple):
    """Who may read, besides the owner."""

    everyone: bool = True
    group: int | None = None  # The one group that may, if not everyone does.

    def __and__(self, other: "Access") -> "Access":
        if self.everyone or other.everyone:
            return other if self.everyone else self
        return Access(False, self.group if self.group == other.group else None)


def access_to(sources: Iterable[Place], output: Place) -> Access:
    """Those who can read all of the sources, among those who can reach the output."""
    access = Access()
    for source in sources:
        if not source.is_remote:
            access &= source.ask("inspect", lambda at=source: _access_to(at, output))  # type: ignore[misc]
    return access


def _access_to(source: Place, output: Place) -> Access:
    files = [Path(source.url, name).resolve() for name in source.walk()]
    folders = {folder for file in files for folder in file.parents}
    above_output = Path(output.url).resolve().parents
    access = Access()
    for file in files:
        access &= _granted(file, stat.S_IRGRP, stat.S_IROTH)
    for folder in folders.difference(above_output):
        access &= _granted(folder, stat.S_IXGRP, stat.S_IXOTH)
    return access


def _granted(path: Path, to_group: int, to_others: int) -> Access:
    status = path.stat()
    if status.st_mode & to_others:
        return Access()
    return Access(False, status.st_gid if status.st_mode & to_group else None)


def restrict(place: Place, access: Access) -> None:
    """Takes the permissions of all others away, from a file or from a folder and all in it."""
    if not access.everyone and not place.is_remote:
        place.ask("set the permissions of", lambda: _restrict(Path(place.url), access))


def _restrict(root: Path, access: Access) -> None:
    for path in [root, *root.rglob("*")]:
        status = path.stat()
        allowed = stat.S_IRWXU | (stat.S_IRWXG if status.st_gid == access.group else 0)
        os.chmod(path, status.st_mode & allowed)
