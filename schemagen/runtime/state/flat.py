"""Flattens any state to one list of slots, and puts values back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import nnx

from schemagen.core.errors import StateError, summarize
from schemagen.core.paths import Path
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.state import generators, leaves
from schemagen.runtime.state.kinds.base import Node
from schemagen.runtime.state.kinds.pytree import Pytree

Value: TypeAlias = jax.Array | Array | np.generic | complex | jax.ShapeDtypeStruct | leaves.Opaque
Values: TypeAlias = dict[int, Value]  # By the number of the slot.


@dataclass(slots=True)
class Slot:
    """The place of one leaf in a live state. A Variable may have none, or many."""

    path: Path
    node: Node
    leaf: Any  # As the state holds it.
    value: Any  # As it is saved: a `Value`.
    bare: bool = False

    @property
    def variable(self) -> nnx.Variable[Any] | None:
        return self.node.item if isinstance(self.node.item, nnx.Variable) else None

    def restored(self, value: Value) -> Any:
        if isinstance(value, leaves.Opaque):
            return self.leaf
        if generators.is_generator(self.leaf):  # In place, since a data loader may hold it too.
            generators.set_words(self.leaf, value)
            return self.leaf
        return value


def is_state(candidate: object) -> bool:
    """As opposed to a function that builds one. Either may be a callable pytree."""
    if isinstance(candidate, nnx.Pytree | Mapping):
        return True
    return not (jax.tree_util.all_leaves([candidate]) or leaves.is_function(candidate))


class Flat:
    def __init__(self, state: object) -> None:
        if not is_state(state) or isinstance(state, nnx.Variable):
            raise StateError(
                f"A state is a pytree or an nnx.Module, not a {type(state).__name__}. Put its "
                "parts in a dict, or declare its class with `flax.struct.dataclass`."
            )
        self.root = state
        try:
            self.kind = Pytree(state)
            self.slots = [slot for node in self.kind.nodes for slot in _slots(node)]
        except (RecursionError, TypeError, ValueError) as error:
            raise StateError(f"Flax cannot flatten this state. {summarize(error)}") from error

    def rebuild(self, values: Sequence[Value], *, in_place: bool) -> Any:
        pairs = zip(self.slots, values, strict=True)
        items = self.nodes_with([slot.restored(value) for slot, value in pairs])
        return self.kind.rebuild(items, in_place)

    def nodes_with(self, contents: Sequence[Any]) -> list[Any]:
        """Each node anew, with one of `contents` in each slot."""
        # Unflattening runs none of a Variable's hooks, which have had their turn.
        treedef = jax.tree.structure([node.item for node in self.kind.nodes])
        items: list[Any] = jax.tree.unflatten(treedef, contents)
        return items

    def outline(self, contents: Sequence[Any], structure: Callable[[Any], Any]) -> Any:
        """The state's own tree around `contents`, with an `nnx.State` for each module.

        A Variable that is left with nothing but None becomes None itself.
        """
        kind, places = self.kind, {keys: at for at, keys in enumerate(self.kind.keys)}
        modules: dict[int, dict[Any, Any]] = {
            at: {} for at in kind.objects if isinstance(kind.leaves[at], nnx.Pytree)
        }
        new = [None if isinstance(x, nnx.Variable) else structure(x) for x in kind.leaves]
        for node, item in zip(kind.nodes, self.nodes_with(contents), strict=True):
            is_emptied = not jax.tree.leaves(item) and jax.tree.leaves(node.item)
            depth = next(n for n in range(len(node.keys) + 1) if node.keys[:n] in places)
            if (at := places[node.keys[:depth]]) in modules:
                modules[at][node.keys[depth:]] = None if is_emptied else item
            else:
                new[at] = None if is_emptied else item
        for at, nodes in modules.items():
            new[at] = nnx.from_flat_state(nodes)
        return jax.tree.unflatten(kind.treedef, new)


def _slots(node: Node) -> list[Slot]:
    path, item = tuple(map(str, node.keys)), node.item
    held = item.get_raw_value() if isinstance(item, nnx.Variable) else item
    if isinstance(held, jax.Array):
        return [Slot(path, node, held, held)]
    slots = []
    for keys, leaf in jax.tree.leaves_with_path(held):
        inner, value = to_path(keys), leaf
        if generators.is_generator(leaf):
            inner, value = (*inner, generators.algorithm(leaf)), generators.to_words(leaf)
        elif not (leaves.is_numeric(leaf) or isinstance(leaf, leaves.Opaque)):
            value = leaves.Opaque(leaf)
        slots.append(Slot(path + inner, node, leaf, value))
    return slots
