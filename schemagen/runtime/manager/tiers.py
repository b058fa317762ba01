"""What a tier is, and the persistent one: a run's directory, which all hosts share."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from schemagen.runtime import hosts
from schemagen.runtime.restore.origins import Copy
from schemagen.runtime.save.drafts import Destination
from schemagen.runtime.store.listing import Found, Status
from schemagen.runtime.store.pruner import Pruner
from schemagen.runtime.store.run import Run


class StoredStep(NamedTuple):
    """One copy of a step."""

    step: int
    copy: Copy
    status: Status
    tier: "Tier"

    @property
    def found(self) -> Found:
        return Found(self.step, self.copy.place, self.status)


class Tier(Protocol):
    """All hosts make these calls together."""

    def scan(self) -> Iterator[StoredStep]:
        """Newest first. A step's copies come in the order in which to try them."""

    def set_aside(self, copy: Copy, reason: str) -> str: ...

    def destination(self) -> Destination | None:
        """None on a host that does not write to it."""


class PersistentTier(Tier):
    def __init__(self, destination: Destination, pruner: Pruner) -> None:
        self.run: Run = destination.run
        self.pruner = pruner
        self._destination = destination._replace(retention=pruner)
        hosts.main.first(lambda: pruner.learn(self.run.entries()))

    def scan(self) -> Iterator[StoredStep]:
        def steps() -> Iterator[Found]:
            yield from self.run.scan(self.run.entries())

        on_first_host = steps()
        while found := hosts.main.first(lambda: next(on_first_host, None)):
            yield StoredStep(found.number, Copy(found.place), found.status, self)

    def set_aside(self, copy: Copy, reason: str) -> str:
        self.pruner.forget(copy.place.name)
        return hosts.main.first(lambda: self.run.commits.set_aside(copy.place, reason))

    def destination(self) -> Destination:
        return self._destination
