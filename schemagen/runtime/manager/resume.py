"""Finds the newest whole step among the tiers, and sets aside what lies in its way."""

import contextlib
import heapq
import itertools
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from schemagen.core.errors import DamageError, listing, log, warn
from schemagen.core.retention import Best
from schemagen.runtime import hosts
from schemagen.runtime.manager.tiers import PersistentTier, StoredStep, Tier
from schemagen.runtime.restore.base import DamagedBaseError
from schemagen.runtime.restore.origins import Origin, read_copy, read_step
from schemagen.runtime.restore.restore import Restore
from schemagen.runtime.restore.results import Restored
from schemagen.runtime.store import leftovers, names
from schemagen.runtime.store.listing import Status
from schemagen.runtime.store.run import require_proven
from schemagen.runtime.store.steps import resolve_step


class Resumed(NamedTuple):
    restored: Restored[Any]
    step: int  # The number of its folder.
    is_durable: bool  # Whether the persistent tier has it.


def by_step(tiers: Sequence[Tier]) -> Iterator[list[StoredStep]]:
    """The copies of each step, newest step first, and within it in the order of `tiers`."""
    merged = heapq.merge(*(tier.scan() for tier in tiers), key=lambda stored: -stored.step)
    return (list(copies) for _, copies in itertools.groupby(merged, lambda stored: stored.step))


def roll_back(tiers: Sequence[Tier], step: int) -> list[str]:
    """Oldest first, so that a kill leaves the run at its old latest step or at the new one."""
    later = list(itertools.takewhile(lambda copies: copies[0].step > step, by_step(tiers)))
    doomed = [x for copies in reversed(later) for x in copies if x.status is not Status.UNPROVEN]
    return [stored.tier.set_aside(stored.copy, names.ROLLED_BACK) for stored in doomed]


class Rollbacks(NamedTuple):
    """`schemagen rollback` cannot reach the hosts' own disks, so they follow at the next start."""

    latest: int  # Of the persistent tier.
    aside: tuple[str, ...]  # The later steps that were rolled back. Each new step records them.

    @classmethod
    def of(cls, persistent: PersistentTier) -> "Rollbacks":
        def look() -> Rollbacks:
            if (latest := persistent.run.latest()) is None:
                return cls(0, ())
            matches = filter(None, map(names.ASIDE.fullmatch, persistent.run.entries()))
            later = (x for x in matches if (names.step_number(x[1]) or 0) > latest.number)
            return cls(
                latest.number, tuple(sorted(x[0] for x in later if x[2] == names.ROLLED_BACK))
            )

        return hosts.main.first(look)

    def follow(self, local: Tier) -> None:
        """Sets aside the later local steps, unless they were saved after the rollback."""
        if not self.aside:
            return
        for stored in [x for x in local.scan() if x.status is Status.COMMITTED]:
            with contextlib.suppress(DamageError):
                known = read_copy(stored.copy, lambda origin: origin.manifest.notes.rollbacks)
                if stored.step <= self.latest or {*self.aside} <= {*known}:
                    return
                break
        if moved := roll_back([local], self.latest):
            warn(f"The run was rolled back, so local copies are now {', '.join(moved)}.")


def _release_arrays(error: BaseException | None) -> None:
    """An error keeps its frames alive, and with them all that was read before it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Search:
    """One attempt to resume. It changes nothing on disk until `clear_the_way`."""

    def __init__(self, restore: Restore, persistent: PersistentTier) -> None:
        self._restore, self._persistent = restore, persistent
        self.damaged: list[tuple[StoredStep, DamageError]] = []
        self.unfinished: list[StoredStep] = []

    def in_the_run(self, step: int | Best | None) -> Resumed:
        """Exactly that step, where there is no local tier. A writer may be at work beside it."""

        def read(origin: Origin) -> Resumed:
            name = origin.copy.place.name if origin.copy else ""
            return Resumed(self._restore.run(origin), names.step_number(name) or 0, True)

        return read_step(self._persistent.run, step, read)

    def in_any_tier(self, tiers: Sequence[Tier], step: int | Best | None) -> Resumed:
        """Exactly that step, from the first copy of it that is whole."""
        number = hosts.main.first(lambda: resolve_step(self._persistent.run, step))
        steps = (x for x in by_step(tiers) if any(c.status is Status.COMMITTED for c in x))
        resumed = self.first_whole(itertools.islice(steps, 1 if number is None else None), number)
        if resumed is None:
            raise self.not_found(number)
        if self.damaged:
            warn(f"Restored {resumed.restored.path}, as another copy is damaged:{self.causes()}")
        return resumed

    def not_found(self, step: int | None) -> DamageError:
        run = self._persistent.run
        hosts.main.first(lambda: run.find(step))  # It words the cause.
        return DamageError(f"{run.place} changed while it was being read.")

    def begin(self) -> Restored[Any]:
        """After a search that found nothing: a warm start, or one from nothing."""
        began, run, restore = time.perf_counter(), self._persistent.run, self._restore
        unfinished = [stored.found for stored in self.unfinished if stored.tier is self._persistent]
        hosts.main.first(lambda: run.require_empty(unfinished))
        if restore.start is not None:
            restored = restore.warm_start(restore.start)
        else:
            if restore.base is None:  # The function itself, as a run without a manager calls it.
                called = hosts.main.each(restore.target.called)
                restore = Restore(restore.rules, called, extras=restore.extras)
            restored = restore.initialize()
            log("Started", restored.step, run.place, restore.wanted.saved_bytes, began)
        self.clear_the_way(None)
        return restored

    def first_whole(self, steps: Iterable[list[StoredStep]], wanted: int | None) -> Resumed | None:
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

    def _try(self, copies: list[StoredStep]) -> Resumed | None:
        for stored in copies:
            try:
                restored = read_copy(stored.copy, self._restore.run)
            except DamagedBaseError:
                raise
            except DamageError as error:
                _release_arrays(error)
                self.damaged.append((stored, error))
            else:
                is_durable = any(copy.tier is self._persistent for copy in copies)
                return Resumed(restored, stored.step, is_durable)
        return None

    def is_overtaken(self) -> bool:
        """Whether a job that is still alive has since committed a step that looked unfinished."""
        status = self._persistent.run.commits.status
        places = [
            stored.copy.place for stored in self.unfinished if stored.tier is self._persistent
        ]
        return bool(places) and hosts.main.first(lambda: Status.COMMITTED in map(status, places))

    def clear_the_way(self, resumed: Resumed | None) -> None:
        """Renames what is damaged or unfinished, so that those steps can be saved again."""
        run = self._persistent.run
        if resumed and (later := hosts.main.first(lambda: run.passed_over(resumed.step))):
            warn(f"Resumed from step {resumed.step}, and took {', '.join(later)} for a copy.")
        aside = []
        for stored, _ in self.damaged:
            aside.append(stored.tier.set_aside(stored.copy, names.DAMAGED))
        for stored in self.unfinished:
            was_never_whole = resumed is None or self._is_leftover(stored)
            reason = names.UNFINISHED if was_never_whole else names.DAMAGED
            aside.append(stored.tier.set_aside(stored.copy, reason))
        if aside:
            outcome = (
                f"Resumed from {resumed.restored.path}" if resumed else "Initialised the state"
            )
            note = ""
            if any(f".{names.UNFINISHED}" in name for name in aside):
                note = "\nThe next save deletes what a killed save has left."
            warn(f"{outcome}, and set aside as {', '.join(aside)}:{self.causes()}{note}")

    def _is_leftover(self, stored: StoredStep) -> bool:
        if stored.tier is not self._persistent:
            return True
        run = self._persistent.run
        return hosts.main.first(lambda: leftovers.is_leftover(run, stored.copy.place))

    def causes(self) -> str:
        lines = [line for _, error in self.damaged for line in str(error).splitlines()[:4]]
        return listing(lines + [f"{x.copy.place} was never committed." for x in self.unfinished])
