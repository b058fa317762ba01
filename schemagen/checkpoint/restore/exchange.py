"""Sends what one host or replica has read to the others, bit for bit.

A checkpoint on local disks is broadcast from the replica that holds it. From a bucket, the hosts
split up the leaves that all of them need, and exchange them in a `Parcel`.

A *replica* is the devices at one index of the mesh's first axis, which hold one copy of the state.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from schemagen import hosts
from schemagen.arrays import placement, regions
from schemagen.arrays.placement import Replica
from schemagen.arrays.regions import Array, Pieces, Region, shape_of
from schemagen.checkpoint.restore.tasks import Task, by_array, wanted_bytes

_FRAMES = "jax_traceback_in_locations_limit"


def as_stored(source: Replica, task: Task) -> Task:
    """Returns the task for the shards that this host's disk holds."""
    if source.job_mesh is None or not isinstance(task.sharding, NamedSharding):
        return task
    return task._replace(sharding=NamedSharding(_auto_mesh(source), PartitionSpec(*_spec(task))))


def stack_replicas(
    source: Replica, tasks: Sequence[Task], held: dict[int, Pieces]
) -> list[jax.Array]:
    """Returns each leaf's bytes stacked by replica, with zeros for all replicas but `source`.

    It empties `held`, to free the memory as it goes.
    """
    mesh = _auto_mesh(source)
    return [_stack(mesh, source.number, task, held.pop(task.number, {})) for task in tasks]


def broadcast(source: Replica, tasks: Sequence[Task], stacked: list[jax.Array]) -> list[jax.Array]:
    """Sends the bytes of `source` to every replica, by summing what `stack_replicas` returned.

    All hosts call it together, and pass each result to `unpack_shards`. It adds bytes, whereas
    Orbax adds floats to zeros, which loses -0.0, subnormals and NaN payloads.
    """
    mesh = _auto_mesh(source)
    shardings = [NamedSharding(mesh, PartitionSpec(*_spec(task))) for task in tasks]
    summed = _add_across(mesh, stacked, shardings)
    if source.job_mesh is None:
        return summed
    job_mesh = Mesh(source.job_mesh.devices, source.job_mesh.axis_names)
    with jax.set_mesh(None), _without_source_lines():
        pairs = zip(summed, shardings, strict=True)
        return [jax.device_put(array, NamedSharding(job_mesh, own.spec)) for array, own in pairs]


def unpack_shards(task: Task, array: jax.Array) -> Pieces:
    """Returns this host's pieces of a leaf from the bytes that `broadcast` returned."""
    pieces = {}
    for shard in array.addressable_shards:
        region = _narrow(shard.index, task)
        pieces[region] = task.as_piece(np.array(shard.data), region)
    return pieces


def _add_across(
    mesh: Mesh, stacked: list[jax.Array], shardings: list[NamedSharding]
) -> list[jax.Array]:
    """Sums each array over its first axis, which lies across the hosts."""
    with jax.set_mesh(mesh), _without_source_lines():
        summed: list[jax.Array] = jax.jit(_add_replicas, out_shardings=shardings)(stacked)
    return summed


@contextlib.contextmanager
def _without_source_lines() -> Iterator[None]:
    # JAX puts the caller's files and lines into a program, and CPU hosts whose programs differ
    # even in those wait for each other for ever. A limit of 0 frames leaves them out.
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
    return tuple(task.sharding.spec.partitions) if isinstance(task.sharding, NamedSharding) else ()


def _narrow(index: tuple[slice, ...], task: Task) -> regions.Region:
    """Converts the index of a shard whose last axis counts bytes to a region of elements."""
    shape = task.load.wanted.shape
    if not shape:
        return ()
    *outer, (start, stop) = regions.to_region(index, (*shape[:-1], shape[-1] * task.width))
    return (*outer, (start // task.width, stop // task.width))


def _stack(
    mesh: Mesh, source: int, task: Task, pieces: Mapping[regions.Region, Array]
) -> jax.Array:
    """Returns one leaf's bytes with a first axis of replicas, all zeros except at `source`.

    Each element's bytes widen the last axis, which keeps the sharding valid. With two
    replicas, a float32 leaf of shape (8, 3) becomes a uint8 array of (2, 8, 12).
    """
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


_WORTH_SENDING = 1 << 20  # Below this, reading on every host beats compiling a collective.
_WINDOW_BYTES = 1 << 24  # How much of a parcel is on a device at a time.


def agree_on_common(tasks: Sequence[Task]) -> list[Task]:
    """Returns the tasks whose leaves every host needs in full, and that are worth exchanging.

    There are none if the hosts' targets or edits differ in them.
    """
    common = list(filter(_is_common, tasks))
    if wanted_bytes(common) < _WORTH_SENDING:
        common = []

    def describe() -> str:
        forms = []
        for task in common:
            paths = (task.load.wanted.path, task.load.source.leaf.path)
            forms.append((paths, task.dtype, sorted(task.regions())))
        return hosts.fingerprint(forms)

    is_agreed = hosts.main.agree(describe, lambda seen: len(set(seen)) == 1)
    return common if is_agreed else []


def _is_common(task: Task) -> bool:
    """Returns whether every host needs every piece of this leaf."""
    if task.load.resized:  # Part of it is the host's own initial value.
        return False
    shape = task.load.wanted.shape
    holders = placement.holders(task.sharding, shape, len(shape))
    return all(len(holding) == jax.process_count() for holding in holders.values())


def own_share(tasks: Sequence[Task]) -> list[Task]:
    """Returns the tasks that this host reads on behalf of all hosts.

    The stored arrays are dealt out, largest first, each to the host that has least to read.
    """
    sizes = [0] * jax.process_count()
    share = []
    for layers in sorted(by_array(tasks), key=wanted_bytes, reverse=True):
        host = sizes.index(min(sizes))
        sizes[host] += wanted_bytes(layers)
        if host == jax.process_index():
            share += layers
    return share


class Parcel:
    """A buffer with the bytes of some leaves that every host needs, one piece after another.

    Each host packs the leaves that it has read, and has zeros for the rest. So the sum over the
    hosts is the whole parcel.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._spans: dict[tuple[int, Region], slice] = {}
        size = 0
        for task in tasks:
            for region in sorted(task.regions()):
                start = size
                size += math.prod(shape_of(region)) * task.width
                self._spans[task.number, region] = slice(start, size)
        # Windows of one size need one compilation, whatever the shapes of the leaves.
        self._window = min(_WINDOW_BYTES, 1 << size.bit_length())
        windows = math.ceil(size / self._window)
        self._bytes = np.zeros(windows * self._window, np.uint8)

    def pack(self, task: Task, pieces: Pieces) -> None:
        """Copies the pieces that this host has read for a task into the parcel."""
        for region, piece in pieces.items():
            flat = np.ascontiguousarray(piece).reshape(-1)
            self._bytes[self._spans[task.number, region]] = flat.view(np.uint8)

    def exchange(self) -> None:
        """Fills in what the other hosts have packed. All hosts call it together."""
        mesh = Mesh(jax.devices(), ("devices",))
        for window in self._bytes.reshape(-1, self._window):
            window[:] = _add_hosts(mesh, window)

    def unpack(self, task: Task) -> Pieces:
        """Returns copies of a task's pieces, once the parcel has been exchanged."""
        pieces = {}
        for region in task.regions():
            # A view would keep the whole parcel alive for as long as the leaf.
            data = self._bytes[self._spans[task.number, region]].copy()
            pieces[region] = task.as_piece(data, region)
        return pieces


def _add_hosts(mesh: Mesh, data: Array) -> Array:
    """Returns the sum of every host's `data`.

    Every device takes part, as in JAX's own broadcast, since TPUs may crash on a subset of them.
    """
    carrier = jax.devices().index(jax.local_devices()[0])  # The host's other devices add zeros.

    def row(index: Any) -> Array:
        return data[None] if index[0].start == carrier else np.zeros((1, data.size), np.uint8)

    by_device = NamedSharding(mesh, PartitionSpec("devices"))
    stacked = jax.make_array_from_callback((mesh.size, data.size), by_device, row)
    (summed,) = _add_across(mesh, [stacked], [NamedSharding(mesh, PartitionSpec())])
    return np.asarray(summed.addressable_data(0))
