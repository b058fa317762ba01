"""Finds the newest whole step among the tiers, and sets aside what lies in its way."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from schemagen.core.errors import DamageError, listing, warn
from schemagen.runtime.manager.tiers import PersistentTier, Stored, Tier
from schemagen.runtime.restore.base import DamagedBaseError
from schemagen.runtime.restore.origins import read_copy
from schemagen.runtime.restore.restore import Restore
from schemagen.runtime.restore.results import Restored
from schemagen.runtime.store import names
from schemagen.runtime.store.listing import Status
from schemagen.runtime.store.run import require_proven


class Resumed(NamedTuple):
    restored: Restored[Any]
    step: int  # The number of its folder.
    is_durable: bool  # Whether the persistent tier has it.


def by_step(tiers: Sequence[Tier]) -> Iterator[list[Stored]]:
    """The copies of each step, newest step first, and within it in the order of `tiers`."""
    merged = heapq.merge(*(tier.scan() for tier in tiers), key=lambda stored: -stored.step)
    return (list(copies) for _, copies in itertools.groupby(merged, lambda stored: stored.step))


class Search:
    """One attempt to resume. It changes nothing on disk until `clear_the_way`."""

    def __init__(self, restore: Restore, persistent: PersistentTier) -> None:
        self._restore, self._persistent = restore, persistent
        self.damaged: list[tuple[Stored, DamageError]] = []
        self.unfinished: list[Stored] = []

    def first_whole(self, steps: Iterable[list[Stored]], wanted: int | None) -> Resumed | None:
        """None if there is no such step. Given `wanted`, no other one is tried."""
        for copies in steps:
            if wanted is not None and copies[0].step < wanted:
                break
            require_proven(stored.found for stored in copies)
            committed = [stored for stored in copies if stored.status is Status.COMMITTED]
            if wanted in (None, copies[0].step) and (resumed := self._try(committed)):
                return resumed
            self.unfinished += [x for x in copies if x.status is Status.UNFINISHED]
        if len(self.damaged) == 1:
            raise self.damaged[0][1]
        if self.damaged:
            problems = [line for _, error in self.damaged for line in error.problems]
            raise DamageError(f"No checkpoint is whole; none was moved:{self.causes()}", problems)
        return None

    def _try(self, copies: list[Stored]) -> Resumed | None:
        for stored in copies:
            try:
                restored = read_copy(stored.copy, self._restore.run)
            except DamagedBaseError:
                raise
            except DamageError as error:
                self.damaged.append((stored, error))
            else:
                is_durable = any(copy.tier is self._persistent for copy in copies)
                return Resumed(restored, stored.step, is_durable)
        return None

    def clear_the_way(self, resumed: Resumed | None) -> None:
        """Renames what is damaged or unfinished, so that those steps can be saved again."""
        reason = names.DAMAGED if resumed else names.UNFINISHED
        doomed = [stored for stored, _ in self.damaged] + self.unfinished
        if aside := [stored.tier.set_aside(stored.copy, reason) for stored in doomed]:
            outcome = (
                f"Resumed from {resumed.restored.path}" if resumed else "Initialised the state"
            )
            warn(f"{outcome}, and set aside as {', '.join(aside)}:{self.causes()}")

    def causes(self) -> str:
        lines = [line for _, error in self.damaged for line in str(error).splitlines()[:4]]
        return listing(lines + [f"{x.copy.place} was never committed." for x in self.unfinished])
