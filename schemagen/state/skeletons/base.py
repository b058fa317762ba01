"""What the skeleton of each layout is built from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import (
    Path,
)
from schemagen.plan.routing import Router
from schemagen.state.flat import Flat
from schemagen.state.generators import is_generator


class SkeletonInputs(NamedTuple):
    """What a skeleton is built from. `leaves` and `places` have one item for each slot."""

    router: Router
    flat: Flat
    leaves: Sequence[Leaf]
    places: list[Path | None]  # Where the layout puts each leaf, if it is written.
    type_name: Callable[[object], str]

    def written_numbers(self) -> list[int | None]:
        """The number of each slot, or None for one that is not written."""
        return [number if place else None for number, place in enumerate(self.places)]

    def nested_dicts(self) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for number, place in enumerate(self.places):
            if place is not None:
                insert(tree, place, number)
        return tree


def numbered_tree(flat: Flat, numbers: Iterable[int | None]) -> Any:
    """Returns the state's tree with each slot replaced by its item of `numbers`."""
    contents: list[Any] = []
    for slot, number in zip(flat.slots, numbers, strict=True):
        has_algorithm = number is not None and is_generator(slot.leaf)
        contents.append({slot.path[-1]: number} if has_algorithm else number)
    return flat.own_tree(contents, lambda structure: None)


def insert(tree: dict[Any, Any], place: Path, item: Any) -> None:
    """Puts `item` at `place` in nested dicts, and makes those that are missing."""
    for key in place[:-1]:
        tree = tree.setdefault(key, {})
    tree[place[-1]] = item
