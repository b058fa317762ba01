"""NNX objects, taken together so that a Variable which they share is one node."""

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from schemagen.core.paths import is_index
from schemagen.runtime.arrays.keypaths import key_name
from schemagen.runtime.state import leaves
from schemagen.runtime.state.generators import is_generator
from schemagen.runtime.state.kinds.base import Keys, Kind, Node, assign

# As attributes these hide nothing: Flax has each as a leaf or as a static field.
_PLAIN = frozenset(
    {*leaves.NUMBERS, str, type, types.NoneType, types.FunctionType, types.MethodType}
)


def is_nnx(item: object) -> bool:
    return isinstance(item, nnx.Pytree | nnx.Variable)


class Graph(Kind):
    """The first key of each node is the number of its object."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self._graphdef, state = nnx.split(objects, graph=True)
        self._split = dict(nnx.to_flat_state(state))
        self.nodes = [
            Node(keys, item)
            for keys, item in self._split.items()
            if isinstance(item, nnx.Variable) or not leaves.is_structure(item)
        ]
        self._seen = {id(item) for item in self._split.values() if isinstance(item, nnx.Variable)}
        for number, item in enumerate(objects):
            self.nodes += self._left_in_graphdef(item, (number,), False)

    def rebuild(self, items: Sequence[Any], in_place: bool) -> list[Any]:
        pairs, objects = list(zip(self.nodes, items, strict=True)), self._objects
        if not in_place:
            split = {node.keys: item for node, item in pairs if node.keys in self._split}
            state = nnx.from_flat_state(self._split | split)
            objects = nnx.merge(self._graphdef, state, copy=False)
            pairs = [(node, item) for node, item in pairs if node.keys not in split]
        for node, item in pairs:
            if isinstance(node.item, nnx.Variable):  # A hijax one is a leaf, so `item` is bare.
                node.item.set_raw_value(item.get_raw_value() if is_nnx(item) else item)
            elif item is not node.item:
                assign(objects, node.keys, item)
        return objects

    def _left_in_graphdef(self, item: Any, keys: Keys, is_data: bool) -> Iterator[Node]:
        """What `nnx.split` leaves in the GraphDef, although it is state or holds some."""
        if id(item) in self._seen or keys in self._split:
            return
        if isinstance(item, nnx.Pytree):
            self._seen.add(id(item))
            yield from self._left_in_graphdef_in(item, keys)
        elif is_generator(item) or (is_data and not leaves.is_structure(item)):
            yield Node(keys, item, not isinstance(item, jax.ShapeDtypeStruct))
        elif leaves.holds_state(item):
            yield Node(keys, leaves.Opaque(item), True)

    def _left_in_graphdef_in(self, module: nnx.Pytree, keys: Keys) -> Iterator[Node]:
        unsettled = [
            (name, value)
            for name, value in vars(module).items()
            if not (type(value) in _PLAIN or id(value) in self._seen or name.startswith("_pytree_"))
        ]
        for name, value in sorted(unsettled):
            key = int(name) if is_index(name) and not isinstance(module, Mapping) else name
            if is_nnx(value):
                yield from self._left_in_graphdef(value, (*keys, key), False)
            elif not leaves.is_structure(value) or not jax.tree_util.all_leaves([value]):
                is_data = name in data_attributes(module)
                for path, item in jax.tree.leaves_with_path(value, is_leaf=is_nnx):
                    yield from self._left_in_graphdef(
                        item, (*keys, key, *map(key_name, path)), is_data
                    )


def data_attributes(module: nnx.Pytree) -> set[str]:
    """With `pytree=False` there are none."""
    data = jax.tree.leaves_with_path(module, is_leaf=lambda item: item is not module)
    return {str(key_name(path[0])) for path, _ in data if path}
