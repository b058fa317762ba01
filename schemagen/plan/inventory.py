"""The inventory: the leaves of a state, a lock or a checkpoint, without their values."""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.paths import Path, spell
from schemagen.plan.spec import Role
from schemagen.plan.vartypes import ARRAY, Lineage

# The item of a step for the values of Frozen leaves. It lies outside the layout's tree.
FROZEN_ITEM = "_frozen"

_STREAMS = ("nnx.RngKey", "nnx.RngCount")
_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The last segment of a generator's path, which names its algorithm.
GENERATORS = frozenset({"Random", *_ALGORITHMS, *(f"RandomState{name}" for name in _ALGORITHMS)})


class Leaf(NamedTuple):
    path: Path
    shape: Shape
    dtype: str
    type: str = ARRAY
    collection: str = ""
    role: Role | None = None
    disk: Path | None = None  # None if no array is written: not saved, or of size zero.
    checksum: int | None = None
    weak: bool = False  # JAX's weak type, which decides how the value promotes.
    spare: bool = False  # Another writer's leaf that a restore may leave unread.
    # The program chooses it, as it does a dropout rate, and the schema does not say otherwise.
    setting: bool = False

    @property
    def form(self) -> str:
        return dtypes.describe(self.shape, self.dtype)

    @property
    def disk_in_tree(self) -> Path | None:
        return None if self.disk is None or self.disk[0] == FROZEN_ITEM else self.disk

    @property
    def is_dropped(self) -> bool:
        """Not saved, although the schema does not call it Ephemeral."""
        return self.role is Role.EPHEMERAL and not self.collection

    @property
    def is_saved_setting(self) -> bool:
        return self.setting and self.role not in (None, Role.EPHEMERAL)

    @property
    def is_random(self) -> bool:
        """Whether it is a PRNG key, part of an NNX stream, or a generator's state."""
        is_generator = self.dtype == "uint32" and self.path[-1] in GENERATORS
        return dtypes.is_key(self.dtype) or self.type in _STREAMS or is_generator

    @property
    def is_raw_key(self) -> bool:
        """Whether it looks like what `jax.random.PRNGKey` returns."""
        return self.dtype == "uint32" and self.shape[-1:] == (2,)

    @property
    def is_checksum_only(self) -> bool:
        """Of a stored leaf. A step has Frozen values only if it is a copy, or nobody else does."""
        return self.role is Role.FROZEN and self.disk is None

    @property
    def is_written(self) -> bool:
        return self.role is not None and self.role.saved and 0 not in self.shape  # Orbax refuses 0.

    @property
    def byte_size(self) -> int:
        return dtypes.byte_size(self.shape, self.dtype)


@dataclass(frozen=True)
class Inventory:
    """`schema` is None for a tree that something else wrote."""

    leaves: tuple[Leaf, ...]
    schema: str | None = None
    version: int = 1
    layout: str = "native"
    complete: bool = True  # False if its writer overlooked what no NNX Variable holds whole.

    @property
    def saved_bytes(self) -> int:
        return sum(leaf.byte_size for leaf in self.leaves if leaf.disk)

    @property
    def has_checksums(self) -> bool:
        return all(leaf.checksum is not None for leaf in self.leaves)

    def outline(self) -> str:
        """A short text that is equal for steps of the same leaves, whatever their values."""
        forms = sorted((leaf.path, leaf.shape, leaf.dtype) for leaf in self.persistent().leaves)
        return hashlib.sha256(repr((self.schema, self.version, forms)).encode()).hexdigest()[:16]

    def is_older_version_of(self, other: "Inventory") -> bool:
        return self.schema == other.schema and self.version < other.version

    def with_role(self, role: Role) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.role is role]

    def persistent(self) -> "Inventory":
        """What a checkpoint of this state lists."""
        kept = tuple(leaf for leaf in self.leaves if leaf.role is not Role.EPHEMERAL)
        return replace(self, leaves=kept)


class Sketch(NamedTuple):
    """A state that has no schema yet."""

    leaves: Sequence[Leaf]
    lineage: Lineage
    optax_states: Sequence[Path]  # Those that lie outside any nnx.Optimizer.
    untrained: Set[Path]  # The leaves that the `wrt` of every nnx.Optimizer leaves out.
    early_stoppings: Sequence[Path] = ()


def step_faults(leaves: Sequence[Leaf]) -> list[tuple[Leaf, str]]:
    """The leaves of the Step collection that keep it from being one count."""
    steps = [leaf for leaf in leaves if leaf.role is Role.STEP]
    among = f", among {len(steps)} leaves" if len(steps) > 1 else ""
    faults = []
    for leaf in steps:
        is_count = 0 not in leaf.shape and dtypes.is_integer(leaf.dtype)
        if among or not is_count:
            held = f"{spell(leaf.path)}, {leaf.form}{among}"
            faults.append((leaf, f"a Step is one integer, but it holds {held}"))
    return faults
