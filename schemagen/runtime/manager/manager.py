"""The manager: resumes a run, and saves it in the background."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Self

from jax.sharding import Mesh

from schemagen.core.edits import Edit
from schemagen.core.errors import DamageError, UsageError, listing, warn
from schemagen.runtime import hosts
from schemagen.runtime.manager.background import Background
from schemagen.runtime.manager.preemption import Watch
from schemagen.runtime.manager.tiers import Due, PersistentTier
from schemagen.runtime.restore.restore import Base, Copy, DamagedBaseError, Restore
from schemagen.runtime.restore.results import Restored
from schemagen.runtime.save.saver import Saver, as_step
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.directory import Directory, Run


class Manager:
    """What `open_manager` returns. On several hosts, each makes the same calls in one order."""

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
        self._tier = PersistentTier(run, rules.spec.layout, keep, compress)
        if local_directory is not None:
            # Slow to import, and few runs need it.
            from schemagen.runtime.manager.emergency import with_local_tier

            self._tier = with_local_tier(self._tier, local_directory, opened, rules)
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
        """Starts a save if the step is due, and returns whether it did.

        The state may be changed or donated as soon as this returns. After SIGTERM any step is
        due, and the call returns once it is committed.
        """
        watch = self._require_open()
        if self._background.has_failed():
            self.wait()
        preempting = not self._preempted and watch.is_due()
        if step is None:
            step = hosts.main.each(lambda: self._saver.read_step(state))
        step = as_step(step)
        due = Due(
            force or preempting or step % self._every == 0,
            self._tier.has_local and step % self._local_every == 0,
        )
        if self._last is not None and step == self._last[0]:
            due = Due((force or preempting) and not self._last[1])
        if any(due):
            self.wait()
            self._unused_target = None
            pending = self._saver.prepare(
                state, step, extras, self._tier.shardings, background=True
            )
            self._background.start(self._tier.begin(pending, due, extras))
            self._last = (step, due.persistent)
        if preempting:
            self.wait()
            self._preempted = True
        return any(due)

    def restore(
        self,
        *,
        step: int | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored:
        """Restores `step`, by default the latest. Never another one; changes nothing on disk."""
        restore = self._start_restore(only=only, edits=edits, base=base, extras=extras)
        copies, unfinished = self._tier.stock()
        chosen = self._tier.run.choose(copies, unfinished, None if step is None else as_step(step))
        restored, damaged = self._first_whole(restore, [(chosen, copy) for copy in copies[chosen]])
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
    ) -> Restored:
        """Restores the newest whole step, or initialises the state if there is no checkpoint.

        Newer steps that are damaged or unfinished are then renamed, to be saved again.
        """
        restore = self._start_restore(only=only, edits=edits, base=base, extras=extras)
        copies, unfinished = self._tier.stock()
        damaged: list[tuple[Copy, str]] = []
        if copies:
            steps = sorted(copies, reverse=True)
            if step is not None:
                steps = [self._tier.run.choose(copies, unfinished, as_step(step))]
            restored, damaged = self._first_whole(
                restore, [(n, c) for n in steps for c in copies[n]]
            )
        else:
            hosts.main.first(self._tier.run.require_never_committed)
            if base is None:  # The function itself, exactly as a run without a manager calls it.
                called = hosts.main.each(restore.target.called)
                restore = Restore(self._rules, called, extras=extras)
            restored, self._last = restore.initialize(), None
        resumed = -1 if self._last is None else self._last[0]
        for later in sorted(n for n in unfinished if n > resumed):
            damaged += [(copy, f"{copy.path} was never committed.") for copy in unfinished[later]]
        if damaged:
            names = [self._tier.set_aside(copy) for copy, _ in damaged]
            outcome = f"Resumed from {restored.path}" if copies else "Initialised the state"
            warn(f"{outcome}, and set aside as {', '.join(names)}:{_causes(damaged)}")
        return restored

    def wait(self) -> None:
        """Returns once the save in flight is committed; raises if it failed."""
        try:
            self._background.wait()
        except Exception:
            self._last = None
            raise

    def latest_step(self) -> int | None:
        """The latest committed step, once the save in flight has ended."""
        self.wait()
        return self._tier.latest_step()

    def close(self) -> None:
        """Waits for the save in flight, and gives SIGTERM back."""
        try:
            self.wait()
        finally:
            watch, self._watch = self._watch, None
            if watch is not None:
                watch.close()
                self._tier.close()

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

    def _first_whole(
        self, restore: Restore, copies: list[tuple[int, Copy]]
    ) -> tuple[Restored, list[tuple[Copy, str]]]:
        damaged, problems = [], list[str]()
        for step, copy in copies:
            try:
                restored = restore.run(copy)
            except DamageError as error:
                if len(copies) == 1 or isinstance(error, DamagedBaseError):
                    raise
                damaged.append((copy, str(error)))
                problems += error.problems
            else:
                persistent = any(n == step and c.replica is None for n, c in copies)
                self._last = (step, persistent)
                return restored, damaged
        raise DamageError(f"No checkpoint is whole; none was moved:{_causes(damaged)}", problems)


def _causes(damaged: list[tuple[Copy, str]]) -> str:
    return listing([line for _, cause in damaged for line in cause.splitlines()[:4]])


def _require_positive(**numbers: object) -> None:
    for name, number in numbers.items():
        if isinstance(number, bool) or not hasattr(number, "__index__") or number.__index__() < 1:
            raise UsageError(f"`{name}` must be an integer from 1 up, not {number!r}.")
