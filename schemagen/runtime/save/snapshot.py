"""A state's values at one instant, which training is free to change or donate afterwards."""

from collections.abc import Sequence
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


def is_on_accelerator(value: Any) -> bool:
    return isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu"


def fetch(shards: Sequence[Shard], *, detach: bool) -> list[Shard]:
    """The shards on the host. Unless they are detached, they may share the state's memory."""
    remote = [is_on_accelerator(shard.data) for shard in shards]
    for shard in (shard for shard, far in zip(shards, remote, strict=True) if far):
        shard.data.copy_to_host_async()
    pieces = [np.asarray(shard.data) for shard in shards]
    # A CPU array may be a view of a NumPy buffer that its owner goes on writing to.
    shared = [index for index, far in enumerate(remote) if detach and not far]
    large = []
    for index, copy in zip(
        shared, regions.empty_like_all([pieces[i] for i in shared]), strict=True
    ):
        if copy.nbytes < _WORTH_A_THREAD:
            np.copyto(copy, pieces[index])
        else:
            large.append((copy, pieces[index]))
        pieces[index] = copy
    list(map_ahead(lambda pair: np.copyto(*pair), large, THREADS))
    return [Shard(x.number, x.region, piece) for x, piece in zip(shards, pieces, strict=True)]
