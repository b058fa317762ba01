"""What a tier is, and the persistent one: a run's directory, which all hosts share."""

from typing import NamedTuple, Protocol

from schemagen.runtime import hosts
from schemagen.runtime.restore.origins import Copy
from schemagen.runtime.save.write import Destination
from schemagen.runtime.store import commits


class Stored(NamedTuple):
    """One copy of a step."""

    step: int
    copy: Copy
    committed: bool
    tier: "Tier"


class Tier(Protocol):
    place: Destination

    def stock(self) -> list[Stored]:
        """What it holds. A step's copies come in the order in which to try them."""

    def set_aside(self, copy: Copy) -> str: ...


class PersistentTier(Tier):
    def __init__(self, place: Destination) -> None:
        self.place = place

    def stock(self) -> list[Stored]:
        committed, unfinished = hosts.main.first(self.place.run.list_steps)
        steps = (unfinished | committed).items()
        return [Stored(step, Copy(path), step in committed, self) for step, path in steps]

    def set_aside(self, copy: Copy) -> str:
        return hosts.main.first(lambda: commits.set_aside(copy.path))
