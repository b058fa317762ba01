"""Merges LoRA adapters into their kernels, and measures how much of them rounding erases."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from schemagen.core import dtypes
from schemagen.core.errors import listing, warn
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.resolution import Adapter, Resolution
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.regions import Array, Region

Fetch = Callable[[Leaf, Region], Array]

_MUCH = 0.25  # Of an update. Rounding to 16 bits always erases a little.


class Merger:
    def __init__(self, fetch: Fetch, resolution: Resolution, exported: Mapping[Path, str]) -> None:
        """`exported` has the type that each kernel is rounded to afterwards."""
        self._fetch = fetch
        self._adapters = resolution.adapters
        self._exported = exported
        self._factor = functools.cache(self._read_factor)
        # By kernel, the sum of the updates' sizes, and that of those which change no element.
        self._total: dict[Path, float] = defaultdict(float)
        self._erased: dict[Path, float] = defaultdict(float)

    def fetch(self, leaf: Leaf, region: Region) -> Array:
        kernel = self._fetch(leaf, region)
        adapters = self._adapters.get(leaf.path)
        if not adapters:
            return kernel
        merged = kernel
        if merged.dtype != np.float64:
            merged = merged.astype(np.float32)
        for adapter in adapters:
            merged = merged + np.float32(adapter.scale) * self._product(adapter, leaf, region)
        self._measure(leaf.path, kernel, merged)
        return merged

    def warn_of_erased(self) -> None:
        lines = []
        for path, erased in self._erased.items():
            total = self._total[path]
            if erased > _MUCH * total:
                lines.append(f"{spell(path)}: {erased / total:.0%} in {self._exported[path]}")
        if lines:
            warn(
                'Rounding erases much of the update of these adapters. Pass `dtype="float32"`, or '
                f"export them by themselves with `adapter=True`:{listing(lines, 8)}"
            )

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

    def _measure(self, path: Path, kernel: Array, merged: Array) -> None:
        exported = self._exported.get(path)
        if exported is None or dtypes.BITS[exported] >= dtypes.BITS["float32"]:
            return
        dtype = encodings.numpy_dtype(exported)
        with np.errstate(all="ignore"):  # The export itself refuses a value that overflows.
            update = np.abs(merged - kernel.astype(merged.dtype))
            is_unchanged = merged.astype(dtype) == kernel.astype(dtype)
        self._total[path] += float(update.sum())
        self._erased[path] += float(update.sum(where=is_unchanged))
