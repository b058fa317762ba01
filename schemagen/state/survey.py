"""Applies a schema to a live state: names its types, routes its leaves and places them on disk."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from schemagen.arrays.encodings import describe
from schemagen.arrays.placement import is_unreduced
from schemagen.errors import SchemaError, StateError, listing
from schemagen.fields import MAX_DEPTH
from schemagen.plan import layouts
from schemagen.plan.inventory import Inventory, Leaf, step_faults
from schemagen.plan.layouts import collisions
from schemagen.plan.paths import Path, format_path
from schemagen.plan.recognise import as_nnx_twin
from schemagen.plan.routing import Router
from schemagen.plan.spec import (
    ARRAY,
    BARE_ARRAY,
    NNX_ANCESTRY,
    Role,
    Spec,
    TypeAncestry,
    class_name,
)
from schemagen.state import settings, skeletons
from schemagen.state.containers import is_train_state
from schemagen.state.flat import Flat, Slot
from schemagen.state.leaves import Opaque, is_variable, is_variable_type
from schemagen.state.nodes import Node


@dataclass(frozen=True)
class Survey:
    """The result of applying a schema to a live state: its inventory and its on-disk tree.

    The inventory's leaves match the state's slots one to one.
    """

    inventory: Inventory
    # The on-disk tree, with the number of a slot for each array. None if it cannot be written.
    skeleton: Any
    # The main item that the schema's layout names, even for a TrainState's own tree. It is "" if
    # the schema declares `items`, since none of those is the main one.
    item: str

    @property
    def layout(self) -> layouts.Layout:
        """The layout of the inventory, under the item name that the schema's layout gives."""
        own = layouts.named(self.inventory.layout)
        return replace(own, item=self.item)


class _RouterInput(NamedTuple):
    """The facts about a state that routing depends on."""

    root_type: type
    leaves: list[Leaf]


class _Routed(NamedTuple):
    """A cached result of routing, with the input that it holds for."""

    given: _RouterInput
    inventory: Inventory


class Rules:
    """A schema that can be applied to live states, with the Variable types it has met so far."""

    def __init__(
        self,
        spec: Spec,
        classes: Callable[[], Mapping[str, Any]] = dict,
        ancestry: TypeAncestry = NNX_ANCESTRY,
    ) -> None:
        self.spec = spec
        self.ancestry = dict(ancestry)
        self._load_classes = classes
        self._names: dict[type, str] = {}
        self._routed: _Routed | None = None  # Cached, since a run saves the same leaves many times.

    @functools.cached_property
    def _classes(self) -> Mapping[str, type]:
        try:
            classes = self._load_classes()
        except (AttributeError, ImportError) as error:
            raise SchemaError(f"Schema {self.spec.name!r} names an unknown type: {error}") from None
        for name, cls in classes.items():
            if not is_variable_type(cls):
                raise SchemaError(f"Schema {self.spec.name!r}: {name} is no nnx.Variable type.")
        return classes

    @functools.cached_property
    def router(self) -> Router:
        """The router that gives each leaf its collection. First use imports the schema's types."""
        for name, cls in self._classes.items():
            self.ancestry[name] = self._ancestry(cls)
        return Router(self.spec, self.ancestry)

    def type_name(self, node: object) -> str:
        """Returns the name of a Variable's type and records its bases. Others get `ARRAY`."""
        if not is_variable(node):
            return ARRAY
        cls = node.type
        if cls not in self._names:
            name = class_name(cls)
            ancestry = self._ancestry(cls)
            while self.ancestry.setdefault(name, ancestry) != ancestry:
                name += "'"  # Two local classes may share a name.
                ancestry |= {name}
            self._names[cls] = name
        return self._names[cls]

    def _ancestry(self, cls: type) -> frozenset[str]:
        bases = [base for base in cls.__mro__ if is_variable_type(base)]
        # A script that is also imported by its module's name defines each class twice, so classes
        # are matched by file and name.
        origins = set(map(_origin, bases))
        aliases = (name for name, other in self._classes.items() if _origin(other) in origins)
        return frozenset({*map(class_name, bases), *aliases})

    def collection_of(self, node: Node) -> str:
        """Returns the name of the collection that a Variable with no leaves belongs to."""
        leaf = Leaf(tuple(map(str, node.keys)), (), "", self.type_name(node.item))
        routed = self.router.assign([leaf], layouts.NATIVE)
        self.router.refuse_lost(routed)
        return routed[0].collection

    def list_leaves(self, flat: Flat) -> list[Leaf]:
        """Describes each slot as a `Leaf` that has no collection yet."""
        leaves = [self._leaf(slot) for slot in flat.slots]
        for number in settings.find(flat):
            leaves[number] = leaves[number]._replace(setting=True)
        return leaves

    def route(self, flat: Flat) -> Inventory:
        """Returns a state's inventory, with each leaf in its collection but not placed on disk."""
        leaves = self.list_leaves(flat)
        given = _RouterInput(type(flat.root), leaves)
        routed = self._routed
        if routed is None or routed.given != given:
            routed = _Routed(given, self._route(flat, leaves))
            self._routed = routed
        return routed.inventory

    def _route(self, flat: Flat, leaves: list[Leaf]) -> Inventory:
        layout = layouts.named(self.spec.layout)
        if is_train_state(flat.root) and layout is not layouts.ITEMS:
            layout = layouts.TRAIN_STATE
            pairs = zip(leaves, skeletons.own_paths(flat), strict=True)
            leaves = [leaf._replace(disk=path) for leaf, path in pairs]
            if not self.router.is_written_for(leaves):
                # The schema is for an NNX model, so the leaves take that model's paths.
                layout = layouts.AS_IS
                leaves = [leaf._replace(type=ARRAY) for leaf in as_nnx_twin(leaves, self.spec)]
        leaves = self.router.assign(leaves, layout)
        self.router.refuse_lost(leaves)
        leaves = [self._unmark_if_saved_by_name(leaf) for leaf in leaves]
        return Inventory(tuple(leaves), self.spec.name, self.spec.version, layout.name)

    def survey(self, flat: Flat, *, strict: bool = True) -> Survey:
        """Routes a state's leaves and places them on disk, or raises if it cannot be saved.

        With `strict=False`, the faults that `lint` has rules for are left for it to report.
        """
        inventory = self.route(flat)
        _refuse(_unstorable(flat.slots, inventory.leaves))
        layout = layouts.named(inventory.layout)
        leaves, tree = skeletons.arrange(
            layout, self.router, flat, inventory.leaves, self.type_name
        )
        if strict:
            _refuse(self._explain_dropped(flat, leaves))
            faults = step_faults(leaves) + collisions(leaves, for_orbax=False)
            _refuse([text for _, text in faults])
        item = layouts.named(self.spec.layout).item
        return Survey(replace(inventory, leaves=leaves), tree, item)

    def _explain_dropped(self, flat: Flat, leaves: Sequence[Leaf]) -> list[str]:
        """Returns a line of explanation for each leaf that a save would lose."""
        lines = []
        for slot, leaf in zip(flat.slots, leaves, strict=True):
            if leaf.is_dropped:
                held = slot.value.leaf if isinstance(slot.value, Opaque) else slot.leaf
                kind = getattr(held, "dtype", type(held).__name__)
                cause = self.router.why_dropped(leaf)
                lines.append(f"{format_path(leaf.path)} holds a value ({kind}) that {cause}")
        return lines

    def _leaf(self, slot: Slot) -> Leaf:
        type_name = BARE_ARRAY if slot.bare else self.type_name(slot.node.item)
        weak = isinstance(slot.value, jax.Array) and getattr(slot.value, "weak_type", False)
        shape, dtype = describe(slot.value)
        return Leaf(slot.path, shape, dtype, type_name, weak=weak)

    def _unmark_if_saved_by_name(self, leaf: Leaf) -> Leaf:
        """Clears a leaf's `setting` flag if the schema saves it under its whole path.

        That is how a schema says that training changes the value. For a dropout rate at
        `model/drop/p`, `Aux(under="model/drop/p")` clears the flag and `Aux(under="model")` does
        not.
        """
        if not leaf.is_saved_setting:
            return leaf
        claims = self.router.claims(leaf.path, leaf.type)
        is_named = any(len(claim.prefix) == len(leaf.path) for claim in claims)
        return leaf._replace(setting=not is_named)


def _origin(cls: type) -> tuple[str, str]:
    """Returns the file that defines a class, and the class's qualified name."""
    module = sys.modules.get(cls.__module__)
    return getattr(module, "__file__", None) or cls.__module__, cls.__qualname__


def _unstorable(slots: Sequence[Slot], leaves: Sequence[Leaf]) -> list[str]:
    """Returns a line of explanation for each leaf that a checkpoint cannot hold."""
    faults = []
    seen: set[Path] = set()
    for slot, leaf in zip(slots, leaves, strict=True):
        if leaf.role is Role.EPHEMERAL:
            continue
        if leaf.dtype == "int" and not -(2**63) <= slot.value < 2**63:
            faults.append(
                f"{format_path(leaf.path)} holds a value of over 64 bits; pass it in `extras`"
            )
        elif is_unreduced(slot.value):
            faults.append(
                f"{format_path(leaf.path)} is unreduced, so each device holds only a term of its "
                "value; keep the sum in the state, which `jax.reshard` computes"
            )
        elif leaf.path in seen:
            faults.append(f"{format_path(leaf.path)} is the path of two leaves; rename one")
        elif len(leaf.path) > MAX_DEPTH - 3:  # A layout adds up to three levels.
            faults.append(f"{format_path(leaf.path)} is nested more than {MAX_DEPTH - 3} deep")
        seen.add(leaf.path)
    return faults


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise StateError(f"This state cannot be saved:{listing(faults)}", faults)
