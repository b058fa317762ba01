"""Finds the newest whole step among the tiers, and sets aside what lies in its way."""

import itertools
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint.restore.frozen import DamagedBaseError
from schemagen.checkpoint.restore.origins import Origin, read_copy, read_step
from schemagen.checkpoint.restore.restore import Outcome, Restore
from schemagen.checkpoint.restore.settling import Terms
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import DamageError, MismatchError, StepError, listing, log, warn
from schemagen.history.changes import with_secrets_masked
from schemagen.history.configs import Config
from schemagen.history.frozen import without_holder
from schemagen.history.masking import Secrets
from schemagen.history.retention import Best
from schemagen.plan.paths import Path, any_covers, parse, parse_patterns
from schemagen.plan.spec import Spec
from schemagen.run.places import Places
from schemagen.run.schedule import LastStep
from schemagen.run.tiers import PersistentTier, StoredStep, by_step
from schemagen.state.settings import FirstValues
from schemagen.storage import leftovers, names
from schemagen.storage.listing import Status
from schemagen.storage.run import Run, require_proven


class Resumed(NamedTuple):
    outcome: Outcome
    step: LastStep | None  # None after a start without a checkpoint.


class _Damaged(NamedTuple):
    stored: StoredStep
    error: DamageError


Read = Callable[[Origin], Outcome]


def guarded(restore: Restore, config: Config, accept: tuple[Path, ...], first: FirstValues) -> Read:
    """Reads a step only if the run may go on from it."""
    spec = restore.rules.spec

    def read(origin: Origin) -> Outcome:
        stored = with_secrets_masked(origin.manifest.history, Secrets.of(spec))
        accepted = hosts.main.each(
            lambda: config.require_accepted(stored.config, stored.names, accept, origin.name)
        )
        _require_no_drift(origin, spec)
        terms = Terms(first, accept, accepts_config=bool(accepted))
        return restore.run(origin, terms=terms)

    return read


def _require_no_drift(origin: Origin, spec: Spec) -> None:
    allowed = parse_patterns(spec.may_drift)
    drifted = [
        path for path in origin.manifest.notes.drifted if not any_covers(allowed, parse(path))
    ]
    if drifted:
        raise MismatchError(
            f"The copies of these leaves differed between devices, and {origin.name} has only the "
            "first. If that will do, list them in the schema's `Options(may_drift=[...])`. "
            f"Otherwise mend the cause, and roll back to an earlier step:{listing(drifted)}",
            drifted,
        )


def resume_or_start(
    restore: Restore, read: Read, places: Places, step: int | Best | None
) -> tuple[Resumed, "Search"]:
    """It changes nothing on disk. The search knows what lies in the way of the next save."""
    number = hosts.main.first(lambda: resolve_step(places.run, step))
    if number is not None:
        _require_newest(places, number)
    while True:
        search = Search(read, places.persistent)
        resumed = search.first_whole(by_step(places.tiers), number)
        if not search.is_overtaken():
            break
    if resumed is not None and resumed.step is not None:
        hosts.main.first(
            lambda: _require_no_later_name(places.run, resumed.outcome.restored.number)
        )
        return resumed, search
    if number is not None and any(map(_committed, by_step(places.tiers))):
        raise search.not_found(number)
    return Resumed(search.begin(restore), None), search


def _require_no_later_name(run: Run, step: int) -> None:
    later = run.passed_over(step)
    if later:
        raise StepError(
            f"{run.place} holds {', '.join(later)} beside step {step}, and their names do not "
            "tell which the run goes on from. Rename it to its number, or move it away."
        )


def _require_newest(places: Places, step: int) -> None:
    newest = next(filter(None, map(_committed, by_step(places.tiers))), None)
    if newest is not None and newest[0].number > step:
        raise StepError(
            f"{places.run.place} stands at step {newest[0].number}, so nothing could be saved "
            f"after a resume from step {step}. To go back, call `rollback({step})`. To read that "
            "step, call `restore`."
        )


def restore_exactly(read: Read, places: Places, step: int | Best | None) -> Resumed:
    """That step and no other. It changes nothing on disk."""

    def read_durable(origin: Origin) -> Resumed:
        assert origin.copy is not None
        number = names.step_number(origin.copy.place.name) or 0
        return Resumed(read(origin), LastStep(number, is_durable=True))

    if not places.has_local:  # Then a writer may be at work beside it.
        return read_step(places.run, step, read_durable)

    number = hosts.main.first(lambda: resolve_step(places.run, step))
    steps: Iterable[list[StoredStep]] = filter(_committed, by_step(places.tiers))
    if number is None:
        steps = itertools.islice(steps, 1)
    search = Search(read, places.persistent)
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


class Search:
    """One attempt to resume. It changes nothing on disk until `clear_the_way`."""

    def __init__(self, read: Read, persistent: PersistentTier) -> None:
        self._read = read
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
        hosts.main.first(lambda: self._run.find(step))  # Its error says why there is none.
        return DamageError(f"{self._run.place} changed while it was being read.")

    def begin(self, restore: Restore) -> Outcome:
        """After a search that found nothing: a warm start, or one from nothing."""
        began = time.perf_counter()
        unfinished = [stored.found for stored in self._unfinished_in_the_run()]
        hosts.main.first(lambda: self._run.require_empty(unfinished))
        if restore.options.fork_from is not None:
            outcome = restore.fork(restore.options.fork_from, self._read)
        elif restore.options.init_from is not None:
            outcome = restore.warm_start(restore.options.init_from)
        else:
            if restore.options.base is None:  # The function itself, as a plain script calls it.
                called = hosts.main.each(restore.target.called)
                restore = Restore(restore.rules, called, restore.options)
            outcome = restore.initialize()
            size = restore.wanted.saved_bytes
            log("Started", outcome.restored.number, self._run.place, size, began)
        return outcome

    def is_overtaken(self) -> bool:
        """Whether a job that is still alive has since committed a step that looked unfinished."""
        places = [stored.copy.place for stored in self._unfinished_in_the_run()]
        if not places:
            return False
        return hosts.main.first(lambda: Status.COMMITTED in map(self._run.commits.status, places))

    def clear_the_way(self, resumed: Resumed) -> bool:
        """Renames what is damaged or unfinished, so that those steps can be saved again.

        Returns whether there was any.
        """
        aside = []
        for stored, _ in self.damaged:
            aside.append(stored.tier.set_aside(stored.copy, names.DAMAGED))
        note = ""
        for stored in self.unfinished:
            reason = names.DAMAGED
            if resumed.step is None or self._is_leftover(stored):
                reason, note = names.UNFINISHED, "\nLater saves delete what a killed save left."
            aside.append(stored.tier.set_aside(stored.copy, reason))
        if not aside:
            return False
        outcome = "Initialised the state"
        if resumed.step is not None:
            outcome = f"Resumed from {resumed.outcome.restored.path}"
        warn(f"{outcome}, and set aside as {', '.join(aside)}:{self.causes()}{note}")
        return True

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
                outcome = read_copy(stored.copy, self._read)
            except DamagedBaseError:
                raise
            except DamageError as error:
                _release_arrays(error)
                self.damaged.append(_Damaged(stored, error))
                continue
            if not is_durable:
                lasting = without_holder(outcome.history.frozen, stored.copy.place.name)
                outcome = outcome._replace(history=replace(outcome.history, frozen=lasting))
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
