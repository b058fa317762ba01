"""The tiers in which a manager keeps its run: the run's directory, and the hosts' own disks."""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
from jax.sharding import Sharding

from schemagen import hosts
from schemagen.checkpoint.restore.origins import StoredCopy
from schemagen.checkpoint.save.staging import CommitHooks, Destination
from schemagen.history.lineage import Lineage
from schemagen.plan.paths import Path
from schemagen.run.commit_hooks import RunHooks, watched
from schemagen.run.pruner import Pruner
from schemagen.storage import names
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run

if TYPE_CHECKING:
    from schemagen.run.emergency import EmergencyTier


class StoredStep(NamedTuple):
    """One copy of a checkpoint, with its status and the tier that holds it."""

    number: int
    copy: StoredCopy
    status: Status
    tier: "Tier"

    @property
    def found(self) -> StepFolder:
        """The folder of this copy, as a listing of the run describes it."""
        return StepFolder(self.number, self.copy.place, self.status)


class Tier(Protocol):
    """A place for checkpoints. All hosts make these calls together."""

    def scan(self) -> Iterator[StoredStep]:
        """Yields the checkpoints newest first, and the copies of each in the order to try them."""

    def set_aside(self, copy: StoredCopy, reason: str) -> str:
        """Renames a copy so that it no longer counts as a checkpoint, and returns its new name."""

    def hooks(self, lineage: Lineage, *, is_final: bool) -> CommitHooks:
        """Returns the hooks for the save of the checkpoint that has this lineage."""

    def destination(self) -> Destination | None:
        """Returns where this host writes, or None if it does not."""

    def note_commit(self, step: int) -> None:
        """Records that every host has committed its part. It runs on the save's thread."""


class PersistentTier(Tier):
    """The run's directory, which all hosts share."""

    def __init__(self, destination: Destination, pruner: Pruner) -> None:
        self.run: Run = destination.run
        self.resumed: Lineage | None = None  # What this job resumed from. None until it resumes.
        self.pruner = pruner
        self._destination = destination
        hosts.main.on_host_0(lambda: pruner.learn(self.run.entries()))

    def scan(self) -> Iterator[StoredStep]:
        def steps() -> Iterator[StepFolder]:
            yield from self.run.scan(self.run.entries())

        on_first_host = steps()
        while True:
            found = hosts.main.on_host_0(lambda: next(on_first_host, None))
            if found is None:
                return
            yield StoredStep(found.number, StoredCopy(found.place), found.status, self)

    def set_aside(self, copy: StoredCopy, reason: str) -> str:
        self.pruner.forget(copy.place.name)
        return hosts.main.on_host_0(lambda: self.run.commits.set_aside(copy.place, reason))

    def hooks(self, lineage: Lineage, *, is_final: bool) -> CommitHooks:
        hooks = RunHooks(self.run, lineage, self.pruner, resumed=self.resumed, is_final=is_final)
        return watched(hooks, self.run, lineage.number)

    def destination(self) -> Destination:
        return self._destination

    def note_commit(self, step: int) -> None:
        """Does nothing: the latest step is always looked up, since another job may write here."""


class Tiers:
    """The persistent tier, and perhaps a local one. All hosts make these calls together."""

    def __init__(self, persistent: PersistentTier, local: "EmergencyTier | None") -> None:
        self.run = persistent.run
        self.persistent = persistent
        self.local = local
        # In the order in which to try their copies.
        self.all: list[Tier] = [persistent] if local is None else [local, persistent]

    @property
    def shardings(self) -> Mapping[Path, Sharding] | None:
        """The shardings that arrays must have for a save, or None if any will do."""
        return self.local.shardings if self.local else None

    def by_step(self) -> Iterator[list[StoredStep]]:
        """Yields the copies of each checkpoint as a list, newest checkpoint first."""
        merged = heapq.merge(*(tier.scan() for tier in self.all), key=lambda x: -x.number)
        for _, copies in itertools.groupby(merged, lambda stored: stored.number):
            yield list(copies)

    def find(self, step: int) -> StoredCopy | None:
        """Returns a committed copy of the checkpoint of `step`, if there is one."""
        for stored in itertools.chain.from_iterable(self.by_step()):
            if stored.number < step:
                break
            if stored.number == step and stored.status is Status.COMMITTED:
                return stored.copy
        return None

    def latest_step(self) -> int | None:
        """Returns the latest committed step of any tier. One host may call it alone."""
        found = self.run.latest()
        persistent = found.number if found else None
        local = self.local.latest if self.local else None
        return max((step for step in (persistent, local) if step is not None), default=None)

    def require_room_for(self, step: int) -> None:
        """Raises on host 0 if `step` lies below the latest, or the directory is not writable."""
        if jax.process_index() != 0:
            return
        latest, resumed = self.run.latest(), self.persistent.resumed
        # A checkpoint that has come since the resume may be the last save of the preempted job
        # before this one, which is no obstacle. The commit hooks decide that.
        is_known = resumed is None or step < resumed.number
        if latest is not None and latest.number > step and is_known:
            self.run.require_above(step, latest)
        probe = self.run.place / names.PROBE
        probe.replace(b"")
        probe.remove()
