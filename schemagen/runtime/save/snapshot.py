"""A state's values at one instant, which training is free to change or donate afterwards."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.runtime.arrays import regions
from schemagen.runtime.arrays.threads import THREADS, map_ahead

_WORTH_A_THREAD = 1 << 20


class Shard(NamedTuple):
    number: int  # Of the slot.
    region: regions.Region
    data: Any  # On a device, or on the host once it is fetched.

    @property
    def nbytes(self) -> int:
        return int(getattr(self.data, "nbytes", 16))


def is_on_accelerator(value: Any) -> bool:
    return isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu"


def batches(shards: Iterable[Shard], limit: int) -> Iterator[list[Shard]]:
    """Each has up to `limit` bytes, or one shard."""
    batch: list[Shard] = []
    size = 0
    for shard in shards:
        if batch and size + shard.nbytes > limit:
            yield batch
            batch, size = [], 0
        batch.append(shard)
        size += shard.nbytes
    if batch:
        yield batch


def fetch(shards: Sequence[Shard], arena: regions.Arena | None = None) -> list[Shard]:
    """The shards on the host. Without an `arena`, they may share the state's memory."""
    remote = [is_on_accelerator(shard.data) for shard in shards]
    # An array holds on to its host copy, so one that must not outlive its use is of a clone.
    arrays = [
        x.data.copy() if far and not arena else x.data
        for x, far in zip(shards, remote, strict=True)
    ]
    for array in itertools.compress(arrays, remote):
        array.copy_to_host_async()
    pieces = [np.asarray(array) for array in arrays]
    # A CPU array may be a view of a NumPy buffer that its owner goes on writing to.
    shared = [index for index, far in enumerate(remote) if arena and not far]
    copies = arena.empty_like_all([pieces[index] for index in shared]) if arena else []
    large = []
    for index, copy in zip(shared, copies, strict=True):
        if copy.nbytes < _WORTH_A_THREAD:
            np.copyto(copy, pieces[index])
        else:
            large.append((copy, pieces[index]))
        pieces[index] = copy
    list(map_ahead(lambda pair: np.copyto(*pair), large, THREADS))
    return [Shard(x.number, x.region, piece) for x, piece in zip(shards, pieces, strict=True)]
