"""Google Cloud Storage. Its own client lists and reads, since it caches nothing and raises.

TensorStore writes and deletes: it needs no thread of Python's, so a save can end during exit.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import tensorstore as ts

from schemagen.core.errors import StorageError
from schemagen.runtime.arrays.threads import map_ahead
from schemagen.runtime.store import answers
from schemagen.runtime.store.backends.base import Backend, File, Folder

_ONCE = {"retry": None, "timeout": 60}  # `answers` does the retrying.
_PARALLEL_MOVES = 16


@functools.cache
def _client(process: int) -> Any:
    """One for each process, since a connection must not cross a fork."""
    try:
        from google.cloud import storage
    except ImportError:
        raise StorageError(
            'gs:// needs the package google-cloud-storage: install schemagen with its "gcs" extra, '
            "or run `pip install google-cloud-storage`."
        ) from None
    return storage.Client(project=None)


def _split(path: str) -> tuple[Any, str]:
    bucket, _, name = path.removeprefix("gs://").partition("/")
    return _client(os.getpid()).bucket(bucket), name


def _as_prefix(name: str) -> str:
    return f"{name}/" if name else ""


class Bucket(Backend):
    is_remote = True

    def list(self, path: str) -> Folder | None:
        """A missing bucket raises."""
        bucket, name = _split(path)
        blobs = bucket.list_blobs(prefix=(prefix := _as_prefix(name)), delimiter="/", **_ONCE)
        found = {blob.name[len(prefix) :]: False for blob in blobs}
        found |= {folder[len(prefix) : -1]: True for folder in blobs.prefixes}
        return {name: kind for name, kind in found.items() if name} if found else None

    def walk(self, path: str) -> dict[str, File]:
        bucket, name = _split(path)
        prefix = _as_prefix(name)
        blobs = list(bucket.list_blobs(prefix=prefix, **_ONCE))
        if not blobs and name and (blob := bucket.get_blob(name, **_ONCE)):
            blobs = [blob]
        return {x.name[len(prefix) :]: File(x.size, x.updated.timestamp()) for x in blobs}

    def read(self, path: str, limit: int | None) -> bytes | None:
        bucket, name = _split(path)
        try:
            data: bytes = bucket.blob(name).download_as_bytes(end=limit and limit - 1, **_ONCE)
        except Exception as error:
            if getattr(error, "code", None) == 416:  # No byte lies in the range.
                return b""
            if getattr(error, "code", None) == 404:
                return None
            raise
        return data

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        store = self._open(path)
        _await_all(store.write(name, data) for name, data in files.items())

    def create(self, path: str, data: bytes) -> None:
        bucket, name = _split(path)
        try:
            bucket.blob(name).upload_from_string(data, if_generation_match=0, **_ONCE)
        except Exception as error:
            if getattr(error, "code", None) != 412:
                raise

    def make_folder(self, path: str) -> None:
        """A bucket has none."""

    def sync(self, path: str, deep: bool) -> None:
        """An object is durable once it is written."""

    def move(self, path: str, new: str) -> None:
        self.move_files(path, new, "")

    def move_files(self, path: str, new: str, last: str) -> None:
        (bucket, name), (_, new_name) = _split(path), _split(new)

        def move_one(inner: str) -> None:
            suffix = inner and f"/{inner}"
            bucket.move_blob(bucket.blob(name + suffix), new_name + suffix, **_ONCE)

        files = self.walk(path)
        list(map_ahead(move_one, (x for x in files if x != last), _PARALLEL_MOVES))
        if last in files:
            move_one(last)

    def remove(self, path: str, spare: str | None = None) -> None:
        parent, _, name = path.rpartition("/")
        store, doomed = self._open(parent), self.walk(path).keys() - {spare}
        _await_all(store.write(f"{name}/{x}" if x else name, None) for x in doomed)

    def is_link(self, path: str) -> bool:
        return False

    def key_store(self, path: str) -> dict[str, object]:
        bucket, _, name = path.removeprefix("gs://").partition("/")
        retries = answers.tensorstore_retries()
        spec = {"driver": "gcs", "bucket": bucket, "path": _as_prefix(name)}
        return {**spec, "gcs_request_retries": retries}

    def _open(self, path: str) -> ts.KvStore:
        return ts.KvStore.open(self.key_store(path)).result()


def _await_all(futures: Iterable[Any]) -> None:
    with contextlib.ExitStack() as stack:  # Each is awaited, even if another fails.
        for future in futures:
            stack.callback(future.result)
