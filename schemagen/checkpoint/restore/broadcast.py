"""A bit-exact broadcast from one replica to all."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from schemagen.arrays import regions
from schemagen.arrays.regions import Array, Pieces
from schemagen.checkpoint.restore.tasks import Task
from schemagen.hosts.replicas import Replica

_FRAMES = "jax_traceback_in_locations_limit"


def as_stored(source: Replica, task: Task) -> Task:
    """Returns the task for the shards that this host's disk holds."""
    if source.home is None or not isinstance(task.sharding, NamedSharding):
        return task
    return task._replace(sharding=NamedSharding(_auto_mesh(source), task.sharding.spec))


def stack(source: Replica, tasks: Sequence[Task], held: dict[int, Pieces]) -> list[jax.Array]:
    """Each leaf's bytes for `source`, and zeros for every other replica. It empties `held`."""
    mesh = _auto_mesh(source)
    return [_stack(mesh, source.number, task, held.pop(task.number, {})) for task in tasks]


def send(source: Replica, tasks: Sequence[Task], stacked: list[jax.Array]) -> list[jax.Array]:
    """All hosts call it together, and then `unpack` each result.

    Orbax adds floats to zeros, which loses -0.0, subnormals and NaN payloads. This adds bytes.
    """
    mesh = _auto_mesh(source)
    shardings = [NamedSharding(mesh, PartitionSpec(*_spec(task))) for task in tasks]
    summed = add_across(mesh, stacked, shardings)
    if source.home is None:
        return summed
    home = Mesh(source.home.devices, source.home.axis_names)
    with jax.set_mesh(None), _without_source_lines():
        pairs = zip(summed, shardings, strict=True)
        return [jax.device_put(array, NamedSharding(home, own.spec)) for array, own in pairs]


def unpack(task: Task, array: jax.Array) -> Pieces:
    pieces = {}
    for shard in array.addressable_shards:
        region = _narrow(shard.index, task)
        pieces[region] = task.as_piece(np.array(shard.data), region)
    return pieces


def add_across(
    mesh: Mesh, stacked: list[jax.Array], shardings: list[NamedSharding]
) -> list[jax.Array]:
    """Sums each array over its first axis, which lies across the hosts."""
    with jax.set_mesh(mesh), _without_source_lines():
        summed: list[jax.Array] = jax.jit(_add_replicas, out_shardings=shardings)(stacked)
    return summed


@contextlib.contextmanager
def _without_source_lines() -> Iterator[None]:
    # JAX puts the caller's files and lines into a program, and CPU hosts whose programs differ
    # even in those wait for each other for ever.
    limit = getattr(jax.config, _FRAMES)
    jax.config.update(_FRAMES, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAMES, limit)


def _auto_mesh(source: Replica) -> Mesh:
    return Mesh(source.mesh.devices, source.mesh.axis_names)


def _add_replicas(arrays: list[jax.Array]) -> list[jax.Array]:
    return [array.sum(axis=0, dtype=np.uint8) for array in arrays]


def _spec(task: Task) -> tuple[Any, ...]:
    return tuple(task.sharding.spec) if isinstance(task.sharding, NamedSharding) else ()


def _narrow(index: tuple[slice, ...], task: Task) -> regions.Region:
    shape = task.load.wanted.shape
    if not shape:
        return ()
    *outer, (start, stop) = regions.to_region(index, (*shape[:-1], shape[-1] * task.width))
    return (*outer, (start // task.width, stop // task.width))


def _stack(
    mesh: Mesh, source: int, task: Task, pieces: Mapping[regions.Region, Array]
) -> jax.Array:
    """Each element's bytes widen the last axis, which keeps the sharding valid."""
    *outer, last = task.load.wanted.shape or (1,)
    shape = (len(mesh.devices), *outer, last * task.width)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0], *_spec(task)))
    local = sharding.shard_shape(shape)

    def shard(index: Any) -> Array:
        if (index[0].start or 0) != source:  # An axis of one replica is not cut.
            return np.zeros(local, np.uint8)
        piece = np.ascontiguousarray(pieces[_narrow(index[1:], task)])
        return piece.reshape(-1).view(np.uint8).reshape(local)

    return jax.make_array_from_callback(shape, sharding, shard)
