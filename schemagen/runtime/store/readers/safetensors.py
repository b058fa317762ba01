"""Safetensors files, seen through a mapping as the leaves of a state."""

import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from schemagen.core.errors import MismatchError, StorageError, UsageError
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.pairing import Pairing
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.rearranging import Block, bits
from schemagen.runtime.arrays.regions import Array, Region
from schemagen.runtime.arrays.threads import THREADS, map_ahead
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.published import Published
from schemagen.runtime.store.published.headers import DTYPES, StoredTensor
from schemagen.runtime.store.readers.base import Reader, Want

_PARALLEL_DOWNLOADS = 8  # For the tensors of one leaf.


class _Share(NamedTuple):
    """What one tensor gives to one piece of a leaf, and where that lies in the tensor's file."""

    destination: Array
    start: int
    stop: int
    strides: tuple[int, ...]


@dataclass
class _Range:
    """Bytes of a file that are read at once."""

    file: Place
    start: int
    stop: int
    shares: list[_Share]

    def size(self) -> int:
        return self.stop - self.start

    def fill_shares(self) -> None:
        data = _read_exactly(self.file, self.start, self.stop)
        for destination, start, _, strides in self.shares:
            offset = start - self.start
            destination[...] = np.ndarray(
                destination.shape, destination.dtype, data, offset, strides
            )


class SafetensorsReader(Reader):
    threads = THREADS

    def __init__(self, files: Published, pairings: Mapping[Path, Sequence[Pairing]]) -> None:
        self._files, self._pairings = files, pairings

    def read(self, wants: Sequence[Want]) -> list[Array]:
        if not self._files.folder.is_remote:  # One piece at a time needs the least memory.
            return [self._read(leaf, [region])[0] for leaf, region in wants]
        # The columns of several devices span the same bytes, which are downloaded once.
        wanted: dict[Leaf, list[Region]] = defaultdict(list)
        for leaf, region in wants:
            wanted[leaf].append(region)
        pieces = {leaf: iter(self._read(leaf, parts)) for leaf, parts in wanted.items()}
        return [next(pieces[leaf]) for leaf, _ in wants]

    def _read(self, leaf: Leaf, parts: Sequence[Region]) -> list[Array]:
        first, *tied = self._pairings[leaf.path]
        pieces = self._gather(first, leaf, parts)
        for other in tied:
            for piece, twin in zip(pieces, self._gather(other, leaf, parts), strict=True):
                if not np.array_equal(bits(piece), bits(twin)):
                    raise _tie_error(leaf, first, other)
        return pieces

    def _gather(self, pairing: Pairing, leaf: Leaf, parts: Sequence[Region]) -> list[Array]:
        blocks = [Block(pairing, region) for region in parts]
        dtype = encodings.numpy_dtype(leaf.dtype)
        arrays = [regions.empty(block.shape, dtype) for block in blocks]
        shares: dict[str, list[_Share]] = defaultdict(list)
        for block, array in zip(blocks, arrays, strict=True):
            if array.size == 0:
                continue
            for name, destination in block.in_leaf(bits(array)):
                shares[name].append(
                    _find_share(name, self._files.tensors[name], block, destination)
                )
        ranges = []
        for name, of_tensor in shares.items():
            ranges += _merge_overlapping(self._files.tensors[name].file, of_tensor)
        self._fill(ranges)

        pieces = []
        for region, block, array in zip(parts, blocks, arrays, strict=True):
            if block.region == region:
                pieces.append(array)
            else:
                pieces.append(np.array(array[regions.index_within(region, block.region)]))
        return pieces

    def _fill(self, ranges: Sequence[_Range]) -> None:
        if self._files.folder.is_remote:
            list(map_ahead(_Range.fill_shares, ranges, _PARALLEL_DOWNLOADS, _Range.size))
            return
        for byte_range in ranges:
            byte_range.fill_shares()


def read_tensor(name: str, tensor: StoredTensor) -> Array:
    """On a disk it is mapped, and its pages are given back with the array."""
    dtype = _numpy_dtype(name, tensor)
    if tensor.start == tensor.stop:
        return np.empty(tensor.form.shape, dtype)
    data = _read_exactly(tensor.file, tensor.start, tensor.stop)
    return np.frombuffer(data, dtype).reshape(tensor.form.shape)


def _find_share(name: str, tensor: StoredTensor, block: Block, destination: Array) -> _Share:
    """Takes the block's view of a blank tensor, and measures where that view lies."""
    addresses = mmap.mmap(-1, tensor.stop - tensor.start, mmap.MAP_PRIVATE, mmap.PROT_READ)
    blank = np.frombuffer(addresses, _numpy_dtype(name, tensor))  # Untouched, it takes no memory.
    view = block.in_tensor(blank)
    origin, _ = byte_bounds(blank)
    low, high = byte_bounds(view)
    start = tensor.start + low - origin
    return _Share(destination, start, start + high - low, view.strides)


def _merge_overlapping(file: Place, shares: Sequence[_Share]) -> list[_Range]:
    ranges: list[_Range] = []
    for share in sorted(shares, key=lambda share: share.start):
        if ranges and share.start < ranges[-1].stop:
            ranges[-1].stop = max(ranges[-1].stop, share.stop)
            ranges[-1].shares.append(share)
        else:
            ranges.append(_Range(file, share.start, share.stop, [share]))
    return ranges


def _read_exactly(file: Place, start: int, stop: int) -> memoryview:
    data = file.read_range(start, stop)
    if len(data) != stop - start:
        raise StorageError(f"{file} became shorter while it was read.")
    return data


def _numpy_dtype(name: str, tensor: StoredTensor) -> np.dtype[Any]:
    dtype = tensor.form.dtype
    if dtype not in DTYPES.values():
        raise UsageError(f"The tensor {name} has the packed type {dtype}, which cannot be read.")
    return encodings.numpy_dtype(dtype)


def _tie_error(leaf: Leaf, first: Pairing, other: Pairing) -> MismatchError:
    names = " and ".join(next(iter(pairing.tensors.values())) for pairing in (first, other))
    problem = f"{names} differ, but the mapping ties both to {spell(leaf.path)}"
    return MismatchError(f"{problem}. Give each a leaf, or Skip one.", [problem])
