"""The key-value store of `jax.distributed`, as one host sees it.

JAX and Orbax are imported on use, since a host that is `Alone` needs neither.
"""

import contextlib
import hashlib
import pickle
from typing import Any

from schemagen.errors import StorageError, summarize

# The longest that one host waits for another. A host that dies is noticed sooner, by JAX.
_TIMEOUT_MS = 60 * 60 * 1000
# A wait that times out is never freed on the coordinator, so a listener waits only once.
_NO_TIMEOUT_MS = 20 * 365 * 24 * _TIMEOUT_MS


class Service:
    """Its properties are read on use, since a module may be imported before JAX is started."""

    @property
    def host(self) -> int:
        import jax

        return jax.process_index()

    @property
    def hosts(self) -> int:
        import jax

        return int(jax.process_count())

    @property
    def client(self) -> Any:
        from schemagen.hosts import orbax

        return orbax.distributed_client()

    def publish(self, key: str, value: object) -> None:
        """The first value of a key stays."""
        try:
            self.client.key_value_set_bytes(f"schemagen/{key}", pickle.dumps(value))
        except _client_error() as error:
            if not str(error).startswith("ALREADY_EXISTS"):
                raise

    def count(self, key: str) -> int:
        """How many calls there have been for this key, this one included."""
        return int(self.client.key_value_increment(f"schemagen/{key}", 1))

    def wait(self, key: str, *, forever: bool = False) -> Any:
        timeout = _NO_TIMEOUT_MS if forever else _TIMEOUT_MS
        try:
            data = self.client.blocking_key_value_get_bytes(f"schemagen/{key}", timeout)
        except _client_error() as error:
            raise StorageError(
                "Another host did not answer. Every host must make the same calls in the same "
                f"order. {summarize(error)}"
            ) from error
        return pickle.loads(data)

    def below(self, folder: str) -> dict[str, Any]:
        pairs = self.client.key_value_dir_get_bytes(f"schemagen/{folder}/")
        return {key.rpartition("/")[2]: pickle.loads(value) for key, value in pairs}

    def forget(self, folder: str) -> None:
        with contextlib.suppress(_client_error()):
            self.client.key_value_delete(f"schemagen/{folder}")


class Alone(Service):
    """One host that agrees with itself."""

    @property
    def host(self) -> int:
        return 0

    @property
    def hosts(self) -> int:
        return 1


def _client_error() -> type[Exception]:
    import jax

    error: type[Exception] = jax.errors.JaxRuntimeError
    return error


def fingerprint(value: object) -> str:
    """Something short by which hosts can compare a large value."""
    if Service().hosts == 1:
        return ""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def device_ids() -> list[list[int]]:
    """Those of each host, as Orbax's emergency manager records them. All hosts must call it."""
    from schemagen.hosts import orbax

    return orbax.device_ids()
