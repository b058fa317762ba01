"""The manager: resumes a run, and saves it in the background."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Generic, Self

import jax
from jax.sharding import Mesh

from schemagen.core.documents import Notes
from schemagen.core.edits import Edit
from schemagen.core.errors import SchemagenError, StepError, UsageError, warn
from schemagen.core.inventory import Inventory
from schemagen.core.plan import Request
from schemagen.core.resolve import resolve
from schemagen.core.retention import Best, Policy, require_positive
from schemagen.runtime import hosts
from schemagen.runtime.arrays import gc_pause
from schemagen.runtime.arrays.regions import Arena
from schemagen.runtime.hosts import interrupts, memory
from schemagen.runtime.manager.background import Background
from schemagen.runtime.manager.emergency import EmergencyTier
from schemagen.runtime.manager.preemption import Watch
from schemagen.runtime.manager.resume import Resumed, Rollbacks, Search, by_step, roll_back
from schemagen.runtime.manager.schedule import Due, Schedule
from schemagen.runtime.manager.tiers import PersistentTier, Tier
from schemagen.runtime.restore.base import Base
from schemagen.runtime.restore.restore import Restore
from schemagen.runtime.restore.results import Restored, S
from schemagen.runtime.save.drafts import Destination
from schemagen.runtime.save.saver import Saver
from schemagen.runtime.save.write import Save
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.metrics import Metrics, validate
from schemagen.runtime.state.steps import as_choice, as_step
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.pruner import Pruner
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.steps import resolve_step


class Manager(Generic[S]):
    """Resumes a run, and saves it in the background. A generated `open_manager` makes one.

    Use it in a `with` block. On several hosts, each makes the same calls in the same order.

    >>> with job.open_manager("runs/doc", make_state, every=2) as manager:
    ...     restored = manager.restore_or_init()
    ...     for step in range(restored.step, 5):
    ...         _ = train_step(restored.state, step)
    ...         _ = manager.save(restored.state, step=step + 1)
    ...     manager.latest_step()
    4
    """

    def __init__(
        self,
        rules: Rules,
        directory: Directory,
        target: object,
        *,
        mesh: Mesh | None = None,
        every: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | Sequence[Best] | None = None,
        local_directory: Directory | None = None,
        local_every: int = 1,
        compress: bool | None = None,
        commit_file: bool = False,
        host_memory: int | None = None,
    ) -> None:
        def inspect() -> tuple[Schedule, Policy, Run, Target]:
            require_positive(host_memory=1 if host_memory is None else host_memory)
            bests: tuple[Any, ...] = (
                tuple(keep_best) if isinstance(keep_best, list | tuple) else (keep_best,)
            )
            policy = Policy(keep, keep_every, () if keep_best is None else bests)
            schedule = Schedule(every, every_seconds, local_every)
            run, opened = Run(directory, commit_file), Target(target, mesh)
            opened.survey(rules)
            return schedule, policy, run, opened

        self._schedule, policy, run, opened = hosts.main.each(inspect)
        survey = opened.survey(rules)
        main = Destination.of(run, survey.layout, compress)
        self._local: EmergencyTier | None = None
        if local_directory is not None:
            local = hosts.main.each(lambda: EmergencyTier(local_directory, main, opened, rules))
            main = main._replace(layout=local.layout)
            if local.has_writers:
                self._local = local
                next(local.scan(), None)
            else:
                cause = "one host" if jax.process_count() == 1 else "one replica"
                warn(f"With {cause} there is no local tier, so {local.run.place} stays empty.")
        can_restore = functools.partial(_can_restore, rules, survey.inventory)
        self._persistent = PersistentTier(main, Pruner(run, policy, can_restore))
        self._tiers: list[Tier] = [*filter(None, [self._local]), self._persistent]
        budget = memory.default_budget(hosts.main)
        self._host_memory = host_memory or budget
        self._rules = rules
        self._open_target = functools.partial(Target, target, mesh, default_mesh=opened.mesh)
        self._notes = Notes(policy=policy)
        self._resumed_with: dict[str, Any] = {}  # For a rollback.
        self._saver = Saver(rules, survey.inventory)
        self._arena = Arena()  # Only one save is in flight at a time.
        # A trace is worth keeping for the restore to come. A live target may change until then.
        self._unused_target = opened if opened.factory else None
        self._background = Background()
        weakref.finalize(self, self._background.join)
        self._watch: Watch | None = Watch()
        self._schedule.restart_clock()
        self._preempted = False
        self._invalid_metrics: UsageError | None = None

    @property
    def preempted(self) -> bool:
        """True once SIGTERM has come and the step saved in answer is committed."""
        return self._preempted

    def save(
        self,
        state: object,
        *,
        step: int | None = None,
        force: bool = False,
        extras: Extras | None = None,
        metrics: Metrics | None = None,
    ) -> bool:
        """Starts a save if the step is due, after which the state may be changed or donated.

        After SIGTERM any step is due, and the call returns once it is committed.

        Args:
            state: the state to save.
            step: its number. Without it, each call reads the state's Step from the device.
            force: save even if the step is not due.
            extras: JSON values, data iterators and random generators, by name.
            metrics: numbers or scalar arrays by name, for `keep_best` and `Best`.

        Returns:
            Whether a save was started. The step that was last saved or restored is skipped.

        Raises:
            StepError: the step exists already, or lies below the latest.
            MismatchError: the manager's target could not restore this state.
            StorageError: this save, or the one before it, failed.
        """
        watch = self._require_open()
        metrics = self._check_metrics(metrics)
        if self._background.has_failed():
            self.wait()
        preempting = not self._preempted and watch.notice.is_due()
        is_time = self._schedule.tick()
        step = self._check_step(step, state)
        due = self._schedule.due(
            step, is_time=is_time, forced=force or preempting, has_local=bool(self._local)
        )
        if any(due):
            self.wait()
            error, self._invalid_metrics = self._invalid_metrics, None
            if error is not None:
                hosts.main.fail(error)
            self._unused_target = None
            # An interrupt here could leave a step claimed, and never written.
            with interrupts.deferred(), gc_pause.paused():
                self._start_save(state, step, extras, metrics, due)
        elif metrics and (late := self._schedule.late_metrics(step, metrics)):
            warn(f"Step {step} is saved already, without {', '.join(late)}. Evaluate, then save.")
        if preempting:
            self.wait()
            self._preempted = True
        return any(due)

    def _check_metrics(self, metrics: Metrics | None) -> Metrics:
        """Other hosts hear nothing at a step that is not due, so there the error has to wait."""
        try:
            return validate(metrics)
        except UsageError as error:
            if jax.process_count() == 1:
                raise
            self._invalid_metrics = self._invalid_metrics or error
            return {}

    def _check_step(self, step: int | None, state: object) -> int:
        if step is None:
            return hosts.main.each(lambda: self._saver.read_step(state))
        try:
            return as_step(step)
        except UsageError as error:
            hosts.main.fail(error)

    def _start_save(
        self, state: object, step: int, extras: Extras | None, metrics: Metrics, due: Due
    ) -> None:
        notes, local = replace(self._notes, metrics=metrics), self._local
        pending = self._saver.prepare(
            state, step, extras, notes, local.shardings if local else None
        )
        destinations = [self._persistent.destination()] if due.durable else []
        own = [local.destination()] if local and due.local else []
        try:
            save = Save(
                pending, [*destinations, *own], arena=self._arena, host_memory=self._host_memory
            )
        except StepError as error:
            if self._schedule.last is None or self._schedule.last[0] >= step:
                raise
            last = self._schedule.last[0]
            raise StepError(
                f"{error} To go on from step {last}, call `rollback({last})`."
            ) from None

        def job(channel: hosts.Channel) -> None:
            save.finish(channel)
            if local and due.local:
                local.latest = step

        self._background.start(job)
        self._schedule.last, self._schedule.measured = (step, due.durable), (step, {*metrics})
        if due.durable:
            self._schedule.restart_clock()

    def restore(
        self,
        *,
        step: int | Best | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored[S]:
        """Restores one step and never another, and changes nothing on disk.

        Args:
            step: a number or a `Best`. The default is the latest.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for JSON values.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            CheckpointNotFoundError: there is no such step.
            DamageError: a file is missing, or does not match its checksum.
            MismatchError: the step does not fit the target.
            StorageError: the storage is out of reach.
        """
        choice = hosts.main.each(lambda: as_choice(step))
        restore = self._start_restore(only=only, edits=edits, base=base, extras=extras)
        before, restored = self._notes, self._restore_exactly(restore, choice)
        # It may be only to evaluate, so the state that is saved next may still have its history.
        applied = (Counter(before.applied) | Counter(restore.applied)).elements()
        self._notes = replace(
            before, applied=tuple(applied), holder=restore.holder or before.holder
        )
        return restored

    def rollback(
        self,
        step: int | Best,
        *,
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored[S]:
        """Goes back to a step, as after a spike in the loss, so that saving goes on from there.

        Once it is restored, the later steps are renamed to `N.rolled-back`. None is deleted. The
        `edits` are those of the last `restore_or_init`.

        Args:
            step: a number or a `Best`.
            base: the checkpoint that holds the Frozen leaves, unless `restore_or_init` had it.
            extras: iterators and generators to set, and defaults for JSON values.

        Returns:
            That step's state.

        Raises:
            CheckpointNotFoundError: there is no such step. Nothing was moved.
            DamageError: the step is damaged. Nothing was moved.
        """
        choice = hosts.main.each(lambda: step if isinstance(step, Best) else as_step(step))
        options = self._resumed_with | ({} if base is None else {"base": base})
        restore = self._start_restore(**options, extras=extras)
        restored = self._restore_exactly(restore, choice)
        assert self._schedule.last is not None
        with interrupts.deferred():
            roll_back(self._tiers, self._schedule.last[0])
        self._follow_rollbacks(move=False)
        return restored

    def restore_or_init(
        self,
        *,
        step: int | Best | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        init_from: Directory | Base | None = None,
    ) -> Restored[S]:
        """Restores the newest whole step, or initialises the state if there is no checkpoint.

        Newer steps that are damaged or unfinished are then renamed, to be saved again.

        Args:
            step: a number or a `Best`. The default is the latest.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations. They apply
                once: a step that descends from them is not edited again.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for JSON values.
            init_from: another run to take the weights from, while this one has no checkpoint.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            DamageError: there are steps, but none is whole. Nothing was moved.
            MismatchError: the step does not fit the target.
            StorageError: the storage is out of reach.
        """
        choice = hosts.main.each(lambda: as_choice(step))
        options = {"base": base, "start": init_from, "edits_apply_once": True}
        restore = self._start_restore(only=only, edits=edits, extras=extras, **options)
        self._resumed_with = options | {"edits": restore.edits}
        self._follow_rollbacks(move=True)
        number = hosts.main.first(lambda: resolve_step(self._persistent.run, choice))
        while True:
            resumed = (search := Search(restore, self._persistent)).first_whole(
                by_step(self._tiers), number
            )
            if not search.is_overtaken():
                break
        if resumed is not None:
            search.clear_the_way(resumed)
            return self._go_on_from(resumed, restore)
        if number is not None and hosts.main.first(self._latest_step) is not None:
            raise search.not_found(number)
        restored: Restored[S] = search.begin()
        self._schedule.last, self._notes = (
            None,
            replace(self._notes, applied=restore.applied, holder=restore.holder),
        )
        self._schedule.restart_clock()
        return restored

    def wait(self) -> None:
        """Returns once the save in flight is committed.

        Raises:
            StorageError: the save failed. Each failure is raised once.
        """
        try:
            self._background.wait()
        except Exception:
            self._schedule.last = None
            raise

    def latest_step(self) -> int | None:
        """Waits for the save in flight.

        Returns:
            The latest committed step, or None if there is none.

        Raises:
            StorageError: the save failed, or the storage is out of reach.
        """
        self.wait()
        return self._latest_step()

    def close(self) -> None:
        """Waits for the save in flight, and gives SIGTERM back, with any that came too late.

        Raises:
            StorageError: the save failed.
        """
        self._close(is_failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._close(is_failing=kind is not None)

    def _require_open(self) -> Watch:
        if self._watch is None:
            raise UsageError("This manager is closed.")
        return self._watch

    def _start_restore(self, **options: Any) -> Restore:
        self._require_open()
        self.wait()
        self._saver.forget_frozen()
        self._arena.release()
        unused, self._unused_target = self._unused_target, None
        return hosts.main.each(
            lambda: Restore(self._rules, unused or self._open_target(), **options)
        )

    def _close(self, is_failing: bool) -> None:
        answered = True  # A signal that was handed on would end the process before an error shows.
        try:
            self.wait()
            error, self._invalid_metrics = self._invalid_metrics, None
            if error is not None and not is_failing:
                raise error
            answered = is_failing or self._preempted
        finally:
            self._arena.release()
            watch, self._watch = self._watch, None
            if watch is not None:
                self._schedule.close()
                watch.close(answered)

    def _follow_rollbacks(self, *, move: bool) -> None:
        if self._local is not None:
            rollbacks = Rollbacks.of(self._persistent)
            if move:
                rollbacks.follow(self._local)
            self._notes = replace(self._notes, rollbacks=rollbacks.aside)

    def _go_on_from(self, resumed: Resumed, restore: Restore) -> Restored[S]:
        self._schedule.last = (resumed.step, resumed.is_durable)
        self._schedule.restart_clock()
        self._notes = replace(self._notes, applied=restore.applied, holder=restore.holder)
        if restore.only is None and restore.inventory is not None:
            self._persistent.pruner.adopt(restore.inventory)
        return resumed.restored

    def _latest_step(self) -> int | None:
        found = self._persistent.run.latest()
        steps = (found.number if found else None, self._local.latest if self._local else None)
        return max((step for step in steps if step is not None), default=None)

    def _restore_exactly(self, restore: Restore, step: int | Best | None) -> Restored[S]:
        search = Search(restore, self._persistent)
        resumed = search.in_any_tier(self._tiers, step) if self._local else search.in_the_run(step)
        return self._go_on_from(resumed, restore)


def _can_restore(rules: Rules, target: Inventory, stored: Inventory) -> bool:
    try:
        return not resolve(Request(rules.spec, stored, target)).problems
    except SchemagenError:
        return False
