"""One leaf as two checkpoints hold it, and how the two differ."""

from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, spell


class Difference(NamedTuple):
    path: str
    change: str  # "only in a", "only in b", "shape", "dtype", "values", "extra" or "config".
    a: str | None  # The leaf's dtype and shape there; of an extra or a setting, its value.
    b: str | None
    largest: float | None = None


class Pair(NamedTuple):
    path: Path
    a: Leaf
    b: Leaf

    def difference(self, change: str, largest: float | None = None) -> Difference:
        return Difference(spell(self.path), change, self.a.form, self.b.form, largest)


def has_values(leaf: Leaf) -> bool:
    return not leaf.is_checksum_only and leaf.dtype != dtypes.OPAQUE
