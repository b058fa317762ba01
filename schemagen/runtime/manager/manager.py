"""The manager: resumes a run, and saves it in the background."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Generic, Self

import jax
from jax.sharding import Mesh

from schemagen.core.edits import Edit
from schemagen.core.errors import DamageError, UsageError, listing, warn
from schemagen.runtime import hosts
from schemagen.runtime.manager.background import Background
from schemagen.runtime.manager.emergency import EmergencyTier
from schemagen.runtime.manager.preemption import Watch
from schemagen.runtime.manager.tiers import PersistentTier, Stored
from schemagen.runtime.restore.base import Base, DamagedBaseError
from schemagen.runtime.restore.origins import origin_of
from schemagen.runtime.restore.restore import Restore
from schemagen.runtime.restore.results import Restored, S
from schemagen.runtime.save.saver import Saver
from schemagen.runtime.save.write import Destination, Save
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.steps import as_step
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.run import Directory, Run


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
    ) -> None:
        def inspect() -> tuple[Run, Target]:
            _require_positive(
                every=every, local_every=local_every, keep=1 if keep is None else keep
            )
            run = Run(directory, commit_file)
            run.require_run()
            opened = Target(target, mesh)
            opened.survey(rules)
            return run, opened

        run, opened = hosts.main.each(inspect)
        place = Destination.of(run, opened.survey(rules).layout, compress, keep)
        self._local: EmergencyTier | None = None
        if local_directory is not None:
            local = hosts.main.each(lambda: EmergencyTier(local_directory, place, opened, rules))
            place = place._replace(layout=local.place.layout)
            if local.has_writers:
                self._local = local
            else:
                cause = "one host" if jax.process_count() == 1 else "one replica"
                warn(f"With {cause} there is no local tier, so {local.place.run.path} stays empty.")
        self._tier = PersistentTier(place)
        self._latest_local: int | None = None
        self._local_in_flight: int | None = None
        if self._local is not None:
            self._stock()
        self._rules = rules
        self._open_target = functools.partial(Target, target, mesh, default_mesh=opened.mesh)
        self._every, self._local_every = every, local_every
        self._saver = Saver(rules, opened.survey(rules).inventory)
        # A trace is worth keeping for the restore to come. A live target may change until then.
        self._unused_target = opened if opened.factory else None
        self._background = Background()
        weakref.finalize(self, self._background.join)
        self._watch: Watch | None = Watch(hosts.main.fork().name)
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
        preempting = not self._preempted and watch.is_due()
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
            pending = self._saver.prepare(
                state, step, extras, self._local.shardings if self._local else None
            )
            places = [self._tier.place] * durable
            places += filter(None, [local.destination() if local else None])
            self._background.start(Save(pending, places, detach=True).finish)
            self._last = (step, durable)
            self._local_in_flight = step if local else None
        if preempting:
            self.wait()
            self._preempted = True
        return due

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
        stock = self._stock()
        restored, damaged = self._first_whole(restore, self._copies_of(step, stock))
        if damaged:
            warn(f"Restored {restored.path}, as another copy is damaged:{_causes(damaged)}")
        return restored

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
        stock = self._stock()
        damaged: list[tuple[Stored, str]] = []
        if copies := [stored for stored in stock if stored.committed]:
            tried = copies if step is None else self._copies_of(step, stock)
            restored, damaged = self._first_whole(restore, tried)
        else:
            hosts.main.first(self._tier.place.run.require_never_committed)
            if base is None:  # The function itself, exactly as a run without a manager calls it.
                called = hosts.main.each(restore.target.called)
                restore = Restore(self._rules, called, extras=extras)
            restored, self._last = restore.initialize(), None
        resumed = -1 if self._last is None else self._last[0]
        unfinished = [stored for stored in stock if not stored.committed and stored.step > resumed]
        damaged += [(stored, f"{stored.copy.path} was never committed.") for stored in unfinished]
        if damaged:
            names = [stored.tier.set_aside(stored.copy) for stored, _ in damaged]
            self._stock()
            outcome = f"Resumed from {restored.path}" if copies else "Initialised the state"
            warn(f"{outcome}, and set aside as {', '.join(names)}:{_causes(damaged)}")
        return restored

    def wait(self) -> None:
        """Returns once the save in flight is committed.

        Raises:
            StorageError: the save failed. Each failure is raised once.
        """
        try:
            self._background.wait()
        except Exception:
            self._last = self._local_in_flight = None
            raise
        if self._local_in_flight is not None:
            self._latest_local, self._local_in_flight = self._local_in_flight, None

    def latest_step(self) -> int | None:
        """Waits for the save in flight.

        Returns:
            The latest committed step, or None if there is none.

        Raises:
            StorageError: the save failed, or the storage is out of reach.
        """
        self.wait()
        steps = [*self._tier.place.run.list_steps().committed, self._latest_local]
        return max((step for step in steps if step is not None), default=None)

    def close(self) -> None:
        """Waits for the save in flight, and gives SIGTERM back.

        Raises:
            StorageError: the save failed.
        """
        try:
            self.wait()
        finally:
            watch, self._watch = self._watch, None
            if watch is not None:
                watch.close()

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

    def _stock(self) -> list[Stored]:
        """Newest first, and local before persistent."""
        local = self._local.stock() if self._local else []
        self._latest_local = max((x.step for x in local if x.committed), default=None)
        return sorted(local + self._tier.stock(), key=lambda stored: -stored.step)

    def _copies_of(self, step: int | None, stock: list[Stored]) -> list[Stored]:
        whole, rest = ([x.step for x in stock if x.committed is side] for side in (True, False))
        chosen = self._tier.place.run.choose(whole, rest, None if step is None else as_step(step))
        return [stored for stored in stock if stored.committed and stored.step == chosen]

    def _first_whole(
        self, restore: Restore, copies: list[Stored]
    ) -> tuple[Restored[S], list[tuple[Stored, str]]]:
        damaged, problems = [], list[str]()
        for stored in copies:
            try:
                restored = restore.run(origin_of(stored.copy))
            except DamageError as error:
                if len(copies) == 1 or isinstance(error, DamagedBaseError):
                    raise
                damaged.append((stored, str(error)))
                problems += error.problems
            else:
                persistent = any(x.step == stored.step and x.tier is self._tier for x in copies)
                self._last = (stored.step, persistent)
                return restored, damaged
        raise DamageError(f"No checkpoint is whole; none was moved:{_causes(damaged)}", problems)


def _causes(damaged: list[tuple[Stored, str]]) -> str:
    return listing([line for _, cause in damaged for line in cause.splitlines()[:4]])


def _require_positive(**numbers: object) -> None:
    for name, number in numbers.items():
        if isinstance(number, bool) or not hasattr(number, "__index__") or number.__index__() < 1:
            raise UsageError(f"`{name}` must be an integer from 1 up, not {number!r}.")
