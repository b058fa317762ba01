"""Amazon S3 and the stores that speak its protocol, through boto3.

boto3 finds the credentials and the endpoint, and TensorStore is told what it found.
"""

import functools
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import IO, Any

from schemagen.errors import StorageError, how_to_install
from schemagen.storage import retries
from schemagen.storage.backends.base import File
from schemagen.storage.backends.objects import Key, ObjectStore

_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com/?")
_TIMEOUT_SECONDS = 60
_CONNECTIONS = 32
_ATTEMPTS_AT_A_PART = 5


class Account:
    """The credentials, the region and the endpoint that the user's settings give."""

    def __init__(self) -> None:
        try:
            import boto3
            import botocore.session
        except ImportError:
            raise StorageError(f"s3:// needs the package boto3. {how_to_install('s3')}") from None
        self._settings = botocore.session.Session()
        region = os.environ.get("AWS_REGION") or None  # boto3 itself reads AWS_DEFAULT_REGION.
        self._session = boto3.Session(botocore_session=self._settings, region_name=region)
        self._credentials = self._session.get_credentials()
        if self._credentials is None:
            raise StorageError(
                "s3:// needs AWS credentials, and none were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE."
            )
        self.endpoint: str = self._session.client("s3").meta.endpoint_url.rstrip("/")
        self._is_amazon = _AMAZON.fullmatch(self.endpoint) is not None
        self._regions: dict[str, str] = {}  # By bucket.
        self.client = self._make_client(attempts=1)  # `retries` does the retrying.

    @functools.cached_property
    def transfer_client(self) -> Any:
        """The client for large objects. It retries one part, where `retries` would start over."""
        return self._make_client(_ATTEMPTS_AT_A_PART)

    def tensorstore_settings(self, bucket: str) -> dict[str, object]:
        """Returns the bucket, region, credentials and endpoint for TensorStore's spec.

        Without a region, TensorStore would ask Amazon for it, once and unsigned, whatever the
        endpoint.
        """
        settings = {
            "bucket": bucket,
            "aws_region": self._region_of(bucket),
            "aws_credentials": self._tensorstore_credentials(),
        }
        if self._is_amazon:
            return {**settings}
        if (self.client.meta.config.s3 or {}).get("addressing_style") == "virtual":
            # TensorStore puts a bucket in the path, unless it is given none.
            endpoint = self.endpoint.replace("://", f"://{bucket}.", 1)
            return {**settings, "bucket": "", "endpoint": endpoint}
        return {**settings, "endpoint": self.endpoint}

    def _region_of(self, bucket: str) -> str:
        if not self._is_amazon:
            return str(self.client.meta.region_name)
        if bucket not in self._regions:
            # The reply to a listing names the region, and a run has the right to list anyway.
            reply = self.client.list_objects_v2(Bucket=bucket, MaxKeys=1)
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            self._regions[bucket] = headers.get("x-amz-bucket-region", self.client.meta.region_name)
        return self._regions[bucket]

    def _make_client(self, attempts: int) -> Any:
        from botocore.config import Config

        config = Config(
            retries={"mode": "standard", "total_max_attempts": attempts},
            connect_timeout=_TIMEOUT_SECONDS,
            read_timeout=_TIMEOUT_SECONDS,
            max_pool_connections=_CONNECTIONS,
        )
        if not self._is_amazon:  # Some stores refuse the checksum that boto3 adds by default.
            config = config.merge(Config(request_checksum_calculation="when_required"))
        return self._session.client("s3", config=config)

    def _tensorstore_credentials(self) -> dict[str, str]:
        """Returns a spec that points TensorStore at the credentials that boto3 found.

        TensorStore's own search knows fewer sources, and prints an error for each that fails.
        """
        if self._credentials.method == "env":
            return {"type": "environment"}
        if self._credentials.method == "shared-credentials-file":
            path = self._settings.get_config_variable("credentials_file")
            return _profile(self._session.profile_name, os.path.expanduser(path))
        keys = self._credentials.get_frozen_credentials()  # Renewed, if they are about to expire.
        file = _nameless_profile(keys.access_key, keys.secret_key, keys.token)
        return _profile("default", f"/dev/fd/{file.fileno()}")


def find_account() -> Account:
    """Returns the account for this process and its present AWS settings."""
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _account(os.getpid(), variables, _credentials_changed())


def _credentials_changed() -> int | None:
    """Returns when the credentials file last changed. boto3 reads it once, but keys are rotated."""
    path = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    try:
        return os.stat(os.path.expanduser(path)).st_ctime_ns
    except OSError:
        return None


@functools.lru_cache(4)
def _account(process: int, variables: frozenset[tuple[str, str]], changed: int | None) -> Account:
    """Returns a cached account. The arguments are only the key of the cache.

    A connection must not cross a fork, and boto3 must follow a changed variable as TensorStore
    does.
    """
    return Account()


def _profile(name: str, path: str) -> dict[str, str]:
    return {"type": "profile", "profile": name, "credentials_file": path, "config_file": os.devnull}


@functools.lru_cache(32)
def _nameless_profile(access_key: str, secret_key: str, token: str | None) -> IO[str]:
    """Returns a credentials file that is in no folder, so that not even a kill leaves it behind."""
    lines = [
        "[default]",
        f"aws_access_key_id = {access_key}",
        f"aws_secret_access_key = {secret_key}",
    ]
    if token:
        lines.append(f"aws_session_token = {token}")
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115  The cache keeps it open.
    file.write("\n".join(lines) + "\n")
    file.flush()
    return file


_COPY_BYTES = 1 << 30  # A larger object is copied in parts. One request may copy 5 GB at most.
_PART_BYTES = 1 << 25

# The errors that are transient although their status is 400 or 409. Others go by their status.
_TRANSIENT_CODES = {"ConditionalRequestConflict", "ExpiredToken", "RequestTimeout"}
# TensorStore gives the code only in its text.
_TRANSIENT_TEXT = re.compile(rf"\b({'|'.join(sorted(_TRANSIENT_CODES))})\b")


class S3(ObjectStore):
    """The backend for s3:// URLs."""

    def __init__(self) -> None:
        super().__init__()
        self._seen_buckets: set[str] = set()
        self._proven_endpoints: set[str] = set()  # Those that passed the probe in `create`.

    def write(self, path: str, files: Mapping[str, bytes]) -> None:
        self._require_bucket(Key.of(path))
        super().write(path, files)

    def create(self, path: str, data: bytes) -> None:
        key = Key.of(path)
        self._require_bucket(key)
        endpoint = find_account().endpoint
        if not _put_if_absent(key, data) or endpoint in self._proven_endpoints:
            return
        # Probe the store, once per endpoint: the object now exists, so the same put must fail.
        if _put_if_absent(key, data):
            self._delete_object(key)
            raise StorageError(
                f"The store at {endpoint} ignores `If-None-Match: *`, so two jobs could write one "
                "checkpoint at once. Use a store that honours it, or gs:// for Cloud Storage."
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
            **find_account().tensorstore_settings(folder.bucket),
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
        return _code(error) in _TRANSIENT_CODES or _status(error) in retries.TRANSIENT_STATUSES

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

    def _stat(self, key: Key) -> File | None:
        try:
            reply = find_account().client.head_object(**_address(key))
        except Exception as error:
            if _status(error) == HTTPStatus.NOT_FOUND:
                return None
            raise
        return File(reply["ContentLength"], reply["LastModified"].timestamp())

    def _download(self, key: Key, start: int, stop: int | None) -> bytes | None:
        if not key.name:  # The bucket itself, which boto3 refuses to take for an object.
            return None
        request = _address(key)
        if stop is not None:
            request["Range"] = f"bytes={start}-{stop - 1}"
        try:
            data: bytes = find_account().client.get_object(**request)["Body"].read()
        except Exception as error:
            if _status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            if _code(error) == "NoSuchKey":
                return None
            raise
        return data

    def _upload(self, key: Key, local_path: str) -> None:
        self._require_bucket(key)
        client = find_account().transfer_client
        with open(local_path, "rb") as file:  # `upload_file` would hide the error's status.
            client.upload_fileobj(file, **_address(key), Config=_transfer_config())

    def _move_object(self, key: Key, new: Key, size: int) -> None:
        """Copies an object and then deletes the source, since S3 has no move."""
        copy = {"CopySource": _address(key), **_address(new)}
        if size > _COPY_BYTES:
            find_account().transfer_client.copy(**copy, Config=_transfer_config())
        else:
            find_account().client.copy_object(**copy)
        self._delete_object(key)

    def _delete_object(self, key: Key) -> None:
        find_account().client.delete_object(**_address(key))

    def _pages(self, bucket: str, **request: object) -> Iterator[Any]:
        paginator = find_account().client.get_paginator("list_objects_v2")
        for reply in paginator.paginate(Bucket=bucket, **request):
            self._seen_buckets.add(bucket)
            yield reply

    def _require_bucket(self, key: Key) -> None:
        """Raises if the bucket is missing, as on SeaweedFS a write could create a mistyped one."""
        if key.bucket not in self._seen_buckets:
            next(self._pages(key.bucket, Prefix=key.prefix, MaxKeys=1))


def _put_if_absent(key: Key, data: bytes) -> bool:
    try:
        find_account().client.put_object(**_address(key), Body=data, IfNoneMatch="*")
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
        use_threads=threading.main_thread().is_alive(),  # Python starts none during exit.
    )


def _reply(error: Exception, section: str) -> Mapping[str, object]:
    """Returns a section of the server's reply, which only botocore's ClientError holds."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return {}
    return dict(response.get(section, {}))


def _status(error: Exception) -> object:
    return _reply(error, "ResponseMetadata").get("HTTPStatusCode")


def _code(error: Exception) -> object:
    return _reply(error, "Error").get("Code")
