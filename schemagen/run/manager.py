"""The manager: resumes a run, and saves it in the background."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, Self

import jax
from jax.sharding import Mesh

from schemagen import hosts
from schemagen.arrays import gc_pause
from schemagen.checkpoint.restore.base import Base, as_base
from schemagen.checkpoint.restore.guard import ConfigGuard, warn_of_unaccepted
from schemagen.checkpoint.restore.options import RestoreOptions
from schemagen.checkpoint.restore.restore import Restore
from schemagen.checkpoint.restore.results import Restored, S
from schemagen.checkpoint.save.drafts import Destination
from schemagen.checkpoint.save.provenance import provenance
from schemagen.checkpoint.save.saver import Offer, Saver
from schemagen.errors import SchemagenError, StepError, UsageError, warn
from schemagen.history import changes as history
from schemagen.history.changes import History
from schemagen.history.configs import parse_keys
from schemagen.history.retention import Best, Policy, require_positive
from schemagen.history.step_numbers import as_choice, as_step
from schemagen.hosts import interrupts
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.run import lineage
from schemagen.run.loop import Loop
from schemagen.run.places import Storage
from schemagen.run.preemption import Watch, parse_signals
from schemagen.run.pruner import Pruner
from schemagen.run.resume import Resumed, restore_exactly, resume_or_start
from schemagen.run.saving import OnCommit, Saving, require_callback
from schemagen.run.schedule import Due, Schedule
from schemagen.state.config_values import agree_on_config, may_change
from schemagen.state.extras import Extras
from schemagen.state.metrics import Metrics, validate
from schemagen.state.survey import Rules
from schemagen.state.target import Target
from schemagen.storage.files import Directory
from schemagen.storage.run import Run


class Manager(Generic[S]):
    """Resumes a run, and saves it in the background. A generated `open_manager` makes one.

    Use it in a `with` block. On several hosts, each makes the same calls in the same order.

    >>> with job.open_manager("runs/doc", make_state, every=2) as manager:
    ...     state = manager.restore_or_init().state
    ...     for step in manager.until(5):
    ...         _ = train_step(state, step)
    ...         _ = manager.save(state)
    ...     manager.latest_step()
    5
    """

    def __init__(
        self,
        rules: Rules,
        directory: Directory,
        target: object,
        *,
        mesh: Mesh | None = None,
        config: object = None,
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
        signals: Iterable[str | int] = (),
        on_commit: OnCommit | None = None,
    ) -> None:
        def check() -> tuple[Run, Target, frozenset[int]]:
            require_callback(on_commit)
            if host_memory is not None:
                require_positive(host_memory=host_memory)
            self._policy = Policy.of(keep, keep_every, keep_best)
            self._schedule = Schedule(every, every_seconds, local_every)
            run, opened = Run(directory, commit_file), Target(target, mesh)
            opened.survey(rules)
            return run, opened, parse_signals(signals)

        self._config = agree_on_config(config, rules.spec)
        self._may_change = may_change(rules.spec)
        run, opened, signal_numbers = hosts.main.each(check)
        hosts.main.first(provenance)  # Now, since the checkout may change while the job runs.
        survey = opened.survey(rules)
        can_restore = functools.partial(_can_restore, rules, survey.inventory)
        pruner = Pruner(run, self._policy, can_restore)
        destination = Destination(run, survey.layout, bool(compress), pruner)
        self._storage = Storage(destination, local_directory, opened, rules)
        saver = Saver(rules, survey.inventory)
        self._saving = Saving(saver, self._storage, host_memory, on_commit)

        self._rules = rules
        self._open_target = functools.partial(Target, target, mesh, default_mesh=opened.mesh)
        # A trace is worth keeping for the restore to come. A live target may change until then.
        self._unused_target = opened if opened.factory else None
        self._history: History | None = None  # None until it has resumed or saved.
        self._resumed_with = RestoreOptions()  # A rollback restores in the same way.

        self._loop = Loop()
        self._invalid_metrics: UsageError | None = None
        self._watch: Watch | None = Watch(signal_numbers)
        self._preempted = False
        self._inventory = survey.inventory
        self._saving.prepare_memory(self._inventory)
        self._schedule.restart_clock()

    @property
    def preempted(self) -> bool:
        """True once a signal of preemption has come, and the step saved in answer is committed."""
        return self._preempted

    def until(self, last: int) -> Iterator[int]:
        """Counts the steps of the training loop, from wherever the run stands.

        Inside the loop, `save` takes the loop's step, and the last one is always due.

        Args:
            last: the number of the run's last step.

        Yields:
            `restored.number + 1` up to `last`. It ends early once a preemption is saved, and
            after a `rollback` it goes on from that step.

        Raises:
            UsageError: the run has steps, and this manager has not resumed from one.
        """
        self._require_open()
        if self._history is None:
            hosts.main.first(self._require_no_step)
        return self._loop.until(as_step(last), lambda: self._preempted)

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

        After a signal of preemption any step is due, and the call returns once it is committed.

        Args:
            state: the state to save.
            step: its number. Inside `until` the default is the loop's. Elsewhere it is the
                state's Step, which each call then reads from the device.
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
        if self._saving.has_failed():
            self.wait()
        preempting = not self._preempted and watch.notice.is_due()
        is_time = self._schedule.tick()
        step = self._check_step(step, state)
        due = self._schedule.due(
            step,
            is_time=is_time,
            forced=force or preempting or self._loop.is_at_end,
            has_local=self._storage.has_local,
        )
        self._loop.record_offer(step, is_saved=due.anywhere or self._schedule.has_passed(step))
        if due.anywhere:
            self._finish_save_before(due)
        elif metrics:
            self._warn_of_late(step, metrics)
        try:
            self._saving.announce()  # Before the next save can delete that step.
        finally:  # An error in `on_commit` must not cost this step.
            if due.anywhere:
                # An interrupt here could leave a step claimed, and never written.
                with interrupts.deferred(), gc_pause.paused():
                    self._start_save(Offer(state, step, extras, metrics), due)
            if preempting:
                self._wait()
                self._preempted = True
        self._saving.announce()
        return due.anywhere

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

        If the manager has neither resumed nor saved yet, the run goes on from that step. Later it
        is only a look, as to evaluate, and changes nothing that the manager records or schedules.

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

        def parse() -> RestoreOptions:
            spec = self._rules.spec
            options = RestoreOptions.parse(spec, only=only, edits=edits, base=base, extras=extras)
            return replace(options, is_resume=self._history is None)

        choice, options = hosts.main.each(lambda: (as_choice(step), parse()))
        restore = self._start_restore(options)
        resumed = restore_exactly(restore, self._storage.persistent, self._storage.tiers, choice)
        if options.is_resume:
            self._go_on_from(resumed, options)
        return resumed.outcome.restored

    def rollback(
        self,
        step: int | Best,
        *,
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        accept: Iterable[str] | None = (),
    ) -> Restored[S]:
        """Goes back to a step, as after a spike in the loss, so that saving goes on from there.

        Once it is restored, the later steps are renamed to `N.rolled-back`. None is deleted. The
        `edits` are those of the last `restore_or_init`.

        Args:
            step: a number or a `Best`.
            base: the checkpoint that holds the Frozen leaves, unless `restore_or_init` had it.
            extras: iterators and generators to set, and defaults for JSON values.
            accept: the keys of the config that may differ from that step's.

        Returns:
            That step's state.

        Raises:
            ConfigError: another key of the config differs. Nothing was moved.
            CheckpointNotFoundError: there is no such step. Nothing was moved.
            DamageError: the step is damaged. Nothing was moved.
        """

        def parse() -> tuple[int | Best, RestoreOptions]:
            choice = step if isinstance(step, Best) else as_step(step)
            given = RestoreOptions.parse(self._rules.spec, extras=extras)
            options = replace(self._resumed_with, only=None, extras=given.extras, is_resume=True)
            chosen_base = as_base(base) or options.base
            return choice, replace(options, base=chosen_base, guard=self._guard(accept))

        choice, options = hosts.main.each(parse)
        restore = self._start_restore(options)
        resumed = restore_exactly(restore, self._storage.persistent, self._storage.tiers, choice)
        assert resumed.step is not None
        with interrupts.deferred():
            self._storage.roll_back(resumed.step.number)
        self._go_on_from(resumed, options)
        return resumed.outcome.restored

    def restore_or_init(
        self,
        *,
        step: int | Best | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        init_from: Directory | Base | None = None,
        accept: Iterable[str] | None = (),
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
            accept: the keys of the config that may differ at this start. The change is recorded.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            ConfigError: another key of the config differs. Nothing was read or moved.
            DamageError: there are steps, but none is whole. Nothing was moved.
            MismatchError: the step does not fit the target.
            StorageError: the storage is out of reach.
        """

        def parse() -> RestoreOptions:
            options = RestoreOptions.parse(
                self._rules.spec,
                only=only,
                edits=edits,
                base=base,
                extras=extras,
                init_from=init_from,
            )
            return replace(
                options, guard=self._guard(accept), edits_apply_once=True, is_resume=True
            )

        choice, options = hosts.main.each(lambda: (as_choice(step), parse()))
        restore = self._start_restore(options)
        self._resumed_with = options
        self._storage.follow_rollbacks()
        resumed = resume_or_start(restore, self._storage.persistent, self._storage.tiers, choice)
        self._go_on_from(resumed, options)
        self._saving.prepare_memory(self._inventory)
        return resumed.outcome.restored

    def wait(self) -> None:
        """Returns once the save in flight is committed.

        Raises:
            StorageError: the save failed. Each failure is raised once.
        """
        self._wait()
        self._saving.announce()

    def latest_step(self) -> int | None:
        """Waits for the save in flight.

        Returns:
            The latest committed step, or None if there is none.

        Raises:
            StorageError: the save failed, or the storage is out of reach.
        """
        self.wait()
        return self._storage.latest_step()

    def close(self) -> None:
        """Waits for the save in flight, and gives the signals back, with any that came too late.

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

    def _require_no_step(self) -> None:
        latest = self._storage.latest_step()
        if latest is not None:
            raise UsageError(
                f"{self._storage.run.place} stands at step {latest}, and `until` would count from "
                "1 again. Call `restore_or_init` first, and train the state that it returns."
            )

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
        if step is None and self._loop.step is not None:
            return self._loop.step
        if step is None:
            return hosts.main.each(lambda: self._saving.saver.read_step(state))
        try:
            return as_step(step)
        except UsageError as error:
            hosts.main.fail(error)

    def _warn_of_late(self, step: int, metrics: Metrics) -> None:
        late = self._schedule.late_metrics(step, metrics)
        if late:
            names = ", ".join(map(repr, late))
            warn(f"Step {step} is saved already, without {names}. Evaluate, then save.")

    def _wait(self, due: Due | None = None) -> None:
        try:
            self._saving.wait(due)
        except Exception:
            self._schedule.last = None
            raise
        finally:
            self._history = self._saving.take_history() or self._history

    def _finish_save_before(self, due: Due) -> None:
        """What fails here fails on one host alone, while the others go on to the next save."""
        self._wait(due)
        refusal, self._invalid_metrics = self._invalid_metrics, None
        if refusal is not None:
            hosts.main.fail(refusal)

    def _start_save(self, offer: Offer, due: Due) -> None:
        self._unused_target = None
        run, spec = self._storage.run, self._rules.spec
        before = self._history or hosts.main.each(lambda: lineage.latest_history(run, spec))
        so_far = history.under_policy(before, self._policy)
        so_far = history.under_config(so_far, self._config, self._may_change)
        warn_of_unaccepted(so_far.accepted[len(before.accepted) :])
        try:
            self._saving.start(offer, so_far, due)
        except StepError as error:
            last = self._schedule.last
            if last is None or last.number >= offer.step:
                raise
            mend = f"To go on from step {last.number}, call `rollback({last.number})`."
            raise StepError(f"{error} {mend}") from None
        self._history = so_far
        self._schedule.record_save(offer.step, due, offer.metrics or ())

    def _guard(self, accept: Iterable[str] | None) -> ConfigGuard:
        return ConfigGuard(self._config, self._may_change + parse_keys(accept))

    def _start_restore(self, options: RestoreOptions) -> Restore:
        self._require_open()
        self.wait()
        self._saving.release_memory()
        unused, self._unused_target = self._unused_target, None
        options = replace(options, run=self._storage.run.place)
        return hosts.main.each(lambda: Restore(self._rules, unused or self._open_target(), options))

    def _go_on_from(self, resumed: Resumed, options: RestoreOptions) -> None:
        outcome, run = resumed.outcome, self._storage.run
        self._saving.go_on_from(resumed.step)
        is_overdue = self._storage.has_missed_a_save(resumed.step)
        self._schedule.go_on_from(resumed.step, is_overdue=is_overdue)
        self._loop.go_on_from(outcome.restored.number)
        so_far = history.after_rollback(outcome.history, self._storage.rolled_back())
        if options.guard is not None:
            so_far = history.under_config(so_far, self._config, self._may_change)
        if resumed.step is None and so_far.base is not None:
            frozen = self._saving.saver.frozen_inventory(outcome.restored.state)
            so_far = history.with_frozen_start(so_far, frozen)
        spec, is_plain_restore = self._rules.spec, options.guard is None
        self._history = hosts.main.each(
            lambda: lineage.go_on_from(run, spec, so_far, may_be_a_look=is_plain_restore)
        )

    def _close(self, is_failing: bool) -> None:
        answered = True  # A signal that was handed on would end the process before an error shows.
        try:
            self.wait()
            error, self._invalid_metrics = self._invalid_metrics, None
            if error is not None and not is_failing:
                raise error
            if not is_failing:
                self._loop.warn_of_unsaved()
            answered = is_failing or self._preempted
        finally:
            self._saving.release_memory()
            watch, self._watch = self._watch, None
            if watch is not None:
                self._schedule.close()
                watch.close(answered)


def _can_restore(rules: Rules, target: Inventory, stored: Inventory) -> bool:
    try:
        return not resolve(Request(rules.spec, stored, target)).problems
    except SchemagenError:
        return False
