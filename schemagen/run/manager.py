"""The manager, which resumes a run and saves it in the background.

It turns each call into an event for the state machine in `state.py`, and takes the actions that
come back. A due save goes from `Manager._start_save` to a saver in `savers.py`, which writes and
commits it through `checkpoint/save/`.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, NoReturn, Self, TypeVar, overload

from schemagen import hosts
from schemagen.checkpoint.record import new_id
from schemagen.checkpoint.restore.options import Base, RestoreOptions, WeightsReader, as_base
from schemagen.checkpoint.restore.restore import Restore
from schemagen.checkpoint.restore.results import E, Restored, S
from schemagen.checkpoint.save.pending import provenance
from schemagen.checkpoint.save.saver import Saver, SaveRequest
from schemagen.checkpoint.save.staging import Destination
from schemagen.checkpoint.save.unchanged import require_same_values
from schemagen.errors import SchemagenError, UsageError, warn
from schemagen.history import changes, lineage
from schemagen.history.retention import Best, Policy, as_choice, as_step
from schemagen.interpreter import gc_paused, interrupts_deferred
from schemagen.plan.comparison import parse_keys
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, parse
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.run import resume
from schemagen.run import state as machine
from schemagen.run.emergency import EmergencyTier
from schemagen.run.evaluations import Evaluations, with_recorded_modes
from schemagen.run.guards import guarded_read
from schemagen.run.held_state import mutable_attributes
from schemagen.run.options import (
    CommitCallback,
    ManagerOptions,
    ReentrancyGuard,
    Timer,
    check_options,
    policy_of,
    schedule_of,
)
from schemagen.run.preemption import Pacer, SignalWatch, parse_signals, raise_preempted
from schemagen.run.pruner import Pruner
from schemagen.run.requests import Requests
from schemagen.run.savers import Savers
from schemagen.run.search import Read, load_exactly
from schemagen.run.state import Actions, Due, Phase, RunState, SaveEvent
from schemagen.run.tiers import PersistentTier, Tiers
from schemagen.state import settings, statics
from schemagen.state.config_values import read_config, require_same_on_all_hosts
from schemagen.state.extras import require_declared, require_iterators, validate
from schemagen.state.flat import Flat
from schemagen.state.metrics import Metrics
from schemagen.state.survey import Rules
from schemagen.state.target import KeptTarget, Target
from schemagen.storage.files import Directory
from schemagen.storage.run import Run

_Batch = TypeVar("_Batch")
_NO_BATCH = object()


class Manager(Generic[S, E]):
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
        options: ManagerOptions,
        weights: WeightsReader,
    ) -> None:
        def check() -> tuple[Run, Target, Policy, frozenset[int]]:
            check_options(options)
            policy = policy_of(options)
            self._schedule, self._timer = schedule_of(options), Timer(options)
            run = Run(directory, options.get("commit_file", False), rules.spec.step_name)
            opened = Target(target, options.get("mesh"))
            opened.survey(rules)
            return run, opened, policy, parse_signals(options.get("signals"))

        config = hosts.main.each(
            lambda: read_config(options.get("config"), rules.spec, options.get("may_change"))
        )
        require_same_on_all_hosts(config)
        run, opened, policy, signal_numbers = hosts.main.each(check)
        hosts.main.on_host_0(provenance)  # Now, since the checkout may change while the job runs.
        self._rules = rules
        self._weights = weights
        self._policy = with_recorded_modes(policy, run)
        self._inventory = opened.survey(rules).inventory
        self._initial = hosts.main.each(
            lambda: settings.initial_values(opened, self._inventory.leaves)
        )
        self._target = KeptTarget(target, options.get("mesh"), opened)
        self._resumed_with = RestoreOptions(is_resume=True)  # A rollback restores in the same way.

        scored_at = {best.metric: 0 for best in self._policy.keep_best}
        self._state = RunState(position=rules.spec.step_after(0), scored_at=scored_at)
        self._tiers = _open_tiers(run, self._policy, opened, rules, options)
        self._saver = Saver(rules, self._inventory)
        self._job = resume.Job(self._tiers, self._saver, config)
        self._savers = Savers(self._tiers, options.get("host_memory"))
        self._failures: list[BaseException] = []  # Kept until raised, as Ctrl-C may interrupt.
        self._requests = Requests(mutable_attributes(opened.flat))
        self._evaluations = Evaluations(run, self._policy.keep_best)
        self._pacer = Pacer()
        self._guard = ReentrancyGuard()
        self._on_commit = CommitCallback(options.get("on_commit"), self._guard)
        self._loops = 0  # How many `until` loops have begun.
        self._watch: SignalWatch | None = SignalWatch(signal_numbers)  # None once closed.
        self._savers.prepare_memory(self._inventory)
        self._timer.restart()

    @property
    def preempted(self) -> bool:
        """Whether a preemption signal has come and the checkpoint saved for it is committed."""
        return self._state.is_preempted

    @overload
    def until(self, last: int, *, start: int | None = None) -> Iterator[int]: ...
    @overload
    def until(
        self, last: int, batches: Iterable[_Batch], *, start: int | None = None
    ) -> Iterator[tuple[int, _Batch]]: ...
    def until(
        self, last: int, batches: Iterable[Any] | None = None, *, start: int | None = None
    ) -> Iterator[Any]:
        """Counts the steps of the training loop, from wherever the run stands.

        Inside the loop, `save` takes the loop's step, and the last one is always due.

        Args:
            last: how many steps the run trains in all.
            batches: the data. The loop also ends when they do, and draws no extra batch.
            start: how many steps are trained, if the checkpoint's number does not say so. It has
                no effect once the run has passed that step.

        Yields:
            `restored.number + 1` up to `last`, or `(step, batch)` if there are `batches`. After a
            `rollback` it goes on from that step. With `counts_from=0`, they run from 0 to
            `last - 1`.

        Raises:
            Preempted: a signal was answered with a checkpoint, and there are steps left.
            UsageError: the run has checkpoints, and this manager has not resumed from one. Or it
                cannot tell how many steps are trained, and there is no `start`.
        """
        self._require_open()
        spec = self._rules.spec
        last = spec.step_after(as_step(last))
        if not (isinstance(batches, Iterable | None) or hasattr(batches, "__getitem__")):
            raise UsageError(f"`batches` must be iterable, and {batches!r} is not.")
        if self._state.phase is Phase.OPENED and start is None:
            hosts.main.on_host_0(self._require_no_step)
        position = None if start is None else spec.step_after(as_step(start))
        self._state = machine.on_until(self._state, last, position)
        if self._state.is_in_doubt:
            with self._guard.enter("until"):
                self._save_the_last_step()
            step = self._state.position
            trained = step + 1 - spec.counts_from
            raise UsageError(
                f"An earlier `until` yielded step {step} and was left without a call of `save`, so "
                "the manager cannot know whether that step was trained. In place of `zip`, write "
                "`for step, batch in manager.until(last, batches)`. Before a `break`, call `save`. "
                "Or say how many steps are trained, with "
                f"`start={trained - 1}` or `start={trained}`."
            )
        return self._count(last, batches)

    def save(
        self,
        state: object,
        *,
        step: int | None = None,
        force: bool = False,
        extras: E | None = None,
        metrics: Metrics | None = None,
    ) -> bool:
        """Starts a save if the step is due, after which the state may be changed or donated.

        It keeps the loop within two steps or half a second of the device, whichever is longer.
        After a signal of preemption any step is due, and the call returns once it is committed.

        Args:
            state: the state to save.
            step: its number. Inside `until` the default is the loop's. Elsewhere it is the
                state's Step, which each call then reads from the device.
            force: save even if the step is not due.
            extras: plain values, data iterators and random generators, by name. Each is saved with
                every later checkpoint too.
            metrics: numbers or scalar arrays by name, for `keep_best` and `Best`. Those for a
                step that is saved already are added to it.

        Returns:
            Whether a save was started. The step that was last saved or resumed is skipped.

        Raises:
            Preempted: an earlier call has answered a signal, and training is unfinished.
            StepError: the step exists already or lies below the latest, or another job has saved.
                With `force`, a step that exists is refused only if it has other values.
            ConfigError: the manager has not resumed, and its config differs from the run's.
            MismatchError: the manager's target could not restore this state.
            StorageError: this save, or the one before it, failed.
        """
        with self._guard.enter("save"):
            watch = self._require_open()
            metrics = self._evaluations.validate(metrics)
            if self._state.phase is Phase.OPENED:
                self._state = resume.go_on_from_latest(self._state, self._job)
                self._saver.initial = settings.with_recorded(self._initial, self._state.history)
            self._pacer.wait()
            if self._savers.has_failed():
                self._wait()
            step = self._step_of(step, state)
            if self._is_settled_earlier(step, state, metrics, force):
                return False
            refusal = self._add_extras(extras)
            event = self._observe(step, metrics, force or refusal is not None, watch)
            next_state, actions = machine.on_save(self._state, self._schedule, event)
            is_final = actions.answers_signal
            request = SaveRequest(state, step, self._requests.extras, metrics, is_final)
            self._act(request, next_state, actions)
            if refusal is not None:
                self._wait()
                raise refusal
            return actions.due.anywhere

    def restore(
        self,
        *,
        step: int | Best | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: E | None = None,
    ) -> Restored[S, E]:
        """Reads one checkpoint, as for an evaluation, and never falls back to another.

        It changes nothing on disk, and nothing that the manager records or schedules.

        Args:
            step: a number or a `Best`. The default is the latest.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for plain values.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            CheckpointNotFoundError: there is no such checkpoint.
            DamageError: a file is missing, or does not match its checksum.
            MismatchError: the checkpoint does not fit the target.
            StorageError: the storage is out of reach.
        """

        def parse() -> tuple[int | Best | None, RestoreOptions]:
            spec = self._rules.spec
            options = RestoreOptions.parse(spec, only=only, edits=edits, base=base, extras=extras)
            return as_choice(step), options

        # If the target is a live state, this overwrites it, so `on_commit` may not call it.
        with self._guard.enter("restore", only_reads=not self._target.is_a_state):
            choice, options = hosts.main.each(parse)
            restore = self._start_restore(options)
            return load_exactly(restore.run, self._tiers, choice).outcome.restored

    def rollback(
        self,
        step: int | Best,
        *,
        base: Directory | Base | None = None,
        extras: E | None = None,
        accept: Iterable[str] | None = (),
        fresh: Iterable[str] | None = (),
    ) -> Restored[S, E]:
        """Goes back to an earlier checkpoint, as after a loss spike, and continues from there.

        Once it is restored, the later checkpoints are renamed to `N.rolled-back`. None is deleted.
        The `edits` are those of the last `restore_or_init`, and the manager's iterators go back
        too.

        Args:
            step: a number or a `Best`.
            base: the checkpoint that holds the Frozen leaves, unless `restore_or_init` had it.
            extras: iterators and generators to set, and defaults for plain values.
            accept: the keys of the config that may differ from that checkpoint's.
            fresh: the extras that start anew, or are forgotten.

        Returns:
            That checkpoint's state.

        Raises:
            ConfigError: another key of the config differs. Nothing was moved.
            CheckpointNotFoundError: there is no such checkpoint. Nothing was moved.
            DamageError: the checkpoint is damaged. Nothing was moved.
        """

        def parse() -> tuple[int | Best, RestoreOptions, tuple[Path, ...]]:
            given = RestoreOptions.parse(self._rules.spec, extras=extras, fresh=fresh)
            earlier, passed = self._resumed_with, validate(extras)
            options = replace(
                earlier,
                only=None,
                extras={**given.extras, **earlier.extras, **self._requests.iterators, **passed},
                fresh=given.fresh,
                base=as_base(base) or earlier.base,
            )
            require_iterators(self._rules.spec, options.extras)
            choice = step if isinstance(step, Best) else as_step(step)
            return choice, options, parse_keys(accept, "accept")

        with self._guard.enter("rollback"):
            choice, options, accepted = hosts.main.each(parse)
            read = self._guarded(self._start_restore(options), accepted)
            return self._go_on_from(resume.roll_back(self._state, self._job, read, choice), options)

    def restore_or_init(
        self,
        *,
        step: int | Best | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: E | None = None,
        init_from: Directory | Base | None = None,
        fork_from: Directory | Base | None = None,
        accept: Iterable[str] | None = (),
        fresh: Iterable[str] | None = (),
    ) -> Restored[S, E]:
        """Restores the newest whole checkpoint, or initialises the state if there is none.

        Newer checkpoints that are damaged or unfinished are then renamed, so that their steps can
        be saved again.

        Args:
            step: the step that the run must stand at. To go back to an earlier one, use `rollback`.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations. They apply
                once: a checkpoint that descends from them is not edited again.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for plain values. Each is saved
                with every later checkpoint.
            init_from: another run to take the weights from, while this one has no checkpoint.
            fork_from: a checkpoint of another run to go on from, while this one has none.
            accept: the keys of the config, or the paths of settings in the state, that may differ
                at this start. The change is recorded.
            fresh: the extras that start anew at this start, or are forgotten.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            ConfigError: another key of the config differs. Nothing was read or moved.
            DamageError: there are checkpoints, but none is whole. Nothing was moved.
            MismatchError: the checkpoint does not fit the target.
            StepError: `step` lies below the latest.
            StorageError: the storage is out of reach.
        """

        def parse() -> tuple[int | Best | None, RestoreOptions, tuple[Path, ...]]:
            options = RestoreOptions.parse(
                self._rules.spec,
                only=only,
                edits=edits,
                base=base,
                extras=extras,
                init_from=init_from,
                fork_from=fork_from,
                fresh=fresh,
            )
            require_iterators(self._rules.spec, options.extras)
            return as_choice(step), replace(options, is_resume=True), parse_keys(accept, "accept")

        with self._guard.enter("restore_or_init"):
            choice, options, accepted = hosts.main.each(parse)
            restore = self._start_restore(options)
            self._resumed_with = options
            read = self._guarded(restore, accepted)
            with gc_paused():
                resumed = resume.resume(self._state, self._job, restore, read, choice)
            restored = self._go_on_from(resumed, options)
            self._savers.prepare_memory(self._inventory)
            return restored

    def wait(self) -> None:
        """Waits until the save in flight is committed.

        Raises:
            StorageError: the save failed. Each failure is raised once.
        """
        with self._guard.enter("wait", only_reads=True):
            self._wait()
            self._announce()

    def latest_step(self) -> int | None:
        """Waits for the save in flight, and returns the step of the latest checkpoint.

        Returns:
            The latest committed step, or None if there is none.

        Raises:
            StorageError: the save failed, or the storage is out of reach.
        """
        with self._guard.enter("latest_step", only_reads=True):
            self._wait()
            self._announce()
            return self._tiers.latest_step()

    def close(self) -> None:
        """Saves the last step if it was not due, waits, and restores the signal handlers.

        Raises:
            StorageError: the save failed.
        """
        self._close(is_failing=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_success = isinstance(error, SystemExit) and error.code in (0, None)
        is_clean = error is None or is_success or isinstance(error, GeneratorExit)
        self._close(is_failing=not is_clean)

    def _require_open(self) -> SignalWatch:
        if self._watch is None:
            raise UsageError("This manager is closed.")
        return self._watch

    def _require_no_step(self) -> None:
        latest = self._tiers.latest_step()
        if latest is not None:
            raise UsageError(
                f"{self._tiers.run.place} stands at step {latest}, and `until` would count from "
                "1 again. Call `restore_or_init` first, and train the state that it returns."
            )

    def _count(self, last: int, batches: Iterable[Any] | None) -> Iterator[Any]:
        """Runs the loop of `until`. It reads the position each time, as a rollback moves it."""
        self._loops = loop = self._loops + 1
        stream = None
        try:
            while self._state.position < last:
                if self._state.is_preempted:
                    self._exit()
                batch = None
                if batches is not None:
                    stream = iter(batches) if stream is None else stream
                    batch = next(stream, _NO_BATCH)
                if batch is _NO_BATCH:
                    return
                self._state = machine.on_yield(self._state, last)
                yield self._state.position if batches is None else (self._state.position, batch)
                self._state = machine.on_body_end(self._state)
        finally:
            if loop == self._loops:  # An abandoned loop may be collected during a later one.
                self._state = machine.on_loop_end(self._state)

    def _exit(self) -> NoReturn:
        self._state = machine.on_exit(self._state)
        raise_preempted()

    def _add_extras(self, extras: object) -> UsageError | None:
        """Adds the extras of a call of `save`, and returns why the schema refuses one, if it does.

        The first call raises at once. A later one must save the state first.
        """
        spec, refusal = self._rules.spec, None
        for name, value in validate(extras).items():
            try:
                require_declared(spec, {name: value})
                self._requests.add_extras({name: value})
            except UsageError as error:
                refusal = error
        if self._saver.checker.has_passed_once:
            return refusal
        if refusal is not None:
            raise refusal
        require_iterators(spec, self._requests.extras)
        return None

    def _step_of(self, step: int | None, state: object) -> int:
        if step is None and self._state.is_counting:
            return self._state.position
        if step is None:
            return hosts.main.each(lambda: self._saver.read_step(state))
        try:
            return as_step(step)
        except UsageError as error:
            hosts.main.fail(error)

    def _is_settled_earlier(self, step: int, state: object, metrics: Metrics, force: bool) -> bool:
        """Returns whether this call of `save` concerns an earlier checkpoint, and saves nothing.

        Such a call either adds metrics to that checkpoint, or forces a save of the same values.
        """
        run = self._state
        if step < run.position and run.has_passed(step):
            # Only inside `until` is an old step surely a late metric. Elsewhere it may come from a
            # loop that counts from the start again, which the save must refuse.
            is_late = bool(metrics) and run.is_counting
            if hosts.main.on_host_0(lambda: self._evaluations.attach(step, metrics) or is_late):
                return True
        if not force:
            return False
        may_exist = hosts.main.on_host_0(lambda: run.has_passed(step) or step <= run.history.number)
        is_saved = may_exist and self._has_same_values(step, state)
        return is_saved and step != run.last_saved

    def _has_same_values(self, step: int, state: object) -> bool:
        """Returns whether the run has a checkpoint of `step`, and raises if its values differ."""
        self._wait()
        copy = self._tiers.find(step)
        if copy is None:
            return False
        require_same_values(self._rules, state, step, copy)
        return True

    def _observe(self, step: int, metrics: Metrics, force: bool, watch: SignalWatch) -> SaveEvent:
        """Builds the event for a call of `save`. It reads the device only to rank a metric."""
        is_time = self._timer.tick(is_writing=self._savers.persistent.is_writing)
        is_signalled = watch.notice.is_due()
        evaluated = machine.evaluated(self._state, step, metrics)
        if evaluated:  # A step that the run's directory gets anyway need not be ranked.
            due = machine.due_tiers(self._state, self._schedule, step, is_forced=force or is_time)
            evaluated = [] if due.persistent or step == self._state.persistent else evaluated
        is_best = self._evaluations.is_new_best(step, metrics, evaluated)
        return SaveEvent(step, metrics, force or is_best, is_time, is_signalled)

    def _act(self, request: SaveRequest, next_state: RunState, actions: Actions) -> None:
        """Takes the actions of one call of `save`."""
        if actions.holds and not actions.due.anywhere and not self._saver.checker.has_passed_once:
            self._check_first_request(request)
        self._state = next_state
        if actions.adds_metrics:
            self._evaluations.attach(request.step, request.metrics or {})
        if actions.holds:
            self._pacer.mark(self._requests.hold(request).leaves)
        if actions.due.anywhere:
            self._wait(actions.due)
            self._evaluations.raise_refusal()
        try:
            self._announce()  # Before the next save can delete that checkpoint.
        finally:  # An error in `on_commit` must not cost this step.
            if actions.due.anywhere:
                self._start_save(request, actions.due)
            if actions.answers_signal:
                self._wait()
                self._state = machine.on_answered(self._state)
        self._announce()
        if actions.due.anywhere:
            self._raise_what_has_waited()
        if actions.exits:
            self._exit()

    def _check_first_request(self, request: SaveRequest) -> None:
        """Raises now the errors that the first due save would, without waiting for other hosts."""
        try:
            self._saver.checker.check(request.state, request.extras)
            self._tiers.require_room_for(request.step)
        except Exception as error:
            hosts.main.fail(error)

    def _start_save(self, request: SaveRequest, due: Due) -> None:
        """Takes the state's values, and has the savers of the due tiers write them."""
        tiers, step = self._tiers, request.step
        if due.persistent:
            self._requests.held = None
        history = changes.under_policy(self._state.history, self._policy)
        history = replace(history, passed_metrics=history.passed_metrics | self._evaluations.passed)
        # Defer Ctrl-C, which here could leave a checkpoint claimed and never written.
        with interrupts_deferred(), gc_paused():
            run = tiers.run if due.persistent else None
            pending = self._saver.prepare(request, history, run, tiers.shardings)
            if pending.stores_frozen:  # Every later checkpoint needs this one, so it must last.
                due, self._requests.held = Due(persistent=True), None
                self._wait(due)
            ids = lineage.with_next_step(history.lineage, step, new_id(), is_durable=due.persistent)
            if tiers.local is not None:
                tiers.local.require_fit(pending, due.persistent and due.local)
                ids = replace(ids, location=tiers.local.location)
            pending.history = replace(pending.history, lineage=ids)
            self._savers.start(pending, due)
            self._state = machine.on_started(self._state, step, due, replace(history, lineage=ids))
            if due.persistent:
                self._timer.restart()
                self._evaluations.remember(step, pending.notes.metrics)
        self._target.release(self._inventory, request.state)
        if pending.refusal is not None:
            self._wait()
            raise pending.refusal

    def _wait(self, before: Due | None = None) -> None:
        """Waits for saves in flight, and raises their failure.

        Given `before`, it waits only for those that must end before a save to these tiers.
        """
        self._collect(before)
        if not self._failures:
            return
        self._collect(None)  # The error may end the job, so finish every other save first.
        (failure, *others), self._failures = self._failures, []
        for other in others:
            if str(other) != str(failure):
                failure.add_note(f"The save to the other tier failed too. {other}")
        raise failure

    def _collect(self, before: Due | None) -> None:
        """Waits for saves in flight, and records how each ended without raising."""
        for tier, history, error in self._savers.finish(before):
            if history is not None:
                self._state = machine.on_committed(self._state, history)
            if error is not None:
                has_local = self._tiers.local is not None
                self._state = machine.on_failed(self._state, tier, has_local=has_local)
                self._failures.append(error)

    def _announce(self) -> None:
        """Calls `on_commit` if a checkpoint was committed since the last call."""
        self._on_commit.call(self._savers.take_committed())

    def _raise_what_has_waited(self) -> None:
        """Raises on all hosts the errors that one host put off until they next communicate."""
        self._on_commit.raise_on_all_hosts()
        self._evaluations.require_same_steps()

    def _start_restore(self, options: RestoreOptions) -> Restore:
        self._require_open()
        self._wait()
        self._announce()
        self._savers.release_memory()
        options = replace(options, run=self._tiers.run.place)
        return hosts.main.each(
            lambda: Restore(self._rules, self._target.open(), options, self._weights)
        )

    def _guarded(self, restore: Restore, accept: tuple[Path, ...]) -> Read:
        """Returns a reader that refuses any checkpoint that this job may not resume from."""
        if self._state.phase is Phase.OPENED or restore.target.factory is not None:
            leaves = restore.wanted.leaves
            self._initial = hosts.main.each(lambda: settings.initial_values(restore.target, leaves))
        return guarded_read(restore, self._tiers.run, self._job.config, accept, self._initial)

    def _go_on_from(self, resumed: resume.Resumed, options: RestoreOptions) -> Restored[S, E]:
        """Continues from the result of a resume or rollback, and returns the restored state."""
        self._state, restored, initial = resumed
        if initial is None:  # No checkpoint, so the factory ran anew, and its statics may differ.
            own = statics.find(Flat(restored.state))
            initial = self._initial._replace(unsaved={**self._initial.unsaved, **own})
        self._initial = self._saver.initial = initial
        self._requests.go_on_from(restored.extras, options.extras)
        self._evaluations.forget()
        self._timer.restart()
        if self._state.local is not None:  # A checkpoint was read, from either tier.
            # Keep the target's values of the edited leaves, since a rollback may need them.
            edited = set(map(parse, restored.report.initialized + restored.report.migrated))
            self._target.release(self._inventory, restored.state, but=edited)
        return restored

    def _close(self, is_failing: bool) -> None:
        with self._guard.enter("close"):
            # On an error, drop the signal: passing it on would end the process before the report.
            answered = True
            try:
                self._wait()
                self._announce()
                if not is_failing and self._watch is not None:
                    if not self._state.is_preempted:
                        self._save_the_last_step()
                    self._raise_what_has_waited()
                    self._evaluations.raise_refusal()
                    if machine.exits_at_close(self._state):
                        self._exit()
                answered = is_failing or self._state.is_preempted
            finally:
                self._savers.release_memory()
                self._requests.held = None
                watch, self._watch = self._watch, None
                if watch is not None:
                    self._timer.close()
                    self._evaluations.close()
                    watch.close(answered)

    def _save_the_last_step(self) -> None:
        """Saves the last trained step if it was not due, or warns if that is impossible."""
        trained, held, place = self._state.unsaved, self._requests.held, self._tiers.run.place
        self._wait()
        if held is not None:
            with self._requests.take_held(has_gone_on=self._state.position > held.step) as request:
                if request is not None:
                    due = machine.due_tiers(self._state, self._schedule, held.step, is_forced=True)
                    self._start_save(request, due)
            if request is None:
                warn(
                    f"The last step, {held.step}, was not due, and {place} lacks it: its values "
                    "have been donated or may have changed since. Call `save` before a `break`, "
                    "or pass `force=True` at the last step."
                )
        self._state = self._state._replace(unsaved=None)
        self._wait()
        self._announce()
        if trained is not None and (held is None or trained != held.step):
            warn(
                f"The last step, {trained}, was never passed to `save`, so {place} lacks it. "
                "Call `save` at every step."
            )


def _open_tiers(
    run: Run, policy: Policy, target: Target, rules: Rules, options: ManagerOptions
) -> Tiers:
    survey = target.survey(rules)
    destination = Destination(run, survey.layout, bool(options.get("compress")))
    directory, local = options.get("local_directory"), None
    if directory is not None:
        local = hosts.main.each(lambda: EmergencyTier(directory, destination, target, rules))
        destination = destination._replace(layout=local.layout)
        local.look()
    pruner = Pruner(run, policy, functools.partial(_can_restore, rules, survey.inventory))
    return Tiers(PersistentTier(destination, pruner), local)


def _can_restore(rules: Rules, target: Inventory, stored: Inventory) -> bool:
    try:
        return not resolve(Request(rules.spec, stored, target)).problems
    except SchemagenError:
        return False
