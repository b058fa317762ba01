"""Applies a schema to a live state: names its types, routes its leaves and places them on disk."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx

from schemagen.core import layouts
from schemagen.core.documents import MAX_DEPTH
from schemagen.core.errors import SchemaError, StateError, listing
from schemagen.core.inventory import Inventory, Leaf, step_faults
from schemagen.core.layouts.base import collisions
from schemagen.core.paths import Path, spell
from schemagen.core.recognise import as_linen_state
from schemagen.core.routing import Router
from schemagen.core.spec import Collection, Role, Spec
from schemagen.core.vartypes import ARRAY, BARE_ARRAY, NNX_LINEAGE, class_name
from schemagen.runtime.arrays.encodings import OPAQUE, describe
from schemagen.runtime.state import skeletons
from schemagen.runtime.state.kinds import Flat, LinenState, Slot


@dataclass(frozen=True)
class Survey:
    """What a schema makes of a state. The inventory's leaves match its slots one to one."""

    inventory: Inventory
    skeleton: Any  # The on-disk tree, with the number of a slot for each array.
    item: str  # A TrainState has its own tree, under the name that the schema's layout gives.

    @property
    def layout(self) -> layouts.Layout:
        own = layouts.named(self.inventory.layout)
        return replace(own, item=self.item)


class Rules:
    def __init__(self, spec: Spec, classes: Callable[[], Mapping[str, Any]] = dict) -> None:
        self.spec = spec
        self.lineage = dict(NNX_LINEAGE)
        self._load_classes = classes
        self._names: dict[type, str] = {}

    @functools.cached_property
    def _classes(self) -> Mapping[str, type]:
        try:
            classes = self._load_classes()
        except (AttributeError, ImportError) as error:
            raise SchemaError(f"Schema {self.spec.name!r} names an unknown type: {error}") from None
        for name, cls in classes.items():
            if not (isinstance(cls, type) and issubclass(cls, nnx.Variable)):
                raise SchemaError(f"Schema {self.spec.name!r}: {name} is no nnx.Variable type.")
        return classes

    @functools.cached_property
    def router(self) -> Router:
        for name, cls in self._classes.items():
            self.lineage[name] = self._ancestry(cls)
        return Router(self.spec, self.lineage)

    def type_name(self, node: object) -> str:
        if not isinstance(node, nnx.Variable):
            return ARRAY
        cls = node.type
        if cls not in self._names:
            name, ancestry = class_name(cls), self._ancestry(cls)
            while self.lineage.setdefault(name, ancestry) != ancestry:
                name += "'"  # Two local classes may share a name.
                ancestry |= {name}
            self._names[cls] = name
        return self._names[cls]

    def _ancestry(self, cls: type) -> frozenset[str]:
        bases = [base for base in cls.__mro__ if issubclass(base, nnx.Variable)]
        # A script that is also imported by its module's name defines each class twice.
        origins = set(map(_origin, bases))
        aliases = (name for name, other in self._classes.items() if _origin(other) in origins)
        return frozenset({*map(class_name, bases), *aliases})

    def route(self, nodes: Iterable[tuple[Sequence[Any], object]]) -> list[Collection]:
        return self.router.route([(tuple(map(str, k)), self.type_name(node)) for k, node in nodes])

    def list_leaves(self, flat: Flat) -> list[Leaf]:
        """The leaves, not yet routed."""
        return [self._leaf(slot) for slot in flat.slots]

    def survey(self, flat: Flat, *, strict: bool = True) -> Survey:
        """`strict=False` leaves to `lint` the faults that it has rules for."""
        leaves = self.list_leaves(flat)
        if isinstance(flat, LinenState):
            inventory = as_linen_state([x._replace(disk=x.path) for x in leaves], self.spec)
            leaves = [x._replace(disk=None) if 0 in x.shape else x for x in inventory.leaves]
            skeleton = flat.rebuild([i if x.disk else None for i, x in enumerate(leaves)])
            layout = inventory.layout
        else:
            pairs = list(zip(flat.slots, leaves, strict=True))
            routed = self.router.route([(x.path[: len(slot.keys)], x.type) for slot, x in pairs])
            leaves = [
                leaf._replace(collection=c.name, role=c.role)
                for leaf, c in zip(leaves, routed, strict=True)
            ]
            _refuse(_unstorable(flat.slots, leaves))
            leaves, skeleton = skeletons.arrange(self.router, flat, leaves, self.type_name)
            layout = self.spec.layout
        if strict:
            _refuse([text for _, text in step_faults(leaves) + collisions(leaves)])
        inventory = Inventory(tuple(leaves), self.spec.name, self.spec.version, layout)
        return Survey(inventory, skeleton, layouts.named(self.spec.layout).item)

    def _leaf(self, slot: Slot) -> Leaf:
        type_name = BARE_ARRAY if slot.bare else self.type_name(slot.variable)
        weak = isinstance(slot.value, jax.Array) and getattr(slot.value, "weak_type", False)
        return Leaf(slot.path, *describe(slot.value), type_name, weak=weak)


def _origin(cls: type) -> tuple[str, str]:
    module = sys.modules.get(cls.__module__)
    return getattr(module, "__file__", None) or cls.__module__, cls.__qualname__


def _unstorable(slots: Sequence[Slot], leaves: Sequence[Leaf]) -> list[str]:
    faults = []
    seen: set[Path] = set()
    for slot, leaf in zip(slots, leaves, strict=True):
        if leaf.role is Role.EPHEMERAL:
            continue
        if leaf.dtype == OPAQUE or (leaf.dtype == "int" and not -(2**63) <= slot.value < 2**63):
            kind = getattr(slot.value, "dtype", type(slot.value).__name__)
            faults.append(
                f"{spell(leaf.path)} holds a value ({kind}) that fits no numeric array; "
                "make it Ephemeral, or pass it in `extras`"
            )
        elif leaf.path in seen:
            faults.append(f"{spell(leaf.path)} is the path of two leaves; rename one")
        elif len(leaf.path) > MAX_DEPTH - 3:  # A layout adds up to three levels.
            faults.append(f"{spell(leaf.path)} is nested more than {MAX_DEPTH - 3} deep")
        seen.add(leaf.path)
    return faults


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise StateError(f"This state cannot be saved:{listing(faults)}", faults)
