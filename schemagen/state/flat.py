"""Flattens any state to one list of slots, and puts values back.

A *slot* holds a leaf's value, which a `Leaf` only describes. The nth slot belongs to the nth leaf.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

from schemagen.arrays.regions import Array
from schemagen.errors import StateError, summarize
from schemagen.plan.paths import Path
from schemagen.state import generators, leaves
from schemagen.state.containers import Container, Keys, to_path, walk
from schemagen.state.leaves import is_module, is_variable
from schemagen.state.nodes import Node, OuterTree

if TYPE_CHECKING:
    from flax import nnx

Value: TypeAlias = jax.Array | Array | np.generic | complex | jax.ShapeDtypeStruct | leaves.Opaque
Values: TypeAlias = dict[int, Value]  # Keyed by slot number.


@dataclass(slots=True)
class Slot:
    """The place of one leaf in a live state. A Variable may have none, or many."""

    path: Path
    node: Node
    leaf: Any  # As the state holds it.
    value: Any  # As it is saved: a `Value`.
    bare: bool = False  # Whether it is an array that Flax takes for a static attribute.

    @property
    def variable(self) -> "nnx.Variable[Any] | None":
        """The `nnx.Variable` that holds this leaf, or None if it lies outside any."""
        if is_variable(self.node.item):
            return self.node.item
        return None

    def restored(self, value: Value) -> Any:
        """Returns what the state should hold here, given the value that was loaded."""
        if isinstance(value, leaves.Opaque):
            return self.leaf
        if generators.is_generator(self.leaf):  # In place, since a data loader may hold it too.
            generators.set_words(self.leaf, value)
            return self.leaf
        return value


def is_state(candidate: object) -> bool:
    """Returns whether `candidate` is a state, and not a function that builds one.

    Being callable does not settle it, since either may be a callable pytree.
    """
    if is_module(candidate) or isinstance(candidate, Mapping):
        return True
    return not (jax.tree_util.all_leaves([candidate]) or leaves.is_function(candidate))


class Flat:
    """A state flattened to a list of slots, from which it can be rebuilt with other values.

    Attributes:
        root: the state itself.
        tree: its outer tree and its nodes.
        slots: one slot for each leaf. A leaf's *number* is its index in this list.
    """

    def __init__(self, state: object) -> None:
        if not is_state(state) or is_variable(state):
            raise StateError(
                f"A state is a pytree or an nnx.Module, not a {type(state).__name__}. Put its "
                "parts in a dict, or declare its class with `flax.struct.dataclass`."
            )
        self.root = state
        try:
            self.tree = OuterTree(state)
            self.slots: list[Slot] = []
            for node in self.tree.nodes:
                self.slots += _slots(node)
        except (RecursionError, TypeError, ValueError) as error:
            raise StateError(f"Flax cannot flatten this state. {summarize(error)}") from error

    @functools.cached_property
    def containers(self) -> list[Container]:
        """The containers of the state, each listed once and before those inside it."""
        return list(walk(self.root))

    def rebuild(self, values: Sequence[Value], *, in_place: bool) -> Any:
        """Returns the state with one of `values` in each slot.

        With `in_place`, its modules are updated instead of copied.
        """
        pairs = zip(self.slots, values, strict=True)
        items = self.nodes_with([slot.restored(value) for slot, value in pairs])
        return self.tree.rebuild(items, in_place)

    def nodes_with(self, contents: Sequence[Any]) -> list[Any]:
        """Returns a copy of each node, with one of `contents` in each slot."""
        # Unflattening skips a Variable's hooks, which already ran when the values were first set.
        treedef = jax.tree.structure([node.item for node in self.tree.nodes])
        items: list[Any] = jax.tree.unflatten(treedef, contents)
        return items

    def own_tree(self, contents: Sequence[Any], structure: Callable[[Any], Any]) -> Any:
        """Returns the state's own tree around `contents`, with an `nnx.State` for each module.

        `structure` gives the replacement for a leaf that is not state, such as a function. A
        Variable that is left with nothing but None becomes None itself.
        """
        kind = self.tree
        positions = {keys: position for position, keys in enumerate(kind.keys)}
        outer = [structure(leaf) for leaf in kind.leaves]
        module_nodes: dict[int, dict[Keys, Any]] = {}
        for position, leaf in enumerate(kind.leaves):
            if is_module(leaf):
                module_nodes[position] = {}
            elif is_variable(leaf):
                outer[position] = None  # A shared Variable's second path has no node to fill it.

        for node, item in zip(kind.nodes, self.nodes_with(contents), strict=True):
            if not jax.tree.leaves(item) and jax.tree.leaves(node.item):
                item = None
            # Find the outer leaf that holds the node: `model`, for the node `model/dense/kernel`.
            depth = 0
            while node.keys[:depth] not in positions:
                depth += 1
            position = positions[node.keys[:depth]]
            if position in module_nodes:
                module_nodes[position][node.keys[depth:]] = item
            else:
                outer[position] = item
        for position, nodes in module_nodes.items():
            outer[position] = to_nnx_state(nodes)
        return jax.tree.unflatten(kind.treedef, outer)


def to_nnx_state(nodes: Mapping[Keys, Any]) -> Any:
    """Builds a nested `nnx.State` from nodes that are keyed by their paths."""
    from flax import nnx

    return nnx.from_flat_state(nodes)


def _slots(node: Node) -> list[Slot]:
    """Returns a node's slots. A Variable at `v` that holds `{"a": x}` has one, at `v/a`."""
    path = tuple(map(str, node.keys))
    held = node.item
    if is_variable(held):
        held = held.get_raw_value()
    if isinstance(held, jax.Array):
        return [Slot(path, node, held, held)]
    slots = []
    for keys, leaf in jax.tree.leaves_with_path(held):
        leaf_path = path + to_path(keys)
        value = leaf
        if generators.is_generator(leaf):
            leaf_path += (generators.algorithm(leaf),)
            value = generators.to_words(leaf)
        elif not (leaves.is_numeric(leaf) or isinstance(leaf, leaves.Opaque)):
            value = leaves.Opaque(leaf)
        slots.append(Slot(leaf_path, node, leaf, value))
    return slots
