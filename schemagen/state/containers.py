"""Walks the containers of a state, and gets and sets what they hold.

A *container* is an NNX module, or any other pytree that is not a leaf, such as a dict.
"""

import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax

from schemagen.plan.paths import Path
from schemagen.state.leaves import is_graphdef, is_module, is_variable

Keys = tuple[Any, ...]  # A path as NNX has it: with integers and tuples among the strings.

_ATOMS = frozenset({type(None), bool, int, float, str})
_FLAX_BOOKKEEPING = "_pytree_"  # The prefix of the attributes that Flax adds to a module.


def key_name(entry: Any) -> Any:
    """Returns the key, index or attribute name in an entry of a JAX key path."""
    match entry:
        case jax.tree_util.SequenceKey():
            return entry.idx
        case jax.tree_util.GetAttrKey():
            return entry.name
        case _:
            return entry.key


def to_keys(key_path: Sequence[Any]) -> Keys:
    """Converts a JAX key path to a tuple of its keys, indices and attribute names."""
    return tuple(map(key_name, key_path))


def to_path(key_path: Sequence[Any]) -> Path:
    """Converts a JAX key path to a tuple of strings."""
    return tuple(str(key_name(entry)) for entry in key_path)


def is_pytree_leaf(item: object) -> bool:
    """Returns whether JAX treats `item` as a leaf, and does not look inside it."""
    return jax.tree_util.all_leaves([item])


def is_train_state(state: object) -> bool:
    """Returns whether `state` is a pytree dataclass with the fields of Flax's TrainState."""
    fields = getattr(type(state), "__dataclass_fields__", {})
    if not fields.keys() >= {"step", "params", "opt_state"}:
        return False
    return not is_module(state) and not is_pytree_leaf(state)


def children(container: Any) -> dict[Any, Any]:
    """Returns the direct children of a pytree, by key."""
    found = jax.tree.leaves_with_path(container, is_leaf=lambda item: item is not container)
    return {key_name(path[0]): item for path, item in found if path}


def child(container: Any, key: Any) -> Any:
    """Returns the child at `key` of a mapping, a sequence, a module or any other pytree."""
    if isinstance(container, Mapping):
        return container[key]
    if isinstance(container, list | tuple) and isinstance(key, int):
        return container[key]
    if is_module(container):
        return getattr(container, str(key))
    return children(container)[key]


def data_attributes(module: Any) -> set[str]:
    """Returns the names of a module's non-static attributes. `pytree=False` leaves none."""
    return {str(key) for key in children(module)}


def contents_of(container: Any) -> Mapping[str, Any]:
    """Returns what a container holds, keyed by the segment that each item adds to a path."""
    if is_module(container):
        attributes = vars(container).items()
        return {name: item for name, item in attributes if not name.startswith(_FLAX_BOOKKEEPING)}
    if isinstance(container, Mapping) and is_pytree_leaf(container):
        container = dict(container)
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


def assign(container: Any, keys: Keys, value: Any) -> Any:
    """Sets the leaf at `keys`, which is not a Variable.

    Returns `container`, or an updated copy if it is immutable.
    """
    if not keys:
        return value
    key = keys[0]
    old = child(container, key)
    new = assign(old, keys[1:], value)
    if new is old:
        return container
    if is_module(container):
        setattr(container, str(key), new)
        return container
    if isinstance(container, MutableMapping | list):
        container[key] = new
        return container
    return _copy_with_child(container, key, new)


def _copy_with_child(container: Any, key: Any, new: Any) -> Any:
    def choose(key_path: Sequence[Any], old: Any) -> Any:
        return new if key_name(key_path[0]) == key else old

    return jax.tree.map_with_path(choose, container, is_leaf=lambda item: item is not container)


class Container(NamedTuple):
    """A container of a state, with its path and what it holds."""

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
        contents = contents_of(item)
        yield Container(path, item, contents)
        for key in sorted(contents, reverse=True):
            if _is_container(contents[key]):
                pending.append(((*path, key), contents[key]))


def _is_container(item: object) -> bool:
    if type(item) in _ATOMS or is_variable(item):
        return False
    if is_module(item):
        return True
    return not is_pytree_leaf(item) and not is_graphdef(item)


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
