"""Going back to a step: what is set aside, and in which order."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

from schemagen.storage import names
from schemagen.storage.listing import Status
from schemagen.storage.run import Run


class Listed(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def status(self) -> Status: ...


T = TypeVar("T", bound=Listed)


def to_set_aside(newest_first: Iterable[T], step: int) -> list[T]:
    """Oldest first, so that a kill leaves the run at its old latest step or at the new one."""
    later = list(itertools.takewhile(lambda listed: listed.number > step, newest_first))
    return [listed for listed in reversed(later) if listed.status is not Status.UNPROVEN]


class Rollbacks(NamedTuple):
    """The traces of the rollbacks that a run has not yet trained past."""

    latest: int
    set_aside: tuple[str, ...]


def find_rollbacks(run: Run) -> Rollbacks:
    latest = run.latest()
    if latest is None:
        return Rollbacks(0, ())
    set_aside = []
    for name in sorted(run.entries()):
        aside = names.ASIDE.fullmatch(name)
        if aside is None or aside[2] != names.ROLLED_BACK:
            continue
        if (names.step_number(aside[1]) or 0) > latest.number:
            set_aside.append(name)
    return Rollbacks(latest.number, tuple(set_aside))
