"""The manager: resumes a run, and saves it in the background."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, Generic, Self

import jax
from jax.sharding import Mesh

from schemagen.core.edits import Edit
from schemagen.core.errors import DamageError, SchemagenError, UsageError, warn
from schemagen.core.inventory import Inventory
from schemagen.core.plan import Request
from schemagen.core.resolve import resolve
from schemagen.runtime import hosts
from schemagen.runtime.hosts import interrupts
from schemagen.runtime.manager.background import Background
from schemagen.runtime.manager.emergency import EmergencyTier
from schemagen.runtime.manager.keeper import Keeper
from schemagen.runtime.manager.preemption import Watch
from schemagen.runtime.manager.resume import Resumed, Search, by_step
from schemagen.runtime.manager.tiers import PersistentTier, Tier
from schemagen.runtime.restore.base import Base
from schemagen.runtime.restore.origins import Origin, read_step
from schemagen.runtime.restore.restore import Restore
from schemagen.runtime.restore.results import Restored, S
from schemagen.runtime.save.drafts import Destination
from schemagen.runtime.save.saver import Saver
from schemagen.runtime.save.write import Save, default_host_memory
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.steps import as_step
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.listing import Status
from schemagen.runtime.store.names import step_number
from schemagen.runtime.store.run import Run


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
        every: int = 1,
        keep: int | None = None,
        local_directory: Directory | None = None,
        local_every: int = 1,
        compress: bool | None = None,
        commit_file: bool = False,
        host_memory: int | None = None,
    ) -> None:
        def inspect() -> tuple[Run, Target]:
            _require_positive(every=every, local_every=local_every)
            _require_positive(optional=True, keep=keep, host_memory=host_memory)
            run, opened = Run(directory, commit_file), Target(target, mesh)
            opened.survey(rules)
            return run, opened

        run, opened = hosts.main.each(inspect)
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
        self._persistent = PersistentTier(main, Keeper(run, keep, can_restore))
        self._tiers: list[Tier] = [*filter(None, [self._local]), self._persistent]
        self._host_memory = host_memory or default_host_memory()
        self._rules = rules
        self._open_target = functools.partial(Target, target, mesh, default_mesh=opened.mesh)
        self._every, self._local_every = every, local_every
        self._saver = Saver(rules, opened.survey(rules).inventory)
        # A trace is worth keeping for the restore to come. A live target may change until then.
        self._unused_target = opened if opened.factory else None
        self._background = Background()
        weakref.finalize(self, self._background.join)
        self._watch: Watch | None = Watch()
        self._last: tuple[int, bool] | None = None  # A step, and whether its copy is persistent.
        self._preempted = False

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
    ) -> bool:
        """Starts a save if the step is due, after which the state may be changed or donated.

        After SIGTERM any step is due, and the call returns once it is committed.

        Args:
            state: the state to save.
            step: its number. Without it, each call reads the state's Step from the device.
            force: save even if the step is not due.
            extras: JSON values, data iterators and random generators, by name.

        Returns:
            Whether a save was started. The step that was last saved or restored is skipped.

        Raises:
            StepError: the step exists already, or lies below the latest.
            MismatchError: the manager's target could not restore this state.
            StorageError: this save, or the one before it, failed.
        """
        watch = self._require_open()
        if self._background.has_failed():
            self.wait()
        preempting = not self._preempted and watch.rumour.is_due()
        if step is None:
            step = hosts.main.each(lambda: self._saver.read_step(state))
        step = as_step(step)
        durable = force or preempting or step % self._every == 0
        local = self._local if step % self._local_every == 0 else None
        if self._last is not None and step == self._last[0]:
            durable, local = (force or preempting) and not self._last[1], None
        if due := durable or local is not None:
            self.wait()
            self._unused_target = None
            self._start_save(state, step, extras, durable, local)
        if preempting:
            self.wait()
            self._preempted = True
        return due

    def _start_save(
        self,
        state: object,
        step: int,
        extras: Extras | None,
        durable: bool,
        local: EmergencyTier | None,
    ) -> None:
        with interrupts.deferred():  # Else a step could be claimed, and never written.
            shardings = self._local.shardings if self._local else None
            pending = self._saver.prepare(state, step, extras, shardings)
            tiers: list[Tier] = [self._persistent] * durable + ([local] if local else [])
            destinations = [tier.destination() for tier in tiers]
            save = Save(pending, destinations, detach=True, host_memory=self._host_memory)

            def job(channel: hosts.Channel) -> None:
                save.finish(channel)
                if local is not None:
                    local.latest = step

            self._background.start(job)
            self._last = (step, durable)

    def restore(
        self,
        *,
        step: int | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored[S]:
        """Restores one step and never another, and changes nothing on disk.

        Args:
            step: which step. The default is the latest.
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
        restore = self._start_restore(only=only, edits=edits, base=base, extras=extras)
        number = None if step is None else as_step(step)
        if self._local is None:

            def read(origin: Origin) -> Resumed:
                name = origin.copy.place.name if origin.copy else ""
                return Resumed(restore.run(origin), step_number(name) or 0, True)

            return self._go_on_from(read_step(self._persistent.run, number, read), restore)
        steps = (x for x in by_step(self._tiers) if any(c.status is Status.COMMITTED for c in x))
        search = Search(restore, self._persistent)
        resumed = search.first_whole(itertools.islice(steps, 1 if number is None else None), number)
        if resumed is None:
            raise self._not_found(number)
        if search.damaged:
            warn(f"Restored {resumed.restored.path}, as another copy is damaged:{search.causes()}")
        return self._go_on_from(resumed, restore)

    def restore_or_init(
        self,
        *,
        step: int | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored[S]:
        """Restores the newest whole step, or initialises the state if there is no checkpoint.

        Newer steps that are damaged or unfinished are then renamed, to be saved again.

        Args:
            step: which step. The default is the latest.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for JSON values.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            DamageError: there are steps, but none is whole. Nothing was moved.
            MismatchError: the step does not fit the target.
            StorageError: the storage is out of reach.
        """
        restore = self._start_restore(only=only, edits=edits, base=base, extras=extras)
        number = None if step is None else as_step(step)
        search, run = Search(restore, self._persistent), self._persistent.run
        if resumed := search.first_whole(by_step(self._tiers), number):
            search.clear_the_way(resumed)
            return self._go_on_from(resumed, restore)
        if number is not None and hosts.main.first(self._latest_step) is not None:
            raise self._not_found(number)
        unfinished = [x.found for x in search.unfinished if x.tier is self._persistent]
        hosts.main.first(lambda: run.require_empty(unfinished))
        if base is None:  # The function itself, exactly as a run without a manager calls it.
            restore = Restore(self._rules, hosts.main.each(restore.target.called), extras=extras)
        restored, self._last = restore.initialize(), None
        search.clear_the_way(None)
        return restored

    def wait(self) -> None:
        """Returns once the save in flight is committed.

        Raises:
            StorageError: the save failed. Each failure is raised once.
        """
        try:
            self._background.wait()
        except Exception:
            self._last = None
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
        try:
            self.wait()
        except BaseException:
            # A signal that was handed on now would end the process before it told of this.
            self._stop_watching(answered=True)
            raise
        self._stop_watching(answered=self._preempted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> Watch:
        if self._watch is None:
            raise UsageError("This manager is closed.")
        return self._watch

    def _start_restore(self, **options: Any) -> Restore:
        self._require_open()
        self.wait()
        self._saver.forget_frozen()
        unused, self._unused_target = self._unused_target, None
        return hosts.main.each(
            lambda: Restore(self._rules, unused or self._open_target(), **options)
        )

    def _stop_watching(self, answered: bool) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close(answered)

    def _go_on_from(self, resumed: Resumed, restore: Restore) -> Restored[S]:
        self._last = (resumed.step, resumed.is_durable)
        if restore.only is None and restore.inventory is not None:
            self._persistent.keeper.adopt(restore.inventory)
        return resumed.restored

    def _latest_step(self) -> int | None:
        found = self._persistent.run.latest()
        steps = (found.number if found else None, self._local.latest if self._local else None)
        return max((step for step in steps if step is not None), default=None)

    def _not_found(self, step: int | None) -> SchemagenError:
        run = self._persistent.run
        hosts.main.first(lambda: run.find(step))  # It words the cause.
        return DamageError(f"{run.place} changed while it was being read.")


def _can_restore(rules: Rules, target: Inventory, stored: Inventory) -> bool:
    try:
        return not resolve(Request(rules.spec, stored, target)).problems
    except SchemagenError:
        return False


def _require_positive(optional: bool = False, **numbers: Any) -> None:
    for name, number in numbers.items():
        is_integer = hasattr(number, "__index__") and not isinstance(number, bool)
        if not ((is_integer and number.__index__() >= 1) or (optional and number is None)):
            raise UsageError(f"`{name}` must be an integer from 1 up, not {number!r}.")
