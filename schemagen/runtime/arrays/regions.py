"""Regions of an array, and the host buffers that hold them."""

import math
import mmap
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from schemagen.core.dtypes import Shape

Array = NDArray[Any]
Region = tuple[tuple[int, int], ...]  # Start and stop, for each axis.
Pieces = Mapping[Region, Array]  # This host's distinct shards. A key's words are a last axis.


# JAX's CPU backend adopts a buffer of this alignment without copying it.
_ALIGNMENT = 64
_WORTH_ALIGNING = 1 << 16
_TOUCHED_AT_ONCE = 1 << 23


def whole(shape: Shape) -> Region:
    return tuple((0, size) for size in shape)


def to_region(index: tuple[slice, ...] | None, shape: Shape) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=False))


def to_index(region: Region) -> tuple[Any, ...]:
    return (*(slice(*bounds) for bounds in region), ...)


def index_within(inner: Region, outer: Region) -> tuple[Any, ...]:
    index = []
    for (start, stop), (origin, _) in zip(inner, outer, strict=True):
        index.append(slice(start - origin, stop - origin))
    return (*index, ...)


def clip(region: Region, shape: Shape) -> Region:
    """The part of `region` that lies within `shape`, which may be empty."""
    clipped = []
    for (start, stop), size in zip(region, shape, strict=True):
        clipped.append((start, max(start, min(stop, size))))
    return tuple(clipped)


def is_empty(region: Region) -> bool:
    return any(start == stop for start, stop in region)


def local_regions(shape: Shape, sharding: jax.sharding.Sharding | None) -> list[Region]:
    if sharding is None or sharding.is_fully_replicated:
        return [whole(shape)]
    indices = sharding.addressable_devices_indices_map(shape).values()
    return list(dict.fromkeys(to_region(index, shape) for index in indices))


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


class Arena:
    """One allocation, used again and again: the first touch of a page costs more than a copy."""

    def __init__(self) -> None:
        self._buffer: Array = np.empty(0, np.uint8)
        self._untouched: Array = self._buffer  # The end of it, which a thread is to touch.
        self._lock = threading.Lock()

    def prepare(self, nbytes: int, arrays: int) -> None:
        """Touches its pages on a thread, so that the first use is as quick as the second."""
        if nbytes < _TOUCHED_AT_ONCE or self._buffer.size:
            return
        self._buffer = empty((nbytes + arrays * _ALIGNMENT,), np.dtype(np.uint8))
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
        """They take the place of those that the last call gave."""
        self._stop_touching()
        starts = []
        total = 0
        for array in arrays:
            starts.append(total)
            padding = -array.nbytes % _ALIGNMENT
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
        self._stop_touching()
        self._buffer = np.empty(0, np.uint8)
