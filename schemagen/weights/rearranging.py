"""Views that line a tensor up with a leaf. Import assigns one way, and export the other."""

import itertools
import math
from collections.abc import Iterable, Iterator

import einops
import numpy as np

from schemagen.arrays import regions
from schemagen.arrays.regions import Array, Region
from schemagen.plan.mapping.patterns import axes_of
from schemagen.weights.mapping.pairing import Pairing


class Block:
    """The smallest part of a leaf that holds `region`, and is a range along each named axis."""

    def __init__(self, pairing: Pairing, region: Region) -> None:
        self._pairing = pairing
        sizes = pairing.sizes
        self._ranges = {axis: range(size) for axis, size in sizes.items()}
        bounds = []
        for group, (start, stop) in zip(pairing.pattern.right, region, strict=True):
            inner = math.prod(sizes[axis] for axis in group[1:]) or 1
            outer = range(start // inner, -(-stop // inner))
            if group:
                self._ranges[group[0]] = outer
            bounds.append((outer.start * inner, outer.stop * inner))
        self.region: Region = tuple(bounds)
        self.shape = tuple(stop - start for start, stop in bounds)
        self._unstacked = [axis for axis in axes_of(pairing.pattern.left) if axis in sizes]

    @classmethod
    def of_tensor(cls, pairing: Pairing, index: tuple[int, ...]) -> "Block":
        """The block that one of several stacked tensors fills."""
        positions = dict(zip(pairing.entry.stacked, index, strict=True))
        region = list(regions.whole(pairing.leaf.shape))
        for number, group in enumerate(pairing.pattern.right):
            if group and group[0] in positions:
                inner = math.prod(pairing.sizes[axis] for axis in group[1:])
                start = positions[group[0]] * inner
                region[number] = (start, start + inner)
        return cls(pairing, tuple(region))

    def in_leaf(self, piece: Array) -> Iterator[tuple[str, Array]]:
        """Each tensor's name, with its share of `piece`, which is this block of the leaf."""
        stacked = self._pairing.entry.stacked
        view = self._split_axes(piece)
        tensor_indices = itertools.product(*(self._ranges[axis] for axis in stacked))
        view_indices = np.ndindex(view.shape[: len(stacked)])
        for tensor_index, view_index in zip(tensor_indices, view_indices, strict=True):
            yield self._pairing.tensors[tensor_index], view[(*view_index, ...)]

    def _split_axes(self, piece: Array) -> Array:
        """A view with one axis for each named one: first the stacked, and then a tensor's own."""
        if not self._ranges:
            return piece.reshape(())
        # Not every name of an axis is one that einops accepts.
        aliases = {axis: f"a{number}" for number, axis in enumerate(self._ranges)}

        def spell(axes: Iterable[str]) -> str:
            return " ".join(aliases[axis] for axis in axes)

        joined = " ".join(f"({spell(group)})" for group in self._pairing.pattern.right)
        split = spell([*self._pairing.entry.stacked, *self._unstacked])
        sizes = {aliases[axis]: len(span) for axis, span in self._ranges.items()}
        return einops.rearrange(piece, f"{joined} -> {split}", **sizes)

    def in_tensor(self, tensor: Array) -> Array:
        """The part of a whole tensor that lies in this block."""
        pairing = self._pairing
        part: Array = tensor.reshape(pairing.view)[regions.to_index(pairing.window)]
        part = part.reshape([pairing.sizes[axis] for axis in self._unstacked])
        spans = (self._ranges[axis] for axis in self._unstacked)
        region = tuple((span.start, span.stop) for span in spans)
        return np.asarray(part[regions.to_index(region)])


def bits(array: Array) -> Array:
    """NumPy copies and compares its own integers far faster than bfloat16, and NaN equals NaN."""
    return array.view(f"u{array.itemsize}")
