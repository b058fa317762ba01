"""The inventory, which lists the leaves of a state, a lock or a checkpoint without their values.

Manifests and locks store it in the same JSON form.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic_core import core_schema

from schemagen.fields import (
    BOOL,
    MAX_DEPTH,
    TEXT,
    Checker,
    Json,
    by_name,
    list_of,
    optional,
    record,
)
from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.paths import Path, format_path, parse
from schemagen.plan.spec import ARRAY, Role, TypeAncestry

# The Orbax item that holds the values of Frozen leaves. It lies outside the layout's tree.
FROZEN_ITEM = "_frozen"

_STREAMS = ("nnx.RngKey", "nnx.RngCount")
_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
# The last segment of a generator's path, which names its algorithm.
GENERATORS = frozenset({"Random", *_ALGORITHMS, *(f"RandomState{name}" for name in _ALGORITHMS)})


class Leaf(NamedTuple):
    """The description of one leaf of a state, without its value."""

    path: Path
    shape: Shape
    dtype: str
    type: str = ARRAY
    collection: str = ""  # Empty if it has none: see `role` and `is_dropped`.
    role: Role | None = None  # None before routing, if routing fails, or for another writer's leaf.
    disk: Path | None = None  # None if no array is written: not saved, or of size zero.
    checksum: int | None = None  # None if unknown, as in a lock or another writer's checkpoint.
    weak: bool = False  # JAX's weak type, which decides how the value promotes.
    # Whether a restore may leave it unread if the target lacks it. `recognise.py` sets this for
    # some of another writer's leaves, such as RNG state and whatever lies under `nnx_aux`.
    spare: bool = False
    # Whether the program chooses the value, as with a dropout rate. It is False if the schema names
    # this very leaf, as in `Aux(under="model/dropout/p")`, to say that training changes it.
    setting: bool = False
    # As JSON text, what a resume compares: a config key's value, or in a lock a scalar's initial
    # value. A declared extra has its annotation here. Any other leaf has None.
    value: str | None = None

    @property
    def form(self) -> str:
        """The dtype and shape as text, such as `float32[2, 3]`."""
        return dtypes.describe(self.shape, self.dtype)

    @property
    def disk_in_tree(self) -> Path | None:
        """The path on disk, or None if the leaf is not stored in the layout's own tree."""
        return None if self.disk is None or self.disk[0] == FROZEN_ITEM else self.disk

    @property
    def is_dropped(self) -> bool:
        """Whether the leaf goes unsaved although the schema does not call it Ephemeral.

        The router gives the role Ephemeral, but no collection, to a value that no array can hold,
        such as a string, if no Ephemeral collection selects it. A save refuses such a leaf.
        """
        return self.role is Role.EPHEMERAL and not self.collection

    @property
    def is_saved_setting(self) -> bool:
        """Whether the leaf is a setting that checkpoints record."""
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
        """Whether a checkpoint has only the checksum of this leaf, and not its values.

        A checkpoint stores Frozen values only if it is a copy, or if they are stored nowhere else.
        """
        return self.role is Role.FROZEN and self.disk is None

    @property
    def is_written(self) -> bool:
        """Whether every save writes an array for this leaf."""
        return self.role is not None and self.role.saved and 0 not in self.shape  # Orbax refuses 0.

    @property
    def byte_size(self) -> int:
        return dtypes.byte_size(self.shape, self.dtype)


class Guarantees(NamedTuple):
    """What the reader of a checkpoint promises about the leaves that it lists.

    Attributes:
        state_paths: each leaf has its path in the state, and its role. Otherwise it has only its
            path on disk.
        version: the version of the schema that wrote it is known.
        exact_dtypes: a PRNG key is typed, and the Step has the dtype that it had in the state.
        chosen_by_schema: it lists each Frozen leaf and all random state, and no Ephemeral leaf.
        small_leaves: it lists bare arrays and the numbers in modules. Release 0.1 skipped those.
    """

    state_paths: bool = True
    version: bool = True
    exact_dtypes: bool = True
    chosen_by_schema: bool = True
    small_leaves: bool = True


# What is known of a tree that was saved as it is, without a schema.
_PLAIN_TREE = Guarantees(
    state_paths=False, version=False, exact_dtypes=False, chosen_by_schema=False
)


class Metadata(NamedTuple):
    """What a resume compares besides the leaves of the state. `plan/metadata.py` builds it.

    Only what both sides of a plan have is compared.

    Attributes:
        config: a leaf for each key of the config, or None if that is not known.
        extras: a leaf for each extra, or None if they are not known.
        names: the class of each container of the optimizer's state. Under `config:`, the class of
            each nested object and the value of each JAX flag.
        orders: the names of the children of each pytree that flattens them by position.
    """

    config: tuple[Leaf, ...] | None = None
    extras: tuple[Leaf, ...] | None = None
    names: Mapping[Path, str] = {}
    orders: Mapping[Path, Sequence[str | None]] = {}


@dataclass(frozen=True)
class Inventory:
    """The leaves of a state, a lock or a checkpoint, and the schema that they belong to."""

    leaves: tuple[Leaf, ...]
    schema: str | None = None  # The schema's name, or None for another writer's checkpoint.
    version: int = 1
    layout: str = "native"
    guarantees: Guarantees = field(default_factory=Guarantees)
    metadata: Metadata = field(default_factory=Metadata)

    @classmethod
    def of_plain_tree(cls, leaves: Iterable[Leaf], layout: str = "native") -> "Inventory":
        """Returns the inventory of a tree that another writer has saved, without a schema."""
        return cls(tuple(leaves), layout=layout, guarantees=_PLAIN_TREE)

    @property
    def saved_bytes(self) -> int:
        """The total size of the leaves that have an array on disk."""
        return sum(leaf.byte_size for leaf in self.leaves if leaf.disk)

    @property
    def is_foreign(self) -> bool:
        """Whether another writer made the tree. `guarantees` says what follows from that."""
        return self.schema is None

    @property
    def has_checksums(self) -> bool:
        return all(leaf.checksum is not None for leaf in self.leaves)

    def form_digest(self) -> str:
        """Returns a short digest of the schema and the leaves' paths, shapes and dtypes."""
        forms = sorted((leaf.path, leaf.shape, leaf.dtype) for leaf in self.persistent().leaves)
        return hashlib.sha256(repr((self.schema, self.version, forms)).encode()).hexdigest()[:16]

    def is_older_version_of(self, other: "Inventory") -> bool:
        """Returns whether this belongs to an earlier version of the same schema as `other`."""
        return self.schema == other.schema and self.version < other.version

    def with_role(self, role: Role) -> list[Leaf]:
        """Returns the leaves that have `role`."""
        return [leaf for leaf in self.leaves if leaf.role is role]

    def persistent(self) -> "Inventory":
        """Returns the inventory without its Ephemeral leaves, as a checkpoint lists it."""
        kept = tuple(leaf for leaf in self.leaves if leaf.role is not Role.EPHEMERAL)
        return replace(self, leaves=kept)


class UnroutedState(NamedTuple):
    """The description of a state that has no schema yet."""

    leaves: Sequence[Leaf]
    ancestry: TypeAncestry
    optax_states: Sequence[Path]  # The Optax states that lie outside any nnx.Optimizer.
    untrained: Set[Path]  # The leaves that the `wrt` of every nnx.Optimizer leaves out.
    early_stoppings: Sequence[Path] = ()  # Where it holds Flax's `EarlyStopping` objects.
    averages: Sequence[Path] = ()  # The states of `optax.ema` that are no part of an optimizer.


def step_faults(leaves: Sequence[Leaf]) -> list[tuple[Leaf, str]]:
    """Returns each leaf that keeps the Step collection from being one integer, with the reason."""
    steps = [leaf for leaf in leaves if leaf.role is Role.STEP]
    among = f", among {len(steps)} leaves" if len(steps) > 1 else ""
    faults = []
    for leaf in steps:
        is_count = 0 not in leaf.shape and dtypes.is_integer(leaf.dtype)
        if among or not is_count:
            held = f"{format_path(leaf.path)}, {leaf.form}{among}"
            faults.append((leaf, f"a Step is one integer, but it holds {held}"))
    return faults


_DTYPES = frozenset({*dtypes.BITS, *dtypes.PYTHON_SCALARS, dtypes.OPAQUE})
_KEY_DTYPE = re.compile(r"key<.*>", re.DOTALL)  # Of any implementation.

_LEAF = record(
    path=TEXT,
    shape=list_of(core_schema.int_schema(strict=True, ge=0, lt=2**63), max_length=MAX_DEPTH),
    dtype=TEXT,
    type=TEXT,
    collection=TEXT,
    disk=optional(TEXT),
    checksum=optional(core_schema.str_schema(pattern="^[0-9a-f]{16}$")),
    weak=optional(BOOL, False),
    setting=optional(BOOL, False),
    initial=optional(TEXT),
)
_INVENTORY = Checker(
    record(
        schema=optional(TEXT),
        version=core_schema.int_schema(strict=True, ge=1),
        layout=TEXT,
        collections=by_name(core_schema.literal_schema([role.value for role in Role])),
        leaves=list_of(_LEAF, fail_fast=True),
    )
)


def encode_header(inventory: Inventory) -> Json:
    """Returns an inventory's schema, version, layout and collections as JSON."""
    roles = {leaf.collection: leaf.role.value for leaf in inventory.leaves if leaf.role}
    return {
        "schema": inventory.schema,
        "version": inventory.version,
        "layout": inventory.layout,
        "collections": dict(sorted(roles.items())),
    }


def encode_inventory(inventory: Inventory) -> Json:
    """Returns an inventory as JSON, with its header and all of its leaves."""
    return encode_header(inventory) | {"leaves": [encode_leaf(leaf) for leaf in inventory.leaves]}


def encode_leaf(leaf: Leaf) -> Json:
    """Returns a leaf as JSON, without the optional fields that have their default."""
    row: Json = {
        "path": format_path(leaf.path),
        "shape": list(leaf.shape),
        "dtype": leaf.dtype,
        "type": leaf.type,
        "collection": leaf.collection,
    }
    if leaf.disk is not None:
        row["disk"] = format_path(leaf.disk)
    if leaf.checksum is not None:
        row["checksum"] = f"{leaf.checksum:016x}"
    if leaf.weak:
        row["weak"] = True
    if leaf.is_saved_setting:
        row["setting"] = True
    if leaf.value is not None:
        row["initial"] = leaf.value
    return row


def decode_inventory(document: object) -> Inventory:
    """Returns the inventory that a JSON document holds. Raises ValueError if it is malformed."""
    body = _INVENTORY.check(document)
    roles: dict[str, Role | None] = {name: Role(role) for name, role in body["collections"].items()}
    if body["schema"] is None:  # Another writer's leaves have no collection and no role.
        roles = {"": None}
    leaves = tuple(_decode_leaf(row, roles) for row in body["leaves"])
    if len({leaf.path for leaf in leaves}) < len(leaves):
        raise ValueError("it lists a path twice")
    if body["schema"] is None:
        return Inventory.of_plain_tree(leaves, body["layout"])
    return Inventory(leaves, body["schema"], body["version"], body["layout"])


def _decode_leaf(row: Json, roles: Mapping[str, Role | None]) -> Leaf:
    """Decodes one leaf with as few calls as possible, since `lint` spends most of its time here."""
    path, dtype, disk, checksum = row["path"], row["dtype"], row["disk"], row["checksum"]
    # Counted before they are parsed, so that a huge path is refused quickly.
    if path.count("/") >= MAX_DEPTH or (disk and disk.count("/") >= MAX_DEPTH):
        raise ValueError(f"a path is deeper than the limit of {MAX_DEPTH}")
    if dtype not in _DTYPES and not _KEY_DTYPE.fullmatch(dtype):
        raise ValueError(f"the leaf {path[:200]!r} has the unknown dtype {dtype[:40]!r}")
    if row["collection"] not in roles or disk == "":
        raise ValueError(f"the leaf {path[:200]!r} is malformed")
    return Leaf(
        parse(path),
        tuple(row["shape"]),
        dtype,
        row["type"],
        row["collection"],
        roles[row["collection"]],
        disk and parse(disk),
        checksum and int(checksum, 16),
        row["weak"],
        setting=row["setting"],
        value=row["initial"],
    )
