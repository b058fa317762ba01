"""Lets hosts agree, through the key-value store of `jax.distributed`.

No device takes part, so it works from any thread, and an error on one host reaches them all.
"""

import hashlib
import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp

from schemagen.core.errors import SchemagenError, StorageError, summarize

T = TypeVar("T")
R = TypeVar("R")

# The longest that one host waits for another. A host that dies is noticed sooner, by JAX.
_TIMEOUT_MS = 60 * 60 * 1000

_multihost = ocp.multihost  # Importing the subpackage of that name would rebind the attribute.


def _client() -> Any:
    return _multihost.get_jax_distributed_client()


def publish(key: str, value: object) -> None:
    _client().key_value_set_bytes(f"schemagen/{key}", pickle.dumps(value), allow_overwrite=True)


def await_value(key: str, timeout_ms: int = _TIMEOUT_MS) -> Any:
    try:
        return pickle.loads(_client().blocking_key_value_get_bytes(f"schemagen/{key}", timeout_ms))
    except jax.errors.JaxRuntimeError as error:
        raise StorageError(
            "Another host did not answer. Every host must make the same calls in the same order. "
            + summarize(error)
        ) from error


def fingerprint(value: object) -> str:
    """Something short by which hosts can compare a large value."""
    return hashlib.sha256(repr(value).encode()).hexdigest() if jax.process_count() > 1 else ""


def device_ids() -> list[list[int]]:
    """Those of each host, as Orbax's emergency manager records them. All hosts must call it."""
    if jax.process_count() == 1:
        return [[device.id for device in jax.devices()]]
    _multihost.initialize_distributed_to_device_ids()
    ids: list[list[int]] = _multihost.distributed_to_device_ids()
    return ids


class Channel:
    """A sequence of agreements. One thread of each host uses it, and all in the same order."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._rounds = itertools.count()
        self._previous: str | None = None

    def fork(self) -> "Channel":
        """A channel for another thread."""
        return Channel(f"{self.name}.{next(self._rounds)}")

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Every host does `work`; host 0 `decide`s on the results; all return its decision.

        If either raises anywhere, it raises everywhere.
        """
        host, hosts = jax.process_index(), jax.process_count()
        if hosts == 1:
            return decide([work()])
        key = f"{self.name}/{next(self._rounds)}"
        outcome, own_error = _attempt(work)
        if host == 0:
            outcomes = [outcome, *(await_value(f"{key}/from/{h}") for h in range(1, hosts))]
            # Each host has answered, so each has read the decision before this one.
            _client().key_value_delete(f"schemagen/{key}/from/")
            if self._previous is not None:
                _client().key_value_delete(f"schemagen/{self._previous}")
            self._previous = f"{key}/decision"
            if failures := [each for each in outcomes if isinstance(each, _Failure)]:
                outcome = failures[0]
            else:
                outcome, own_error = _attempt(lambda: decide(outcomes))
            publish(self._previous, outcome)
        else:
            publish(f"{key}/from/{host}", outcome)
            outcome = await_value(f"{key}/decision")
        if isinstance(outcome, _Failure):
            raise outcome.error() from own_error
        decision: R = outcome
        return decision

    def each(self, work: Callable[[], T]) -> T:
        """Every host does `work` and keeps its own result, unless it fails on any."""
        results: list[T] = []
        self.agree(lambda: results.append(work()), lambda _: None)
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """Host 0 does `work`, and all return its result."""
        return self.agree(lambda: None, lambda _: work())

    def gather(self, work: Callable[[], T]) -> list[T]:
        return self.agree(work, list)


main = Channel("main")  # For the thread that runs the training loop.


class _Failure:
    def __init__(self, error: Exception) -> None:
        self.kind: type[SchemagenError] = StorageError
        self.message, self.problems = summarize(error), tuple[str, ...]()
        if isinstance(error, SchemagenError):
            self.kind, self.message, self.problems = type(error), str(error), error.problems
        self.host = jax.process_index()

    def error(self) -> SchemagenError:
        where = "" if self.host == jax.process_index() else f"On host {self.host}: "
        return self.kind(where + self.message, self.problems)


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return _Failure(error), error


class Alarm:
    """Goes off at the same call on every host, although each hears the news at its own time.

    A host that acted at once would leave the others waiting in the next training step.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._calls = 0
        self._due: int | None = None

    def tick(self) -> bool:
        """Counts a call, and returns whether the alarm has gone off."""
        with self._lock:
            self._calls += 1
            return self._due is not None and self._calls >= self._due

    def set(self) -> None:
        """Each host calls this, or `resign`, from a thread that does not call `tick`."""
        with self._lock:
            calls = [self._calls]
            if (hosts := jax.process_count()) > 1:
                self.resign()
                calls = [await_value(f"{self._name}/calls/{host}") for host in range(hosts)]
            self._due = max(calls) + 1

    def resign(self) -> None:
        """Tells the other hosts how far this one has come."""
        publish(f"{self._name}/calls/{jax.process_index()}", self._calls)
