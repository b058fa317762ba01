"""Flattens every kind of state to one list of slots, and puts values back."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState

from schemagen.core.errors import StateError, summarize
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays.keypaths import key_name, to_path

Keys = tuple[Any, ...]  # A path as NNX has it: with integers and tuples among the strings.

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@dataclass(slots=True)
class Slot:
    """One array of a state. A Variable may hold none, or many."""

    path: Path
    keys: Keys  # Of its Variable, if it has one.
    value: Any
    variable: nnx.Variable[Any] | None = None
    bare: bool = False


def is_linen(state: object) -> bool:
    """Whether this is a TrainState, or any pytree dataclass with the same three fields."""
    fields = getattr(type(state), "__dataclass_fields__", {})
    alike = fields.keys() >= {"step", "params", "opt_state"} and not isinstance(state, nnx.Pytree)
    return isinstance(state, TrainState) or (alike and not jax.tree_util.all_leaves([state]))


def is_state(candidate: object) -> bool:
    return isinstance(candidate, nnx.Pytree | Mapping) or is_linen(candidate)


class LinenState:
    """A Linen TrainState, which is a plain pytree."""

    def __init__(self, state: object) -> None:
        flat, self._treedef = jax.tree.flatten_with_path(state)
        self.slots = [Slot(to_path(keys), (), value) for keys, value in flat]

    def rebuild(self, values: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self._treedef, values)

    update = rebuild  # It is immutable.


class NnxState:
    """A module, a mapping of modules, or an `nnx.State`."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._graphdef = None
        if isinstance(root, nnx.State):
            state = root
        else:
            try:
                self._graphdef, state = nnx.split(_as_graph(root), graph=True)
            except (TypeError, ValueError) as error:
                raise StateError(f"Flax cannot flatten this state. {summarize(error)}") from error
        self.nodes: list[tuple[Keys, Any]] = list(nnx.to_flat_state(state))
        self.slots: list[Slot] = []
        # Variables that hold a pytree, perhaps an empty one, with the numbers of their slots.
        self.containers: list[tuple[Path, nnx.Variable[Any], range]] = []
        for keys, node in self.nodes:
            path = tuple(map(str, keys))
            variable = node if isinstance(node, nnx.Variable) else None
            value = node if variable is None else variable.get_raw_value()
            inner = (
                [((), value)] if isinstance(value, _ARRAYS) else jax.tree.leaves_with_path(value)
            )
            if variable is not None and (not inner or inner[0][0]):
                first = len(self.slots)
                self.containers.append((path, variable, range(first, first + len(inner))))
            self.slots += [Slot(path + to_path(more), keys, x, variable) for more, x in inner]

    def rebuild(self, values: Sequence[Any]) -> Any:
        """A new object of the same kind, with the same ties."""
        state = nnx.from_flat_state(self._new_nodes(values))
        return state if self._graphdef is None else nnx.merge(self._graphdef, state, copy=False)

    def update(self, values: Sequence[Any]) -> Any:
        """Changes the object in place; an `nnx.State` is a value, so it is rebuilt."""
        if self._graphdef is None:
            return self.rebuild(values)
        for (keys, old), (_, new) in zip(self.nodes, self._new_nodes(values), strict=True):
            if isinstance(old, nnx.Variable):
                old.set_raw_value(new.get_raw_value())
            elif new is not old:
                self.root = _assign(self.root, keys, new)
        return self.root

    def _new_nodes(self, values: Sequence[Any]) -> list[tuple[Keys, Any]]:
        # Unflattening runs none of a Variable's hooks, which have had their turn.
        nodes = jax.tree.unflatten(jax.tree.structure([node for _, node in self.nodes]), values)
        return [(keys, node) for (keys, _), node in zip(self.nodes, nodes, strict=True)]


Flat = NnxState | LinenState


def flatten(state: object) -> Flat:
    if not is_state(state):
        raise StateError(
            "A state is an nnx.Module, a mapping of modules, an nnx.State or a Linen TrainState, "
            f"not a {type(state).__name__}. For several objects, use a dict: "
            '{"model": model, "optimizer": optimizer}.'
        )
    return LinenState(state) if is_linen(state) else NnxState(state)


def child(node: Any, key: Any) -> Any:
    if isinstance(node, Mapping) or (isinstance(node, list | tuple) and isinstance(key, int)):
        return node[key]
    return getattr(node, str(key))


def _as_graph(root: Any) -> Any:
    if not isinstance(root, Mapping):
        return root
    if numbers := [spell(path) for path in _plain_numbers(dict(root), ())]:
        raise StateError(
            f"Flax leaves plain numbers out of a state, so {', '.join(numbers)} would be lost. "
            "Wrap each in nnx.Variable(...), or pass it in `extras`."
        )
    return root if isinstance(root, nnx.Pytree) else dict(root)


def _plain_numbers(node: Any, path: Path) -> Iterator[Path]:
    if isinstance(node, int | float | np.generic):
        yield path
    elif isinstance(node, dict | list | tuple):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _plain_numbers(item, (*path, str(key)))


def _assign(node: Any, keys: Keys, value: Any) -> Any:
    """Sets a leaf that is no Variable. Returns `node`, or its copy if that is immutable."""
    if not keys:
        return value
    old = child(node, keys[0])
    new = _assign(old, keys[1:], value)
    if new is old:
        return node
    if isinstance(node, nnx.Pytree):
        setattr(node, str(keys[0]), new)
    elif isinstance(node, MutableMapping | list):
        node[keys[0]] = new
    elif isinstance(node, Mapping):
        rebuild: Any = type(node)
        return rebuild({**node, keys[0]: new})
    else:
        return jax.tree.map_with_path(
            lambda path, item: new if key_name(path[0]) == keys[0] else item,
            node,
            is_leaf=lambda item: item is not node,
        )
    return node
