"""A state's values at one instant, which training is free to change or donate afterwards.

This is the only module whose behaviour depends on the platform.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.arrays import encodings, placement, regions
from schemagen.arrays.arena import Arena
from schemagen.arrays.regions import Array
from schemagen.plan.inventory import Inventory
from schemagen.threads import THREADS, map_ahead

_WORTH_A_THREAD = 1 << 20


class Shard(NamedTuple):
    number: int  # Of the slot.
    region: regions.Region
    data: Any  # On a device, or on the host once it is fetched.
    is_own: bool = True  # Of the hosts that hold a region, one owns it: it sums and writes it.

    @property
    def nbytes(self) -> int:
        return int(getattr(self.data, "nbytes", 16))


def is_on_accelerator(value: Any) -> bool:
    return isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu"


def prepare(arena: Arena, inventory: Inventory, limit: int) -> None:
    """For this host's share of a state that `fetch` will have to copy."""
    if jax.default_backend() == "cpu":
        share = inventory.saved_bytes // jax.process_count()
        arena.prepare(min(share, limit), len(inventory.leaves) * jax.local_device_count())


def fetch(shards: Sequence[Shard], arena: Arena | None = None) -> list[Shard]:
    """The shards on the host. Without an `arena`, they may share the state's memory."""
    on_devices: dict[int, jax.Array] = {}
    on_host: dict[int, Array] = {}
    for index, shard in enumerate(shards):
        if is_in_device_memory(shard.data):
            on_devices[index] = shard.data
        else:
            on_host[index] = np.asarray(shard.data)

    # A transfer is a copy already. An array in host memory is only viewed, and may yet change.
    pieces = _transfer(on_devices)
    pieces |= on_host if arena is None else _copy(on_host, arena)
    return [
        shard._replace(data=encodings.canonical(pieces[index]))
        for index, shard in enumerate(shards)
    ]


def is_in_device_memory(value: Any) -> bool:
    return is_on_accelerator(value) and value.sharding.memory_kind not in placement.HOST_MEMORY


def _transfer(arrays: dict[int, jax.Array]) -> dict[int, Array]:
    handles = {index: placement.new_handle(array) for index, array in arrays.items()}
    for handle in handles.values():
        handle.copy_to_host_async()
    return {index: np.asarray(handle) for index, handle in handles.items()}


def _copy(arrays: dict[int, Array], arena: Arena) -> dict[int, Array]:
    copies = dict(zip(arrays, arena.empty_like_all(list(arrays.values())), strict=True))

    def copy(index: int) -> None:
        np.copyto(copies[index], arrays[index])

    large = []
    for index, array in arrays.items():
        if array.nbytes < _WORTH_A_THREAD:
            copy(index)
        else:
            large.append(index)
    list(map_ahead(copy, large, THREADS))
    return copies
