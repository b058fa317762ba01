"""What a tier is, and the persistent one: a run's directory, which all hosts share."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from schemagen import hosts
from schemagen.checkpoint.restore.origins import Copy
from schemagen.checkpoint.save.drafts import Destination, Keeper
from schemagen.history.lineage import Lineage
from schemagen.run.one_writer import RunKeeper
from schemagen.run.pruner import Pruner
from schemagen.storage.listing import Found, Status
from schemagen.storage.run import Run


class StoredStep(NamedTuple):
    """One copy of a step."""

    number: int
    copy: Copy
    status: Status
    tier: "Tier"

    @property
    def found(self) -> Found:
        return Found(self.number, self.copy.place, self.status)


class Tier(Protocol):
    """All hosts make these calls together."""

    def scan(self) -> Iterator[StoredStep]:
        """Newest first. A step's copies come in the order in which to try them."""

    def set_aside(self, copy: Copy, reason: str) -> str: ...

    def keeper(self, lineage: Lineage) -> Keeper:
        """For the save of the step that has this lineage."""

    def destination(self) -> Destination | None:
        """None on a host that does not write to it."""

    def note_commit(self, step: int) -> None:
        """Called on the save's thread, once every host has committed its part."""


def by_step(tiers: Sequence[Tier]) -> Iterator[list[StoredStep]]:
    """The copies of each step, newest step first, and within it in the order of `tiers`."""
    merged = heapq.merge(*(tier.scan() for tier in tiers), key=lambda stored: -stored.number)
    for _, copies in itertools.groupby(merged, lambda stored: stored.number):
        yield list(copies)


class PersistentTier(Tier):
    def __init__(self, destination: Destination, pruner: Pruner) -> None:
        self.run: Run = destination.run
        self.pruner: Pruner = pruner
        self._destination = destination
        hosts.main.first(lambda: self.pruner.learn(self.run.entries()))

    def scan(self) -> Iterator[StoredStep]:
        def steps() -> Iterator[Found]:
            yield from self.run.scan(self.run.entries())

        on_first_host = steps()
        while True:
            found = hosts.main.first(lambda: next(on_first_host, None))
            if found is None:
                return
            yield StoredStep(found.number, Copy(found.place), found.status, self)

    def set_aside(self, copy: Copy, reason: str) -> str:
        self.pruner.forget(copy.place.name)
        return hosts.main.first(lambda: self.run.commits.set_aside(copy.place, reason))

    def keeper(self, lineage: Lineage) -> Keeper:
        return RunKeeper(self.run, lineage, self.pruner)

    def destination(self) -> Destination:
        return self._destination

    def note_commit(self, step: int) -> None:
        """Its latest step is always looked up, since another job may write here."""
