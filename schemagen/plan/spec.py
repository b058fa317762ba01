"""A schema as plain data, which generated code declares, and the Variable types that it names.

Types are known by name, so that nothing here imports Flax.
"""

import enum
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal

from schemagen.plan.edits import Edit
from schemagen.plan.mappings import Entry
from schemagen.plan.paths import Path, format_path, parse_patterns, quote

# For each type, every name that selects it: its own, its bases', and any alias.
TypeAncestry = Mapping[str, Set[str]]

ARRAY = "array"  # A leaf that is no Variable.
BARE_ARRAY = "bare array"  # An array that Flax loses under a transform.

# Flax's own types, each with its base. A test keeps this true.
_NNX_BASES = {
    "nnx.BatchStat": "nnx.Variable",
    "nnx.Cache": "nnx.Variable",
    "nnx.Intermediate": "nnx.Variable",
    "nnx.LoRAParam": "nnx.Param",
    "nnx.OptArray": "nnx.OptState",
    "nnx.OptState": "nnx.Variable",
    "nnx.OptVariable": "nnx.OptState",
    "nnx.Param": "nnx.Variable",
    "nnx.Perturbation": "nnx.Intermediate",
    "nnx.RngCount": "nnx.RngState",
    "nnx.RngKey": "nnx.RngState",
    "nnx.RngState": "nnx.Variable",
    "nnx.metrics.MetricState": "nnx.Variable",
}


def _ancestry(name: str) -> frozenset[str]:
    names = {name}
    while name in _NNX_BASES:
        name = _NNX_BASES[name]
        names.add(name)
    return frozenset(names)


NNX_ANCESTRY: TypeAncestry = {name: _ancestry(name) for name in ("nnx.Variable", *_NNX_BASES)}
_BY_CLASS_NAME = {name.rpartition(".")[2]: name for name in NNX_ANCESTRY}


def canonical_name(dotted: str) -> str:
    """Returns a type's dotted name, shortened to the form `nnx.Param` if it is one of Flax's.

    The result does not depend on the module in which a version of Flax defines the type.
    """
    if not dotted.startswith(("flax.nnx.", "nnx.")):
        return dotted
    _, _, name = dotted.rpartition(".")
    return _BY_CLASS_NAME.get(name, dotted)


def class_name(cls: type) -> str:
    """Returns the dotted name by which schemas and manifests refer to a class."""
    return canonical_name(f"{cls.__module__}.{cls.__qualname__}")


def is_a(ancestry: TypeAncestry, name: str, base: str) -> bool:
    """Returns whether the type `name` is `base` or a subclass of it."""
    return name == base or base in ancestry.get(name, ())


LayoutName = Literal["native", "maxtext", "linen"]

# The version of the interface between generated code and the runtime.
ABI = 4
OLDEST_ABI = 3  # The runtime also serves modules of this version, so a restart needs no `build`.

# The root that Flax's guides and MaxText give to the model.
MODEL: Path = ("model",)


class Role(enum.Enum):
    """The kind of a collection, which decides how its leaves are saved and restored."""

    PARAMS = "Params"
    OPT_STATE = "OptState"
    STEP = "Step"
    AUX = "Aux"
    FROZEN = "Frozen"
    EPHEMERAL = "Ephemeral"

    @property
    def saved(self) -> bool:
        """Whether every checkpoint holds the values of leaves with this role."""
        return self is not Role.EPHEMERAL and self is not Role.FROZEN


@dataclass(frozen=True)
class Collection:
    """One field of a schema. No `types` means any leaf, and no `under` the root."""

    name: str
    role: Role
    types: tuple[str, ...] = ()
    under: tuple[str, ...] = ()
    of: str | None = None  # The path of the module that an OptState optimizes. None infers it.
    warm_start: bool = True  # Whether `init_from=` may load its leaves.

    @property
    def prefixes(self) -> tuple[Path, ...]:
        """The parsed patterns of `under`, or just the root if there are none."""
        if not self.under:
            return ((),)
        return parse_patterns(self.under)

    def __str__(self) -> str:
        """Returns the line of a schema that declares this collection."""
        arguments = [quote(name) for name in self.types]
        paths = ", ".join(map(quote, self.under))
        if len(self.under) == 1:
            arguments.append(f"under={paths}")
        elif self.under:
            arguments.append(f"under=[{paths}]")
        if self.of is not None:
            arguments.append(f"of={quote(self.of)}")
        if not self.warm_start:
            arguments.append("warm_start=False")
        return f"{self.name}: {self.role.value} = {self.role.value}({', '.join(arguments)})"


@dataclass(frozen=True)
class ExtraSpec:
    """An extra that a schema declares: an iterator, or else a plain value with a default."""

    name: str
    is_iterator: bool = False
    default: Any = None
    annotation: str = "Any"  # Its type, as the generated module spells it.


@dataclass(frozen=True)
class Spec:
    """A whole schema as plain data: its collections, layout, migrations and options."""

    name: str
    collections: tuple[Collection, ...]
    layout: LayoutName | Literal["items"] = "native"
    version: int = 1
    migrations: Mapping[int, tuple[Edit, ...]] = field(default_factory=dict)  # By new version.
    mappings: Mapping[str, tuple[Entry, ...]] = field(default_factory=dict)
    extras: tuple[ExtraSpec, ...] = ()  # If there are none, any extra may be passed.
    # Patterns of the config's keys.
    may_change: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    not_secret: tuple[str, ...] = ()
    may_drift: tuple[str, ...] = ()  # Patterns of leaves.
    # Options of the layout "items", which "The form of a run" in docs/adoption.md explains.
    items: Mapping[str, str] = field(default_factory=dict)
    beside: tuple[str, ...] = ()
    pure_dicts: bool = False
    step_name: str = "{}"  # The name of a checkpoint's folder, with `{}` for its step.
    counts_from: int = 1  # The step of the first update, after which its checkpoint is named.

    @property
    def item_roots(self) -> dict[Path, Path]:
        """Returns the state's path of the subtree that lies at each declared place on disk.

        A place is the name of an Orbax item, perhaps followed by a path within that item.
        """
        return dict(
            zip(parse_patterns(self.items), parse_patterns(self.items.values()), strict=True)
        )

    @property
    def item_names(self) -> set[str]:
        """The names of the declared Orbax items."""
        return {place[0] for place in self.item_roots}

    def step_after(self, updates: int) -> int:
        """Returns the step that a run stands at after this many updates."""
        return updates - 1 + self.counts_from

    def with_role(self, role: Role) -> list[Collection]:
        """Returns the collections that have `role`."""
        return [collection for collection in self.collections if collection.role is role]

    def prefixes_of(self, role: Role) -> list[Path]:
        """Returns the path prefixes of all the collections that have `role`."""
        prefixes: list[Path] = []
        for collection in self.with_role(role):
            prefixes += collection.prefixes
        return prefixes

    def migration_gaps(self, since: int = 1) -> list[int]:
        """Returns the first few versions after `since` that no migration leads to."""
        last = min(self.version, since + len(self.migrations) + 5)
        return [version for version in range(since + 1, last + 1) if version not in self.migrations]

    def edits_since(self, version: int) -> tuple[Edit, ...]:
        """Returns the edits of all migrations from `version` to the present one, in order."""
        edits: list[Edit] = []
        for later in sorted(self.migrations):
            if version < later <= self.version:
                edits += self.migrations[later]
        return tuple(edits)


def describe_selector(type_name: str | None, prefix: Path) -> str:
    """Returns a selector in words, such as "nnx.Param under model"."""
    return f"{type_name or 'any leaf'} under {format_path(prefix) or 'the root'}"
