"""Supplies the values of a copied or averaged checkpoint's leaves, a few chunks at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from schemagen.arrays import checksums, encodings
from schemagen.arrays.regions import Array, Region, groups_of_chunks, shape_of
from schemagen.checkpoint.readers.base import Reader
from schemagen.checkpoint.restore.origins import Origin
from schemagen.errors import DamageError, MismatchError, listing
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.storage.files import StoragePath

_BLOCK = 1 << 18  # How many elements are added or rounded at a time, to bound memory.


class ChunkSource(Protocol):
    """A source of one leaf's values, which is read chunk by chunk."""

    sources: Sequence[StoragePath]  # The new checkpoint is no more widely readable than these.

    def chunk_shape(self) -> Shape:
        """Returns the shape of the chunks in which the source is best read."""

    def read(self, region: Region) -> tuple[Array, int]:
        """Returns the values in `region`, and their share of the new leaf's checksum."""

    def require_intact(self) -> None:
        """Raises unless the source matches its checksums. Call it after reading every chunk."""


class StoredLeaf(ChunkSource):
    """A leaf's values as a checkpoint stores them, converted to `dtype` if one is given."""

    def __init__(
        self, origin: Origin, reader: Reader, leaf: Leaf, dtype: str | None = None
    ) -> None:
        self._name = origin.name
        self.sources = origin.private_files
        self._reader = reader
        self._leaf = leaf
        self._dtype = encodings.numpy_dtype(dtype or leaf.dtype)
        self._sums: checksums.Sums = {}

    def chunk_shape(self) -> Shape:
        return self._reader.chunk_shape(self._leaf)

    def read(self, region: Region) -> tuple[Array, int]:
        (stored,) = self._reader.read([(self._leaf, region)])
        share = self._sums[region] = checksums.partial_sum(stored, region, self._leaf.shape)
        try:
            piece = encodings.convert(encodings.canonical(stored), self._dtype, lossy=True)
        except OverflowError as error:
            raise MismatchError(f"{self._name}: {format_path(self._leaf.path)}: {error}.") from None
        if piece is not stored:
            share = checksums.partial_sum(piece, region, self._leaf.shape)
        return piece, share

    def require_intact(self) -> None:
        # Another writer's leaf has the checksum None, and passes.
        if self._leaf.checksum not in (None, checksums.total([self._sums])):
            damage = [f"{format_path(self._leaf.path)} does not match its checksum"]
            raise DamageError(f"{self._name} is damaged:{listing(damage)}", damage)


class Mean(ChunkSource):
    """The elementwise mean of several stored leaves, summed in a wider type and rounded once."""

    def __init__(self, leaf: Leaf, terms: Sequence[StoredLeaf]) -> None:
        self._leaf = leaf
        self._terms = terms
        self.sources = [place for term in terms for place in term.sources]

    def chunk_shape(self) -> Shape:
        return self._terms[-1].chunk_shape()

    def read(self, region: Region) -> tuple[Array, int]:
        dtype = encodings.numpy_dtype(self._leaf.dtype)
        mean = np.empty(shape_of(region), dtype)
        # Starting from -0.0 preserves the sign of a zero, which 0.0 would lose.
        total: Array = np.full(mean.size, -0.0, _wider(dtype))
        with np.errstate(all="ignore"):
            for term in self._terms:
                piece, _ = term.read(region)
                for block in _blocks(mean.size):
                    total[block] += piece.reshape(-1)[block].astype(total.dtype)
            for block in _blocks(mean.size):
                mean.reshape(-1)[block] = _round(total[block] / len(self._terms), dtype)
        return mean, checksums.partial_sum(mean, region, self._leaf.shape)

    def require_intact(self) -> None:
        for term in self._terms:
            term.require_intact()


def checksum_of(values: ChunkSource, shape: Shape) -> int | None:
    """Reads and verifies every chunk of `values`, and returns the checksum of the whole leaf."""
    groups = groups_of_chunks(shape, values.chunk_shape())
    sums = {region: values.read(region)[1] for region in groups}
    values.require_intact()
    return checksums.total([sums])


LeafValues = dict[Path, ChunkSource]


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def _wider(dtype: np.dtype[np.generic]) -> type:
    if dtype.kind == "c":
        return np.clongdouble if dtype == np.complex128 else np.complex128
    return np.longdouble if dtype == np.float64 else np.float64


def _round(exact: Array, dtype: np.dtype[np.generic]) -> Array:
    """Rounds `exact` to `dtype` as if in a single step.

    A cast to a type of under 32 bits goes through float32, and so would round twice. In bfloat16,
    1 + 2**-8 + 2**-30 would become the tie 1 + 2**-8 and then 1, though 1 + 2**-7 is nearer.
    """
    if dtype.kind == "c" or dtype.itemsize >= 4:
        return exact.astype(dtype)
    near = exact.astype(np.float32)
    # Round to odd: an odd float32 never lies halfway between two values of a narrower type.
    is_inexact = (near != exact) & np.isfinite(near)
    is_even = near.view(np.uint32) % 2 == 0
    towards = np.where(exact > near, np.float32(np.inf), np.float32(-np.inf))
    return np.where(is_inexact & is_even, np.nextafter(near, towards), near).astype(dtype)
