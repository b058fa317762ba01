"""Restores from a tree in memory, which a trainer's own manager has read."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from schemagen.core import dtypes
from schemagen.core.errors import StateError
from schemagen.core.inventory import Inventory, Leaf
from schemagen.runtime.arrays import values
from schemagen.runtime.restore.loading import Task, make_tasks, read_pieces
from schemagen.runtime.restore.restore import Restore, refuse_overflows
from schemagen.runtime.restore.results import warn_of_gaps
from schemagen.runtime.state.kinds import to_path
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target, on_host


class _TreeReader:
    def __init__(self, tree: object) -> None:
        flat = jax.tree.leaves_with_path(tree)
        # A partial restore leaves a placeholder for what the checkpoint lacks.
        self.arrays = {
            to_path(keys): value
            for keys, value in flat
            if keys and not (value is ... or isinstance(value, jax.ShapeDtypeStruct))
        }

    def read(self, leaf: Leaf, region: values.Region) -> values.Array:
        value = self.arrays[leaf.disk or ()]
        if region in (shards := values.local_shards(value)):
            return np.array(shards[region])
        data = jax.random.key_data(value) if values.is_key(value) else value
        return np.array(np.asarray(data)[values.to_index(region)])


def from_tree(tree: object, rules: Rules, target: object) -> Any:
    reader, where = _TreeReader(tree), "The tree"
    if not reader.arrays:
        raise StateError("The tree holds no arrays. Pass what your manager restored, with values.")
    # The tree was restored against `abstract_partition(target, mesh=...)`, so it tells the mesh.
    shardings = (getattr(array, "sharding", None) for array in reader.arrays.values())
    meshes = (s.mesh for s in shardings if isinstance(s, NamedSharding))
    mesh = next((m for m in meshes if isinstance(m, Mesh)), None)
    restore = Restore(rules, Target(target, default_mesh=mesh))
    leaves = [Leaf(path, *values.describe(x), disk=path) for path, x in reader.arrays.items()]
    leaves = [x._replace(weak=getattr(reader.arrays[x.path], "weak_type", False)) for x in leaves]
    plan = restore.plan(Inventory(tuple(leaves)), where)

    found, to_convert, overflows = {}, [], list[str]()
    for task in make_tasks(restore.target, restore.wanted.leaves, plan.loads):
        if (array := _as_it_is(task, reader)) is None:
            to_convert.append(task)
        else:
            found[task.number] = values.place(array, task.sharding)
    for task, pieces in read_pieces(reader, to_convert, 1, overflows):
        found[task.number] = task.assemble(pieces)
    refuse_overflows(overflows, where)
    found = restore.complete(found)  # The tree has no checksums, so Frozen leaves go unchecked.
    warn_of_gaps(plan, where)
    return restore.target.finish(found)


def _as_it_is(task: Task, reader: _TreeReader) -> Any:
    """The tree's own array, if it needs no trip through the host."""
    wanted, source, _ = task.load
    array = reader.arrays.get(source.leaf.disk or ())
    if source.parts or on_host(task.slot.value) or not isinstance(array, jax.Array):
        return None
    if dtypes.is_key(wanted.dtype) and not values.is_key(array):
        return jax.random.wrap_key_data(array, dtype=task.slot.value.dtype)
    return array if source.leaf.dtype == wanted.dtype else None
