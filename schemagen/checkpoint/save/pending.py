"""A save that is checked and ready to be written, and the manifest that it ends with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.notes import Notes
from schemagen.checkpoint.save.provenance import provenance
from schemagen.checkpoint.save.tallies import Tally, add_up
from schemagen.errors import SchemagenError
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role
from schemagen.state import extras
from schemagen.state.flat import Value
from schemagen.state.survey import Survey
from schemagen.state.tagged import Extra, carried


class Share(NamedTuple):
    """One host's part of the manifest."""

    extras: extras.Captured
    tally: Tally
    batches: int  # How many it has written to the destination that all hosts share.


@dataclass
class Pending:
    step: int
    survey: Survey
    values: list[Value]
    iterators: extras.GrainItems
    extras: extras.Captured
    notes: Notes  # As far as the state and the metrics tell them.
    history: History  # Up to the step before.
    may_drift: tuple[Path, ...]
    refusal: SchemagenError | None  # To raise once it is committed, so that it costs no training.
    frozen: Mapping[Path, int | None] = field(default_factory=dict)  # Checksums, on host 0.
    stores_frozen: bool = False  # Whether it writes the values of any Frozen leaf.

    def seal(self, shares: Sequence[Share], drifted: tuple[str, ...]) -> Manifest:
        tally = add_up([share.tally for share in shares])
        inventory = self._with_checksums(tally)
        leaves = self.survey.inventory.leaves
        infinities = {leaves[number].path: count for number, count in tally.infinities.items()}
        notes = replace(
            self.notes,
            has_nan=bool(tally.with_nan),
            has_new_infinity=changes.has_new_infinity(self.history, infinities),
            provenance=provenance(),
            drifted=drifted,
        )
        earlier = self.history.parent.extras if self.history.parent else {}
        earlier = {name: x for name, x in earlier.items() if name not in notes.lacking_extras}
        combined = {name: Extra(**row) for name, row in earlier.items() if row is not None}
        combined |= extras.combine([share.extras for share in shares])
        history = changes.after_save(
            self.history, self.step, inventory, carried(combined), infinities
        )
        return Manifest(inventory, combined, notes, history)

    def _with_checksums(self, tally: Tally) -> Inventory:
        leaves = []
        for number, leaf in enumerate(self.survey.inventory.leaves):
            if leaf.role is Role.FROZEN:
                checksum = self.frozen[leaf.path]
            else:
                checksum = int(tally.sums[number])
            leaves.append(leaf._replace(checksum=checksum))
        return replace(self.survey.inventory, leaves=tuple(leaves)).persistent()
