"""Who talks to S3, and where. boto3 finds that out, and TensorStore is told what it found."""

import functools
import os
import re
import tempfile
from typing import IO, Any

from schemagen.core.errors import StorageError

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
            raise StorageError(
                's3:// needs the package boto3: install schemagen with its "s3" extra, or run '
                "`pip install boto3`."
            ) from None
        self._settings = botocore.session.Session()
        region = os.environ.get("AWS_REGION") or None  # boto3 itself reads AWS_DEFAULT_REGION.
        self._session = boto3.Session(botocore_session=self._settings, region_name=region)
        self._credentials = self._session.get_credentials()
        if self._credentials is None:
            raise StorageError(
                "s3:// needs AWS credentials, and none were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE."
            )
        self.client = self._make_client(attempts=1)  # `retries` does the retrying.

    @functools.cached_property
    def transfer_client(self) -> Any:
        """For large objects: it repeats the part that failed, where `retries` would start over."""
        return self._make_client(_ATTEMPTS_AT_A_PART)

    def tensorstore_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"aws_credentials": self._tensorstore_credentials()}
        endpoint = self.client.meta.endpoint_url
        if _AMAZON.fullmatch(endpoint):  # There, both clients ask for the bucket's own region.
            return settings
        settings["endpoint"] = endpoint.rstrip("/")
        settings["aws_region"] = self.client.meta.region_name
        return settings

    def _make_client(self, attempts: int) -> Any:
        from botocore.config import Config

        config = Config(
            retries={"mode": "standard", "total_max_attempts": attempts},
            connect_timeout=_TIMEOUT_SECONDS,
            read_timeout=_TIMEOUT_SECONDS,
            max_pool_connections=_CONNECTIONS,
        )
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
    return _account(os.getpid(), variables)


@functools.lru_cache(4)
def _account(process: int, variables: frozenset[tuple[str, str]]) -> Account:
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
