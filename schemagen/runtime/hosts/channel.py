"""Rounds of agreement. Each costs the coordinator three calls a host, and leaves nothing there."""

import itertools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from schemagen.core.errors import SchemagenError, StorageError, summarize
from schemagen.runtime.hosts.service import Service

T = TypeVar("T")
R = TypeVar("R")


class Channel:
    """A sequence of agreements. One thread of each host uses it, and all in the same order."""

    def __init__(self, name: str, service: Service) -> None:
        self.name, self.service = name, service
        self._rounds = itertools.count()
        self._previous: str | None = None

    def fork(self) -> "Channel":
        """A channel for another thread."""
        return Channel(f"{self.name}.{next(self._rounds)}", self.service)

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Every host does `work`; host 0 `decide`s on the results; all return its decision.

        If either raises anywhere, it raises everywhere.
        """
        service = self.service
        host, hosts = service.host, service.hosts
        if hosts == 1:
            return decide([work()])
        key = f"{self.name}/{next(self._rounds)}"
        outcome, own_error = _attempt(work, host)
        if host == 0:
            service.wait(f"{key}/in/complete")
            theirs = service.below(f"{key}/in/from")
            outcomes = [outcome, *(theirs[str(other)] for other in range(1, hosts))]
            service.forget(f"{key}/in")
            if self._previous is not None:  # Each host has answered, so each has read that one.
                service.forget(self._previous)
            self._previous = f"{key}/decision"
            if failures := [each for each in outcomes if isinstance(each, _Failure)]:
                outcome = failures[0]
            else:
                outcome, own_error = _attempt(lambda: decide(outcomes), host)
            service.publish(self._previous, outcome)
        else:
            self._answer(key, outcome)
            outcome = service.wait(f"{key}/decision")
        if isinstance(outcome, _Failure):
            raise outcome.error(host) from own_error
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

    def fail(self, error: Exception) -> NoReturn:
        """Raises here at once, and on each other host in its next round, if it has one."""
        host = self.service.host
        if self.service.hosts > 1:
            key = f"{self.name}/{next(self._rounds)}"
            if host == 0:
                self.service.publish(f"{key}/decision", _Failure(error, host))
            else:
                self._answer(key, _Failure(error, host))
        raise error

    def _answer(self, key: str, outcome: object) -> None:
        service = self.service
        service.publish(f"{key}/in/from/{service.host}", outcome)
        if service.count(f"{key}/in/count") == service.hosts - 1:
            service.publish(f"{key}/in/complete", None)


class _Failure:
    def __init__(self, error: Exception, host: int) -> None:
        self.kind: type[SchemagenError] = StorageError
        self.message, self.problems, self.host = summarize(error), tuple[str, ...](), host
        if isinstance(error, SchemagenError):
            self.kind, self.message, self.problems = type(error), str(error), error.problems

    def error(self, host: int) -> SchemagenError:
        where = "" if self.host == host else f"On host {self.host}: "
        return self.kind(where + self.message, self.problems)


def _attempt(work: Callable[[], Any], host: int) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return _Failure(error, host), error
