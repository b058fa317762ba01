"""Reads regions of leaves from the published tensors that a mapping pairs them with.

A region is widened to a `Block`, which lines up with the axes of the leaf's tensors. Each tensor
fills its part of the block from one `_Slice`. The block is then cropped to the region.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.checkpoint.readers.base import Reader, ReadRequest
from schemagen.errors import MismatchError
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.threads import THREADS, map_ahead
from schemagen.weights.mapping.pairing import Pairing
from schemagen.weights.published import Published
from schemagen.weights.published.tensors import read_elements
from schemagen.weights.transforms import Block, Conversion, bits

_PARALLEL_DOWNLOADS = 8  # For the tensors of one leaf.


class _Slice(NamedTuple):
    """A strided slice of a flattened tensor, and the array it fills. Positions count elements."""

    tensor: str
    start: int
    stop: int
    strides: tuple[int, ...]
    destination: Array


class SafetensorsReader(Reader):
    """A reader that assembles regions of leaves from the tensors that they are paired with."""

    threads = THREADS

    def __init__(self, files: Published, pairings: Mapping[Path, Sequence[Pairing]]) -> None:
        self._files = files
        self._forms = files.forms
        self._pairings = pairings
        self._conversions = {}
        for path, tied in pairings.items():
            if tied[0].convert:
                self._conversions[path] = Conversion(tied[0].convert, path)

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]:
        """Returns the requested region of each leaf, in the order of the requests."""
        converts = any(leaf.path in self._conversions for leaf, _ in wants)
        if not self._files.folder.is_remote and not converts:
            # One region at a time needs the least memory.
            return [self._read_leaf(leaf, [region])[0] for leaf, region in wants]
        # Read a leaf's regions together, so that bytes which several of them span are read once.
        by_leaf: dict[Leaf, list[Region]] = defaultdict(list)
        for leaf, region in wants:
            by_leaf[leaf].append(region)
        arrays = {leaf: self._read_leaf(leaf, wanted) for leaf, wanted in by_leaf.items()}
        return [arrays[leaf].pop(0) for leaf, _ in wants]

    def _read_leaf(self, leaf: Leaf, wanted: Sequence[Region]) -> list[Array]:
        conversion = self._conversions.get(leaf.path)
        if conversion is None:
            return self._read_unconverted(leaf, wanted)
        # A Convert may combine any of a leaf's values, so it gets the whole leaf.
        unconverted = leaf._replace(dtype=self._dtype_to_convert(leaf))
        (whole,) = self._read_unconverted(unconverted, [regions.whole(leaf.shape)])
        converted = conversion.to_leaf(whole, encodings.numpy_dtype(leaf.dtype))
        return [np.array(converted[regions.to_index(region)], order="C") for region in wanted]

    def _dtype_to_convert(self, leaf: Leaf) -> str:
        """Returns the dtype that a `Convert` is given: the tensors', with floats widened."""
        names = self._pairings[leaf.path][0].tensors.values()
        dtype = min((self._forms[name].dtype for name in names), default=leaf.dtype)
        if not dtypes.is_floating(dtype):
            return dtype
        return "float64" if "float64" in (dtype, leaf.dtype) else "float32"

    def _read_unconverted(self, leaf: Leaf, wanted: Sequence[Region]) -> list[Array]:
        """Reads regions of a leaf, and checks that all the tensors tied to it agree."""
        first, *others = self._pairings[leaf.path]
        arrays = self._read_pairing(first, leaf, wanted)
        for other in others:
            for array, twin in zip(arrays, self._read_pairing(other, leaf, wanted), strict=True):
                if not np.array_equal(bits(array), bits(twin)):
                    raise _tie_error(leaf, first, other)
        return arrays

    def _read_pairing(self, pairing: Pairing, leaf: Leaf, wanted: Sequence[Region]) -> list[Array]:
        """Reads regions of a leaf from the tensors of one pairing."""
        blocks = [Block(pairing, region) for region in wanted]
        dtype = encodings.numpy_dtype(leaf.dtype)
        arrays = [regions.empty(block.shape, dtype) for block in blocks]
        groups = self._plan_reads(blocks, arrays)
        if self._files.folder.is_remote:
            list(map_ahead(self._read_group, groups, _PARALLEL_DOWNLOADS, _bytes_spanned))
        else:
            for group in groups:
                self._read_group(group)
        return list(map(_crop, arrays, blocks, wanted))

    def _plan_reads(self, blocks: Sequence[Block], arrays: Sequence[Array]) -> list[list[_Slice]]:
        """Returns the slices that fill each block's array, in groups that take one read each."""
        by_tensor = defaultdict(list)
        for block, array in zip(blocks, arrays, strict=True):
            if array.size == 0:
                continue
            for name, destination in block.in_leaf(array):
                by_tensor[name].append(self._find_slice(name, block, destination))
        groups = []
        for slices in by_tensor.values():
            groups += _group_overlapping(slices)
        return groups

    def _find_slice(self, name: str, block: Block, destination: Array) -> _Slice:
        """Returns where a block's elements lie in a tensor, without reading the tensor."""
        # Slice a blank array of one byte for each element, and read the addresses off the result.
        size = math.prod(self._files.tensors[name].form.shape)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        blank = np.frombuffer(memory, np.uint8)  # Untouched, it takes no memory.
        view = block.in_tensor(blank)
        first, _ = byte_bounds(blank)
        low, high = byte_bounds(view)
        return _Slice(name, low - first, high - first, view.strides, destination)

    def _read_group(self, group: Sequence[_Slice]) -> None:
        """Reads the elements that a group of slices spans, and fills each one's destination."""
        start, stop = _span(group)
        elements = read_elements(self._files, group[0].tensor, start, stop)
        # The dtypes differ only for a leaf that is computed in a wider one than its tensors'.
        data = bits(elements.astype(group[0].destination.dtype, copy=False))
        for member in group:
            offset = (member.start - start) * data.itemsize
            strides = [stride * data.itemsize for stride in member.strides]
            source = np.ndarray(member.destination.shape, data.dtype, data, offset, strides)
            bits(member.destination)[...] = source


def _group_overlapping(slices: Sequence[_Slice]) -> list[list[_Slice]]:
    groups: list[list[_Slice]] = []
    stop = 0
    for member in sorted(slices, key=lambda member: member.start):
        if member.start >= stop:
            groups.append([])
        groups[-1].append(member)
        stop = max(stop, member.stop)
    return groups


def _span(group: Sequence[_Slice]) -> tuple[int, int]:
    return group[0].start, max(member.stop for member in group)


def _bytes_spanned(group: Sequence[_Slice]) -> int:
    start, stop = _span(group)
    return (stop - start) * group[0].destination.itemsize


def _crop(array: Array, block: Block, region: Region) -> Array:
    if block.region == region:
        return array
    return np.array(array[regions.index_within(region, block.region)])


def _tie_error(leaf: Leaf, first: Pairing, other: Pairing) -> MismatchError:
    names = " and ".join(next(iter(pairing.tensors.values())) for pairing in (first, other))
    problem = f"{names} differ, but the mapping ties both to {format_path(leaf.path)}"
    return MismatchError(f"{problem}. Give each a leaf, or Skip one.", [problem])
