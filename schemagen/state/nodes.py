"""Finds the nodes and containers of a pytree or an NNX graph, and gets and sets their children."""

import dataclasses
import types
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax

from schemagen.plan.paths import Path, is_index
from schemagen.state import leaves
from schemagen.state.generators import is_generator
from schemagen.state.leaves import is_graphdef, is_module, is_nnx, is_nnx_state, is_variable


def key_name(entry: Any) -> Any:
    """Returns the key, index or attribute name in an entry of a JAX key path."""
    match entry:
        case jax.tree_util.SequenceKey():
            return entry.idx
        case jax.tree_util.GetAttrKey():
            return entry.name
        case _:
            return entry.key


def to_path(key_path: Sequence[Any]) -> Path:
    """Converts a JAX key path to a tuple of strings."""
    return tuple(str(key_name(entry)) for entry in key_path)


Keys = tuple[Any, ...]  # A path as NNX has it: with integers and tuples among the strings.


class Node(NamedTuple):
    """A Variable, or a leaf outside any Variable, with its path.

    Structure, such as a function or a string, is never a node.
    """

    keys: Keys
    item: Any


def children(node: Any) -> dict[Any, Any]:
    """Returns the direct children of a pytree, by key."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda item: item is not node)
    return {key_name(path[0]): item for path, item in found if path}


def child(node: Any, key: Any) -> Any:
    """Returns the child at `key` of a mapping, a sequence, a module or any other pytree."""
    if isinstance(node, Mapping):
        return node[key]
    if isinstance(node, list | tuple) and isinstance(key, int):
        return node[key]
    if is_module(node):
        return getattr(node, str(key))
    return children(node)[key]


def assign(node: Any, keys: Keys, value: Any) -> Any:
    """Sets the leaf at `keys`, which is not a Variable.

    Returns `node`, or an updated copy if `node` is immutable.
    """
    if not keys:
        return value
    key = keys[0]
    old = child(node, key)
    new = assign(old, keys[1:], value)
    if new is old:
        return node
    if is_module(node):
        setattr(node, str(key), new)
        return node
    if isinstance(node, MutableMapping | list):
        node[key] = new
        return node
    return _copy_with(node, key, new)


def _copy_with(node: Any, key: Any, new: Any) -> Any:
    def choose(path: Keys, old: Any) -> Any:
        if key_name(path[0]) == key:
            return new
        return old

    return jax.tree.map_with_path(choose, node, is_leaf=lambda item: item is not node)


# Attributes of these types hide no state: Flax treats each as a leaf or as a static field.
_PLAIN = frozenset(
    {*leaves.NUMBERS, str, type, types.NoneType, types.FunctionType, types.MethodType}
)


class Graph:
    """The NNX objects of a state, split together so that shared Variables stay shared.

    The first key of each of its `nodes` is the index of the object that holds the node.
    """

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
        """Returns the objects with one of `items` at each node: as copies, unless `in_place`."""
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
        """Yields the nodes that `nnx.split` leaves in the GraphDef, though they hold state.

        An example is `self.rng = np.random.default_rng(0)` in a module. `is_data` says whether
        `item` lies in an attribute that Flax treats as data, and not as static.
        """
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
            if not name.startswith("_pytree_"):  # Flax's own bookkeeping.
                names.append(name)
        return sorted(names)


def _attribute_key(module: Any, name: str) -> int | str:
    """Returns an attribute's key as NNX has it: an integer for an item of an NNX list."""
    if is_index(name) and not isinstance(module, Mapping):
        return int(name)
    return name


def _write(objects: list[Any], node: Node, item: Any) -> None:
    if is_variable(node.item):
        if is_variable(item):  # Unless JAX treats the Variable as a leaf (hijax), it is wrapped.
            item = item.get_raw_value()
        node.item.set_raw_value(item)
    elif item is not node.item:
        assign(objects, node.keys, item)


def data_attributes(module: Any) -> set[str]:
    """Returns the names of a module's non-static attributes. `pytree=False` leaves none."""
    return {str(key) for key in children(module)}


def is_train_state(state: object) -> bool:
    """Returns whether `state` is a pytree dataclass with the fields of Flax's TrainState."""
    fields = getattr(type(state), "__dataclass_fields__", {})
    if not fields.keys() >= {"step", "params", "opt_state"}:
        return False
    return not is_module(state) and not jax.tree_util.all_leaves([state])


def flatten_outer(root: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Flattens a state with paths, and treats each NNX object as a leaf.

    A mapping at the root need not be a registered pytree.
    """
    if not is_nnx(root) and jax.tree_util.all_leaves([root]):
        root = dict(root)
    return jax.tree.flatten_with_path(root, is_leaf=is_nnx)


class Pytree:
    """A state's outer tree, in which each NNX object counts as one leaf.

    Attributes:
        is_graph: whether NNX's transforms treat the root as one graph, and change it in place.
        leaves: the leaves of the outer tree.
        keys: the path of each of them.
        graph_positions: the positions in `leaves` of those that belong to the `Graph`.
        nodes: the nodes of the `Graph`, and then the other leaves that are state.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self.is_graph = _is_graph(root)
        flat, self.treedef = flatten_outer(root)
        self.keys = [tuple(map(key_name, path)) for path, _ in flat]
        self.leaves = [leaf for _, leaf in flat]

        self.graph_positions: list[int] = []
        self._loose: list[int] = []
        for position, leaf in enumerate(self.leaves):
            if is_module(leaf) or (self.is_graph and is_variable(leaf)):
                self.graph_positions.append(position)
            elif is_variable(leaf) or not leaves.is_structure(leaf):
                self._loose.append(position)
        # A shared Variable takes its first path.
        self.graph_positions.sort(key=self.keys.__getitem__)
        self._graph = Graph([self.leaves[position] for position in self.graph_positions])

        self.nodes = []
        for node in self._graph.nodes:
            object_keys = self.keys[self.graph_positions[node.keys[0]]]
            self.nodes.append(Node(object_keys + node.keys[1:], node.item))
        for position in self._loose:
            self.nodes.append(Node(self.keys[position], self.leaves[position]))

    def rebuild(self, items: Sequence[Any], in_place: bool) -> Any:
        """Returns the state with one of `items` at each node.

        With `in_place`, modules are updated wherever they lie, and so are a graph's containers.
        """
        graph_size = len(self._graph.nodes)
        objects = self._graph.rebuild(items[:graph_size], in_place)
        new_leaves = list(self.leaves)
        for position, item in zip(self.graph_positions, objects, strict=True):
            new_leaves[position] = item
        for position, item in zip(self._loose, items[graph_size:], strict=True):
            new_leaves[position] = item
        state = jax.tree.unflatten(self.treedef, new_leaves)
        if not (in_place and self.is_graph):
            return state
        if not isinstance(self._root, MutableMapping) and type(state) is not type(self._root):
            return type(self._root)(state)  # A read-only mapping, which was flattened as a dict.
        return _update_in_place(self._root, state)


def _is_graph(root: object) -> bool:
    """Returns whether a root is one graph that changes in place, as a module or a mapping is.

    Any other root is a value, whose fields must not be tied: a model and its EMA may start as one
    `nnx.State`, and then differ.
    """
    if is_module(root):
        return True
    if is_nnx_state(root) or dataclasses.is_dataclass(root):
        return False
    return isinstance(root, Mapping)


def _update_in_place(old: Any, new: Any) -> Any:
    """Fills the mutable containers of `old` from `new`, so that they keep their identity."""
    if old is new or not isinstance(old, MutableMapping | list):
        return new
    keys = range(len(old)) if isinstance(old, list) else list(old)
    for key in keys:
        item = _update_in_place(old[key], new[key])
        if item is not old[key]:
            old[key] = item
    return old


_ATOMS = frozenset({type(None), bool, int, float, str})


class Container(NamedTuple):
    """A module or an inner pytree node of a state, with its path and what it holds."""

    path: Path
    item: Any
    contents: Mapping[str, Any]


def walk(root: Any) -> Iterator[Container]:
    """Yields each container of a state once, parents first. It does not enter Variables."""
    seen: dict[int, Any] = {}  # Keeps the containers alive, so that no id is reused.
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        container = Container(path, item, contents_of(item))
        yield container
        for key in sorted(container.contents, reverse=True):
            if _is_container(container.contents[key]):
                pending.append(((*path, key), container.contents[key]))


def _is_container(item: object) -> bool:
    if type(item) in _ATOMS or is_variable(item):
        return False
    return is_module(item) or not (jax.tree_util.all_leaves([item]) or is_graphdef(item))


def contents_of(container: Any) -> Mapping[str, Any]:
    """Returns what a container holds, keyed by the segment that each item adds to a path."""
    if is_module(container):  # `_pytree_` attributes are Flax's own bookkeeping.
        return {key: x for key, x in vars(container).items() if not key.startswith("_pytree_")}
    if isinstance(container, Mapping):
        container = dict(container) if jax.tree_util.all_leaves([container]) else container
    if type(container) is dict:
        return {str(key): item for key, item in container.items()}
    return {str(key): item for key, item in children(container).items()}


def attributes_of(container: Any) -> Mapping[str, Any]:
    """Returns a container's fields or attributes, or nothing for a module or a mapping."""
    if is_module(container) or isinstance(container, Mapping):
        return {}  # `contents_of` already returns them.
    if dataclasses.is_dataclass(container):
        fields = dataclasses.fields(container)
        return {field.name: getattr(container, field.name, None) for field in fields}
    return getattr(container, "__dict__", {})


class ContainerFinder:
    """A lookup of the objects in a state by path, which opens each container once at most."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._opened: dict[Path, Mapping[str, Any]] = {}

    def at(self, path: Path) -> Any:
        """Returns the object at `path`, or None if there is none. A Variable gives its value."""
        item = self._root
        for depth, key in enumerate(path):
            parent = path[:depth]
            if parent not in self._opened:
                self._opened[parent] = {**attributes_of(item), **contents_of(item)}
            item = self._opened[parent].get(key)
            if is_variable(item):
                item = item.get_raw_value()
        return item
