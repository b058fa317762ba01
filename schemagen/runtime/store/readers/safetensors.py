"""Safetensors files, seen through a mapping as the leaves of a state."""

from collections.abc import Mapping, Sequence

import numpy as np

from schemagen.core.errors import MismatchError, UsageError
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.pairing import Pairing
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.rearranging import Block, bits
from schemagen.runtime.arrays.regions import Array, Region
from schemagen.runtime.arrays.threads import THREADS
from schemagen.runtime.store.published import DTYPES, Published, Stored
from schemagen.runtime.store.readers.base import Reader, Want


class SafetensorsReader(Reader):
    threads = THREADS

    def __init__(self, files: Published, pairings: Mapping[Path, Sequence[Pairing]]) -> None:
        self._files, self._pairings = files, pairings

    def read(self, wants: Sequence[Want]) -> list[Array]:
        return [self._read(*want) for want in wants]

    def _read(self, leaf: Leaf, region: Region) -> Array:
        first, *tied = self._pairings[leaf.path]
        piece = self._gather(first, leaf, region)
        for other in tied:
            if not np.array_equal(bits(piece), bits(self._gather(other, leaf, region))):
                names = " and ".join(next(iter(x.tensors.values())) for x in (first, other))
                problem = f"{names} differ, but the mapping ties both to {spell(leaf.path)}"
                raise MismatchError(f"{problem}. Give each a leaf, or Skip one.", [problem])
        return piece

    def _gather(self, pairing: Pairing, leaf: Leaf, region: Region) -> Array:
        block = Block(pairing, region)
        piece = regions.empty(block.shape, encodings.numpy_dtype(leaf.dtype))
        for name, share in block.in_leaf(bits(piece)) if piece.size else ():
            share[...] = block.in_tensor(bits(map_tensor(name, self._files.tensors[name])))
        if block.region == region:
            return piece
        return np.array(piece[regions.index_within(region, block.region)])


def map_tensor(name: str, stored: Stored) -> Array:
    """Only what is touched is read, and its pages are given back with the array."""
    shape, dtype = stored.form
    if dtype not in DTYPES.values():
        raise UsageError(f"The tensor {name} has the packed type {dtype}, which cannot be read.")
    if 0 in shape:
        return np.empty(shape, encodings.numpy_dtype(dtype))
    mapped = np.memmap(stored.file, encodings.numpy_dtype(dtype), "r", stored.offset, shape or 1)
    return np.asarray(mapped).reshape(shape)
