"""Amazon S3 and the stores that speak its protocol, through boto3."""

import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from schemagen.errors import StorageError
from schemagen.storage import retries
from schemagen.storage.backends.aws import account
from schemagen.storage.backends.base import File
from schemagen.storage.backends.objects import Key, ObjectStore, usable_threads

_COPY_BYTES = 1 << 30  # A larger object is copied in parts. One request may copy 5 GB at most.
_PART_BYTES = 1 << 25

# The errors that pass although their status is 400 or 409. Any other goes by its status.
_TRANSIENT_CODES = {"ConditionalRequestConflict", "ExpiredToken", "RequestTimeout"}
# TensorStore gives the code only in its text.
_TRANSIENT_TEXT = re.compile(rf"\b({'|'.join(sorted(_TRANSIENT_CODES))})\b")


class S3(ObjectStore):
    def __init__(self) -> None:
        super().__init__()
        self._seen_buckets: set[str] = set()
        self._proven_endpoints: set[str] = set()  # Those that refuse a second claim.

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        self._require_bucket(Key.of(path))
        super().write(path, files)

    def create(self, path: str, data: bytes) -> None:
        key = Key.of(path)
        self._require_bucket(key)
        endpoint = account().endpoint
        if not _put_if_absent(key, data) or endpoint in self._proven_endpoints:
            return
        if _put_if_absent(key, data):
            self._delete_object(key)
            raise StorageError(
                f"The store at {endpoint} ignores `If-None-Match: *`, so two jobs could write one "
                "step at once. Use a store that honours it, or gs:// for Cloud Storage."
            )
        self._proven_endpoints.add(endpoint)

    def key_store(self, path: str) -> dict[str, object]:
        folder = Key.of(path)
        return {
            "driver": "s3",
            "path": folder.prefix,
            "s3_request_retries": retries.tensorstore_retries(),
            # Else TensorStore probes with a request that SeaweedFS refuses, and OCDBT crashes.
            "use_conditional_write": True,
            **account().tensorstore_settings(folder.bucket),
        }

    def is_transient(self, error: Exception) -> bool:
        from botocore import exceptions

        broken_transfers = (
            ConnectionError,
            exceptions.ConnectionError,
            exceptions.FlexibleChecksumError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        )
        if isinstance(error, broken_transfers):
            return True
        if isinstance(error, ValueError):
            return _TRANSIENT_TEXT.search(str(error)) is not None
        return _code(error) in _TRANSIENT_CODES or _status(error) in retries.PASSING_STATUSES

    def _objects(self, bucket: str, prefix: str, page: int) -> Iterator[tuple[str, File]]:
        for reply in self._pages(bucket, Prefix=prefix, MaxKeys=page):
            for item in reply.get("Contents", ()):
                yield item["Key"], File(item["Size"], item["LastModified"].timestamp())

    def _children(self, folder: Key) -> Iterator[str]:
        for reply in self._pages(folder.bucket, Prefix=folder.prefix, Delimiter="/"):
            for item in reply.get("Contents", ()):
                yield item["Key"]
            for item in reply.get("CommonPrefixes", ()):
                yield item["Prefix"]

    def _download(self, key: Key, start: int, stop: int | None) -> bytes | None:
        if not key.name:  # The bucket itself, which boto3 refuses to take for an object.
            return None
        request = _address(key)
        if stop is not None:
            request["Range"] = f"bytes={start}-{stop - 1}"
        try:
            data: bytes = account().client.get_object(**request)["Body"].read()
        except Exception as error:
            if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            if _code(error) == "NoSuchKey":
                return None
            raise
        return data

    def _upload(self, key: Key, local_path: str) -> None:
        self._require_bucket(key)
        client = account().transfer_client
        with open(local_path, "rb") as file:  # `upload_file` would hide the error's status.
            client.upload_fileobj(file, **_address(key), Config=_transfer_config())

    def _move_object(self, key: Key, new: Key, size: int) -> None:
        """S3 has no move. The source goes only once its copy is whole."""
        copy = {"CopySource": _address(key), **_address(new)}
        if size > _COPY_BYTES:
            account().transfer_client.copy(**copy, Config=_transfer_config())
        else:
            account().client.copy_object(**copy)
        self._delete_object(key)

    def _delete_object(self, key: Key) -> None:
        account().client.delete_object(**_address(key))

    def _pages(self, bucket: str, **request: object) -> Iterator[Any]:
        paginator = account().client.get_paginator("list_objects_v2")
        for reply in paginator.paginate(Bucket=bucket, **request):
            self._seen_buckets.add(bucket)
            yield reply

    def _require_bucket(self, key: Key) -> None:
        """On SeaweedFS an administrator's write would make a bucket whose name is mistyped."""
        if key.bucket not in self._seen_buckets:
            next(self._pages(key.bucket, Prefix=key.name, MaxKeys=1))


def _put_if_absent(key: Key, data: bytes) -> bool:
    try:
        account().client.put_object(**_address(key), Body=data, IfNoneMatch="*")
    except Exception as error:
        if _status(error) != HTTPStatus.PRECONDITION_FAILED:
            raise
        return False
    return True


def _address(key: Key) -> dict[str, str]:
    return {"Bucket": key.bucket, "Key": key.name}


def _transfer_config() -> Any:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(
        multipart_threshold=_PART_BYTES,
        multipart_chunksize=_PART_BYTES,
        use_threads=usable_threads() > 0,
    )


def _reply(error: Exception, section: str) -> Mapping[str, object]:
    """A section of the server's reply, which only botocore's ClientError holds."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return {}
    return dict(response.get(section, {}))


def _status(error: Exception) -> object:
    return _reply(error, "ResponseMetadata").get("HTTPStatusCode")


def _code(error: Exception) -> object:
    return _reply(error, "Error").get("Code")
