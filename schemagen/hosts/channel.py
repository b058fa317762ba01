"""Rounds of agreement. Each costs the coordinator three calls a host, and leaves nothing there."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from schemagen.errors import SchemagenError, StorageError, summarize
from schemagen.hosts.service import Service

T = TypeVar("T")
R = TypeVar("R")


class Channel:
    """A sequence of agreements. One thread of each host uses it, and all in the same order."""

    def __init__(self, name: str, service: Service) -> None:
        self.name = name
        self.service = service
        self._rounds = itertools.count()
        self._last_decision: str | None = None  # Its key.

    def fork(self) -> "Channel":
        """A channel for another thread."""
        return Channel(f"{self.name}.{next(self._rounds)}", self.service)

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Every host does `work`; host 0 `decide`s on the results; all return its decision.

        If either raises anywhere, it raises everywhere.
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
        """Every host does `work` and keeps its own result, unless it fails on any."""
        results: list[T] = []
        self.agree(lambda: results.append(work()), lambda _: None)
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """Host 0 does `work`, and all return its result."""
        return self.agree(lambda: None, lambda _: work())

    def only_on_first(self, work: Callable[[], T]) -> T | None:
        """Host 0 does `work` and keeps its result, unless it fails. The others return None."""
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
        """On host 0: waits for those of the other hosts."""
        service = self.service
        service.wait(f"{key}/in/complete")
        answers = service.below(f"{key}/in/from")
        service.forget(f"{key}/in")
        return [answers[str(other)] for other in range(1, service.hosts)]

    def _announce(self, key: str, outcome: object) -> None:
        if self._last_decision is not None:  # Each host has answered, so each has read that one.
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
