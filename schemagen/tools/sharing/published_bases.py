"""Finds Frozen values among published tensors, by their checksums and without a mapping."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from schemagen.arrays import checksums, encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.checkpoint import writer
from schemagen.errors import DamageError
from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import spell
from schemagen.storage.files import Directory, Place
from schemagen.tools.sharing.leaf_values import LeafValues, Values
from schemagen.weights.published import Published, logical_tensors, open_published, private_files
from schemagen.weights.published.tensors import read_logical


class _Reading(NamedTuple):
    """One way in which a tensor may have become a leaf. Reshaping changes no checksum."""

    name: str
    axes: tuple[int, ...]
    dtype: str


class _TensorValues(Values):
    def __init__(
        self, leaf: Leaf, read_flat: Callable[[], Array], sources: Sequence[Place]
    ) -> None:
        self.sources = sources
        self._leaf = leaf
        self._read_flat = read_flat
        self._sums: checksums.Sums = {}

    def chunk_shape(self) -> Shape:
        dtype = encodings.numpy_dtype(self._leaf.dtype)
        return writer.chunk_shape(writer.ZarrArray(self._leaf.shape, dtype, None, None))

    def read(self, region: Region) -> tuple[Array, int]:
        piece = self._read_flat().reshape(self._leaf.shape)[regions.to_index(region)].copy()
        self._sums[region] = checksums.partial_sum(piece, region, self._leaf.shape)
        return piece, self._sums[region]

    def require_intact(self) -> None:
        if checksums.total([self._sums]) != self._leaf.checksum:
            raise DamageError(f"The base's tensor for {spell(self._leaf.path)} has changed.")


def search_published(source: Directory, frozen: Sequence[Leaf]) -> LeafValues:
    """Those that are one tensor each, as it is or with its axes in Flax's order."""
    files = logical_tensors(open_published(source))
    read_flat = functools.lru_cache(1)(functools.partial(_read_flat, files))
    sources = private_files(source, files)
    by_size = collections.defaultdict(list)
    for leaf in frozen:
        by_size[math.prod(leaf.shape)].append(leaf)

    found: LeafValues = {}
    for name, form in files.forms.items():
        leaves = [leaf for leaf in by_size[math.prod(form.shape)] if leaf.path not in found]
        for reading in _readings(name, form.shape, form.dtype, leaves):
            try:
                flat = read_flat(reading)
            except OverflowError:  # Its values do not fit that type.
                continue
            checksum = checksums.partial_sum(flat, regions.whole(flat.shape), flat.shape)
            for leaf in leaves:
                if (leaf.dtype, leaf.checksum) == (reading.dtype, checksum):
                    found[leaf.path] = _TensorValues(
                        leaf, functools.partial(read_flat, reading), sources
                    )
    return found


def _readings(name: str, shape: Shape, dtype: str, leaves: Sequence[Leaf]) -> list[_Reading]:
    orders = [tuple(range(len(shape)))]
    if len(shape) > 1:  # PyTorch has a kernel's outputs and inputs first, and Flax has them last.
        orders.append((*range(2, len(shape)), 1, 0))
    readings = []
    for wanted in sorted({leaf.dtype for leaf in leaves}):
        if wanted == dtype or (dtypes.is_floating(wanted) and dtypes.is_floating(dtype)):
            readings += [_Reading(name, axes, wanted) for axes in orders]
    return readings


def _read_flat(files: Published, reading: _Reading) -> Array:
    flat = np.transpose(read_logical(files, reading.name), reading.axes).reshape(-1)
    return encodings.convert(flat, encodings.numpy_dtype(reading.dtype), lossy=True)
