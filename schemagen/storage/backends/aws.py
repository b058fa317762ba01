"""Who talks to S3, and where. boto3 finds that out, and TensorStore is told what it found."""

import functools
import os
import re
import tempfile
from typing import IO, Any

from schemagen.errors import StorageError, how_to_install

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
        """For large objects: it repeats the part that failed, where `retries` would start over."""
        return self._make_client(_ATTEMPTS_AT_A_PART)

    def tensorstore_settings(self, bucket: str) -> dict[str, object]:
        """Without a region, TensorStore would ask Amazon for it: once, unsigned, and anywhere."""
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
            # A listing needs no other permission than a run does anyway.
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
        """TensorStore's own search knows fewer sources, and prints an error for each that fails."""
        if self._credentials.method == "env":
            return {"type": "environment"}
        if self._credentials.method == "shared-credentials-file":
            path = self._settings.get_config_variable("credentials_file")
            return _profile(self._session.profile_name, os.path.expanduser(path))
        keys = self._credentials.get_frozen_credentials()  # Renewed, if they are about to expire.
        file = _nameless_profile(keys.access_key, keys.secret_key, keys.token)
        return _profile("default", f"/dev/fd/{file.fileno()}")


def account() -> Account:
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _account(os.getpid(), variables, _credentials_changed())


def _credentials_changed() -> int | None:
    """When the file of keys was last written. boto3 reads it only once, and keys are rotated."""
    path = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    try:
        return os.stat(os.path.expanduser(path)).st_ctime_ns
    except OSError:
        return None


@functools.lru_cache(4)
def _account(process: int, variables: frozenset[tuple[str, str]], changed: int | None) -> Account:
    """A connection must not cross a fork, and TensorStore sees a change to a variable at once."""
    return Account()


def _profile(name: str, path: str) -> dict[str, str]:
    return {"type": "profile", "profile": name, "credentials_file": path, "config_file": os.devnull}


@functools.lru_cache(32)
def _nameless_profile(access_key: str, secret_key: str, token: str | None) -> IO[str]:
    """A credentials file that is in no folder, so that not even a kill leaves it behind."""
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
