"""Rounds of agreement between hosts, through the key-value store of `jax.distributed`.

In a *round*, every host sends host 0 a value, and host 0 sends all of them one decision. It costs
JAX's coordinator three calls for each host, and leaves nothing in the store.

JAX and Orbax are imported on use, since a host that is `Alone` needs neither.
"""

import contextlib
import hashlib
import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from schemagen.errors import SchemagenError, StorageError, summarize

# The longest that one host waits for another. A host that dies is noticed sooner, by JAX.
_TIMEOUT_MS = 60 * 60 * 1000
# A wait that times out is never freed on the coordinator, so a listening thread makes one
# endless wait instead of polling.
_NO_TIMEOUT_MS = 20 * 365 * 24 * _TIMEOUT_MS


class Service:
    """The key-value store of `jax.distributed`, as one host sees it.

    Its properties are read on use, since a module may be imported before JAX is initialised.
    """

    @property
    def host(self) -> int:
        """The index of this process."""
        import jax

        return jax.process_index()

    @property
    def hosts(self) -> int:
        """The number of processes in the job."""
        import jax

        return int(jax.process_count())

    @property
    def client(self) -> Any:
        from schemagen.hosts import orbax

        return orbax.distributed_client()

    def publish(self, key: str, value: object) -> None:
        """Stores a value under `key`, unless the key has one already."""
        try:
            self.client.key_value_set_bytes(f"schemagen/{key}", pickle.dumps(value))
        except _client_error() as error:
            if not str(error).startswith("ALREADY_EXISTS"):
                raise

    def count(self, key: str) -> int:
        """Increments the counter at `key`, which all hosts share, and returns its new value."""
        return int(self.client.key_value_increment(f"schemagen/{key}", 1))

    def wait(self, key: str, *, forever: bool = False) -> Any:
        """Waits for `key` to be published and returns its value. Raises StorageError on failure."""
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
        """Returns the values published under `folder`, by the last part of their keys."""
        pairs = self.client.key_value_dir_get_bytes(f"schemagen/{folder}/")
        return {key.rpartition("/")[2]: pickle.loads(value) for key, value in pairs}

    def forget(self, folder: str) -> None:
        """Deletes a key and all keys under it, and ignores a failure to do so."""
        with contextlib.suppress(_client_error()):
            self.client.key_value_delete(f"schemagen/{folder}")


class Alone(Service):
    """A service for one host that agrees only with itself, and so never uses the store."""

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
    """Returns a digest by which hosts can compare a large value, or "" if there is one host."""
    if Service().hosts == 1:
        return ""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def device_ids() -> list[list[int]]:
    """Returns each host's device ids, as Orbax's emergency manager records them.

    All hosts must call it.
    """
    from schemagen.hosts import orbax

    return orbax.device_ids()


T = TypeVar("T")
R = TypeVar("R")


class Channel:
    """A sequence of agreements. One thread of each host uses it, and all in the same order."""

    def __init__(self, name: str, service: Service) -> None:
        self.name = name
        self.service = service
        self._rounds = itertools.count()
        self._last_decision: str | None = None  # The key under which it was published.

    def fork(self) -> "Channel":
        """Returns a new channel for another thread. All hosts must fork in the same order."""
        return Channel(f"{self.name}.{next(self._rounds)}", self.service)

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Runs `work` on every host and `decide` on host 0, and returns the decision on all.

        `decide` gets the results of all hosts, so `agree(lambda: step, max)` gives each host the
        highest step. If either function raises on any host, every host raises.
        """
        if self.service.hosts == 1:
            return decide([work()])
        host = self.service.host
        key = self._next_round()
        attempt = _attempt(work, host)
        if host == 0:
            answers = [attempt.outcome, *self._collect_answers(key)]
            outcome: Any = _first_failure(answers)
            if outcome is None:
                attempt = _attempt(lambda: decide(answers), host)
                outcome = attempt.outcome
            self._announce(key, outcome)
        else:
            self._answer(key, attempt.outcome)
            outcome = self.service.wait(f"{key}/decision")
        if isinstance(outcome, _Failure):
            raise outcome.error(host) from attempt.error
        decision: R = outcome
        return decision

    def each(self, work: Callable[[], T]) -> T:
        """Runs `work` on every host and returns this host's result. One failure raises on all."""
        results: list[T] = []
        self.agree(lambda: results.append(work()), lambda _: None)
        return results[0]

    def on_host_0(self, work: Callable[[], T]) -> T:
        """Runs `work` on host 0, and returns its result on every host."""
        return self.agree(lambda: None, lambda _: work())

    def only_on_host_0(self, work: Callable[[], T]) -> T | None:
        """Runs `work` on host 0 and returns its result there, and None on the other hosts.

        A failure raises on every host.
        """
        return self.each(lambda: work() if self.service.host == 0 else None)

    def fail(self, error: Exception) -> NoReturn:
        """Raises here at once, and on each other host in its next round, if it has one."""
        host = self.service.host
        if self.service.hosts > 1:
            key = self._next_round()
            if host == 0:
                self.service.publish(f"{key}/decision", _Failure(error, host))
            else:
                self._answer(key, _Failure(error, host))
        raise error

    def _next_round(self) -> str:
        return f"{self.name}/{next(self._rounds)}"

    def _collect_answers(self, key: str) -> list[Any]:
        """Waits on host 0 for the answers of the other hosts, and returns them in order."""
        service = self.service
        service.wait(f"{key}/in/complete")
        answers = service.below(f"{key}/in/from")
        service.forget(f"{key}/in")
        return [answers[str(other)] for other in range(1, service.hosts)]

    def _announce(self, key: str, outcome: object) -> None:
        # Every host has answered this round, so all have read the last decision, and it can go.
        if self._last_decision is not None:
            self.service.forget(self._last_decision)
        self._last_decision = f"{key}/decision"
        self.service.publish(self._last_decision, outcome)

    def _answer(self, key: str, outcome: object) -> None:
        service = self.service
        service.publish(f"{key}/in/from/{service.host}", outcome)
        if service.count(f"{key}/in/count") == service.hosts - 1:
            service.publish(f"{key}/in/complete", None)


class _Failure:
    """An error in a form that can be sent to the other hosts."""

    def __init__(self, error: Exception, host: int) -> None:
        self.host = host
        self.kind: type[SchemagenError] = StorageError
        self.message = summarize(error)
        self.problems: tuple[str, ...] = ()
        if isinstance(error, SchemagenError):
            self.kind = type(error)
            self.message = str(error)
            self.problems = error.problems

    def error(self, host: int) -> SchemagenError:
        if self.host == host:
            return self.kind(self.message, self.problems)
        return self.kind(f"On host {self.host}: {self.message}", self.problems)


class _Attempt(NamedTuple):
    """The outcome of running a function on this host."""

    outcome: Any  # The result, or a `_Failure`.
    error: Exception | None = None  # The original, which stays on this host.


def _attempt(work: Callable[[], Any], host: int) -> _Attempt:
    try:
        return _Attempt(work())
    except Exception as error:
        return _Attempt(_Failure(error, host), error)


def _first_failure(answers: list[Any]) -> _Failure | None:
    for answer in answers:
        if isinstance(answer, _Failure):
            return answer
    return None
