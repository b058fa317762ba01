"""A bit-exact broadcast from one replica to all."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from schemagen.core.dtypes import Shape
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.regions import Array, Pieces
from schemagen.runtime.hosts.replicas import Replica
from schemagen.runtime.restore.tasks import Task


def broadcast(
    source: Replica, tasks: Sequence[Task], held: dict[int, Pieces]
) -> Iterator[tuple[Task, Pieces]]:
    """Gives every host its pieces, from those that the source's hosts hold; empties `held`.

    Orbax adds floats to zeros, which loses -0.0, subnormals and NaN payloads. This adds bytes.
    """
    mesh = Mesh(source.mesh.devices, source.mesh.axis_names)  # With Auto axes.
    stacked = [_stack(mesh, source.number, task, held.pop(task.number, {})) for task in tasks]
    shardings = [NamedSharding(mesh, PartitionSpec(*_spec(task))) for task in tasks]
    with jax.set_mesh(mesh):
        summed = jax.jit(_add_replicas, out_shardings=shardings)(stacked)
    return ((task, _unpack(task, array)) for task, array in zip(tasks, summed, strict=True))


def _add_replicas(arrays: list[jax.Array]) -> list[jax.Array]:
    return [array.sum(axis=0, dtype=np.uint8) for array in arrays]


def _spec(task: Task) -> tuple[Any, ...]:
    return tuple(task.sharding.spec) if isinstance(task.sharding, NamedSharding) else ()


def _key_words(task: Task) -> Shape:
    return encodings.key_words(task.slot.value.dtype) if encodings.is_key(task.slot.value) else ()


def _width(task: Task) -> int:
    """The bytes of one element. They widen the last axis, which keeps the sharding valid."""
    return task.dtype.itemsize * math.prod(_key_words(task))


def _narrow(index: tuple[slice, ...], task: Task) -> regions.Region:
    shape = task.load.wanted.shape
    if not shape:
        return ()
    *outer, (start, stop) = regions.to_region(index, (*shape[:-1], shape[-1] * _width(task)))
    return (*outer, (start // _width(task), stop // _width(task)))


def _stack(
    mesh: Mesh, source: int, task: Task, pieces: Mapping[regions.Region, Array]
) -> jax.Array:
    *outer, last = task.load.wanted.shape or (1,)
    shape = (len(mesh.devices), *outer, last * _width(task))
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0], *_spec(task)))
    local = sharding.shard_shape(shape)

    def shard(index: Any) -> Array:
        if index[0].start != source:
            return np.zeros(local, np.uint8)
        piece = np.ascontiguousarray(pieces[_narrow(index[1:], task)])
        return piece.reshape(-1).view(np.uint8).reshape(local)

    return jax.make_array_from_callback(shape, sharding, shard)


def _unpack(task: Task, array: jax.Array) -> Pieces:
    pieces = {}
    for shard in array.addressable_shards:
        region = _narrow(shard.index, task)
        shape = (*(stop - start for start, stop in region), *_key_words(task))
        pieces[region] = np.array(shard.data).reshape(-1).view(task.dtype).reshape(shape)
    return pieces
