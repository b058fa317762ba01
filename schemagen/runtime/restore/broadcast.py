"""Sends pieces between hosts, bit for bit: from one replica to all, or from each host to all."""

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
from schemagen.runtime.restore.composing import shape_of
from schemagen.runtime.restore.tasks import Task

_WINDOW_BYTES = 1 << 24  # Of a parcel, this much is on a device at a time.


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


class Parcel:
    """The bytes of leaves of which all hosts need the same pieces, one piece after another.

    Each host packs the leaves that it has read, and has zeros for the rest. So the sum over the
    hosts is the whole parcel.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._spans: dict[tuple[int, regions.Region], slice] = {}
        size = 0
        for task in tasks:
            for region in sorted(task.regions()):
                start = size
                size += math.prod(shape_of(region)) * _width(task)
                self._spans[task.number, region] = slice(start, size)
        # Windows of one size need one compilation, whatever the shapes of the leaves.
        self._window = min(_WINDOW_BYTES, 1 << size.bit_length())
        self._bytes = np.zeros(math.ceil(size / self._window) * self._window, np.uint8)

    def pack(self, task: Task, pieces: Pieces) -> None:
        for region, piece in pieces.items():
            flat = np.ascontiguousarray(piece).reshape(-1)
            self._bytes[self._spans[task.number, region]] = flat.view(np.uint8)

    def exchange(self) -> None:
        """All hosts call it together."""
        for window in self._bytes.reshape(-1, self._window):
            window[:] = _add_hosts(window)

    def unpack(self, task: Task) -> Pieces:
        pieces = {}
        for region in task.regions():
            # A view would keep the whole parcel alive for as long as the leaf.
            data = self._bytes[self._spans[task.number, region]].copy()
            pieces[region] = _as_piece(data, task, region)
        return pieces


def _add_hosts(data: Array) -> Array:
    """The sum of every host's bytes. The first device of each host takes part."""
    first_devices: dict[int, Any] = {}
    for device in jax.devices():
        first_devices.setdefault(device.process_index, device)
    mesh = Mesh(list(first_devices.values()), ("hosts",))
    by_host = NamedSharding(mesh, PartitionSpec("hosts"))
    stacked = jax.make_array_from_callback((mesh.size, data.size), by_host, lambda _: data[None])
    everywhere = NamedSharding(mesh, PartitionSpec())
    with jax.set_mesh(mesh):
        (summed,) = jax.jit(_add_replicas, out_shardings=everywhere)([stacked])
    return np.asarray(summed.block_until_ready().addressable_data(0))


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
        pieces[region] = _as_piece(np.array(shard.data), task, region)
    return pieces


def _as_piece(data: Array, task: Task, region: regions.Region) -> Array:
    return data.reshape(-1).view(task.dtype).reshape((*shape_of(region), *_key_words(task)))
