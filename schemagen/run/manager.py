"""The manager: resumes a run, and saves it in the background."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar, overload

from schemagen import hosts
from schemagen.arrays import gc_pause
from schemagen.checkpoint.restore.base import Base, as_base
from schemagen.checkpoint.restore.options import RestoreOptions
from schemagen.checkpoint.restore.origins import read_copy
from schemagen.checkpoint.restore.restore import Restore
from schemagen.checkpoint.restore.results import Restored, S
from schemagen.checkpoint.save.drafts import Destination
from schemagen.checkpoint.save.provenance import provenance
from schemagen.checkpoint.save.sameness import differing_leaves
from schemagen.checkpoint.save.saver import Offer, Saver
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import SchemagenError, StepError, UsageError, listing, warn
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.history.comparison import parse_keys
from schemagen.history.retention import Best, Policy
from schemagen.history.step_numbers import as_choice, as_step
from schemagen.hosts import interrupts
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, parse
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.run import rollback
from schemagen.run.announcer import Announcer
from schemagen.run.descent import Descent
from schemagen.run.evaluations import Evaluations
from schemagen.run.loop import Loop
from schemagen.run.offers import Offers
from schemagen.run.options import ManagerOptions, check_options
from schemagen.run.places import Places
from schemagen.run.preemption import Watch, parse_signals, raise_preempted
from schemagen.run.pruner import Pruner
from schemagen.run.record import Standing
from schemagen.run.resume import Read, Resumed, guarded, restore_exactly, resume_or_start
from schemagen.run.saving import Saving
from schemagen.run.schedule import Due, Schedule
from schemagen.run.tiers import by_step
from schemagen.run.turns import Turns
from schemagen.state import settings, statics
from schemagen.state.config_values import read_config, require_same_on_all_hosts
from schemagen.state.extras import Extras
from schemagen.state.flat import Flat
from schemagen.state.held import mutable_attributes
from schemagen.state.kept_target import KeptTarget
from schemagen.state.metrics import Metrics
from schemagen.state.survey import Rules
from schemagen.state.target import Target
from schemagen.storage.files import Directory
from schemagen.storage.listing import Status
from schemagen.storage.run import Run

_Batch = TypeVar("_Batch")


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
        self, rules: Rules, directory: Directory, target: object, options: ManagerOptions
    ) -> None:

        def check() -> tuple[Run, Target, frozenset[int]]:
            check_options(options)
            self._policy = Policy.of(
                options.get("keep"), options.get("keep_every"), options.get("keep_best")
            )
            self._schedule = Schedule(options)
            run = Run(directory, options.get("commit_file", False), rules.spec.step_name)
            opened = Target(target, options.get("mesh"))
            opened.survey(rules)
            return run, opened, parse_signals(options.get("signals"))

        self._rules = rules
        config = hosts.main.each(
            lambda: read_config(options.get("config"), rules.spec, options.get("may_change"))
        )
        require_same_on_all_hosts(config)
        run, opened, signal_numbers = hosts.main.each(check)
        self._policy = _with_modes(self._policy, run)
        hosts.main.first(provenance)  # Now, since the checkout may change while the job runs.
        survey = opened.survey(rules)
        self._inventory = survey.inventory
        self._first = hosts.main.each(lambda: settings.first_values(opened, self._inventory.leaves))
        self._target = KeptTarget(target, options.get("mesh"), opened)
        pruner = Pruner(run, self._policy, functools.partial(_can_restore, rules, self._inventory))
        destination = Destination(run, survey.layout, bool(options.get("compress")))
        self._places = Places(destination, pruner, options.get("local_directory"), opened, rules)
        saver = Saver(rules, self._inventory)
        self._saving = Saving(saver, self._places, options.get("host_memory"))
        self._descent = Descent(self._places, saver, rules.spec, config)
        self._turns = Turns()
        self._announcer = Announcer(options.get("on_commit"), self._turns)
        self._history: History | None = None  # None until it has resumed, or was offered a step.
        self._resumed_with = RestoreOptions(is_resume=True)  # A rollback restores in the same way.
        self._loop = Loop()
        self._offers = Offers(mutable_attributes(opened.flat))
        self._evaluations = Evaluations(run, self._policy.keep_best)
        self._watch: Watch | None = Watch(signal_numbers)
        self._preempted = False
        self._has_raised_preempted = False
        self._saving.prepare_memory(self._inventory)
        self._schedule.restart_clock()

    @property
    def preempted(self) -> bool:
        """True once a signal of preemption has come, and the step saved in answer is committed."""
        return self._preempted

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
            last: the number of the run's last step.
            batches: the data. The loop also ends when they do, and it draws none in vain.
            start: how many steps are trained, if the checkpoint's number does not say so. It has
                no effect once the run has passed it.

        Yields:
            `restored.number + 1` up to `last`, or `(step, batch)` if there are `batches`. After a
            `rollback` it goes on from that step.

        Raises:
            Preempted: a signal was answered with a checkpoint, and there are steps left.
            UsageError: the run has steps, and this manager has not resumed from one. Or it cannot
                tell how many steps are trained, and there is no `start`.
        """
        self._require_open()
        last = as_step(last)
        if not (isinstance(batches, Iterable | None) or hasattr(batches, "__getitem__")):
            raise UsageError(f"`batches` must be iterable, and {batches!r} is not.")
        if self._history is None and start is None:
            hosts.main.first(self._require_no_step)
        self._loop.start_at(None if start is None else as_step(start), last)
        if self._loop.is_in_doubt:
            with self._turns.take("until"):
                self._save_the_last_step()
            step = self._loop.position
            raise UsageError(
                f"An earlier `until` yielded step {step} and was left without a call of `save`, so "
                "the manager cannot know whether that step was trained. In place of `zip`, write "
                "`for step, batch in manager.until(last, batches)`. Before a `break`, call `save`. "
                f"Or say how many steps are trained, with `start={step - 1}` or `start={step}`."
            )
        return self._loop.count(last, batches, self._raise_if_preempted)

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
            extras: plain values, data iterators and random generators, by name. Each is saved with
                every later step too.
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
        with self._turns.take("save"):
            watch = self._require_open()
            metrics = self._evaluations.checked(metrics)
            if self._history is None:
                self._history = self._descent.from_latest()
                self._saving.saver.first = settings.with_recorded(self._first, self._history)
            if self._saving.has_failed():
                self._wait()
            step = self._check_step(step, state)
            if self._preempted and not self._schedule.has_passed(step):
                self._raise_if_preempted()
            if self._adds_to_an_earlier_step(step, metrics):
                return False
            if force and self._is_saved_already(step, state):
                force = self._schedule.last is not None and step == self._schedule.last.number
                if not force:
                    return False
            was_preempted = self._preempted
            preempting = not self._preempted and watch.notice.is_due()
            self._offers.take(extras)
            offer = Offer(state, step, self._offers.extras, metrics)
            due = self._due(offer, forced=force or preempting or self._loop.is_at_end)
            if due.anywhere:
                self._wait(due)
                self._raise_a_refusal_of_metrics()
            else:
                self._pass_over(offer)
            is_saved = self._schedule.has_passed(step) and step != self._loop.unsaved
            self._loop.record_offer(step, is_saved=is_saved or due.anywhere)
            try:
                self._announce()  # Before the next save can delete that step.
            finally:  # An error in `on_commit` must not cost this step.
                if due.anywhere:
                    self._start_save(offer, due)
                if preempting:
                    self._wait()
                    self._preempted = True
            self._announce()
            if due.anywhere:
                self._announcer.raise_on_all_hosts()
            if was_preempted and self._is_unfinished:
                self._raise_if_preempted()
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
        """Reads one step and never another, as to evaluate it.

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
            CheckpointNotFoundError: there is no such step.
            DamageError: a file is missing, or does not match its checksum.
            MismatchError: the step does not fit the target.
            StorageError: the storage is out of reach.
        """

        def parse() -> tuple[int | Best | None, RestoreOptions]:
            spec = self._rules.spec
            options = RestoreOptions.parse(spec, only=only, edits=edits, base=base, extras=extras)
            return as_choice(step), options

        # It overwrites a target that is a state, which a save under way may be about to take.
        with self._turns.take("restore", only_reads=not self._target.is_a_state):
            choice, options = hosts.main.each(parse)
            restore = self._start_restore(options)
            return restore_exactly(restore.run, self._places, choice).outcome.restored

    def rollback(
        self,
        step: int | Best,
        *,
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        accept: Iterable[str] | None = (),
        fresh: Iterable[str] | None = (),
    ) -> Restored[S]:
        """Goes back to a step, as after a spike in the loss, so that saving goes on from there.

        Once it is restored, the later steps are renamed to `N.rolled-back`. None is deleted. The
        `edits` are those of the last `restore_or_init`, and the manager's iterators go back too.

        Args:
            step: a number or a `Best`.
            base: the checkpoint that holds the Frozen leaves, unless `restore_or_init` had it.
            extras: iterators and generators to set, and defaults for plain values.
            accept: the keys of the config that may differ from that step's.
            fresh: the extras that start anew, or are forgotten.

        Returns:
            That step's state.

        Raises:
            ConfigError: another key of the config differs. Nothing was moved.
            CheckpointNotFoundError: there is no such step. Nothing was moved.
            DamageError: the step is damaged. Nothing was moved.
        """

        def parse() -> tuple[int | Best, RestoreOptions, tuple[Path, ...]]:
            given = RestoreOptions.parse(self._rules.spec, extras=extras, fresh=fresh)
            earlier = self._resumed_with
            options = replace(
                earlier,
                only=None,
                extras={**earlier.extras, **self._offers.iterators, **given.extras},
                fresh=given.fresh,
                base=as_base(base) or earlier.base,
            )
            choice = step if isinstance(step, Best) else as_step(step)
            return choice, options, parse_keys(accept, "accept")

        with self._turns.take("rollback"):
            choice, options, accepted = hosts.main.each(parse)
            restore, run = self._start_restore(options), self._places.run
            number = hosts.main.first(lambda: resolve_step(run, choice))
            with rollback.announced(run, number or 0, hosts.main):
                read = self._guarded(restore, accepted)
                resumed = restore_exactly(read, self._places, number)
                self._go_on_from(resumed, self._descent.from_rollback(resumed))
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
        fork_from: Directory | Base | None = None,
        accept: Iterable[str] | None = (),
        fresh: Iterable[str] | None = (),
    ) -> Restored[S]:
        """Restores the newest whole step, or initialises the state if there is no checkpoint.

        Newer steps that are damaged or unfinished are then renamed, to be saved again.

        Args:
            step: the step that the run must stand at. To go back to an earlier one, use `rollback`.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations. They apply
                once: a step that descends from them is not edited again.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for plain values. Each is saved
                with every later step.
            init_from: another run to take the weights from, while this one has no checkpoint.
            fork_from: a step of another run to go on from, while this one has no checkpoint.
            accept: the keys of the config, or the paths of settings in the state, that may differ
                at this start. The change is recorded.
            fresh: the extras that start anew at this start, or are forgotten.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            ConfigError: another key of the config differs. Nothing was read or moved.
            DamageError: there are steps, but none is whole. Nothing was moved.
            MismatchError: the step does not fit the target.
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
            return as_choice(step), replace(options, is_resume=True), parse_keys(accept, "accept")

        with self._turns.take("restore_or_init"):
            choice, options, accepted = hosts.main.each(parse)
            restore = self._start_restore(options)
            self._resumed_with = options
            read = self._guarded(restore, accepted)
            with gc_pause.paused():
                resumed, search = resume_or_start(restore, read, self._places, choice)
            self._go_on_from(resumed, self._descent.from_resume(resumed, search))
            self._saving.prepare_memory(self._inventory)
            return resumed.outcome.restored

    def wait(self) -> None:
        """Returns once the save in flight is committed.

        Raises:
            StorageError: the save failed. Each failure is raised once.
        """
        with self._turns.take("wait", only_reads=True):
            self._wait()
            self._announce()

    def latest_step(self) -> int | None:
        """Waits for the save in flight.

        Returns:
            The latest committed step, or None if there is none.

        Raises:
            StorageError: the save failed, or the storage is out of reach.
        """
        with self._turns.take("latest_step", only_reads=True):
            self._wait()
            self._announce()
            return self._places.latest_step()

    def close(self) -> None:
        """Saves the last step if it was not due, waits, and gives the signals back.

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

    @property
    def _is_unfinished(self) -> bool:
        return self._loop.last is None or self._loop.position < self._loop.last

    def _raise_if_preempted(self) -> None:
        if self._preempted:
            self._has_raised_preempted = True
            raise_preempted()

    def _guarded(self, restore: Restore, accept: tuple[Path, ...]) -> Read:
        if self._history is None or restore.target.factory is not None:
            leaves = restore.wanted.leaves
            self._first = hosts.main.each(lambda: settings.first_values(restore.target, leaves))
        return guarded(restore, self._descent.config, accept, self._first)

    def _is_saved_already(self, step: int, state: object) -> bool:
        """Raises if the run has that step with other values."""
        assert self._history is not None
        if step > self._history.number and not self._schedule.has_passed(step):
            return False
        self._wait()
        for copies in by_step(self._places.tiers):
            whole = [stored for stored in copies if stored.status is Status.COMMITTED]
            if copies[0].number < step:
                break
            if copies[0].number == step and whole:
                compare = functools.partial(differing_leaves, self._rules, state)
                differing = read_copy(whole[0].copy, compare)
                if differing:
                    raise StepError(
                        f"Step {step} is saved already, with other values, and a checkpoint is "
                        f"never overwritten. Give this state a later step:{listing(differing)}",
                        differing,
                    )
                return True
        return False

    def _require_open(self) -> Watch:
        if self._watch is None:
            raise UsageError("This manager is closed.")
        return self._watch

    def _require_no_step(self) -> None:
        latest = self._places.latest_step()
        if latest is not None:
            raise UsageError(
                f"{self._places.run.place} stands at step {latest}, and `until` would count from "
                "1 again. Call `restore_or_init` first, and train the state that it returns."
            )

    def _check_step(self, step: int | None, state: object) -> int:
        if step is None and self._loop.step is not None:
            return self._loop.step
        if step is None:
            return hosts.main.each(lambda: self._saving.saver.read_step(state))
        try:
            return as_step(step)
        except UsageError as error:
            hosts.main.fail(error)

    def _due(self, offer: Offer, *, forced: bool) -> Due:
        step, metrics = offer.step, offer.metrics or {}
        is_time = self._schedule.tick(is_writing=self._saving.is_writing)
        due = self._schedule.due(step, is_time=is_time, forced=forced)
        bests = self._evaluations.evaluated(step, metrics)
        if not bests or due.durable:
            return due
        if_best = self._schedule.due(step, forced=True)
        if if_best.durable and self._evaluations.is_best(step, metrics, bests):
            return if_best
        return due

    def _pass_over(self, offer: Offer) -> None:
        """Of a step that is not due. No other host is waited for."""
        if self._schedule.has_passed(offer.step):
            if offer.metrics and hosts.main.service.host == 0:
                self._evaluations.add(offer.step, offer.metrics)
            return
        if not self._saving.saver.is_checked:
            try:
                self._saving.saver.check(offer)
                self._places.require_room_for(offer.step)
            except Exception as error:
                hosts.main.fail(error)
        self._offers.remember(offer)

    def _adds_to_an_earlier_step(self, step: int, metrics: Metrics) -> bool:
        if not metrics or step >= self._loop.position or not self._schedule.has_passed(step):
            return False
        is_added = hosts.main.first(lambda: self._evaluations.add(step, metrics))
        # Outside `until`, it may be a loop that counts from the start again, and must be refused.
        return is_added or self._loop.step is not None

    def _wait(self, due: Due | None = None) -> None:
        try:
            self._saving.wait(due)
        except Exception:
            self._schedule.last = None
            raise
        finally:
            self._history = self._saving.take_history() or self._history

    def _raise_a_refusal_of_metrics(self) -> None:
        """It is one host's alone, while the others go on to the next save."""
        refusal = self._evaluations.take_refusal()
        if refusal is not None:
            hosts.main.fail(refusal)

    def _announce(self) -> None:
        self._announcer.announce(self._saving.take_committed())

    def _start_save(self, offer: Offer, due: Due) -> None:
        assert self._history is not None
        history = changes.under_policy(self._history, self._policy)
        # An interrupt here could leave a step claimed, and never written.
        with interrupts.deferred(), gc_pause.paused():
            started = self._saving.start(offer, history, due)
            self._history = started.history
            self._schedule.record_save(offer.step, started.due)
        if started.due.durable:
            self._offers.forget()
            self._evaluations.record(offer.step, started.metrics)
        else:  # A host's own disk may end with the job.
            self._offers.remember(offer)
            self._loop.unsaved = offer.step
        self._target.release(self._inventory, offer.state)
        if started.refusal is not None:
            self._wait()
            raise started.refusal

    def _start_restore(self, options: RestoreOptions) -> Restore:
        self._require_open()
        self._wait()
        self._announce()
        self._saving.release_memory()
        options = replace(options, run=self._places.run.place)
        return hosts.main.each(lambda: Restore(self._rules, self._target.open(), options))

    def _go_on_from(self, resumed: Resumed, history: History) -> None:
        restored = resumed.outcome.restored
        self._history = history
        # A factory that was called anew may have given other static values, such as the time.
        own = statics.find(Flat(restored.state)) if resumed.outcome.first is None else {}
        self._first = resumed.outcome.first or self._first._replace(
            unsaved={**self._first.unsaved, **own}
        )
        self._saving.saver.first = self._first
        self._saving.go_on_from(resumed.step)
        is_overdue = self._places.has_missed_a_save(resumed.step)
        self._schedule.go_on_from(resumed.step, is_overdue=is_overdue)
        self._loop.go_on_from(restored.number, resumed.outcome.miscount)
        self._offers.go_on_from(restored.extras)
        self._evaluations.go_on_from(
            restored.number, resumed.outcome.metrics if resumed.step else None
        )
        if resumed.step is not None:
            # A rollback may need the initial values of what edits changed.
            edited = restored.report.initialized + restored.report.migrated
            self._target.release(
                self._inventory, restored.state, but={parse(path) for path in edited}
            )

    def _close(self, is_failing: bool) -> None:
        with self._turns.take("close"):
            # A signal that was handed on would end the process before an error shows.
            answered = True
            try:
                self._wait()
                self._announce()
                if not is_failing and self._watch is not None:
                    if not self._preempted:
                        self._save_the_last_step()
                    self._announcer.raise_on_all_hosts()
                    refusal = self._evaluations.take_refusal()
                    if refusal is not None:
                        raise refusal
                    if self._is_unfinished and not self._has_raised_preempted:
                        self._raise_if_preempted()
                answered = is_failing or self._preempted
            finally:
                self._saving.release_memory()
                watch, self._watch = self._watch, None
                if watch is not None:
                    self._schedule.close()
                    watch.close(answered)

    def _save_the_last_step(self) -> None:
        trained, self._loop.unsaved = self._loop.unsaved, None
        held = self._offers.step
        if held is not None:
            with self._offers.as_it_was(has_gone_on=self._loop.position > held) as offer:
                if offer is not None:
                    self._wait()
                    self._start_save(offer, self._schedule.due(held, forced=True))
            if offer is None:
                warn(
                    f"The last step, {held}, was not due, and {self._places.run.place} lacks it: "
                    "its values have been donated or may have changed since. Call `save` before "
                    "a `break`, or pass `force=True` at the last step."
                )
        if trained is not None and trained != held:
            warn(
                f"The last step, {trained}, was never offered to `save`, so "
                f"{self._places.run.place} lacks it. Call `save` at every step."
            )
        self._wait()
        self._announce()


def _with_modes(policy: Policy, run: Run) -> Policy:
    if all(best.mode for best in policy.keep_best):
        return policy
    return hosts.main.first(lambda: policy.with_modes(Standing(run).history().bests))


def _can_restore(rules: Rules, target: Inventory, stored: Inventory) -> bool:
    try:
        return not resolve(Request(rules.spec, stored, target)).problems
    except SchemagenError:
        return False
