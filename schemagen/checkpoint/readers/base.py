"""The interface of all readers, and the checks of the checksums of what they read."""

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
    threads: int = 1  # How many may call `read` at once, to advantage.

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]: ...

    def chunk_shape(self, leaf: Leaf) -> Shape:
        """The least that can be read of a leaf."""
        return leaf.shape

    def resident(self, leaf: Leaf) -> jax.Array | None:
        """The leaf itself, if it lies on devices already."""
        return None


class Checkpoint(Protocol):
    """A description, made without reading any array. One host sends it to the others."""

    @property
    def manifest(self) -> Manifest: ...


class ChecksummingReader:
    """Sums the checksum of whatever is read through it."""

    def __init__(self, reader: Reader, region_sums: dict[Path, checksums.Sums]) -> None:
        self.reader = reader
        self.region_sums = region_sums

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]:
        pieces = self.reader.read(wants)
        for (leaf, region), piece in zip(wants, pieces, strict=True):
            if leaf.checksum is not None:
                sums = self.region_sums.setdefault(leaf.path, {})
                sums[region] = checksums.partial_sum(piece, region, leaf.shape)
        return [encodings.canonical(piece) for piece in pieces]


def mismatches(leaves: Mapping[Path, Leaf], hosts: Sequence[RegionSums]) -> list[str]:
    """The paths at which the hosts' sums do not add up to the leaf's checksum."""
    paths = []
    for path, leaf in leaves.items():
        if leaf.checksum is None:
            continue
        total = checksums.total(region_sums.get(path, {}) for region_sums in hosts)
        if total != leaf.checksum:
            paths.append(format_path(path))
    return paths


def read_whole(name: str, reader: Reader, leaves: Sequence[Leaf]) -> Iterator[tuple[Leaf, Array]]:
    """Each is checked before it is yielded, and few are in memory at once."""
    checked = ChecksummingReader(reader, {})

    def read(leaf: Leaf) -> tuple[Leaf, Array]:
        if leaf.disk is None:
            shape, _ = dtypes.raw_form(leaf.shape, leaf.dtype)
            return leaf, np.empty(shape, encodings.numpy_dtype(leaf.dtype))
        (array,) = checked.read([(leaf, regions.whole(leaf.shape))])
        if mismatches({leaf.path: leaf}, [checked.region_sums]):
            damage = [f"{format_path(leaf.path)} does not match its checksum"]
            raise DamageError(f"{name} is damaged:{listing(damage)}", damage)
        return leaf, array

    return map_ahead(read, leaves, reader.threads, lambda leaf: leaf.byte_size)
