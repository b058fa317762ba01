"""The containers of a state: its modules, dicts, dataclasses and other pytree nodes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from schemagen.plan.paths import Path
from schemagen.state.kinds.base import children
from schemagen.state.nnx_types import is_graphdef, is_module, is_variable

_ATOMS = frozenset({type(None), bool, int, float, str})


class Container(NamedTuple):
    path: Path
    item: Any
    contents: Mapping[str, Any]


def walk(root: Any) -> Iterator[Container]:
    """Each container once. It does not enter Variables."""
    seen: dict[int, Any] = {}  # It keeps the containers alive, so that their ids stay theirs.
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        container = Container(path, item, contents(item))
        yield container
        for key in sorted(container.contents, reverse=True):
            if _is_container(container.contents[key]):
                pending.append(((*path, key), container.contents[key]))


def _is_container(item: object) -> bool:
    if type(item) in _ATOMS or is_variable(item):
        return False
    return is_module(item) or not (jax.tree_util.all_leaves([item]) or is_graphdef(item))


def contents(container: Any) -> Mapping[str, Any]:
    """What a container holds, by the segment that it adds to a path."""
    if is_module(container):  # The others are Flax's own.
        return {key: x for key, x in vars(container).items() if not key.startswith("_pytree_")}
    if isinstance(container, Mapping):
        container = dict(container) if jax.tree_util.all_leaves([container]) else container
    if type(container) is dict:
        return {str(key): item for key, item in container.items()}
    return {str(key): item for key, item in children(container).items()}


def attributes(container: Any) -> Mapping[str, Any]:
    if is_module(container) or isinstance(container, Mapping):
        return {}  # They are its contents.
    if dataclasses.is_dataclass(container):
        fields = dataclasses.fields(container)
        return {field.name: getattr(container, field.name, None) for field in fields}
    return getattr(container, "__dict__", {})


class Finder:
    """Looks up what lies at a path. It opens each container once, and only if it is asked to."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._opened: dict[Path, Mapping[str, Any]] = {}

    def at(self, path: Path) -> Any:
        item = self._root
        for depth, key in enumerate(path):
            parent = path[:depth]
            if parent not in self._opened:
                self._opened[parent] = {**attributes(item), **contents(item)}
            item = self._opened[parent].get(key)
            if is_variable(item):
                item = item.get_raw_value()
        return item
