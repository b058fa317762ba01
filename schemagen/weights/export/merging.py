"""Merges LoRA adapters into their kernels, and measures how much of them rounding erases."""

import functools
import math
from collections.abc import Callable

import numpy as np

from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.weights.mapping.resolution import Adapter, Resolution

_SLAB_ELEMENTS = 1 << 26

Fetch = Callable[[Leaf, Region], Array]


def by_whole_leaves(read: Callable[[Leaf], Array], at_once: int) -> Fetch:
    """For a source that gives only whole leaves. It keeps the last few."""
    cached_read = functools.lru_cache(at_once)(read)
    return lambda leaf, region: cached_read(leaf)[regions.to_index(region)]


class Merger:
    def __init__(self, fetch: Fetch, resolution: Resolution) -> None:
        self._fetch = fetch
        self._adapters = resolution.adapters
        self._factor = functools.cache(self._read_factor)

    def fetch(self, leaf: Leaf, region: Region) -> Array:
        return self._merge(self._fetch(leaf, region), leaf, region)

    def lost_share(self, leaf: Leaf, dtype: str) -> float:
        """The error of rounding the merged kernel to `dtype`, as a share of its update."""
        narrow = encodings.numpy_dtype(dtype)
        error = update = 0.0
        for region in _slabs(leaf.shape):
            kernel = self._fetch(leaf, region)
            merged = self._merge(kernel, leaf, region)
            with np.errstate(all="ignore"):  # The export itself refuses a value that overflows.
                change = merged - kernel.astype(merged.dtype)
                kept = merged.astype(narrow).astype(merged.dtype)
                kept -= kernel.astype(narrow).astype(merged.dtype)
            error += float(np.abs(kept - change).sum())
            update += float(np.abs(change).sum())
        return error / update if update else 0.0

    def _merge(self, kernel: Array, leaf: Leaf, region: Region) -> Array:
        adapters = self._adapters.get(leaf.path)
        if not adapters:
            return kernel
        merged = kernel
        if merged.dtype != np.float64:
            merged = merged.astype(np.float32)
        for adapter in adapters:
            merged = merged + np.float32(adapter.scale) * self._product(adapter, leaf, region)
        return merged

    def _read_factor(self, leaf: Leaf) -> Array:
        return self._fetch(leaf, regions.whole(leaf.shape)).astype(np.float32)

    def _product(self, adapter: Adapter, kernel: Leaf, region: Region) -> Array:
        """`a @ b` in the kernel's shape, for one region. Only that region's layers are made."""
        batch = adapter.batch
        layers = regions.to_index(region[:batch])
        a = self._factor(adapter.a)[layers]
        b = self._factor(adapter.b)[layers]
        layer_shape = a.shape[:batch]
        rank = adapter.a.shape[-1]
        product = a.reshape(*layer_shape, -1, rank) @ b.reshape(*layer_shape, rank, -1)
        product = product.reshape(*layer_shape, *kernel.shape[batch:])
        within_layers = regions.to_index(regions.whole(layer_shape) + region[batch:])
        return np.asarray(product[within_layers])


def _slabs(shape: dtypes.Shape) -> list[Region]:
    """A stack of kernels is measured a layer at a time."""
    whole = regions.whole(shape)
    if len(shape) < 3 or math.prod(shape) < _SLAB_ELEMENTS:
        return [whole]
    return [((layer, layer + 1), *whole[1:]) for layer in range(shape[0])]
