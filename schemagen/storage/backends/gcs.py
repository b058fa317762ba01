"""Google Cloud Storage, through Google's own client."""

import functools
import http.client
import os
import urllib.parse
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

    def __init__(self) -> None:
        super().__init__()
        self._flat_buckets: set[str] = set()  # Those that have refused to list their folders.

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

    def _stat(self, key: Key) -> File | None:
        blob = _bucket(key.bucket).get_blob(key.name, **_ONCE)
        return None if blob is None else File(blob.size, blob.updated.timestamp())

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

    def _delete_empty_folders(self, folder: Key) -> None:
        """Deletes the folders that a hierarchical bucket keeps, which would slow every listing.

        Google's client has no calls for them. The service refuses to delete one that is in use.
        """
        if folder.bucket in self._flat_buckets:
            return
        session = _session(os.getpid())
        url = f"{_client(os.getpid()).api_endpoint}/storage/v1/b/{folder.bucket}/folders"
        reply = session.get(url, params={"prefix": folder.prefix}, timeout=_TIMEOUT_SECONDS)
        if not reply.ok:
            if reply.status_code not in retries.TRANSIENT_STATUSES:
                self._flat_buckets.add(folder.bucket)
            return
        names = [item["name"] for item in reply.json().get("items", ())]
        for name in sorted(names, reverse=True):  # Each folder comes before its parent.
            session.delete(f"{url}/{urllib.parse.quote(name, safe='')}", timeout=_TIMEOUT_SECONDS)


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


@functools.cache
def _session(process: int) -> Any:
    """Returns an HTTP session with the credentials that the client finds. An emulator has none."""
    import google.auth
    import requests
    from google.auth.transport.requests import AuthorizedSession

    if "STORAGE_EMULATOR_HOST" in os.environ:
        return requests.Session()
    credentials, _ = google.auth.default(_client(process).SCOPE)
    return AuthorizedSession(credentials)


def _bucket(name: str) -> Any:
    return _client(os.getpid()).bucket(name)


def _blob(key: Key) -> Any:
    return _bucket(key.bucket).blob(key.name)


def _status(error: Exception) -> object:
    return getattr(error, "code", None)
