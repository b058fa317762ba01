"""Static numbers: those that a state holds beside its leaves, so that no step stores them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from schemagen.plan.paths import Path
from schemagen.state.flat import Flat
from schemagen.state.kinds.base import children
from schemagen.state.nnx_types import is_graphdef, is_module, is_variable
from schemagen.state.settings import contents


def find(flat: Flat) -> dict[Path, float]:
    """Each plain int or float attribute that is no leaf. A bool is a mode, and does not count."""
    numbers: dict[Path, float] = {}
    seen: dict[int, Any] = {}  # It keeps the containers alive, so that their ids stay theirs.
    pending: list[tuple[Path, Any]] = [((), flat.root)]
    while pending:
        path, container = pending.pop()
        if id(container) in seen:
            continue
        seen[id(container)] = container
        for name, number in _own_numbers(container).items():
            numbers[(*path, name)] = number
        for key, item in contents(container).items():
            if _is_container(item) and not key.startswith("_pytree_"):  # Those are Flax's own.
                pending.append(((*path, key), item))
    for slot in flat.slots:
        numbers.pop(slot.path, None)
    return numbers


def _is_container(item: object) -> bool:
    if item is None or is_variable(item) or is_graphdef(item):
        return False
    return is_module(item) or not jax.tree_util.all_leaves([item])


def _own_numbers(container: Any) -> dict[str, float]:
    attributes = _attributes(container)
    numbers = {name: value for name, value in attributes.items() if type(value) in (int, float)}
    if not numbers:
        return {}
    for key, leaf in children(container).items():
        if str(key) in attributes:
            numbers.pop(str(key), None)
        else:  # A pytree that is registered without keys does not say which attribute this is.
            numbers = {name: value for name, value in numbers.items() if value is not leaf}
    return numbers


def _attributes(container: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(container) and not is_module(container):
        fields = dataclasses.fields(container)
        return {field.name: getattr(container, field.name, None) for field in fields}
    return getattr(container, "__dict__", {})
