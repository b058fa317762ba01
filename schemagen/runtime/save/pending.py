"""A save that is checked and ready to be written, and the manifest that it ends with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from schemagen.core import history
from schemagen.core.documents import Manifest
from schemagen.core.errors import StateError, listing
from schemagen.core.history import History
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.notes import Notes
from schemagen.core.paths import Path, spell
from schemagen.core.spec import Role
from schemagen.runtime.arrays import checksums, encodings
from schemagen.runtime.arrays.regions import Region
from schemagen.runtime.save.provenance import provenance
from schemagen.runtime.save.snapshot import Shard
from schemagen.runtime.state import extras
from schemagen.runtime.state.flat import Value
from schemagen.runtime.state.survey import Survey


@dataclass
class Share:
    """One host's part of the manifest. Leaves go by the numbers of their slots."""

    extras: extras.Captured
    sums: dict[int, checksums.Sums] = field(default_factory=dict)
    with_nan: set[int] = field(default_factory=set)
    infinities: dict[int, dict[Region, int]] = field(default_factory=dict)

    def add(self, shard: Shard, leaf: Leaf) -> None:
        number, region, piece = shard
        self.sums.setdefault(number, {})[region] = checksums.partial_sum(piece, region, leaf.shape)
        if leaf.role not in history.TRAINED:
            return
        found = encodings.non_finite(piece)
        if found.has_nan:
            self.with_nan.add(number)
        if found.infinities:
            self.infinities.setdefault(number, {})[region] = found.infinities


@dataclass
class Pending:
    step: int
    survey: Survey
    values: list[Value]
    iterators: extras.GrainItems
    extras: extras.Captured
    metrics: Mapping[str, float]
    history: History  # Up to the step before.
    frozen: Mapping[Path, int | None] = field(default_factory=dict)  # Checksums, on host 0.

    def seal(self, shares: Sequence[Share]) -> Manifest:
        inventory = self._with_checksums(shares)
        infinities = self._infinities(shares)
        notes = Notes(
            self.metrics,
            has_nan=any(share.with_nan for share in shares),
            has_new_infinity=history.has_new_infinity(self.history, infinities),
            provenance=provenance(),
        )
        combined = extras.combine([share.extras for share in shares])
        carried = history.after_save(self.history, self.step, inventory, combined, infinities)
        return Manifest(inventory, combined, notes, carried)

    def _with_checksums(self, shares: Sequence[Share]) -> Inventory:
        leaves = []
        for number, leaf in enumerate(self.survey.inventory.leaves):
            if leaf.role is Role.FROZEN:
                checksum = self.frozen[leaf.path]
            else:
                checksum = checksums.total(share.sums.get(number, {}) for share in shares)
            leaves.append(leaf._replace(checksum=checksum))
        diverged = [spell(leaf.path) for leaf in leaves if leaf.checksum is None]
        if diverged:
            raise StateError(
                f"Step {self.step} was not saved: these leaves are replicated, yet differ between "
                "hosts, and only one host's value would be kept. Shard them, or pass them in "
                f"`extras`.{listing(diverged)}",
                diverged,
            )
        return replace(self.survey.inventory, leaves=tuple(leaves)).persistent()

    def _infinities(self, shares: Sequence[Share]) -> dict[Path, int]:
        by_region: dict[int, dict[Region, int]] = {}  # So that replicas count once.
        for share in shares:
            for number, counts in share.infinities.items():
                by_region.setdefault(number, {}).update(counts)
        leaves = self.survey.inventory.leaves
        return {leaves[number].path: sum(counts.values()) for number, counts in by_region.items()}
