"""What tells two states apart although their leaves have the same paths and shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, is_index
from schemagen.plan.spec import Role
from schemagen.state import containers
from schemagen.state.containers import Container
from schemagen.state.flat import Flat
from schemagen.state.nnx_types import is_module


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
    # A moment of a whole model has that model's class, which may be renamed.
    model_classes = {type(item) for path, item, _ in flat.containers if path in of_others}
    classes = {}
    for path, item, _ in flat.containers:
        is_plain = type(item) in (list, tuple) or isinstance(item, Mapping) or is_module(item)
        if path in of_optimizer and not is_plain and type(item) not in model_classes:
            classes[path] = type(item).__name__
    return classes


def orders(flat: Flat) -> dict[Path, list[str | None]]:
    """Returns, for each pytree that flattens by position, the attribute or key of each child."""
    found = {}
    for container in flat.containers:
        if type(container.item) is not dict and all(map(is_index, container.contents)):
            found[container.path] = _names_of_children(container)
    return {path: names for path, names in found.items() if any(names)}


def _names_of_children(container: Container) -> list[str | None]:
    named: Mapping[Any, Any] = containers.attributes(container.item)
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
