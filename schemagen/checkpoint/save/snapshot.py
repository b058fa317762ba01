"""Copies a state's values to the host, so that training may change or donate them afterwards.

This is the only module whose behaviour depends on the platform.
"""

import mmap
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.arrays import encodings, placement, regions
from schemagen.arrays.regions import ALIGNMENT, Array, empty
from schemagen.plan.inventory import Inventory
from schemagen.threads import THREADS, map_ahead

_TOUCHED_AT_ONCE = 1 << 23


class Arena:
    """A host buffer that saves reuse, since the first touch of a page costs more than a copy."""

    def __init__(self) -> None:
        self._buffer: Array = np.empty(0, np.uint8)
        self._untouched: Array = self._buffer  # The tail that the thread has yet to touch.
        self._lock = threading.Lock()

    def prepare(self, nbytes: int, arrays: int) -> None:
        """Allocates the buffer and touches its pages on a thread, to speed up the first save."""
        if nbytes < _TOUCHED_AT_ONCE or self._buffer.size:
            return
        self._buffer = empty((nbytes + arrays * ALIGNMENT,), np.dtype(np.uint8))
        self._untouched = self._buffer
        threading.Thread(target=self._touch, name="schemagen-arena", daemon=True).start()

    def _touch(self) -> None:
        while self._untouched.size:
            with self._lock:
                self._untouched[: _TOUCHED_AT_ONCE : mmap.PAGESIZE] = 0
                self._untouched = self._untouched[_TOUCHED_AT_ONCE:]
            time.sleep(0)  # So that whoever waits for the lock gets it.

    def _stop_touching(self) -> None:
        with self._lock:
            self._untouched = np.empty(0, np.uint8)

    def empty_like_all(self, arrays: Sequence[Array]) -> list[Array]:
        """Returns an uninitialised view like each array, reusing the memory of the last call's."""
        self._stop_touching()
        starts = []
        total = 0
        for array in arrays:
            starts.append(total)
            padding = -array.nbytes % ALIGNMENT
            total += array.nbytes + padding
        if total > self._buffer.size:
            self.release()
            self._buffer = empty((total,), np.dtype(np.uint8))
        views = []
        for start, array in zip(starts, arrays, strict=True):
            data = self._buffer[start : start + array.nbytes]
            views.append(data.view(array.dtype).reshape(array.shape))
        return views

    def release(self) -> None:
        """Frees the buffer. It takes no lock, since a forked child might wait for that for ever."""
        self._buffer = self._untouched = np.empty(0, np.uint8)


_WORTH_A_THREAD = 1 << 20


class Shard(NamedTuple):
    """One region of a leaf that this host holds, with its data."""

    number: int  # The index of the leaf's slot.
    region: regions.Region
    data: Any  # On a device, or on the host once it is fetched.
    is_own: bool = True  # Whether this host is the one that checksums and writes the region.

    @property
    def nbytes(self) -> int:
        return int(getattr(self.data, "nbytes", 16))  # A Python number is stored in at most 16.


def is_on_accelerator(value: Any) -> bool:
    """Returns whether a value is a JAX array on a device other than a CPU."""
    return isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu"


def prepare(arena: Arena, inventory: Inventory, limit: int) -> None:
    """Readies the arena for this host's share of a state, if `fetch` will have to copy it."""
    if jax.default_backend() == "cpu":
        share = inventory.saved_bytes // jax.process_count()
        arena.prepare(min(share, limit), len(inventory.leaves) * jax.local_device_count())


def fetch(shards: Sequence[Shard], arena: Arena | None = None) -> list[Shard]:
    """Returns the shards with their data on the host.

    Without an `arena`, they may share the state's memory.
    """
    on_devices: dict[int, jax.Array] = {}
    on_host: dict[int, Any] = {}
    for index, shard in enumerate(shards):
        if _is_in_device_memory(shard.data):
            on_devices[index] = shard.data
        elif isinstance(shard.data, jax.Array):
            on_host[index] = shard.data
        else:
            on_host[index] = np.asarray(shard.data)

    # A transfer is a copy already. An array in host memory is only viewed, and may yet change.
    pieces = _transfer(on_devices)
    if arena is None:
        pieces |= {index: placement.to_host(array) for index, array in on_host.items()}
    else:
        pieces |= _copy(on_host, arena)
    return [
        shard._replace(data=encodings.canonical(pieces[index]))
        for index, shard in enumerate(shards)
    ]


def _is_in_device_memory(value: Any) -> bool:
    return is_on_accelerator(value) and value.sharding.memory_kind not in placement.HOST_MEMORY


def _transfer(arrays: dict[int, jax.Array]) -> dict[int, Array]:
    handles = {index: placement.new_handle(array) for index, array in arrays.items()}
    for handle in handles.values():
        handle.copy_to_host_async()
    return {index: np.asarray(handle) for index, handle in handles.items()}


def _copy(arrays: dict[int, Any], arena: Arena) -> dict[int, Array]:
    copies = dict(zip(arrays, arena.empty_like_all(list(arrays.values())), strict=True))

    def copy(index: int) -> None:
        # An array with a layout of its own cannot be viewed. Its extra copy is freed at once.
        np.copyto(copies[index], placement.to_host(arrays[index]))

    large = []
    for index, array in arrays.items():
        if array.nbytes < _WORTH_A_THREAD:
            copy(index)
        else:
            large.append(index)
    list(map_ahead(copy, large, THREADS))
    return copies
