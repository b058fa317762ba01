"""Finds and sets a state's static values, and reads its containers' classes and child order.

A static value is a plain attribute that is not a leaf, such as a module's dropout rate.
"""

import contextlib
import copy
import enum
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax

from schemagen.errors import MismatchError, UsageError
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, is_index
from schemagen.plan.spec import Role
from schemagen.state.containers import (
    Container,
    ContainerFinder,
    assign,
    attributes_of,
    children,
    contents_of,
)
from schemagen.state.flat import Flat
from schemagen.state.leaves import is_module
from schemagen.state.tagged import TaggedCopy, decode

# What Flax's `train()` and `eval()` set on a module. A restore always keeps the target's.
_FLAX_MODES = frozenset({"deterministic", "use_running_average"})

_COLLECTIONS = (list, tuple, dict, set)


def find(flat: Flat) -> dict[Path, Any]:
    """Returns a state's static values as JSON, by path. A list or a dict of them counts as one."""
    holds_leaves = {slot.path[:end] for slot in flat.slots for end in range(len(slot.path) + 1)}
    found: dict[Path, Any] = {}
    for container in flat.containers:
        path = container.path
        if path not in holds_leaves and any(path[:end] in found for end in range(len(path) + 1)):
            continue  # It lies in a list or dict that is already recorded as one value.
        for name, item in (_static_fields(container) | dict(container.contents)).items():
            is_mode = name in _FLAX_MODES and is_module(container.item)
            if not is_mode and (*path, name) not in holds_leaves:
                with contextlib.suppress(UsageError):  # Skip it if it is no plain value.
                    found[*path, name] = _encode(item, name)
    return found


def _static_fields(container: Container) -> dict[str, Any]:
    """Returns a pytree's attributes, less those that hold a child which goes by another key.

    If a class flattens `self.w` to the child "0", then `w` is left out and `self.rate` stays.
    """
    fields = attributes_of(container.item)
    unnamed = {id(child) for name, child in container.contents.items() if name not in fields}
    static = {}
    for name, value in fields.items():
        parts = jax.tree.leaves(value, is_leaf=lambda part: id(part) in unnamed) if unnamed else []
        if unnamed.isdisjoint(map(id, parts)):
            static[name] = value
    return static


def _encode(item: Any, name: str) -> Any:
    if item is None:
        return None
    if isinstance(item, enum.Enum):
        return {"enum": [type(item).__qualname__, item.name]}
    for kind in (bool, int, float, str):
        if isinstance(item, kind):
            return kind(item)
    if not isinstance(item, _COLLECTIONS):
        raise UsageError(f"{name} is no static value.")
    return TaggedCopy(item, name).value


def assign_all(state: Any, values: Mapping[Path, Any]) -> Any:
    """Sets static values from their JSON. Returns the state, or its copy if that is immutable."""
    for path, value in values.items():
        old = ContainerFinder(state).at(path)
        state = replace_at(state, path, _decode(value, old))
    return state


def replace_at(node: Any, path: Path, value: Any) -> Any:
    """Sets a child or a static attribute. Returns `node`, or its copy if that is immutable."""
    if not path:
        return value
    name, contents = path[0], contents_of(node)
    old = contents[name] if name in contents else getattr(node, name, None)
    new = replace_at(old, path[1:], value)
    if new is old:
        return node
    if is_module(node):
        setattr(node, name, new)
        return node
    keys = {str(key): key for key in (node if isinstance(node, Mapping) else children(node))}
    if isinstance(node, MutableMapping):
        node[keys.get(name, name)] = new
        return node
    if name in keys:
        return assign(node, (keys[name],), new)
    node = copy.copy(node)
    object.__setattr__(node, name, new)  # Its class may be frozen.
    return node


def _decode(value: Any, old: Any) -> Any:
    match value:
        case {"enum": [kind, name]}:
            named = [type(old)]
            if not isinstance(old, enum.Enum):
                named = [each for each in _enums(enum.Enum) if each.__qualname__ == kind]
            if not named or name not in named[-1].__members__:
                raise MismatchError(
                    f"The checkpoint holds {kind}.{name}, which the code no longer has."
                )
            return named[-1][name]
    return decode(value)


def _enums(base: Any) -> list[Any]:
    """Returns the subclasses of `base` that the program has already defined.

    A name that was read from a checkpoint never causes an import.
    """
    return [found for kind in base.__subclasses__() for found in (kind, *_enums(kind))]


def optimizer_classes(flat: Flat, leaves: Sequence[Leaf]) -> dict[Path, str]:
    """Returns the class of each container that holds nothing but optimizer state."""
    of_optimizer: set[Path] = set()
    of_others: set[Path] = set()
    for slot, leaf in zip(flat.slots, leaves, strict=True):
        if leaf.role is not Role.EPHEMERAL:
            parents = of_optimizer if leaf.role is Role.OPT_STATE else of_others
            parents.update(slot.path[:length] for length in range(len(slot.path)))
    if not of_optimizer:
        return {}
    # An optimizer's moments may have the model's class. Skip those, so the model can be renamed.
    model_classes = {type(item) for path, item, _ in flat.containers if path in of_others}
    classes = {}
    for path, item, _ in flat.containers:
        is_plain = type(item) in (list, tuple) or isinstance(item, Mapping) or is_module(item)
        if path in of_optimizer and not is_plain and type(item) not in model_classes:
            classes[path] = type(item).__name__
    return classes


def orders(flat: Flat) -> dict[Path, list[str | None]]:
    """Returns, for each pytree that flattens by position, the attribute or key of each child.

    A class that flattens to `(self.w, self.b)` gives `["w", "b"]`. A child that no attribute
    holds, or that several do, may get None.
    """
    found = {}
    for container in flat.containers:
        if type(container.item) is not dict and all(map(is_index, container.contents)):
            found[container.path] = _names_of_children(container)
    return {path: names for path, names in found.items() if any(names)}


def _names_of_children(container: Container) -> list[str | None]:
    named: Mapping[Any, Any] = attributes_of(container.item)
    if isinstance(container.item, Mapping) and not is_module(container.item):
        named = container.item
    if set(map(str, named)) == set(container.contents):  # Its keys are those numbers.
        return []
    if list(map(id, named.values())) == list(map(id, container.contents.values())):
        return list(map(str, named))
    holders: dict[int, list[str]] = {}
    for name, value in named.items():
        holders.setdefault(id(value), []).append(str(name))
    candidates = [holders.get(id(child), []) for child in container.contents.values()]
    return [names[0] if len(names) == 1 else None for names in candidates]
