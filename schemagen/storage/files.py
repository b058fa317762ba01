"""`StoragePath`, through which all access to a disk or bucket goes, and file permissions.

The permission helpers ensure that only users who can read the sources can read an output. They
skip buckets, which have no file modes.
"""

import os
import posixpath
import re
import secrets
import stat
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from schemagen.errors import DamageError, StorageError, UsageError, summarize
from schemagen.fields import MAX_BYTES, Json, parse_json
from schemagen.plan.masking import mask_urls
from schemagen.storage import names, retries
from schemagen.storage.backends.base import Backend, Entries, File
from schemagen.storage.backends.disk import Disk
from schemagen.storage.backends.gcs import CloudStorage
from schemagen.storage.backends.s3 import S3

T = TypeVar("T")
Directory = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")  # `pathlib` leaves a URL one slash.
_DISK = Disk()
_OBJECT_STORES: dict[str, Backend] = {"gs": CloudStorage(), "s3": S3()}


def locate(directory: Directory) -> "StoragePath":
    """Checks a path or URL that the user gave, and returns it as a normalized `StoragePath`."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise UsageError(f"A directory is a path, or a gs:// or s3:// URL, not {directory!r}.")
    text = _normalize(os.fspath(directory))
    if "\\" in text or any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
        raise UsageError(
            f"{text!r} has a backslash or a control character in it, which TensorStore misreads. "
            "Choose another directory."
        )
    return StoragePath(text)


def _normalize(text: str) -> str:
    """Returns an absolute path, or the URL of a place in a bucket."""
    match = _URL.match(text)
    if match is None:
        return os.path.abspath(os.path.expanduser(text))
    scheme = match[1].lower()
    if scheme == "hf":
        raise UsageError(f"{text} is a model on the Hugging Face Hub. {names.FOR_WEIGHTS}")
    if scheme == "file":
        url = urllib.parse.urlsplit(text, allow_fragments=False)
        if url.netloc not in ("", "localhost") or url.query:
            raise UsageError(f"{text} is no local file URL; write file:///absolute/path.")
        return os.path.abspath(urllib.parse.unquote(url.path))
    if scheme not in _OBJECT_STORES:
        raise UsageError(
            f"{mask_urls(text)} has the scheme {scheme}://, which schemagen cannot open. Use a "
            "gs:// or s3:// URL, or mount the storage and pass its path."
        )
    address = text[len(f"{scheme}:") :]
    if not re.match(r"//[^/]", address):
        raise UsageError(
            f"{text} names no bucket. Pass {scheme}://BUCKET/PATH, as a str and not a Path."
        )
    return f"{scheme}://{posixpath.normpath(address.removeprefix('//'))}"


@dataclass(frozen=True, order=True)
class StoragePath:
    """A file or a folder on a disk or in a bucket, which need not exist.

    Its operations retry transient errors, and then raise StorageError.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(f"{self.url.rstrip('/')}/{name}") if name else self

    @property
    def name(self) -> str:
        """The last component of the path."""
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "StoragePath":
        """The folder that holds it. A bucket is its own parent."""
        is_bucket = self.is_remote and self.url.count("/") == 2
        return self if is_bucket else StoragePath(posixpath.dirname(self.url))

    @property
    def real_url(self) -> str:
        """The URL, or the path with its links resolved."""
        return self.url if self.is_remote else os.path.realpath(self.url)

    @property
    def is_remote(self) -> bool:
        """Whether it lies in a bucket."""
        return self._backend.is_remote

    @property
    def _backend(self) -> Backend:
        scheme = self.url.partition("://")[0]
        return _OBJECT_STORES.get(scheme, _DISK)

    def with_retries(self, verb: str, request: Callable[[], T]) -> T:
        """Runs an operation with retries. If it fails, the error says "Cannot `verb` `self`"."""
        what = f"{verb} {self}"
        backend = self._backend
        return retries.with_retries(
            what, request, remote=backend.is_remote, is_transient=backend.is_transient
        )

    def list(self) -> Entries | None:
        """Returns the entries of this folder, or None if there is no such folder."""
        return self.with_retries("list", lambda: self._backend.list(self.url))

    def walk(self) -> dict[str, File]:
        """Returns every file below this path, by relative path. A file itself is at ""."""
        return self.with_retries("list", lambda: self._backend.walk(self.url))

    def has_room(self, nbytes: int) -> bool:
        """Returns whether `nbytes` more fit in this folder, which must exist."""
        return self.with_retries("inspect", lambda: self._backend.has_room(self.url, nbytes))

    def is_link(self) -> bool:
        """Returns whether it is a symbolic link."""
        return self.with_retries("inspect", lambda: self._backend.is_link(self.url))

    def read(self, limit: int | None = None) -> bytes | None:
        """Returns at most `limit` bytes of this file, or None if there is no such file."""
        return self.with_retries("read", lambda: self._backend.read(self.url, limit))

    def read_range(self, start: int, stop: int) -> memoryview:
        """Returns a non-empty range of bytes that this file is known to hold."""
        return self.with_retries("read", lambda: self._backend.read_range(self.url, start, stop))

    def require(self, limit: int | None = None) -> bytes:
        """Reads a file that should exist. It counts as lost only if its folder does not list it."""
        data = self.read(limit)
        if data is not None:
            return data
        if (self.parent.list() or {}).get(self.name) is not False:
            raise DamageError(f"{self} is missing.")
        data = self.read(limit)
        if data is None:
            raise StorageError(f"Cannot read {self}, although its folder lists it.")
        return data

    def read_json(self) -> Json:
        """Reads a JSON object, and raises DamageError if the file is missing or holds none."""
        try:
            document = parse_json(self.require(MAX_BYTES + 1))
        except ValueError as error:
            raise DamageError(f"{self} is damaged. {summarize(error)}") from error
        if not isinstance(document, dict):
            raise DamageError(f"{self} is damaged: it is no JSON object.")
        return document

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes files below this folder, in any order."""
        self.with_retries("write to", lambda: self._backend.write(self.url, files))

    def replace(self, data: bytes) -> None:
        """Writes this file so that a kill leaves the old one or the new one."""
        if self.is_remote:
            self.parent.write({self.name: data})
            return
        temporary = f"{self.name}.{secrets.token_hex(4)}.new"
        self.parent.write({temporary: data})
        (self.parent / temporary).move(self)
        self.parent.sync()

    def write_with(self, produce: Callable[[str], object]) -> None:
        """Stores the file that `produce` writes at the local path that it is given."""
        self.with_retries("write", lambda: self._backend.write_with(self.url, produce))

    def create(self, data: bytes) -> bool:
        """Writes this file unless it exists, and returns whether this call wrote it.

        It tells by reading the file back, so `data` must be unique to the writer.
        """
        self.with_retries("create", lambda: self._backend.create(self.url, data))
        return self.read(len(data) + 1) == data

    def make_folder(self) -> None:
        """Creates this folder and its parents, if the storage has folders."""
        self.with_retries("create", lambda: self._backend.make_folder(self.url))

    def sync(self, *, deep: bool = False) -> None:
        """Makes the names in this folder survive a power cut; if `deep`, those below it too."""
        self.with_retries("sync", lambda: self._backend.sync(self.url, deep))

    def move(self, new: "StoragePath") -> None:
        """Moves this file to `new`. On a disk it also renames a folder."""
        self.with_retries("move", lambda: self._backend.move(self.url, new.url))

    def move_files(self, new: "StoragePath", last: str) -> None:
        """Moves this folder's files to `new` one by one, ending with `last`."""
        self.with_retries("move", lambda: self._backend.move_files(self.url, new.url, last))

    def remove(self, spare: str | None = None) -> None:
        """Removes this file or folder if it exists, except for the folder's file `spare`."""
        self.with_retries("remove", lambda: self._backend.remove(self.url, spare))

    def key_store(self) -> Json:
        """Returns TensorStore's spec of this folder as a key-value store."""
        return self._backend.key_store(self.url)

    def database(self) -> Json:
        """Returns TensorStore's spec of an OCDBT database here, configured as in Orbax."""
        config = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
        return {
            "driver": "ocdbt",
            "base": self.key_store(),
            "config": config,
            "assume_config": True,
        }


class Access(NamedTuple):
    """The users who may read a file, besides its owner."""

    everyone: bool = True
    group: int | None = None  # Unless `everyone`: the one group that may, or None for no group.

    def __and__(self, other: "Access") -> "Access":
        if self.everyone or other.everyone:
            return other if self.everyone else self
        return Access(False, self.group if self.group == other.group else None)


def access_to(sources: Iterable[StoragePath], output: StoragePath) -> Access:
    """Returns who can read all of the sources, among the users who can reach the output."""
    access = Access()
    for source in sources:
        if not source.is_remote:
            access &= source.with_retries("inspect", lambda at=source: _access_to(at, output))  # type: ignore[misc]
    return access


def _access_to(source: StoragePath, output: StoragePath) -> Access:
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


def restrict(place: StoragePath, access: Access) -> None:
    """Takes all permissions on a file or folder tree from the users that `access` leaves out."""
    if not access.everyone and not place.is_remote:
        place.with_retries("set the permissions of", lambda: _restrict(Path(place.url), access))


def keep_permissions(folder: StoragePath, like: StoragePath) -> None:
    """Takes from a new folder the permissions of its group and of others that `like` lacks."""

    def change() -> None:
        mode, allowed = os.stat(folder.url).st_mode, os.stat(like.url).st_mode
        withheld = mode & ~allowed & (stat.S_IRWXG | stat.S_IRWXO)
        if withheld and stat.S_ISDIR(allowed):
            os.chmod(folder.url, mode & ~withheld)

    if not folder.is_remote:
        # `like` may have been deleted meanwhile, and some mounts have no permissions to change.
        with retries.best_effort():
            folder.with_retries("set the permissions of", change)


def _restrict(root: Path, access: Access) -> None:
    for path in [root, *root.rglob("*")]:
        status = path.stat()
        allowed = stat.S_IRWXU | (stat.S_IRWXG if status.st_gid == access.group else 0)
        os.chmod(path, status.st_mode & allowed)
