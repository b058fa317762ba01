"""Regions, the rectangular parts of an array, and the host buffers that hold them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from schemagen.plan.dtypes import Shape

Array = NDArray[Any]
Region = tuple[tuple[int, int], ...]  # Start and stop, for each axis.
Pieces = Mapping[Region, Array]  # This host's distinct shards. PRNG key data adds a last axis.


# JAX's CPU backend adopts a buffer of this alignment without copying it.
ALIGNMENT = 64
_WORTH_ALIGNING = 1 << 16
_ELEMENTS_IN_A_GROUP = 1 << 22


def whole(shape: Shape) -> Region:
    """Returns the region that covers all of an array of `shape`."""
    return tuple((0, size) for size in shape)


def shape_of(region: Region) -> Shape:
    """Returns the length of a region along each axis."""
    return tuple(stop - start for start, stop in region)


def chunks_of(shape: Shape, chunk_shape: Shape) -> Iterator[Region]:
    """Returns the regions that tile `shape` in row-major order. Those at an edge may be smaller."""
    axes = []
    for size, step in zip(shape, chunk_shape, strict=True):
        axes.append([(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*axes)


def groups_of_chunks(shape: Shape, chunk_shape: Shape) -> Iterator[Region]:
    """Returns regions that tile `shape`, each of which joins whole chunks that are worth one read.

    An array of (4096, 2048) with chunks of (512, 256) has two groups of (2048, 2048).
    """
    group = list(chunk_shape)
    for axis in reversed(range(len(shape))):
        count = max(_ELEMENTS_IN_A_GROUP // math.prod(group), 1)
        group[axis] *= min(count, math.ceil(shape[axis] / group[axis]) or 1)
    return chunks_of(shape, tuple(group))


def to_region(index: tuple[slice, ...] | None, shape: Shape) -> Region:
    """Converts the index of a JAX shard to a region of an array of `shape`."""
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=False))


def to_index(region: Region) -> tuple[Any, ...]:
    """Returns the NumPy index that selects a region, and leaves any further axes whole."""
    return (*(slice(*bounds) for bounds in region), ...)


def index_within(inner: Region, outer: Region) -> tuple[Any, ...]:
    """Returns the NumPy index that selects `inner` from a piece that holds `outer`.

    Rows 5 to 7 of an array are `[1:3]` in a piece that holds its rows 4 to 8.
    """
    index = []
    for (start, stop), (origin, _) in zip(inner, outer, strict=True):
        index.append(slice(start - origin, stop - origin))
    return (*index, ...)


def shifted(inner: Region, outer: Region) -> Region:
    """Returns the region of an array that `inner` selects from a piece that holds `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple((origin + start, origin + stop) for (start, stop), (origin, _) in pairs)


def clip(region: Region, shape: Shape) -> Region:
    """Returns the part of `region` that lies within `shape`, which may be empty."""
    clipped = []
    for (start, stop), size in zip(region, shape, strict=True):
        clipped.append((start, max(start, min(stop, size))))
    return tuple(clipped)


def is_empty(region: Region) -> bool:
    """Returns whether a region has no elements."""
    return any(start == stop for start, stop in region)


def local_regions(shape: Shape, sharding: jax.sharding.Sharding | None) -> list[Region]:
    """Returns the distinct regions that this host's devices hold under `sharding`."""
    if sharding is None or sharding.is_fully_replicated:
        return [whole(shape)]
    indices = sharding.addressable_devices_indices_map(shape).values()
    return list(dict.fromkeys(to_region(index, shape) for index in indices))


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Allocates an uninitialised array. A large one is aligned, so that JAX need not copy it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
