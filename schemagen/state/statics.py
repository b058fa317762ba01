"""Statics: the numbers and strings that a state holds beside its leaves, as tagged JSON."""

import contextlib
import copy
import enum
from collections.abc import Mapping, MutableMapping
from typing import Any

from schemagen.errors import MismatchError, UsageError
from schemagen.plan.paths import Path
from schemagen.state import containers
from schemagen.state.containers import Container
from schemagen.state.flat import Flat
from schemagen.state.kinds.base import assign, children
from schemagen.state.nnx_types import is_module
from schemagen.state.tagged import TaggedCopy, decode

# What Flax's `train()` and `eval()` and Equinox's `inference_mode` set. They are the target's.
MODES = frozenset({"deterministic", "use_running_average", "inference"})

_SCALARS = (int, float, str, enum.Enum)
_COLLECTIONS = (list, tuple, dict, set)


def find(flat: Flat) -> dict[Path, Any]:
    leaves = {slot.path for slot in flat.slots}
    with_leaves = {path[:length] for path in leaves for length in range(len(path))}
    found: dict[Path, Any] = {}
    for container in flat.containers:
        path = container.path
        if path not in with_leaves and any(path[:end] in found for end in range(len(path) + 1)):
            continue  # It lies in a collection that was taken whole.
        for name, item in {**_static_fields(container), **container.contents}.items():
            path = (*container.path, name)
            if isinstance(item, _SCALARS) and name not in MODES and path not in leaves:
                found[path] = _plain(item)
            elif isinstance(item, _COLLECTIONS) and path not in with_leaves and path not in leaves:
                with contextlib.suppress(UsageError):  # Then its parts are taken one by one.
                    found[path] = TaggedCopy(item, name).value
    return found


def _static_fields(container: Container) -> dict[str, Any]:
    fields = dict(containers.attributes(container.item))
    for key, child in container.contents.items():
        if key not in fields:  # A pytree without keys does not say which attribute this is.
            fields = {name: value for name, value in fields.items() if value is not child}
    return fields


def _plain(item: Any) -> Any:
    if isinstance(item, enum.Enum):
        return {"enum": [type(item).__qualname__, item.name]}
    kind = next(kind for kind in (bool, int, float, str) if isinstance(item, kind))
    return kind(item)


def assign_all(state: Any, values: Mapping[Path, Any]) -> Any:
    """Returns the state, or its copy if that is immutable."""
    for path, value in values.items():
        state = _assign(state, path, value)
    return state


def _assign(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return _like(node, value)
    name, contents = path[0], containers.contents(node)
    old = contents[name] if name in contents else getattr(node, name, None)
    new = _assign(old, path[1:], value)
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


def _like(old: Any, value: Any) -> Any:
    match value:
        case {"enum": [kind, name]}:
            classes = [type(old)] if isinstance(old, enum.Enum) else _enums(enum.Enum)
            named = [each for each in classes if each.__qualname__ == kind] or classes[:1]
            if name not in named[-1].__members__:
                raise MismatchError(f"The step holds {kind}.{name}, which the code no longer has.")
            return named[-1][name]
    return decode(value)


def _enums(base: Any) -> list[Any]:
    """Those that the program has defined. Nothing is imported for a step."""
    return [found for kind in base.__subclasses__() for found in (kind, *_enums(kind))]
