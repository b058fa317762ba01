"""Copies a state's values to the host, so that training may change or donate them afterwards.

This is the only module whose behaviour depends on the platform.

TensorStore copies every chunk that is not contiguous in memory, which would double a save's memory.
So a shard with such chunks is cut up here, and each chunk becomes a shard of its own.
"""

import gc
import mmap
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.arrays import encodings, placement, regions
from schemagen.arrays.regions import ALIGNMENT, Array, empty
from schemagen.plan.dtypes import Shape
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
# JAX may cache its host copy of an array up to this size, since preventing that costs more.
_MAY_STAY_CACHED = 1 << 13


class Shard(NamedTuple):
    """One region of a leaf that this host holds, with its data."""

    number: int  # The index of the leaf's slot.
    region: regions.Region
    data: Any  # On a device, or on the host once it is fetched.
    is_own: bool = True  # Whether this host is the one that checksums and writes the region.
    chunks: Shape | None = None  # The shape of the chunks that it has yet to be cut into.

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
    """Returns the shards with their data on the host, in any order.

    Without an `arena`, they may share the state's memory.
    """
    on_devices = {n: x.data for n, x in enumerate(shards) if _is_in_device_memory(x.data)}
    transferred = _transfer(on_devices)
    fetched = [_on_host(shards[index], data) for index, data in transferred.items()]

    # A transfer is a copy already. An array in host memory is only viewed, and may yet change.
    others = [shard for index, shard in enumerate(shards) if index not in transferred]
    if arena is None:
        return fetched + [_on_host(shard, _as_numpy(shard)) for shard in others]
    return fetched + _copy_all(others, arena)


def cut_into_chunks(fetched: list[Shard]) -> list[Shard]:
    """Cuts the shards that need it. It empties `fetched`, to free the memory as it goes."""
    done = [shard for shard in fetched if not _needs_cutting(shard)]
    fetched[:] = filter(_needs_cutting, fetched)

    def cut(shard: Shard) -> list[Shard]:
        return _copy(shard, empty(shard.data.shape, shard.data.dtype))

    remaining = (fetched.pop() for _ in range(len(fetched)))
    for chunks in map_ahead(cut, remaining, THREADS, lambda shard: shard.nbytes):
        done += chunks
        free_host_copies()
    return done


def free_host_copies() -> None:
    """Frees the transferred arrays that were dropped. JAX 0.10 waits for a collection."""
    gc.collect(0)


def _on_host(shard: Shard, data: Array) -> Shard:
    return shard._replace(data=encodings.canonical(data))


def _as_numpy(shard: Shard) -> Array:
    """Returns a view of a shard in host memory, or a copy if it has a layout of its own."""
    if shard.nbytes <= _MAY_STAY_CACHED:
        return np.asarray(shard.data)
    return placement.to_host(shard.data)


def _is_in_device_memory(value: Any) -> bool:
    return is_on_accelerator(value) and value.sharding.memory_kind not in placement.HOST_MEMORY


def _transfer(arrays: dict[int, jax.Array]) -> dict[int, Array]:
    handles = {index: placement.new_handle(array) for index, array in arrays.items()}
    for handle in handles.values():
        handle.copy_to_host_async()
    return {index: np.asarray(handle) for index, handle in handles.items()}


def _copy_all(shards: Sequence[Shard], arena: Arena) -> list[Shard]:
    shards = [x if isinstance(x.data, jax.Array) else x._replace(data=_as_numpy(x)) for x in shards]
    buffers = arena.empty_like_all([shard.data for shard in shards])
    copies, large = [], []
    for shard, buffer in zip(shards, buffers, strict=True):
        if buffer.nbytes < _WORTH_A_THREAD:
            copies += _copy(shard, buffer)
        else:
            large.append((shard, buffer))
    for chunks in map_ahead(lambda pair: _copy(*pair), large, THREADS):
        copies += chunks
    return copies


def _copy(shard: Shard, buffer: Array) -> list[Shard]:
    """Copies a shard to a buffer of its size: whole, or chunk after chunk if it needs cutting."""
    data = encodings.canonical(_as_numpy(shard))
    if shard.chunks is None or not _needs_cutting(shard):
        np.copyto(buffer, data)
        return [Shard(shard.number, shard.region, buffer, shard.is_own)]
    chunks = []
    room = buffer.reshape(-1)
    for within in regions.chunks_of(regions.shape_of(shard.region), shard.chunks):
        source = data[regions.to_index(within)]
        copy, room = room[: source.size].reshape(source.shape), room[source.size :]
        np.copyto(copy, source)
        chunks.append(
            Shard(shard.number, regions.shifted(within, shard.region), copy, shard.is_own)
        )
    return chunks


def _needs_cutting(shard: Shard) -> bool:
    """Returns whether a shard's chunks are not contiguous, as when they split its columns."""
    if shard.chunks is None:
        return False
    shape = regions.shape_of(shard.region)
    first_long_axis = next((axis for axis, size in enumerate(shard.chunks) if size > 1), len(shape))
    return shard.chunks[first_long_axis + 1 :] != shape[first_long_axis + 1 :]
