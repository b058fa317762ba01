"""Views that line a tensor up with a leaf. Import assigns one way, and export the other."""

import math
from collections.abc import Iterator, Mapping

import einops
import numpy as np

from schemagen.core.mappings.pairing import Pairing
from schemagen.core.mappings.patterns import axes_of
from schemagen.runtime.arrays import regions
from schemagen.runtime.arrays.regions import Array, Region


class Block:
    """The smallest part of a leaf that holds `region`, and is a range along each named axis."""

    def __init__(self, pairing: Pairing, region: Region) -> None:
        self._pairing, sizes = pairing, pairing.sizes
        self._ranges = {axis: range(size) for axis, size in sizes.items()}
        bounds = []
        for group, (start, stop) in zip(pairing.pattern.right, region, strict=True):
            inner = math.prod(sizes[axis] for axis in group[1:]) or 1
            outer = range(start // inner, -(-stop // inner))
            self._ranges |= dict.fromkeys(group[:1], outer)
            bounds.append((outer.start * inner, outer.stop * inner))
        self.region: Region = tuple(bounds)
        self.shape = tuple(stop - start for start, stop in bounds)
        self._unstacked = [axis for axis in axes_of(pairing.pattern.left) if axis in sizes]

    @classmethod
    def of_tensor(cls, pairing: Pairing, index: tuple[int, ...]) -> "Block":
        at: Mapping[str, int] = dict(zip(pairing.entry.stacked, index, strict=True))
        region = list(regions.whole(pairing.leaf.shape))
        for number, group in enumerate(pairing.pattern.right):
            if group and group[0] in at:
                inner = math.prod(pairing.sizes[axis] for axis in group[1:])
                region[number] = (at[group[0]] * inner, (at[group[0]] + 1) * inner)
        return cls(pairing, tuple(region))

    def in_leaf(self, piece: Array) -> Iterator[tuple[str, Array]]:
        """Each tensor's name, with its share of `piece`, which is this block of the leaf."""
        pairing = self._pairing
        stacked, names = pairing.entry.stacked, {x: f"a{n}" for n, x in enumerate(self._ranges)}
        left = " ".join(f"({' '.join(names[x] for x in group)})" for group in pairing.pattern.right)
        right = " ".join(names[axis] for axis in (*stacked, *self._unstacked))
        sizes = {names[axis]: len(span) for axis, span in self._ranges.items()}
        view = (
            einops.rearrange(piece, f"{left} -> {right}", **sizes) if names else piece.reshape(())
        )
        for index in np.ndindex(view.shape[: len(stacked)]):
            at = tuple(self._ranges[axis][n] for axis, n in zip(stacked, index, strict=True))
            yield pairing.tensors[at], view[(*index, ...)]

    def in_tensor(self, tensor: Array) -> Array:
        """The part of a whole tensor that lies in this block."""
        pairing = self._pairing
        part: Array = tensor.reshape(pairing.view)[regions.to_index(pairing.window)]
        part = part.reshape([pairing.sizes[axis] for axis in self._unstacked])
        spans = (self._ranges[axis] for axis in self._unstacked)
        return np.asarray(part[regions.to_index(tuple((x.start, x.stop) for x in spans))])


def bits(array: Array) -> Array:
    """NumPy copies and compares its own integers far faster than bfloat16, and NaN equals NaN."""
    return array.view(f"u{array.itemsize}")
