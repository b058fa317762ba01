"""Exports a state that lies on devices."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from schemagen import hosts
from schemagen.arrays import placement, regions
from schemagen.arrays.regions import Array, Region, shape_of
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.state import trees
from schemagen.state.flat import Flat
from schemagen.state.survey import Rules
from schemagen.storage.files import Directory
from schemagen.weights.export.adapters import AdapterExport
from schemagen.weights.export.merging import by_whole_leaves
from schemagen.weights.export.settings import Settings
from schemagen.weights.export.whole_model import Export, plan_export
from schemagen.weights.mapping.resolution import entries_for, resolve_mapping


def export_state(
    rules: Rules, directory: Directory, state: object, mapping: str | None, settings: Settings
) -> None:
    def prepare() -> tuple[Export | AdapterExport, dict[Path, Any]]:
        flat = Flat(state)
        leaves = rules.survey(flat).inventory.leaves
        entries = entries_for(rules.spec, mapping, leaves)
        export = plan_export(resolve_mapping(entries, leaves), settings)
        trees.require_concrete(flat.slots, leaves)
        values = {leaf.path: slot.value for leaf, slot in zip(leaves, flat.slots, strict=True)}
        return export, values

    export, values = hosts.main.each(prepare)

    def gather(leaf: Leaf) -> Any:
        return multihost_utils.process_allgather(values[leaf.path], tiled=True)

    from_all_hosts = by_whole_leaves(gather, export.leaves_at_once)

    def fetch(leaf: Leaf, region: Region) -> Array:
        value = values[leaf.path]
        if not isinstance(value, jax.Array):
            return np.asarray(np.asarray(value)[regions.to_index(region)])
        if value.is_fully_addressable or value.is_fully_replicated:
            return _from_devices(value, region)
        return from_all_hosts(leaf, region)

    with jax.set_mesh(None):
        export.write(directory, fetch, hosts.main)


def _from_devices(value: jax.Array, region: Region) -> Array:
    """Slices on the device, so that JAX keeps no copy of the whole leaf on the host."""
    piece = np.empty(shape_of(region), value.dtype)
    for held, shard in placement.local_shards(value).items():
        overlap = _overlap(held, region)
        if overlap is None:
            continue
        offsets = [start - origin for (start, _), (origin, _) in zip(overlap, held, strict=True)]
        part = jax.lax.dynamic_slice(shard, offsets, shape_of(overlap))
        if overlap == region:
            return np.asarray(part)
        piece[regions.index_within(overlap, region)] = part
    return piece


def _overlap(first: Region, second: Region) -> Region | None:
    bounds = []
    for (first_start, first_stop), (second_start, second_stop) in zip(first, second, strict=True):
        start = max(first_start, second_start)
        stop = min(first_stop, second_stop)
        if start >= stop:
            return None
        bounds.append((start, stop))
    return tuple(bounds)
