"""Finds the newest whole step among the tiers, and sets aside what lies in its way."""

import itertools
import time
import traceback
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint.restore.frozen import DamagedBaseError
from schemagen.checkpoint.restore.origins import Origin, read_copy, read_step
from schemagen.checkpoint.restore.restore import Outcome, Restore
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import DamageError, MismatchError, listing, log, warn
from schemagen.history.retention import Best
from schemagen.run.schedule import LastStep
from schemagen.run.tiers import PersistentTier, StoredStep, Tier, by_step
from schemagen.storage import leftovers, names
from schemagen.storage.listing import Status
from schemagen.storage.run import require_proven


class Resumed(NamedTuple):
    outcome: Outcome
    step: LastStep | None  # None after a start without a checkpoint.


class _Damaged(NamedTuple):
    stored: StoredStep
    error: DamageError


def resume_or_start(
    restore: Restore, persistent: PersistentTier, tiers: Sequence[Tier], step: int | Best | None
) -> Resumed:
    number = hosts.main.first(lambda: resolve_step(persistent.run, step))
    while True:
        search = _Search(restore, persistent)
        resumed = search.first_whole(by_step(tiers), number)
        if not search.is_overtaken():
            break
    if resumed is not None:
        search.clear_the_way(resumed)
        return resumed
    if number is not None and any(map(_committed, by_step(tiers))):
        raise search.not_found(number)
    return Resumed(search.begin(), None)


def restore_exactly(
    restore: Restore, persistent: PersistentTier, tiers: Sequence[Tier], step: int | Best | None
) -> Resumed:
    """That step and no other. It changes nothing on disk."""

    def read(origin: Origin) -> Resumed:
        assert origin.copy is not None
        number = names.step_number(origin.copy.place.name) or 0
        return Resumed(restore.run(origin), LastStep(number, is_durable=True))

    if len(tiers) == 1:  # Then a writer may be at work beside it.
        return read_step(persistent.run, step, read)
    number = hosts.main.first(lambda: resolve_step(persistent.run, step))
    steps: Iterable[list[StoredStep]] = filter(_committed, by_step(tiers))
    if number is None:
        steps = itertools.islice(steps, 1)
    search = _Search(restore, persistent)
    resumed = search.first_whole(steps, number)
    if resumed is None:
        raise search.not_found(number)
    if search.damaged:
        path = resumed.outcome.restored.path
        warn(f"Restored {path}, as another copy is damaged:{search.causes()}")
    return resumed


def _committed(copies: Iterable[StoredStep]) -> list[StoredStep]:
    return [stored for stored in copies if stored.status is Status.COMMITTED]


def _release_arrays(error: BaseException | None) -> None:
    """An error keeps its frames alive, and with them all that was read before it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class _Search:
    """One attempt to resume. It changes nothing on disk until `clear_the_way`."""

    def __init__(self, restore: Restore, persistent: PersistentTier) -> None:
        self._restore = restore
        self._persistent = persistent
        self._run = persistent.run
        self.damaged: list[_Damaged] = []
        self.unfinished: list[StoredStep] = []

    def first_whole(self, steps: Iterable[list[StoredStep]], wanted: int | None) -> Resumed | None:
        """None if there is no such step. Given `wanted`, no other one is tried."""
        for copies in steps:
            number = copies[0].number
            if wanted is not None and number < wanted:
                break
            require_proven(stored.found for stored in copies)
            if wanted in (None, number):
                resumed = self._try(_committed(copies))
                if resumed is not None:
                    self._note_overtaken_copy(resumed, copies)
                    return resumed
            self.unfinished += [stored for stored in copies if stored.status is Status.UNFINISHED]
        if len(self.damaged) == 1:
            raise self.damaged[0].error
        if self.damaged:
            problems = itertools.chain(*(damaged.error.problems for damaged in self.damaged))
            raise DamageError(f"No checkpoint is whole; none was moved:{self.causes()}", problems)
        return None

    def not_found(self, step: int | None) -> DamageError:
        hosts.main.first(lambda: self._run.find(step))  # It words the cause.
        return DamageError(f"{self._run.place} changed while it was being read.")

    def begin(self) -> Outcome:
        """After a search that found nothing: a warm start, or one from nothing."""
        began, restore = time.perf_counter(), self._restore
        unfinished = [stored.found for stored in self._unfinished_in_the_run()]
        hosts.main.first(lambda: self._run.require_empty(unfinished))
        if restore.options.init_from is not None:
            outcome = restore.warm_start(restore.options.init_from)
        else:
            if restore.options.base is None:  # The function itself, as a plain script calls it.
                called = hosts.main.each(restore.target.called)
                restore = Restore(restore.rules, called, restore.options)
            outcome = restore.initialize()
            size = restore.wanted.saved_bytes
            log("Started", outcome.restored.number, self._run.place, size, began)
        self.clear_the_way(None)
        return outcome

    def is_overtaken(self) -> bool:
        """Whether a job that is still alive has since committed a step that looked unfinished."""
        places = [stored.copy.place for stored in self._unfinished_in_the_run()]
        if not places:
            return False
        return hosts.main.first(lambda: Status.COMMITTED in map(self._run.commits.status, places))

    def clear_the_way(self, resumed: Resumed | None) -> None:
        """Renames what is damaged or unfinished, so that those steps can be saved again."""
        if resumed is not None and resumed.step is not None:
            self._warn_of_copies(resumed.step.number)
        aside = []
        for stored, _ in self.damaged:
            aside.append(stored.tier.set_aside(stored.copy, names.DAMAGED))
        note = ""
        for stored in self.unfinished:
            reason = names.DAMAGED
            if resumed is None or self._is_leftover(stored):
                reason, note = names.UNFINISHED, "\nLater saves delete what a killed save left."
            aside.append(stored.tier.set_aside(stored.copy, reason))
        if not aside:
            return
        outcome = "Initialised the state"
        if resumed is not None:
            outcome = f"Resumed from {resumed.outcome.restored.path}"
        warn(f"{outcome}, and set aside as {', '.join(aside)}:{self.causes()}{note}")

    def causes(self) -> str:
        lines = []
        for damaged in self.damaged:
            lines += str(damaged.error).splitlines()[:4]
        lines += [f"{stored.copy.place} was never committed." for stored in self.unfinished]
        return listing(lines)

    def _try(self, copies: list[StoredStep]) -> Resumed | None:
        is_durable = any(stored.tier is self._persistent for stored in copies)
        for stored in copies:
            try:
                outcome = read_copy(stored.copy, self._restore.run)
            except DamagedBaseError:
                raise
            except DamageError as error:
                _release_arrays(error)
                self.damaged.append(_Damaged(stored, error))
                continue
            is_holder = stored.number in outcome.history.needed_steps
            if is_holder and not is_durable and self._restore.options.is_resume:
                raise MismatchError(
                    f"Step {stored.number} lies only on the hosts' own disks, so it cannot hold "
                    "the values of leaves that are Frozen from now on. Resume once under the old "
                    "schema, and save that step with `force=True`."
                )
            return Resumed(outcome, LastStep(stored.number, is_durable))
        return None

    def _note_overtaken_copy(self, resumed: Resumed, copies: list[StoredStep]) -> None:
        """A job may be killed between a step's local commit and its persistent one."""
        if resumed.step is None or resumed.step.is_durable:
            return
        for stored in copies:
            if stored.tier is self._persistent and stored.status is Status.UNFINISHED:
                self.unfinished.append(stored)

    def _unfinished_in_the_run(self) -> list[StoredStep]:
        return [stored for stored in self.unfinished if stored.tier is self._persistent]

    def _is_leftover(self, stored: StoredStep) -> bool:
        if stored.tier is not self._persistent:
            return True
        return hosts.main.first(lambda: leftovers.is_leftover(self._run, stored.copy.place))

    def _warn_of_copies(self, step: int) -> None:
        later = hosts.main.first(lambda: self._run.passed_over(step))
        if later:
            warn(f"Resumed from step {step}, and took {', '.join(later)} for a copy.")
