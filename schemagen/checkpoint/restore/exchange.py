"""Leaves that every host needs in full: each host reads a share, and sends it to the others."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from schemagen import hosts
from schemagen.arrays import placement
from schemagen.arrays.regions import Array, Pieces, Region, shape_of
from schemagen.checkpoint.restore.broadcast import add_across
from schemagen.checkpoint.restore.tasks import Task, by_array, wanted_bytes

_WORTH_SENDING = 1 << 20  # Fewer bytes are read sooner than a collective is compiled.
_WINDOW_BYTES = 1 << 24  # Of a parcel, this much is on a device at a time.


def agree_on_common(tasks: Sequence[Task]) -> list[Task]:
    """The tasks to exchange. There are none if the hosts' targets or edits differ in them."""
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
    """Whether every host needs every piece of this leaf."""
    if task.load.resized:  # Part of it is the host's own initial value.
        return False
    shape = task.load.wanted.shape
    holders = placement.holders(task.sharding, shape, len(shape))
    return all(len(holding) == jax.process_count() for holding in holders.values())


def own_share(tasks: Sequence[Task]) -> list[Task]:
    """Deals out the stored arrays, largest first, each to the host that has least to read."""
    sizes = [0] * jax.process_count()
    share = []
    for layers in sorted(by_array(tasks), key=wanted_bytes, reverse=True):
        host = sizes.index(min(sizes))
        sizes[host] += wanted_bytes(layers)
        if host == jax.process_index():
            share += layers
    return share


class Parcel:
    """The bytes of some common leaves, one piece after another.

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
        for region, piece in pieces.items():
            flat = np.ascontiguousarray(piece).reshape(-1)
            self._bytes[self._spans[task.number, region]] = flat.view(np.uint8)

    def exchange(self) -> None:
        """All hosts call it together."""
        mesh = Mesh(jax.devices(), ("devices",))
        for window in self._bytes.reshape(-1, self._window):
            window[:] = _add_hosts(mesh, window)

    def unpack(self, task: Task) -> Pieces:
        pieces = {}
        for region in task.regions():
            # A view would keep the whole parcel alive for as long as the leaf.
            data = self._bytes[self._spans[task.number, region]].copy()
            pieces[region] = task.as_piece(data, region)
        return pieces


def _add_hosts(mesh: Mesh, data: Array) -> Array:
    """Every device takes part, as in JAX's own broadcast: TPUs may crash on a subset of them."""
    carrier = jax.devices().index(jax.local_devices()[0])  # The host's other devices add zeros.

    def row(index: Any) -> Array:
        return data[None] if index[0].start == carrier else np.zeros((1, data.size), np.uint8)

    by_device = NamedSharding(mesh, PartitionSpec("devices"))
    stacked = jax.make_array_from_callback((mesh.size, data.size), by_device, row)
    (summed,) = add_across(mesh, [stacked], [NamedSharding(mesh, PartitionSpec())])
    return np.asarray(summed.addressable_data(0))
