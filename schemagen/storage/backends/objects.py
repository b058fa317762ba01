"""What all object stores share: folders are only prefixes of names, and objects move one by one.

A store's own client lists and reads, since it caches nothing and hides no error. TensorStore writes
and deletes: it needs no Python thread, so a save can finish while the interpreter exits.

Some tools write an empty *folder object*, such as `run/3/`, and some stores go on listing a folder
that was emptied. Neither holds state, so a folder with no file below it counts as absent.
"""

import abc
import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemagen.errors import StorageError
from schemagen.storage.backends.base import Backend, Entries, File
from schemagen.threads import map_ahead

_PAGE = 1000  # The most names that a store gives in one reply.
_FEW_FILES = 255  # Up to here, one reply shows all that is below a folder.
_THREADS = 16


class Key(NamedTuple):
    """The address of an object, or of a folder."""

    bucket: str
    name: str

    @classmethod
    def of(cls, url: str) -> "Key":
        """Splits a URL into its bucket and its name."""
        bucket, _, name = url.partition("://")[2].partition("/")
        return cls(bucket, name)

    @property
    def prefix(self) -> str:
        """The start of the names of all objects below it."""
        return f"{self.name}/" if self.name else ""

    def below(self, inner: str) -> "Key":
        """Returns the key at a relative path below this one."""
        if not inner:
            return self
        return Key(self.bucket, self.prefix + inner)


class Contents(NamedTuple):
    """The files and the folder objects at or below a key."""

    files: dict[str, File]  # As `Backend.walk` gives them.
    folder_objects: list[Key]


class ObjectStore(Backend):
    """The base of the backends for buckets, which builds folders from a few calls on objects."""

    is_remote = True

    def __init__(self) -> None:
        self._crowded: set[Key] = set()  # Folders that had many children when last listed.

    @abc.abstractmethod
    def _objects(self, bucket: str, prefix: str, page: int) -> Iterator[tuple[str, File]]:
        """Yields the objects below the folder `prefix`, `page` to a request.

        It raises if the bucket is missing. Some stores list only a prefix that ends with a slash.
        """

    @abc.abstractmethod
    def _children(self, folder: Key) -> Iterator[str]:
        """Yields the full names of a folder's direct children. A subfolder's ends with a slash."""

    @abc.abstractmethod
    def _stat(self, key: Key) -> File | None:
        """Returns the size and time of an object, or None if there is no such object."""

    @abc.abstractmethod
    def _download(self, key: Key, start: int, stop: int | None) -> bytes | None:
        """Returns the bytes in the range, or None if there is no such object."""

    @abc.abstractmethod
    def _upload(self, key: Key, local_path: str) -> None: ...

    @abc.abstractmethod
    def _move_object(self, key: Key, new: Key, size: int) -> None: ...

    @abc.abstractmethod
    def _delete_object(self, key: Key) -> None: ...

    def _delete_empty_folders(self, folder: Key) -> None:
        """Deletes the empty folders at and below `folder`, in a bucket that has real folders."""

    def list(self, path: str) -> Entries | None:
        folder = Key.of(path)
        names = self._names_below(folder)
        if not names:
            return None
        entries: Entries = {}
        for name in names:
            child, slash, _ = name.removeprefix(folder.prefix).partition("/")
            if child:
                entries[child] = entries.get(child, False) or bool(slash)
        return entries

    def walk(self, path: str) -> dict[str, File]:
        return self._contents(Key.of(path)).files

    def read(self, path: str, limit: int | None) -> bytes | None:
        return self._download(Key.of(path), 0, limit)

    def read_range(self, path: str, start: int, stop: int) -> memoryview:
        data = self._download(Key.of(path), start, stop)
        if data is None or len(data) != stop - start:
            raise StorageError(f"Cannot read {path}: it was deleted or cut short during the read.")
        return memoryview(data)

    def write_with(self, path: str, produce: Callable[[str], object]) -> None:
        with tempfile.TemporaryDirectory(prefix="schemagen-") as scratch:
            local_path = os.path.join(scratch, "upload")
            produce(local_path)
            self._upload(Key.of(path), local_path)

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        store = self._open(path)
        _await_all(store.write(name, data) for name, data in files.items())

    def make_folder(self, path: str) -> None:
        """Does nothing, since a bucket has no folders."""

    def sync(self, path: str, deep: bool) -> None:
        """Does nothing, since an object is durable once it is written."""

    def move(self, path: str, new: str) -> None:
        self.move_files(path, new, last="")  # A single file is listed under the name "".

    def move_files(self, path: str, new: str, last: str) -> None:
        """Moves the files that are still there, so that a retry does only what is left."""
        source, target = Key.of(path), Key.of(new)
        contents = self._contents(source)
        files = contents.files

        def move_one(name: str) -> None:
            self._move_object(source.below(name), target.below(name), files[name].size)

        others = [name for name in files if name != last]
        for _ in map_ahead(move_one, others, _THREADS):
            pass
        if last in files:
            move_one(last)
        self._tidy(source, contents)

    def remove(self, path: str, spare: str | None = None) -> None:
        key = Key.of(path)
        contents = self._contents(key)
        scheme = path.partition("://")[0]
        bucket = self._open(f"{scheme}://{key.bucket}")
        doomed = [key.below(name) for name in contents.files if name != spare]
        _await_all(bucket.write(each.name, None) for each in doomed)
        if spare is None:
            self._tidy(key, contents)

    def is_link(self, path: str) -> bool:
        return False

    def _names_below(self, folder: Key) -> Sequence[str]:
        """Returns the names of all files below a folder if they are few, or else of its children.

        The children may include folders that were emptied.
        """
        if folder in self._crowded:  # Saves a request each time a save lists a long run.
            children = self._note_children(folder)
            if folder in self._crowded:
                return children
        objects = self._objects(folder.bucket, folder.prefix, _FEW_FILES + 1)
        files = (name for name, _ in objects if not name.endswith("/"))
        names = [*itertools.islice(files, _FEW_FILES + 1)]
        if len(names) <= _FEW_FILES:
            return names
        return self._note_children(folder)

    def _note_children(self, folder: Key) -> Sequence[str]:
        children = [*self._children(folder)]
        if len(children) > _FEW_FILES:
            self._crowded.add(folder)
        else:
            self._crowded.discard(folder)
        return children

    def _contents(self, key: Key) -> Contents:
        contents = Contents({}, [])
        for name, file in self._objects(key.bucket, key.prefix, _PAGE):
            if name.endswith("/"):
                contents.folder_objects.append(Key(key.bucket, name))
            else:
                contents.files[name.removeprefix(key.prefix)] = file
        if contents.files or not key.name:
            return contents
        itself = self._stat(key)  # The key may be a file.
        if itself is not None:
            contents.files[""] = itself
        return contents

    def _tidy(self, folder: Key, contents: Contents) -> None:
        """Deletes what is left of an emptied folder. That holds no state, so failures pass."""
        for key in sorted(contents.folder_objects, reverse=True):
            with contextlib.suppress(Exception):
                self._delete_object(key)
        if "" in contents.files:  # It was a file.
            return
        with contextlib.suppress(Exception):
            self._delete_empty_folders(folder)

    def _open(self, path: str) -> Any:
        import tensorstore as ts

        return ts.KvStore.open(self.key_store(path)).result()


def _await_all(futures: Iterable[Any]) -> None:
    with contextlib.ExitStack() as stack:  # Each is awaited, even if another fails.
        for future in futures:
            stack.callback(future.result)
