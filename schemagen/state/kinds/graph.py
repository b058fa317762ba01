"""NNX objects, taken together so that a Variable which they share is one node."""

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from schemagen.arrays.keypaths import key_name
from schemagen.plan.paths import is_index
from schemagen.state import leaves
from schemagen.state.generators import is_generator
from schemagen.state.kinds.base import Keys, Node, assign, children
from schemagen.state.nnx_types import is_module, is_nnx, is_variable

# As attributes these hide nothing: Flax has each as a leaf or as a static field.
_PLAIN = frozenset(
    {*leaves.NUMBERS, str, type, types.NoneType, types.FunctionType, types.MethodType}
)


class Graph:
    """The first key of each node is the number of its object."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self.nodes = []
        if not objects:
            return
        from flax import nnx

        self._graphdef, state = nnx.split(objects, graph=True)
        self._split = dict(nnx.to_flat_state(state))
        self._seen: set[int] = set()  # The ids of Variables and modules.
        for keys, item in self._split.items():
            if isinstance(item, nnx.Variable):
                self._seen.add(id(item))
            elif leaves.is_structure(item):
                continue
            self.nodes.append(Node(keys, item))
        for number, item in enumerate(objects):
            self.nodes += self._left_in_graphdef(item, (number,), is_data=False)

    def rebuild(self, items: Sequence[Any], in_place: bool) -> list[Any]:
        if not self._objects:
            return []
        if in_place:
            for node, item in zip(self.nodes, items, strict=True):
                _write(self._objects, node, item)
            return self._objects
        return self._copy_with(items)

    def _copy_with(self, items: Sequence[Any]) -> list[Any]:
        from flax import nnx

        split = dict(self._split)
        outside_split = []
        for node, item in zip(self.nodes, items, strict=True):
            if node.keys in split:
                split[node.keys] = item
            else:
                outside_split.append((node, item))
        objects: list[Any] = nnx.merge(self._graphdef, nnx.from_flat_state(split), copy=False)
        for node, item in outside_split:
            _write(objects, node, item)
        return objects

    def _left_in_graphdef(self, item: Any, keys: Keys, is_data: bool) -> Iterator[Node]:
        """What `nnx.split` leaves in the GraphDef, although it is state or holds some."""
        if id(item) in self._seen or keys in self._split:
            return
        if is_module(item):
            self._seen.add(id(item))
            yield from self._left_in_attributes(item, keys)
        elif is_generator(item) or (is_data and not leaves.is_structure(item)):
            yield Node(keys, item)
        elif leaves.holds_state(item):
            yield Node(keys, leaves.Opaque(item))

    def _left_in_attributes(self, module: Any, keys: Keys) -> Iterator[Node]:
        for name in self._attributes_to_search(module):
            value = vars(module)[name]
            here = (*keys, _attribute_key(module, name))
            if is_nnx(value):
                yield from self._left_in_graphdef(value, here, is_data=False)
                continue
            if leaves.is_structure(value) and jax.tree_util.all_leaves([value]):
                continue
            is_data = name in data_attributes(module)
            for path, item in jax.tree.leaves_with_path(value, is_leaf=is_nnx):
                yield from self._left_in_graphdef(item, (*here, *map(key_name, path)), is_data)

    def _attributes_to_search(self, module: Any) -> list[str]:
        names = []
        for name, value in vars(module).items():
            if type(value) in _PLAIN or id(value) in self._seen:
                continue
            if not name.startswith("_pytree_"):  # Those are Flax's own.
                names.append(name)
        return sorted(names)


def _attribute_key(module: Any, name: str) -> int | str:
    """NNX numbers the items of its lists, which are attributes with digits for names."""
    if is_index(name) and not isinstance(module, Mapping):
        return int(name)
    return name


def _write(objects: list[Any], node: Node, item: Any) -> None:
    if is_variable(node.item):
        if is_variable(item):  # A hijax Variable is a leaf, so its new value comes bare.
            item = item.get_raw_value()
        node.item.set_raw_value(item)
    elif item is not node.item:
        assign(objects, node.keys, item)


def data_attributes(module: Any) -> set[str]:
    """The attributes that are not static. With `pytree=False` there are none."""
    return {str(key) for key in children(module)}
