"""Finds and loads a checkpoint among a run's tiers, passing over the copies that are not whole.

A checkpoint may have a *copy* in each tier. To *set aside* a copy is to rename its folder, so that
it no longer counts and its step can be saved again. All hosts make these calls together.
"""

import itertools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

from schemagen import hosts
from schemagen.checkpoint import rollback
from schemagen.checkpoint.restore.frozen_loader import DamagedBaseError
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy, read_step
from schemagen.checkpoint.restore.restore import Outcome, Restore
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import DamageError, MismatchError, StepError, listing, log, warn
from schemagen.history.frozen import without_holder
from schemagen.history.retention import Best
from schemagen.run.state import ResumePoint
from schemagen.run.tiers import PersistentTier, StoredStep, Tiers
from schemagen.storage import claims, leftovers, names
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run, require_proven

Read = Callable[[Origin], Outcome]
_Copies = list[StoredStep]  # Of one checkpoint, in the order in which to try them.


class LoadedCheckpoint(NamedTuple):
    """A state, and the checkpoint that it was read from, if there is one."""

    outcome: Outcome
    checkpoint: ResumePoint | None  # None for a new run, even one that forks or warm-starts.

    @property
    def is_persistent(self) -> bool:
        """Whether the run's directory has the checkpoint."""
        return self.checkpoint is not None and self.checkpoint.is_persistent


class _Damaged(NamedTuple):
    """A copy of a checkpoint that could not be read, with its error."""

    stored: StoredStep
    error: DamageError


def load_newest(
    restore: Restore, read: Read, tiers: Tiers, step: int | Best | None
) -> tuple[LoadedCheckpoint, "Search"]:
    """Loads the newest whole checkpoint, or a new state, and changes nothing on disk.

    It also returns the search, which can then set aside what it has skipped.
    """
    run = tiers.run
    wanted = hosts.main.on_host_0(lambda: resolve_step(run, step))
    while True:
        search = Search(read, tiers.persistent)
        if wanted is not None:
            _require_none_later(run, search.on_the_branch(tiers.by_step()), wanted)
        loaded = search.load_first_whole(search.on_the_branch(tiers.by_step()), wanted)
        if not search.is_outdated():
            break

    if loaded is not None:
        loaded_step = loaded.outcome.restored.number
        hosts.main.on_host_0(lambda: _require_no_later_name(run, loaded_step))
        return loaded, search
    if wanted is not None and any(_committed(copies) for copies in tiers.by_step()):
        _raise_not_found(run, wanted)
    outcome = _start_new_run(restore, read, run, search.unfinished_in_the_run())
    return LoadedCheckpoint(outcome, None), search


def load_exactly(read: Read, tiers: Tiers, step: int | Best | None) -> LoadedCheckpoint:
    """Loads the checkpoint of `step` and no other, and changes nothing on disk."""

    def load_persistent(origin: Origin) -> LoadedCheckpoint:
        assert origin.copy is not None
        outcome = read(origin)
        number = names.step_number(origin.copy.place.name) or 0
        checkpoint = ResumePoint(number, is_persistent=True, metrics=outcome.metrics)
        return LoadedCheckpoint(outcome, checkpoint)

    if tiers.local is None:  # `read_step` copes with a trainer that is saving meanwhile.
        return read_step(tiers.run, step, load_persistent)

    wanted = hosts.main.on_host_0(lambda: resolve_step(tiers.run, step))
    search = Search(read, tiers.persistent)
    candidates: Iterable[_Copies] = filter(_committed, tiers.by_step())
    if wanted is None:  # Only the latest will do.
        candidates = itertools.islice(search.on_the_branch(candidates), 1)
    loaded = search.load_first_whole(candidates, wanted)
    if loaded is None:
        _raise_not_found(tiers.run, wanted)
    if search.damaged:
        path = loaded.outcome.restored.path
        warn(f"Restored {path}, as another copy is damaged:{search.list_skipped()}")
    return loaded


class Search:
    """One attempt to find a whole checkpoint, and the copies that it had to skip.

    Only `set_abandoned_aside` and `set_skipped_aside` change anything on disk.
    """

    def __init__(self, read: Read, persistent: PersistentTier) -> None:
        self._read = read
        self._persistent = persistent
        self._run = persistent.run
        self.damaged: list[_Damaged] = []
        self._unfinished: list[StoredStep] = []
        self._abandoned = hosts.main.on_host_0(
            lambda: rollback.find_abandoned(self._run, self._run.entries())
        )

    def on_the_branch(self, checkpoints: Iterable[_Copies]) -> Iterator[_Copies]:
        """Yields the checkpoints without the copies that a rollback has abandoned."""
        abandoned = {found.place for found in self._abandoned}
        for copies in checkpoints:
            remaining = [stored for stored in copies if stored.copy.place not in abandoned]
            if remaining:
                yield remaining

    def load_first_whole(
        self, checkpoints: Iterable[_Copies], wanted: int | None
    ) -> LoadedCheckpoint | None:
        """Loads the first checkpoint that is whole, or returns None if there is none to try.

        Given `wanted`, it tries only that step. It raises if all that it tried are damaged.
        """
        for copies in checkpoints:
            number = copies[0].number
            if wanted is not None and number < wanted:
                break
            require_proven(stored.found for stored in copies)
            unfinished = [stored for stored in copies if stored.status is Status.UNFINISHED]
            loaded = None
            if wanted is None or number == wanted:
                loaded = self._load_any_copy(_committed(copies))
            if loaded is None:
                self._unfinished += unfinished
                continue
            if not loaded.is_persistent:  # A job may be killed between the two tiers' commits.
                self._unfinished += filter(self._is_in_the_run, unfinished)
            return loaded
        self._require_no_damage()
        return None

    def unfinished_in_the_run(self) -> list[StepFolder]:
        """Returns the unfinished copies that it has skipped in the run's directory."""
        return [stored.found for stored in self._unfinished if self._is_in_the_run(stored)]

    def is_outdated(self) -> bool:
        """Returns whether a live job has since committed a checkpoint that looked unfinished."""
        places = [found.place for found in self.unfinished_in_the_run()]
        if not places:
            return False
        status_of = self._run.commits.status
        return hosts.main.on_host_0(lambda: Status.COMMITTED in map(status_of, places))

    def set_abandoned_aside(self) -> None:
        """Finishes a rollback that was killed, or whose checkpoints a sync tool has put back."""
        new_names = []
        for found in reversed(self._abandoned):
            copy = StoredCopy(found.place)
            new_names.append(self._persistent.set_aside(copy, names.ROLLED_BACK))
        if new_names:
            warn(
                f"A rollback has abandoned some checkpoints of {self._run.place}, so they are now "
                f"{', '.join(new_names)}."
            )

    def set_skipped_aside(self, loaded: LoadedCheckpoint) -> bool:
        """Sets the damaged and the unfinished copies aside, and returns whether there were any."""
        new_names = []
        for stored, _ in self.damaged:
            new_names.append(stored.tier.set_aside(stored.copy, names.DAMAGED))

        self._unfinished = [stored for stored in self._unfinished if not self._inherit(stored)]
        note = ""
        for stored in self._unfinished:
            reason = names.DAMAGED
            if loaded.checkpoint is None or self._is_leftover(stored):
                reason = names.UNFINISHED
                note = "\nLater saves delete what a killed save left."
            new_names.append(stored.tier.set_aside(stored.copy, reason))

        if not new_names:
            return False
        opening = "Initialised the state"
        if loaded.checkpoint is not None:
            opening = f"Resumed from {loaded.outcome.restored.path}"
        warn(f"{opening}, and set aside as {', '.join(new_names)}:{self.list_skipped()}{note}")
        return True

    def list_skipped(self) -> str:
        """Returns a list, for a message, of why each skipped copy was unusable."""
        lines = []
        for damaged in self.damaged:
            lines += str(damaged.error).splitlines()[:4]
        lines += [f"{stored.copy.place} was never committed." for stored in self._unfinished]
        return listing(lines)

    def _load_any_copy(self, copies: _Copies) -> LoadedCheckpoint | None:
        """Loads the first of a checkpoint's copies that is whole, and notes the damaged ones."""
        is_persistent = any(self._is_in_the_run(stored) for stored in copies)
        for stored in copies:
            try:
                outcome = read_copy(stored.copy, self._read)
            except DamagedBaseError:
                raise
            except DamageError as error:
                _release_arrays(error)
                self.damaged.append(_Damaged(stored, error))
                continue
            except MismatchError as error:
                if self.damaged:
                    error.add_note(f"The later checkpoints are damaged:{self.list_skipped()}")
                raise
            if not is_persistent:  # A local checkpoint is soon deleted, so it cannot be a holder.
                frozen = without_holder(outcome.history.frozen, stored.copy.place.name)
                history = replace(outcome.history, frozen=frozen)
                outcome = outcome._replace(history=history)
            checkpoint = ResumePoint(stored.number, is_persistent, outcome.metrics)
            return LoadedCheckpoint(outcome, checkpoint)
        return None

    def _require_no_damage(self) -> None:
        errors = [damaged.error for damaged in self.damaged]
        if not errors:
            return
        if len(errors) == 1:
            raise errors[0]
        problems = [problem for error in errors for problem in error.problems]
        raise DamageError(f"No checkpoint is whole; none was moved:{self.list_skipped()}", problems)

    def _is_in_the_run(self, stored: StoredStep) -> bool:
        """Returns whether a copy lies in the run's directory, and not on a host's own disk."""
        return stored.tier is self._persistent

    def _inherit(self, stored: StoredStep) -> bool:
        """Inherits an unfinished copy if a trainer may still be writing it, and says if it did."""
        if not self._is_in_the_run(stored):
            return False
        return hosts.main.on_host_0(lambda: _inherit_live_claim(stored.copy.place))

    def _is_leftover(self, stored: StoredStep) -> bool:
        if not self._is_in_the_run(stored):
            return True
        return hosts.main.on_host_0(lambda: leftovers.is_leftover(self._run, stored.copy.place))


def _start_new_run(restore: Restore, read: Read, run: Run, unfinished: list[StepFolder]) -> Outcome:
    """Makes the state of a run without a checkpoint: by a fork, a warm start or the factory."""
    began = time.perf_counter()
    hosts.main.on_host_0(lambda: run.require_empty(unfinished))
    options = restore.options
    if options.fork_from is not None:
        return restore.fork(options.fork_from, read)
    if options.init_from is not None:
        return restore.warm_start(options.init_from)
    if options.base is None:  # Call the factory untraced, as a plain script would.
        target = hosts.main.each(restore.target.called)
        restore = Restore(restore.rules, target, options, restore.weights)
    outcome = restore.initialize()
    log("Started", outcome.restored.number, run.place, restore.wanted.saved_bytes, began)
    return outcome


def _inherit_live_claim(place: StoragePath) -> bool:
    """Lets this job's save take over the claim of a live save, and returns whether there is one."""
    claim = claims.read_claim(place)
    # A claim with `moving_to` belongs to a rename that was cut short, and not to a save.
    if claim is None or claim.moving_to or claim.is_dead(place):
        return False
    claims.inherited.add(claim.token)
    return True


def _require_none_later(run: Run, checkpoints: Iterable[_Copies], step: int) -> None:
    """Raises if the newest committed checkpoint lies after `step`."""
    newest = next(filter(_committed, checkpoints), None)
    if newest is not None and newest[0].number > step:
        raise StepError(
            f"{run.place} stands at step {newest[0].number}, so nothing could be saved "
            f"after a resume from step {step}. To go back, call `rollback({step})`. To read that "
            "checkpoint, call `restore`."
        )


def _require_no_later_name(run: Run, step: int) -> None:
    """Raises if the run has a later checkpoint with a prefix, such as `best_900` beside `800`."""
    later = run.later_prefixed_names(step)
    if later:
        raise StepError(
            f"{run.place} holds {', '.join(later)} beside step {step}, and their names do not "
            "tell which the run goes on from. Rename the later checkpoint to its number, or move "
            "it away."
        )


def _raise_not_found(run: Run, step: int | None) -> NoReturn:
    hosts.main.on_host_0(lambda: run.find(step))  # Its error says why there is no such checkpoint.
    raise DamageError(f"{run.place} changed while it was being read.")


def _committed(copies: _Copies) -> _Copies:
    return [stored for stored in copies if stored.status is Status.COMMITTED]


def _release_arrays(error: BaseException | None) -> None:
    """Clears an error's frames, which would keep alive every array that was read before it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
