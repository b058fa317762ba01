"""The history that a manager goes on from. Only host 0 seals a manifest, so only its own counts.

All hosts make these calls together.
"""

from dataclasses import dataclass

from schemagen import hosts
from schemagen.checkpoint.restore.restore import Outcome
from schemagen.checkpoint.save.saver import Saver
from schemagen.errors import warn
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.history.configs import Config
from schemagen.history.masking import Secrets
from schemagen.hosts import interrupts
from schemagen.plan.spec import Role, Spec
from schemagen.run import record, rollback
from schemagen.run.places import Places
from schemagen.run.record import Standing
from schemagen.run.resume import Resumed, Search
from schemagen.storage import names


@dataclass
class Descent:
    places: Places
    saver: Saver
    spec: Spec
    config: Config

    def from_latest(self) -> History:
        """For a manager that saves without having resumed."""

        def go_on() -> History:
            history = changes.with_secrets_masked(
                record.going_on(self.places.run), Secrets.of(self.spec)
            )
            self.config.require_accepted(
                history.config, history.names, (), str(self.places.run.place)
            )
            if self.places.has_local:
                record.write_record(self.places.run, history)
            return self._under_config(history)

        self._clear_local_disks()
        return hosts.main.only_on_first(go_on) or History()

    def from_resume(self, resumed: Resumed, search: Search) -> History:
        """Sets aside what lies in the way, and records what the resume has decided."""
        run, stored = self.places.run, resumed.outcome.stored
        restored = self._of_state(resumed.outcome)

        def look() -> tuple[Standing, History]:
            standing = Standing(run)
            is_durable = resumed.step is not None and resumed.step.is_durable
            is_latest = is_durable and standing.latest and standing.latest.number == stored.number
            return standing, standing.history(stored if is_latest else None)

        before = hosts.main.only_on_first(look)  # A damaged step may still say what the run keeps.
        self._clear_local_disks()
        has_moved = search.clear_the_way(resumed)

        def keep() -> History:
            assert before is not None
            standing = Standing(run) if has_moved else before[0]
            if standing.latest is not None and standing.latest.number > restored.number:
                return restored  # Another job has saved since, so this one's save will be refused.
            history = record.in_run(restored, before[1], standing.latest)
            standing.keep(history, stored, needs_ids=self.places.has_local)
            return history

        return hosts.main.only_on_first(keep) or restored

    def from_rollback(self, resumed: Resumed) -> History:
        """Sets the later steps aside."""
        assert resumed.step is not None
        restored, is_durable = self._of_state(resumed.outcome), resumed.step.is_durable
        later = self.places.later_than(resumed.step.number)
        with interrupts.deferred():
            history = hosts.main.only_on_first(
                lambda: rollback.begin_branch(self.places.run, restored, is_durable=is_durable)
            )
            for stored in later:
                stored.tier.set_aside(stored.copy, names.ROLLED_BACK)
            self.places.clear_local_disks()
        return history or restored

    def _of_state(self, outcome: Outcome) -> History:
        history = self._under_config(outcome.history)
        if not _lacks_checksums(history):
            return history
        return changes.with_frozen_checksums(
            history, self.saver.frozen_inventory(outcome.restored.state)
        )

    def _under_config(self, history: History) -> History:
        return changes.under_config(history, self.config, is_accepted=True)

    def _clear_local_disks(self) -> None:
        moved = self.places.clear_local_disks()
        if moved:
            warn(
                "These steps on the hosts' own disks are another run's, or this run was rolled "
                f"back from them, so they are now {', '.join(moved)}."
            )


def _lacks_checksums(history: History) -> bool:
    """Of Frozen leaves that were converted, or read from a base at the start."""
    if history.parent is None:
        return history.frozen.base is not None
    return any(leaf.checksum is None for leaf in history.parent.inventory.with_role(Role.FROZEN))
