"""What a step consists of, apart from its values: its items, their arrays and its other files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from schemagen.arrays import encodings, placement
from schemagen.checkpoint import writer
from schemagen.checkpoint.save.pending import Pending
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.layouts import Layout
from schemagen.plan.layouts.base import AUX_KEY
from schemagen.plan.paths import Path
from schemagen.state.flat import Value


@dataclass(frozen=True)
class Blueprint:
    """Leaves go by their numbers in the inventory."""

    step: int
    inventory: Inventory
    main: str  # The item at the root of the tree. Each other one is a key of it.
    items: Mapping[str, Any]  # The tree of each, with a leaf's number in place of each array.
    arrays: Mapping[int, writer.ZarrArray]
    # Of the items that are no trees, such as a data iterator's.
    files: Mapping[str, bytes] = field(default_factory=dict)
    handlers: Mapping[str, str] = field(default_factory=dict)

    def locate(self, number: int) -> tuple[str, Path]:
        """The item that holds a leaf's array, and its path there."""
        disk = self.inventory.leaves[number].disk
        assert disk is not None
        if disk[0] != self.main and disk[0] in self.items:
            return disk[0], disk[1:]
        return self.main, disk


def blueprint_of(
    pending: Pending, values: Sequence[Value], layout: Layout, *, has_iterators: bool
) -> Blueprint:
    survey = pending.survey
    arrays = {}
    for number, leaf in enumerate(survey.inventory.leaves):
        if leaf.disk is not None:
            arrays[number] = _array(leaf, values[number], layout)
    items = _items(survey.skeleton, layout)
    if pending.stores_frozen:
        leaves = survey.inventory.leaves
        items[FROZEN_ITEM] = {
            str(number): number for number in arrays if not leaves[number].disk_in_tree
        }
    blueprint = Blueprint(pending.step, survey.inventory, layout.item, items, arrays)
    files: dict[str, bytes] = {}
    for name, extra in pending.extras.items():
        files |= {f"{name}/{file}": data for file, data in extra.files.items()}
    if not has_iterators:
        return replace(blueprint, files=files)
    grain = pending.iterators
    return replace(blueprint, files=files | grain.files, handlers=grain.handlers)


def _items(tree: Any, layout: Layout) -> dict[str, Any]:
    if not layout.item:
        return dict(tree)
    if not (layout.aux_item and AUX_KEY in tree and len(tree) > 1):
        return {layout.item: tree}
    rest = {key: node for key, node in tree.items() if key != AUX_KEY}
    return {AUX_KEY: tree[AUX_KEY], layout.item: rest}


def _array(leaf: Leaf, value: Value, layout: Layout) -> writer.ZarrArray:
    shape, sharding, impl = leaf.shape, None, None
    if isinstance(value, jax.Array):
        sharding = placement.replicated(None) if placement.is_host_local(value) else value.sharding
        if encodings.is_key(value):
            shape += encodings.key_words(value.dtype)
            impl = str(jax.random.key_impl(value)) if layout.typed_keys else None
    array = writer.ZarrArray(shape, encodings.disk_dtype(leaf, layout), sharding, impl)
    writer.require_writable(array, leaf.path)
    return array
