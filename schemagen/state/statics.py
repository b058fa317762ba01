"""Static values: the numbers and strings that a state holds beside its leaves, as tagged JSON."""

import contextlib
import copy
import enum
from collections.abc import Mapping, MutableMapping
from typing import Any

import jax

from schemagen.errors import MismatchError, UsageError
from schemagen.plan.paths import Path
from schemagen.state import containers
from schemagen.state.containers import Container
from schemagen.state.flat import Flat
from schemagen.state.kinds.base import assign, children
from schemagen.state.nnx_types import is_module
from schemagen.state.tagged import TaggedCopy, decode

# What Flax's `train()` and `eval()` set on a module. These are always the target's.
_FLAX_MODES = frozenset({"deterministic", "use_running_average"})

_COLLECTIONS = (list, tuple, dict, set)


def find(flat: Flat) -> dict[Path, Any]:
    """Returns the static values of a state. A collection of them counts as one."""
    holds_leaves = {slot.path[:end] for slot in flat.slots for end in range(len(slot.path) + 1)}
    found: dict[Path, Any] = {}
    for container in flat.containers:
        path = container.path
        if path not in holds_leaves and any(path[:end] in found for end in range(len(path) + 1)):
            continue  # It lies in a collection that was taken whole.
        for name, item in (_static_fields(container) | dict(container.contents)).items():
            is_mode = name in _FLAX_MODES and is_module(container.item)
            if not is_mode and (*path, name) not in holds_leaves:
                with contextlib.suppress(UsageError):  # It is no plain value, though a part may be.
                    found[*path, name] = _encode(item, name)
    return found


def _static_fields(container: Container) -> dict[str, Any]:
    """Returns the attributes of a pytree in which none of its children lies."""
    fields = containers.attributes(container.item)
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
        old = containers.Finder(state).at(path)
        state = replace_at(state, path, _decode(value, old))
    return state


def replace_at(node: Any, path: Path, value: Any) -> Any:
    """Sets a child or a static attribute. Returns `node`, or its copy if that is immutable."""
    if not path:
        return value
    name, contents = path[0], containers.contents(node)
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
                raise MismatchError(f"The step holds {kind}.{name}, which the code no longer has.")
            return named[-1][name]
    return decode(value)


def _enums(base: Any) -> list[Any]:
    """Returns the enums that the program has defined. Nothing is imported for a step."""
    return [found for kind in base.__subclasses__() for found in (kind, *_enums(kind))]
