"""Where the values of a new step's leaves come from, one chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from schemagen.arrays import checksums, encodings
from schemagen.arrays.regions import Array, Region, chunks_of, shape_of
from schemagen.checkpoint.readers.base import Reader
from schemagen.checkpoint.restore.origins import Origin
from schemagen.errors import DamageError, MismatchError, listing
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.storage.files import StoragePath

_BLOCK = 1 << 18  # Elements that are rounded at a time.


class ChunkSource(Protocol):
    """Of one leaf."""

    sources: Sequence[StoragePath]  # Whose readers bound those of the new step.

    def chunk_shape(self) -> Shape: ...

    def read(self, region: Region) -> tuple[Array, int]:
        """The piece, and its share of the new leaf's checksum."""

    def require_intact(self) -> None:
        """Once every chunk has been read: raises unless they match their checksums."""


class StoredLeaf(ChunkSource):
    def __init__(
        self, origin: Origin, reader: Reader, leaf: Leaf, dtype: str | None = None
    ) -> None:
        """With `dtype`, the values are converted to that."""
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
        if self._leaf.checksum not in (None, checksums.total([self._sums])):
            damage = [f"{format_path(self._leaf.path)} does not match its checksum"]
            raise DamageError(f"{self._name} is damaged:{listing(damage)}", damage)


class Mean(ChunkSource):
    """It adds in a wider type, and rounds once."""

    def __init__(self, leaf: Leaf, terms: Sequence[StoredLeaf]) -> None:
        self._leaf = leaf
        self._terms = terms
        self.sources = [place for term in terms for place in term.sources]

    def chunk_shape(self) -> Shape:
        return self._terms[-1].chunk_shape()

    def read(self, region: Region) -> tuple[Array, int]:
        dtype = encodings.numpy_dtype(self._leaf.dtype)
        mean = np.empty(shape_of(region), dtype)
        # Adding to -0.0 keeps any sign of zero.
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
    sums = {region: values.read(region)[1] for region in chunks_of(shape, values.chunk_shape())}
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
    """The types of under 32 bits are reached through float32, which alone would round twice."""
    if dtype.kind == "c" or dtype.itemsize >= 4:
        return exact.astype(dtype)
    near = exact.astype(np.float32)
    # Of the two float32 around an inexact value, the odd one is never a tie in a narrower type.
    is_inexact = (near != exact) & np.isfinite(near)
    is_even = near.view(np.uint32) % 2 == 0
    towards = np.where(exact > near, np.float32(np.inf), np.float32(-np.inf))
    return np.where(is_inexact & is_even, np.nextafter(near, towards), near).astype(dtype)
