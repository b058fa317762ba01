"""Presents safetensors files to a restore as the leaves of a state, through a mapping.

A tensor's *form* is its shape and dtype. A *pairing* is one leaf with the tensors that the mapping
gives it.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.base import Reader, ReadRequest
from schemagen.checkpoint.restore.options import Base
from schemagen.checkpoint.restore.origins import Origin, StoredCopy
from schemagen.errors import MismatchError
from schemagen.plan import dtypes
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.mappings import Entry, no_mapping_error
from schemagen.plan.paths import Path, format_path
from schemagen.plan.spec import Role, Spec
from schemagen.threads import THREADS, map_ahead
from schemagen.weights.mapping.matching import match
from schemagen.weights.mapping.pairing import Pairing
from schemagen.weights.mapping.resolution import entries_for, resolve_mapping
from schemagen.weights.published import (
    Published,
    is_published,
    logical_tensors,
    open_published,
    peft,
    private_files,
)
from schemagen.weights.published.headers import StoredTensor
from schemagen.weights.published.tensors import read_elements
from schemagen.weights.transforms import Block, Conversion, bits


def needs_mapping(base: Base) -> bool:
    """Returns whether `base` names published weights, and not a checkpoint."""
    return base.mapping is not None or is_published(base.directory)


def open_origin(base: Base, spec: Spec, wanted: Inventory, edits: Sequence[Edit]) -> Origin:
    """Opens the published weights of `base`, and any adapter, as the origin of a restore."""
    published = open_published(base.directory)
    entries = _entries(base, spec, wanted, published.forms)
    resolution = resolve_mapping(entries, wanted.leaves)
    name = str(base.directory)
    files = logical_tensors(published, resolution)  # FP8 codes and their scales become one tensor.
    if not spec.mappings and not resolution.by_tensor().keys() & files.forms.keys():
        # No tensor is named like a leaf, so this is no export of the same state.
        raise no_mapping_error()
    found = match(entries, wanted.leaves, files.forms, name, edits, files.scaled.keys())
    leaves, all_edits = list(found.leaves), found.edits
    reader: Reader = SafetensorsReader(files, found.pairings)
    if base.adapter is not None:
        factors = peft.read_factors(base.adapter, resolution, files)
        all_edits = (*peft.casts_of(factors, resolution, edits, base.adapter), *all_edits)
        for path, factor in factors.items():
            leaves.append(Leaf(path, factor.shape, str(factor.dtype), role=None, disk=path))
        reader = peft.WithFactors(reader, factors)
    return Origin(
        name,
        # The mapping is written for today's leaves, so no migration applies.
        Manifest(replace(wanted, leaves=tuple(leaves))),
        open=lambda: reader,
        copy=StoredCopy(files.folder),
        edits=all_edits,
        only_leaves={leaf.path for leaf in leaves},
        private_files=private_files(base.directory, files),
    )


def gives_trained_leaves(base: Base, spec: Spec, wanted: Inventory) -> bool:
    """Returns whether the mapping of `base` fills any leaf that is not Frozen."""
    tensors = () if spec.mappings else open_published(base.directory).forms
    entries = _entries(base, spec, wanted, tensors)
    resolution = resolve_mapping(entries, wanted.leaves)
    given = set(resolution.pairings)
    if base.adapter is not None:
        given |= resolution.factors()
    return any(leaf.path in given and leaf.role is not Role.FROZEN for leaf in resolution.leaves)


def _entries(base: Base, spec: Spec, wanted: Inventory, tensors: Container[str]) -> Sequence[Entry]:
    """Returns the entries of the mapping.

    Without a declared mapping, an Aux leaf gets an entry only if `tensors` has its name.
    """
    leaves = [x for x in wanted.leaves if x.role is not Role.AUX or ".".join(x.path) in tensors]
    return entries_for(spec, base.mapping, leaves)


_PARALLEL_DOWNLOADS = 8  # For the tensors of one leaf.


class _Share(NamedTuple):
    """The elements of a tensor that fill one piece of a leaf. Positions count elements."""

    destination: Array
    start: int
    stop: int
    strides: tuple[int, ...]


@dataclass
class _Range:
    """A contiguous range of a tensor's elements, read at once for all the shares within it."""

    files: Published
    name: str
    start: int
    stop: int
    shares: list[_Share]

    def size(self) -> int:
        return (self.stop - self.start) * self.shares[0].destination.itemsize

    def fill_shares(self) -> None:
        elements = read_elements(self.files, self.name, self.start, self.stop)
        # The dtypes differ only for a leaf that is computed in a wider one than its tensors'.
        data = bits(elements.astype(self.shares[0].destination.dtype, copy=False))
        for share in self.shares:
            offset = (share.start - self.start) * data.itemsize
            strides = [stride * data.itemsize for stride in share.strides]
            source = np.ndarray(share.destination.shape, data.dtype, data, offset, strides)
            bits(share.destination)[...] = source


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
            # One piece at a time needs the least memory.
            return [self._read(leaf, [region])[0] for leaf, region in wants]
        # Read a leaf's regions together, so that bytes which several of them span are read once.
        wanted: dict[Leaf, list[Region]] = defaultdict(list)
        for leaf, region in wants:
            wanted[leaf].append(region)
        pieces = {leaf: iter(self._read(leaf, parts)) for leaf, parts in wanted.items()}
        return [next(pieces[leaf]) for leaf, _ in wants]

    def _read(self, leaf: Leaf, parts: Sequence[Region]) -> list[Array]:
        if leaf.path not in self._conversions:
            return self._read_tied(leaf, parts)
        # A Convert may combine any of a leaf's values, so it gets the whole leaf.
        unconverted = leaf._replace(dtype=self._dtype_to_convert(leaf))
        (tensor,) = self._read_tied(unconverted, [regions.whole(leaf.shape)])
        whole = self._conversions[leaf.path].to_leaf(tensor, encodings.numpy_dtype(leaf.dtype))
        return [np.array(whole[regions.to_index(region)], order="C") for region in parts]

    def _dtype_to_convert(self, leaf: Leaf) -> str:
        """Returns the dtype that a `Convert` is given: the tensors', with floats widened."""
        names = self._pairings[leaf.path][0].tensors.values()
        dtype = min((self._forms[name].dtype for name in names), default=leaf.dtype)
        if not dtypes.is_floating(dtype):
            return dtype
        return "float64" if "float64" in (dtype, leaf.dtype) else "float32"

    def _read_tied(self, leaf: Leaf, parts: Sequence[Region]) -> list[Array]:
        """Reads regions of a leaf, and checks that all the tensors tied to it agree."""
        first, *tied = self._pairings[leaf.path]
        pieces = self._gather(first, leaf, parts)
        for other in tied:
            for piece, twin in zip(pieces, self._gather(other, leaf, parts), strict=True):
                if not np.array_equal(bits(piece), bits(twin)):
                    raise _tie_error(leaf, first, other)
        return pieces

    def _gather(self, pairing: Pairing, leaf: Leaf, parts: Sequence[Region]) -> list[Array]:
        """Reads regions of a leaf from the tensors of one pairing."""
        blocks = [Block(pairing, region) for region in parts]
        dtype = encodings.numpy_dtype(leaf.dtype)
        arrays = [regions.empty(block.shape, dtype) for block in blocks]
        shares: dict[str, list[_Share]] = defaultdict(list)
        for block, array in zip(blocks, arrays, strict=True):
            if array.size == 0:
                continue
            for name, destination in block.in_leaf(array):
                shares[name].append(_find_share(self._files.tensors[name], block, destination))
        ranges = []
        for name, of_tensor in shares.items():
            ranges += _merge_overlapping(self._files, name, of_tensor)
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


def _find_share(tensor: StoredTensor, block: Block, destination: Array) -> _Share:
    """Returns where a block's elements lie in a tensor, without reading the tensor.

    A block is a region of the leaf, widened until it lines up with the tensor's axes. The function
    slices a blank array as it would slice the tensor, and reads the addresses off the result.
    """
    addresses = mmap.mmap(-1, math.prod(tensor.form.shape), mmap.MAP_PRIVATE, mmap.PROT_READ)
    blank = np.frombuffer(addresses, np.uint8)  # Untouched, it takes no memory.
    view = block.in_tensor(blank)
    origin, _ = byte_bounds(blank)
    low, high = byte_bounds(view)
    return _Share(destination, low - origin, high - origin, view.strides)


def _merge_overlapping(files: Published, name: str, shares: Sequence[_Share]) -> list[_Range]:
    ranges: list[_Range] = []
    for share in sorted(shares, key=lambda share: share.start):
        if ranges and share.start < ranges[-1].stop:
            ranges[-1].stop = max(ranges[-1].stop, share.stop)
            ranges[-1].shares.append(share)
        else:
            ranges.append(_Range(files, name, share.start, share.stop, [share]))
    return ranges


def _tie_error(leaf: Leaf, first: Pairing, other: Pairing) -> MismatchError:
    names = " and ".join(next(iter(pairing.tensors.values())) for pairing in (first, other))
    problem = f"{names} differ, but the mapping ties both to {format_path(leaf.path)}"
    return MismatchError(f"{problem}. Give each a leaf, or Skip one.", [problem])
