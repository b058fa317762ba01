"""The backend for a local or network disk.

It avoids `os.path.exists` and the like, since they answer False to an I/O error.
"""

import contextlib
import errno
import mmap
import os
import shutil
import stat
from collections.abc import Callable, Mapping

from schemagen.storage.backends.base import Backend, Entries, File

_ABSENT = (FileNotFoundError, NotADirectoryError)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class Disk(Backend):
    """A local or network file system, on which every write is synced."""

    is_remote = False

    def list(self, path: str) -> Entries | None:
        with contextlib.suppress(*_ABSENT), os.scandir(path) as entries:
            return {entry.name: _is_folder(entry) for entry in entries}
        return None

    def walk(self, path: str) -> dict[str, File]:
        files = {}
        pending = [""]
        while pending:
            name = pending.pop()
            with contextlib.suppress(*_ABSENT):
                # Only `path` itself is followed if it is a link.
                status = os.lstat(f"{path}/{name}") if name else os.stat(path)
                if stat.S_ISDIR(status.st_mode):
                    for child in os.listdir(f"{path}/{name}"):
                        pending.append(os.path.join(name, child))
                else:
                    files[name] = File(status.st_size, status.st_mtime)
        return files

    def read(self, path: str, limit: int | None) -> bytes | None:
        with (
            contextlib.suppress(*_ABSENT, IsADirectoryError),
            open(path, "rb", opener=_open) as file,
        ):
            # A special file reports a size of 0, so up to 4 KiB of it are read.
            size = os.fstat(file.fileno()).st_size or 1 << 12
            return file.read(size if limit is None else min(size, limit)) or b""
        return None

    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        skipped = start % mmap.ALLOCATIONGRANULARITY
        length, offset = stop - start + skipped, start - skipped
        with open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return memoryview(mapped)[skipped:]

    def write_with(self, path: str, produce: Callable[[str], object]) -> None:
        self.make_folder(os.path.dirname(path))
        produce(path)
        _sync(path)

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self.make_folder(os.path.dirname(f"{path}/{name}"))
            _write(f"{path}/{name}", "wb", data)

    def create(self, path: str, data: bytes) -> None:
        self.make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            _write(path, "xb", data)

    def make_folder(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def sync(self, path: str, deep: bool) -> None:
        if deep:
            for name, is_folder in (self.list(path) or {}).items():
                if is_folder:
                    self.sync(f"{path}/{name}", deep)
        _sync(path)

    def move(self, path: str, new: str) -> None:
        self.make_folder(os.path.dirname(new))
        os.rename(path, new)

    def move_files(self, path: str, new: str, last: str) -> None:
        for name in sorted(self.walk(path), key=lambda name: name == last):
            if name == last:  # A kill after its move must leave nothing but an empty folder.
                self.remove(path, spare=last)
            self.move(f"{path}/{name}", f"{new}/{name}")
        self.remove(path)

    def remove(self, path: str, spare: str | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                os.unlink(path)
                return
            for name in set(os.listdir(path)) - {spare}:
                self.remove(f"{path}/{name}")
            if spare is None:
                os.rmdir(path)

    def has_room(self, path: str, nbytes: int) -> bool:
        return shutil.disk_usage(path).free > nbytes

    def is_link(self, path: str) -> bool:
        with contextlib.suppress(*_ABSENT):
            return stat.S_ISLNK(os.lstat(path).st_mode)
        return False

    def key_store(self, path: str) -> dict[str, object]:
        # Each database has one writer, and some network disks, such as Lustre, cannot lock.
        return {"driver": "file", "path": f"{path}/", "file_io_locking": {"mode": "none"}}


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno != errno.ELOOP:  # Such a link leads nowhere, as a dangling one does.
            raise
        return False


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # Else a named pipe would block for good.


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:  # Some mounts have no folders to sync.
            raise
    finally:
        os.close(descriptor)


def _write(path: str, mode: str, data: bytes) -> None:
    with open(path, mode, buffering=0) as file:
        try:
            view = memoryview(data)
            while view:
                view = view[file.write(view) :]
            os.fsync(file.fileno())
        except OSError:
            os.unlink(path)  # So that a retry does not take half a file for another writer's.
            raise
