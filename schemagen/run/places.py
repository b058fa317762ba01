"""Where a manager keeps its run: the persistent tier, and perhaps a local one."""

import itertools
from collections.abc import Mapping

import jax
from jax.sharding import Sharding

from schemagen import hosts
from schemagen.checkpoint.save.drafts import Destination
from schemagen.errors import warn
from schemagen.plan.paths import Path
from schemagen.run import rollback
from schemagen.run.emergency import EmergencyTier
from schemagen.run.pruner import Pruner
from schemagen.run.schedule import LastStep
from schemagen.run.tiers import PersistentTier, StoredStep, Tier, by_step
from schemagen.state.survey import Rules
from schemagen.state.target import Target
from schemagen.storage import leftovers, names
from schemagen.storage.files import Directory


class Places:
    """All hosts make these calls together, except for `latest_step`."""

    def __init__(
        self,
        main: Destination,
        pruner: Pruner,
        local_directory: Directory | None,
        target: Target,
        rules: Rules,
    ) -> None:
        self.run = main.run
        self.local: EmergencyTier | None = None
        if local_directory is not None:
            local = hosts.main.each(lambda: EmergencyTier(local_directory, main, target, rules))
            main = main._replace(layout=local.layout)
            self.local = local
            local.look()
        self.persistent = PersistentTier(main, pruner)
        self.has_local = self.local is not None
        self.tiers: list[Tier] = [self.persistent]  # In the order in which to try their copies.
        if self.local is not None:
            self.tiers.insert(0, self.local)

    @property
    def shardings(self) -> Mapping[Path, Sharding] | None:
        """Where arrays must lie for a save, if that matters."""
        return self.local.shardings if self.local else None

    def latest_step(self) -> int | None:
        steps = []
        found = self.run.latest()
        if found is not None:
            steps.append(found.number)
        if self.local is not None and self.local.latest is not None:
            steps.append(self.local.latest)
        return max(steps, default=None)

    def require_room_for(self, step: int) -> None:
        """Raises now, on host 0, what the first save would."""
        if jax.process_index() != 0:
            return
        latest = self.run.latest()
        if latest is not None and latest.number > step:
            self.run.require_new(step, self.run.entries())
        probe = self.run.place / names.PROBE
        probe.replace(b"")
        probe.remove()

    def has_missed_a_save(self, resumed: LastStep | None) -> bool:
        """Whether local steps had overtaken a persistent save when the job was killed. It warns."""
        if resumed is None or resumed.is_durable:
            return False
        missed = hosts.main.first(lambda: leftovers.last_cut_short(self.run, resumed.number))
        if missed is None:
            return False
        warn(
            f"The job ended before step {missed} was committed in {self.run.place}. The run goes "
            f"on from local step {resumed.number}, and the next step is saved there in its place."
        )
        return True

    def later_than(self, step: int) -> list[StoredStep]:
        return rollback.to_set_aside(itertools.chain.from_iterable(by_step(self.tiers)), step)

    def clear_local_disks(self) -> list[str]:
        """Of the steps that do not continue the run. Returns their new names."""
        return self.local.set_abandoned_aside() if self.local else []
