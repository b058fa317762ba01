"""The interface of all readers, and the verification of what they read against its checksums.

A region's *share* is its term in the sum that is the array's checksum.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import jax
import numpy as np

from schemagen.arrays import checksums, encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.checkpoint.manifest import Manifest
from schemagen.errors import DamageError, listing
from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.threads import map_ahead

ReadRequest = tuple[Leaf, Region]
RegionSums = Mapping[Path, checksums.Sums]


class Reader(Protocol):
    """A source of the stored values of leaves, which are read by region."""

    threads: int = 1  # How many concurrent calls of `read` are worthwhile.

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]:
        """Returns the values of each requested region, in the order of `wants`."""

    def chunk_shape(self, leaf: Leaf) -> Shape:
        """Returns the shape of the smallest part of a leaf that can be read by itself."""
        return leaf.shape

    def resident(self, leaf: Leaf) -> jax.Array | None:
        """Returns the leaf's array if it is on devices already, and otherwise None."""
        return None


class Checkpoint(Protocol):
    """What `readers.describe` returns for any format: at least a manifest, and no array.

    One host makes it and sends it to the others. `OrbaxCheckpoint` is the usual one.
    """

    @property
    def manifest(self) -> Manifest: ...


class ChecksummingReader:
    """A wrapper of a reader that records the checksum share of each region that it reads."""

    def __init__(self, reader: Reader, region_sums: dict[Path, checksums.Sums]) -> None:
        self.reader = reader
        self.region_sums = region_sums

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]:
        """Reads the regions, adds their checksums to `region_sums`, and makes each bool 0 or 1."""
        pieces = self.reader.read(wants)
        for (leaf, region), piece in zip(wants, pieces, strict=True):
            if leaf.checksum is not None:
                sums = self.region_sums.setdefault(leaf.path, {})
                sums[region] = checksums.partial_sum(piece, region, leaf.shape)
        return [encodings.canonical(piece) for piece in pieces]


def mismatches(leaves: Mapping[Path, Leaf], hosts: Sequence[RegionSums]) -> list[str]:
    """Returns the paths at which the hosts' sums do not add up to the leaf's checksum."""
    paths = []
    for path, leaf in leaves.items():
        if leaf.checksum is None:
            continue
        total = checksums.total(region_sums.get(path, {}) for region_sums in hosts)
        if total != leaf.checksum:
            paths.append(format_path(path))
    return paths


def read_whole(name: str, reader: Reader, leaves: Sequence[Leaf]) -> Iterator[tuple[Leaf, Array]]:
    """Yields each leaf with its whole verified array, keeping few in memory at once."""
    checked = ChecksummingReader(reader, {})

    def read(leaf: Leaf) -> tuple[Leaf, Array]:
        if leaf.disk is None:  # An array of size zero is not stored.
            shape, _ = dtypes.raw_form(leaf.shape, leaf.dtype)
            return leaf, np.empty(shape, encodings.numpy_dtype(leaf.dtype))
        (array,) = checked.read([(leaf, regions.whole(leaf.shape))])
        if mismatches({leaf.path: leaf}, [checked.region_sums]):
            damage = [f"{format_path(leaf.path)} does not match its checksum"]
            raise DamageError(f"{name} is damaged:{listing(damage)}", damage)
        return leaf, array

    return map_ahead(read, leaves, reader.threads, lambda leaf: leaf.byte_size)
