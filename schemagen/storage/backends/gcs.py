"""Google Cloud Storage, through Google's own client."""

import functools
import http.client
import os
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from schemagen.errors import StorageError, how_to_install
from schemagen.storage import retries
from schemagen.storage.backends.base import File
from schemagen.storage.backends.objects import Key, ObjectStore

_TIMEOUT_SECONDS = 60
_ONCE = {"retry": None, "timeout": _TIMEOUT_SECONDS}  # `retries` does the retrying.


class CloudStorage(ObjectStore):
    """The backend for gs:// URLs."""

    def create(self, path: str, data: bytes) -> None:
        try:
            _blob(Key.of(path)).upload_from_string(data, if_generation_match=0, **_ONCE)
        except Exception as error:
            if _status(error) != HTTPStatus.PRECONDITION_FAILED:
                raise

    def key_store(self, path: str) -> dict[str, object]:
        folder = Key.of(path)
        return {
            "driver": "gcs",
            "bucket": folder.bucket,
            "path": folder.prefix,
            "gcs_request_retries": retries.tensorstore_retries(),
        }

    def is_transient(self, error: Exception) -> bool:
        """Returns whether `google.cloud.storage.retry` lists the error, or a checksum failed."""
        import requests
        import urllib3
        from google.api_core.exceptions import RetryError
        from google.auth.exceptions import TransportError
        from google.cloud.storage.exceptions import DataCorruption

        broken_transfers = (
            ConnectionError,
            DataCorruption,
            RetryError,
            TransportError,
            http.client.HTTPException,
            requests.ConnectionError,
            requests.Timeout,
            requests.exceptions.ChunkedEncodingError,
            urllib3.exceptions.HTTPError,
        )
        return isinstance(error, broken_transfers) or _status(error) in retries.TRANSIENT_STATUSES

    def _objects(self, bucket: str, prefix: str, page: int) -> Iterator[tuple[str, File]]:
        for blob in _bucket(bucket).list_blobs(prefix=prefix, page_size=page, **_ONCE):
            yield blob.name, File(blob.size, blob.updated.timestamp())

    def _children(self, folder: Key) -> Iterator[str]:
        blobs = _bucket(folder.bucket).list_blobs(prefix=folder.prefix, delimiter="/", **_ONCE)
        for blob in blobs:
            yield blob.name
        yield from blobs.prefixes

    def _download(self, key: Key, start: int, stop: int | None) -> bytes | None:
        end = None if stop is None else stop - 1
        try:
            data: bytes = _blob(key).download_as_bytes(start=start or None, end=end, **_ONCE)
        except Exception as error:
            if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            if _status(error) == HTTPStatus.NOT_FOUND:
                return None
            raise
        return data

    def _upload(self, key: Key, local_path: str) -> None:
        from google.cloud.storage.retry import DEFAULT_RETRY

        # The client resumes at the chunk that failed, where `retries` would start over.
        retry = DEFAULT_RETRY.with_timeout(retries.patience())
        _blob(key).upload_from_filename(local_path, retry=retry, timeout=_TIMEOUT_SECONDS)

    def _move_object(self, key: Key, new: Key, size: int) -> None:
        _bucket(key.bucket).move_blob(_blob(key), new.name, **_ONCE)

    def _delete_object(self, key: Key) -> None:
        _blob(key).delete(**_ONCE)


@functools.cache
def _client(process: int) -> Any:
    """Returns the client of this process, since a connection must not cross a fork."""
    try:
        from google.cloud import storage
    except ImportError:
        raise StorageError(
            f"gs:// needs the package google-cloud-storage. {how_to_install('gcs')}"
        ) from None
    return storage.Client(project=None)


def _bucket(name: str) -> Any:
    return _client(os.getpid()).bucket(name)


def _blob(key: Key) -> Any:
    return _bucket(key.bucket).blob(key.name)


def _status(error: Exception) -> object:
    return getattr(error, "code", None)
