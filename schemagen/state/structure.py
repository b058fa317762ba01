"""What tells two states apart although their leaves have the same paths and shapes."""

from collections.abc import Sequence
from typing import Any

from schemagen.history.traits import Trait
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, is_index
from schemagen.plan.spec import Role
from schemagen.state import closures, containers
from schemagen.state.containers import Container
from schemagen.state.flat import Flat
from schemagen.state.nnx_types import is_module


def optimizer_classes(flat: Flat, leaves: Sequence[Leaf]) -> dict[Path, Trait]:
    """Of the containers that hold nothing but optimizer state, such as Adam's."""
    of_optimizer: set[Path] = set()
    of_others: set[Path] = set()
    for slot, leaf in zip(flat.slots, leaves, strict=True):
        if leaf.role is not Role.EPHEMERAL:
            parents = of_optimizer if leaf.role is Role.OPT_STATE else of_others
            parents.update(slot.path[:length] for length in range(len(slot.path)))
    classes = {}
    for path, item, _ in flat.containers if of_optimizer else ():
        if path in of_optimizer and path not in of_others and _is_record(item):
            classes[path] = closures.of_class(type(item))
    return classes


def _is_record(item: Any) -> bool:
    """A moment of a whole model has that model's class, which is callable and may be renamed."""
    is_plain = type(item) in (list, tuple) or hasattr(item, "items")
    return not (is_plain or is_module(item) or callable(item))


def orders(flat: Flat) -> dict[Path, list[str | None]]:
    """For each pytree class that flattens by position, the attribute that each child is."""
    found = {}
    for container in flat.containers:
        if containers.attributes(container.item) and all(map(is_index, container.contents)):
            found[container.path] = [_name(container, x) for x in container.contents.values()]
    return {path: names for path, names in found.items() if any(names)}


def _name(container: Container, child: Any) -> str | None:
    attributes = containers.attributes(container.item)
    names = [name for name, value in attributes.items() if value is child]
    return names[0] if len(names) == 1 else None
