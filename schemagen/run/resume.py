"""Finds the checkpoint that a run goes on from, and makes the `RunState` that follows it.

All hosts make these calls together. To *set aside* a checkpoint is to rename its folder, so that it
no longer counts and its step can be saved again.
"""

import itertools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from schemagen import hosts
from schemagen.checkpoint import record, rollback
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.restore.frozen_loader import DamagedBaseError
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy, read_step
from schemagen.checkpoint.restore.restore import Outcome, Restore
from schemagen.checkpoint.restore.results import Restored
from schemagen.checkpoint.restore.settings import ResumeTerms
from schemagen.checkpoint.save.saver import Saver
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import DamageError, MismatchError, StepError, listing, log, warn
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.history.configs import Config
from schemagen.history.frozen import without_holder
from schemagen.history.lineage import with_ids
from schemagen.history.masking import Secrets
from schemagen.history.retention import Best
from schemagen.interpreter import interrupts_deferred
from schemagen.plan.paths import Path, any_covers, parse, parse_patterns
from schemagen.plan.spec import Role, Spec
from schemagen.run.state import ResumePoint, RunState, on_first_save, on_resume
from schemagen.run.tiers import PersistentTier, StoredStep, Tiers
from schemagen.state.settings import InitialValues
from schemagen.storage import claims, leftovers, names
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run, require_proven

Read = Callable[[Origin], Outcome]


@dataclass(frozen=True)
class Job:
    """The parts of a manager that a resume needs."""

    tiers: Tiers
    saver: Saver
    config: Config


class Resumed(NamedTuple):
    """The result of a resume or a rollback."""

    state: RunState
    restored: Restored[Any]
    initial: InitialValues | None  # The initial value of each setting. None without a checkpoint.


class LoadedCheckpoint(NamedTuple):
    """A state, and the checkpoint that it was read from, if there is one."""

    outcome: Outcome
    checkpoint: ResumePoint | None  # None for a new run, even one that forks or warm-starts.


class _Damaged(NamedTuple):
    """A copy of a checkpoint that could not be read, with its error."""

    stored: StoredStep
    error: DamageError


def resume(
    state: RunState, job: Job, restore: Restore, read: Read, step: int | Best | None
) -> Resumed:
    """Goes on from the newest whole checkpoint, or from a new state if there is none."""
    loaded, search = _find_newest(restore, read, job.tiers, step)
    run, stored = job.tiers.run, loaded.outcome.stored
    restored = _history_of(job, loaded.outcome)

    def look() -> tuple[RunHead, History]:
        head = RunHead(run)
        is_persistent = loaded.checkpoint is not None and loaded.checkpoint.is_persistent
        is_latest = is_persistent and head.latest and head.latest.number == stored.number
        return head, head.history(stored if is_latest else None)

    search.set_abandoned_aside()
    # Look before damaged checkpoints are renamed, since one may still hold the retention policy.
    before = hosts.main.only_on_host_0(look)
    _clear_local_disks(job.tiers)
    has_moved = search.clear_the_way(loaded)

    def decide() -> History:
        assert before is not None
        head = RunHead(run) if has_moved else before[0]
        if head.latest is not None and head.latest.number > restored.number:
            # Another job has saved since the read. Write no record, and let the first save decide
            # whether that job was a predecessor, or a second writer that must be refused.
            return replace(restored, lineage=with_ids(restored.lineage, record.new_id()))
        history = record.history_after_resume(restored, before[1], head.latest)
        head.record_resume(history, stored, needs_ids=job.tiers.local is not None)
        return history

    return _go_on(state, job.tiers, loaded, hosts.main.only_on_host_0(decide) or restored)


def roll_back(state: RunState, job: Job, read: Read, step: int | Best) -> Resumed:
    """Goes on from an earlier checkpoint, and sets the later ones aside."""
    tiers = job.tiers
    number = hosts.main.on_host_0(lambda: resolve_step(tiers.run, step))
    with rollback.announced(tiers.run, number or 0, hosts.main):
        loaded = read_exactly(read, tiers, number)
        checkpoint, restored = loaded.checkpoint, _history_of(job, loaded.outcome)
        assert checkpoint is not None
        stored = itertools.chain.from_iterable(tiers.by_step())
        later = rollback.to_set_aside(stored, checkpoint.number)
        is_durable = checkpoint.is_persistent
        with interrupts_deferred():
            history = hosts.main.only_on_host_0(
                lambda: rollback.begin_branch(tiers.run, restored, is_durable=is_durable)
            )
            for each in later:
                each.tier.set_aside(each.copy, names.ROLLED_BACK)
            if tiers.local is not None:
                tiers.local.set_abandoned_aside()
    return _go_on(state, tiers, loaded, history or restored)


def go_on_from_latest(state: RunState, job: Job) -> RunState:
    """Takes over the history of the latest checkpoint, for a manager that has not resumed."""
    run, config = job.tiers.run, job.config

    def read_history() -> History:
        history = record.history_without_resume(run, Secrets.of(job.saver.rules.spec))
        config.require_accepted(history.config, history.names, (), str(run.place))
        if job.tiers.local is not None:
            record.write_record(run, history)
        return changes.under_config(history, config, is_accepted=True)

    _clear_local_disks(job.tiers)
    return on_first_save(state, hosts.main.only_on_host_0(read_history) or History())


def _go_on(state: RunState, tiers: Tiers, loaded: LoadedCheckpoint, history: History) -> Resumed:
    outcome, checkpoint = loaded
    tiers.persistent.resumed = history.lineage
    state = on_resume(state, history, outcome.restored.number, checkpoint)
    is_overdue = _has_missed_a_save(tiers.run, checkpoint)
    state = state._replace(is_overdue=is_overdue, conflicting_count=outcome.conflicting_count)
    return Resumed(state, outcome.restored, outcome.initial)


def _history_of(job: Job, outcome: Outcome) -> History:
    """Returns the history of a restored state under this job's config."""
    history = changes.under_config(outcome.history, job.config, is_accepted=True)
    # Frozen leaves have no checksum yet if they were converted, or read from a base at the start.
    lacks_checksums = history.frozen.base is not None
    if history.parent is not None:
        frozen = history.parent.inventory.with_role(Role.FROZEN)
        lacks_checksums = any(leaf.checksum is None for leaf in frozen)
    if not lacks_checksums:
        return history
    frozen_leaves = job.saver.frozen_inventory(outcome.restored.state)
    return changes.with_frozen_checksums(history, frozen_leaves)


def _clear_local_disks(tiers: Tiers) -> None:
    """Sets aside, with a warning, the local checkpoints that this run must not resume from."""
    moved = tiers.local.set_abandoned_aside() if tiers.local else []
    if moved:
        warn(
            "These steps on the hosts' own disks are another run's, or this run was rolled "
            f"back from them, so they are now {', '.join(moved)}."
        )


def _has_missed_a_save(run: Run, checkpoint: ResumePoint | None) -> bool:
    """Returns whether a killed job left a persistent save unfinished, and warns if so.

    Only a resume from a local checkpoint asks this.
    """
    if checkpoint is None or checkpoint.is_persistent:
        return False
    number = checkpoint.number
    missed = hosts.main.on_host_0(lambda: leftovers.last_cut_short(run, number))
    if missed is not None:
        warn(
            f"The job ended before step {missed} was committed in {run.place}. The run goes "
            f"on from the local checkpoint of step {number}, and saves the next step in "
            "that directory instead."
        )
    return missed is not None


def guarded(job: Job, restore: Restore, accept: tuple[Path, ...], initial: InitialValues) -> Read:
    """Returns a function that reads a checkpoint only if the run may go on from it."""
    spec = restore.rules.spec

    def read(origin: Origin) -> Outcome:
        origin = _with_history(origin)
        stored = changes.with_secrets_masked(origin.manifest.history, Secrets.of(spec))
        accepted = hosts.main.each(
            lambda: job.config.require_accepted(stored.config, stored.names, accept, origin.name)
        )
        _require_no_drift(origin, spec)
        _require_all_extras(origin, restore.options.fresh)
        outcome = restore.run(
            origin, terms=ResumeTerms(initial, accept, accepts_config=bool(accepted))
        )
        _warn_of_divergence(origin, job.tiers.run)
        return outcome

    return read


def _steps_below(folder: StoragePath, step: StoragePath) -> Iterator[StepFolder]:
    """Yields the checkpoints in a folder whose numbers lie below that of `step`, newest first."""
    number = names.step_number(step.name)
    if number is None:
        return
    run, entries = Run(folder.url, step_name=names.format_of(step.name)), folder.list() or {}
    numbers = {name: run.number_of(name) for name in entries}
    lower = [name for name, other in numbers.items() if other is not None and other < number]
    yield from run.scan({name: entries[name] for name in lower})


def _with_history(origin: Origin) -> Origin:
    """Gives another writer's checkpoint the history and the plain extras of our last one.

    Say that schemagen saved step 100, and the user's old Orbax code went on to step 200. A resume
    from 200 then has the config and the lineage of step 100.
    """
    has_id = bool(origin.manifest.history.lineage.step)  # Only schemagen gives a checkpoint one.
    if origin.copy is None or has_id:
        return origin
    place = origin.copy.place
    newest = hosts.main.on_host_0(lambda: record.newest_manifest(_steps_below(place.parent, place)))
    if newest is None:
        return origin
    ours, theirs = newest[1], origin.manifest
    plain = {name: extra for name, extra in ours.extras.items() if extra.kind == "value"}
    history = changes.across_another_writer(ours.history, theirs.history)
    manifest = replace(theirs, history=history, extras={**plain, **theirs.extras})
    return origin._replace(manifest=manifest)


def _require_all_extras(origin: Origin, fresh: frozenset[str]) -> None:
    lacking = [name for name in origin.manifest.notes.lacking_extras if name not in fresh]
    if lacking:
        raise DamageError(
            f"{origin.name} lacks extras that could not be stored: {', '.join(lacking)}. To resume "
            f"from it all the same, pass `fresh={lacking}`.",
            lacking,
        )


def _warn_of_divergence(origin: Origin, run: Run) -> None:
    """Warns if the checkpoint holds NaN, or more infinities than the one before it.

    The warning names the last checkpoint that has neither.
    """
    # The step 0 is a dummy, since `has_diverged` does not depend on it.
    if origin.copy is None or not origin.manifest.facts(0).has_diverged:
        return
    place = origin.copy.place
    folder = run.place if origin.copy.replica else place.parent

    def find_sound() -> int | None:
        for found in _steps_below(folder, place):
            manifest = record.manifest_of(found) if found.is_committed else None
            if manifest is not None and manifest.facts(found.number).is_sound:
                return found.number
        return None

    sound = hosts.main.on_host_0(find_sound)
    advice = "No earlier checkpoint is known to be sound."
    if sound is not None:
        advice = f"The last sound checkpoint is step {sound}; `rollback({sound})` goes back to it."
    warn(f"{origin.name} holds NaN or a new infinity. {advice}")


def _require_no_drift(origin: Origin, spec: Spec) -> None:
    """Raises if a leaf differed between devices when it was saved, unless the schema allows it."""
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


def _find_newest(
    restore: Restore, read: Read, tiers: Tiers, step: int | Best | None
) -> tuple[LoadedCheckpoint, "Search"]:
    """Loads the newest whole checkpoint, or a new state, and changes nothing on disk.

    The search that it also returns knows which damaged or unfinished checkpoints were skipped.
    """
    number = hosts.main.on_host_0(lambda: resolve_step(tiers.run, step))
    while True:
        search = Search(read, tiers.persistent)
        if number is not None:
            _require_newest(tiers.run, search.on_the_branch(tiers.by_step()), number)
        loaded = search.first_whole(search.on_the_branch(tiers.by_step()), number)
        if not search.has_new_commit():
            break
    if loaded is not None:
        found = loaded.outcome.restored.number
        hosts.main.on_host_0(lambda: _require_no_later_name(tiers.run, found))
        return loaded, search
    if number is not None and any(map(_committed, tiers.by_step())):
        raise search.not_found(number)
    return LoadedCheckpoint(search.begin(restore), None), search


def _require_no_later_name(run: Run, step: int) -> None:
    """Raises if the run has a later checkpoint with a prefix, such as `best_900` beside `800`."""
    later = run.later_prefixed_names(step)
    if later:
        raise StepError(
            f"{run.place} holds {', '.join(later)} beside step {step}, and their names do not "
            "tell which the run goes on from. Rename the later checkpoint to its number, or move "
            "it away."
        )


def _require_newest(run: Run, steps: Iterable[list[StoredStep]], step: int) -> None:
    newest = next(filter(None, map(_committed, steps)), None)
    if newest is not None and newest[0].number > step:
        raise StepError(
            f"{run.place} stands at step {newest[0].number}, so nothing could be saved "
            f"after a resume from step {step}. To go back, call `rollback({step})`. To read that "
            "step, call `restore`."
        )


def read_exactly(read: Read, tiers: Tiers, step: int | Best | None) -> LoadedCheckpoint:
    """Reads the checkpoint of `step` and no other, and changes nothing on disk."""

    def read_persistent(origin: Origin) -> LoadedCheckpoint:
        assert origin.copy is not None
        outcome, number = read(origin), names.step_number(origin.copy.place.name) or 0
        return LoadedCheckpoint(outcome, ResumePoint(number, True, outcome.metrics))

    if tiers.local is None:  # `read_step` copes with a trainer that is saving meanwhile.
        return read_step(tiers.run, step, read_persistent)

    number = hosts.main.on_host_0(lambda: resolve_step(tiers.run, step))
    search = Search(read, tiers.persistent)
    steps: Iterable[list[StoredStep]] = filter(_committed, tiers.by_step())
    if number is None:
        steps = itertools.islice(search.on_the_branch(steps), 1)
    loaded = search.first_whole(steps, number)
    if loaded is None:
        raise search.not_found(number)
    if search.damaged:
        path = loaded.outcome.restored.path
        warn(f"Restored {path}, as another copy is damaged:{search.causes()}")
    return loaded


def _committed(copies: Iterable[StoredStep]) -> list[StoredStep]:
    return [stored for stored in copies if stored.status is Status.COMMITTED]


def _release_arrays(error: BaseException | None) -> None:
    """Clears an error's frames, which would keep alive every array that was read before it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Search:
    """One attempt to find a checkpoint to resume from, and the copies that it had to skip.

    Only `set_abandoned_aside` and `clear_the_way` change anything on disk.
    """

    def __init__(self, read: Read, persistent: PersistentTier) -> None:
        self._read = read
        self._persistent = persistent
        self._run = persistent.run
        self.damaged: list[_Damaged] = []
        self.unfinished: list[StoredStep] = []
        self._abandoned = hosts.main.on_host_0(
            lambda: rollback.find_abandoned(self._run, self._run.entries())
        )

    def on_the_branch(self, steps: Iterable[list[StoredStep]]) -> Iterator[list[StoredStep]]:
        """Leaves out the checkpoints that a rollback has abandoned."""
        places = {found.place for found in self._abandoned}
        for copies in steps:
            present = [stored for stored in copies if stored.copy.place not in places]
            if present:
                yield present

    def set_abandoned_aside(self) -> None:
        """Finishes a rollback that was killed, or whose checkpoints a sync tool has put back."""
        aside = []
        for found in reversed(self._abandoned):
            aside.append(self._persistent.set_aside(StoredCopy(found.place), names.ROLLED_BACK))
        if aside:
            warn(
                f"A rollback has abandoned some checkpoints of {self._run.place}, so they are now "
                f"{', '.join(aside)}."
            )

    def first_whole(
        self, steps: Iterable[list[StoredStep]], wanted: int | None
    ) -> LoadedCheckpoint | None:
        """Loads the newest checkpoint that can be read, or returns None if there is none.

        Given `wanted`, it tries only that step. It raises if all that it tried are damaged.
        """
        for copies in steps:
            number = copies[0].number
            if wanted is not None and number < wanted:
                break
            require_proven(stored.found for stored in copies)
            if wanted in (None, number):
                loaded = self._try(_committed(copies))
                if loaded is not None:
                    self._note_unfinished_copy(loaded, copies)
                    return loaded
            self.unfinished += [stored for stored in copies if stored.status is Status.UNFINISHED]
        if len(self.damaged) == 1:
            raise self.damaged[0].error
        if self.damaged:
            problems = itertools.chain(*(damaged.error.problems for damaged in self.damaged))
            raise DamageError(f"No checkpoint is whole; none was moved:{self.causes()}", problems)
        return None

    def not_found(self, step: int | None) -> DamageError:
        """Raises the error that says why `step` is missing, or returns one if it has appeared."""
        hosts.main.on_host_0(lambda: self._run.find(step))  # Its error says why there is none.
        return DamageError(f"{self._run.place} changed while it was being read.")

    def begin(self, restore: Restore) -> Outcome:
        """Makes the state of a run without a checkpoint: by a fork, a warm start or the factory."""
        began = time.perf_counter()
        unfinished = [stored.found for stored in self._unfinished_in_the_run()]
        hosts.main.on_host_0(lambda: self._run.require_empty(unfinished))
        if restore.options.fork_from is not None:
            outcome = restore.fork(restore.options.fork_from, self._read)
        elif restore.options.init_from is not None:
            outcome = restore.warm_start(restore.options.init_from)
        else:
            if restore.options.base is None:  # Call the factory untraced, as a plain script would.
                called = hosts.main.each(restore.target.called)
                restore = Restore(restore.rules, called, restore.options, restore.weights)
            outcome = restore.initialize()
            size = restore.wanted.saved_bytes
            log("Started", outcome.restored.number, self._run.place, size, began)
        return outcome

    def has_new_commit(self) -> bool:
        """Returns whether a live job has since committed a checkpoint that looked unfinished."""
        places = [stored.copy.place for stored in self._unfinished_in_the_run()]
        if not places:
            return False
        return hosts.main.on_host_0(
            lambda: Status.COMMITTED in map(self._run.commits.status, places)
        )

    def clear_the_way(self, loaded: LoadedCheckpoint) -> bool:
        """Renames what is damaged or unfinished, so that those steps can be saved again.

        Returns whether there was any.
        """
        aside = []
        for stored, _ in self.damaged:
            aside.append(stored.tier.set_aside(stored.copy, names.DAMAGED))
        note = ""
        self.unfinished = [stored for stored in self.unfinished if not self._may_be_live(stored)]
        for stored in self.unfinished:
            reason = names.DAMAGED
            if loaded.checkpoint is None or self._is_leftover(stored):
                reason, note = names.UNFINISHED, "\nLater saves delete what a killed save left."
            aside.append(stored.tier.set_aside(stored.copy, reason))
        if not aside:
            return False
        outcome = "Initialised the state"
        if loaded.checkpoint is not None:
            outcome = f"Resumed from {loaded.outcome.restored.path}"
        warn(f"{outcome}, and set aside as {', '.join(aside)}:{self.causes()}{note}")
        return True

    def causes(self) -> str:
        """Returns a list, for a message, of why each skipped copy was unusable."""
        lines = []
        for damaged in self.damaged:
            lines += str(damaged.error).splitlines()[:4]
        lines += [f"{stored.copy.place} was never committed." for stored in self.unfinished]
        return listing(lines)

    def _try(self, copies: list[StoredStep]) -> LoadedCheckpoint | None:
        """Loads the first of a checkpoint's copies that is whole, and notes the damaged ones."""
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
            if not is_durable:  # A local checkpoint is soon deleted, so it cannot be a holder.
                lasting = without_holder(outcome.history.frozen, stored.copy.place.name)
                outcome = outcome._replace(history=replace(outcome.history, frozen=lasting))
            return LoadedCheckpoint(
                outcome, ResumePoint(stored.number, is_durable, outcome.metrics)
            )
        return None

    def _note_unfinished_copy(self, loaded: LoadedCheckpoint, copies: list[StoredStep]) -> None:
        """Notes the unfinished persistent copy of a checkpoint that was loaded from local disks.

        A job leaves one if it is killed between the local commit and the persistent one.
        """
        if loaded.checkpoint is None or loaded.checkpoint.is_persistent:
            return
        for stored in copies:
            if stored.tier is self._persistent and stored.status is Status.UNFINISHED:
                self.unfinished.append(stored)

    def _unfinished_in_the_run(self) -> list[StoredStep]:
        return [stored for stored in self.unfinished if stored.tier is self._persistent]

    def _may_be_live(self, stored: StoredStep) -> bool:
        """Returns whether a trainer may still be writing this copy.

        Such a copy stays. Its claim is noted as inherited, so that this job's save can take it
        over.
        """

        def inherit() -> bool:
            claim = claims.read_claim(stored.copy.place)
            # A claim with `moving_to` belongs to a rename that was cut short, and not to a save.
            if claim is None or claim.moving_to or claim.is_dead(stored.copy.place):
                return False
            claims.inherited.add(claim.token)
            return True

        return stored.tier is self._persistent and hosts.main.on_host_0(inherit)

    def _is_leftover(self, stored: StoredStep) -> bool:
        if stored.tier is not self._persistent:
            return True
        return hosts.main.on_host_0(lambda: leftovers.is_leftover(self._run, stored.copy.place))
