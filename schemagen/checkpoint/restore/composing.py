"""Makes a region of an edited leaf out of regions of stored ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region, shape_of
from schemagen.checkpoint.readers.base import Reader, Want, read_whole
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.sources import Source

PieceOf = Callable[[Leaf, Region], Array]


class _Part(NamedTuple):
    source: Source
    region: Region


def needs(source: Source, region: Region) -> list[Want]:
    """The regions of stored leaves that make up a region of an edited one."""
    if source.parts:
        wants = []
        for part in _parts(source, region):
            wants += needs(part.source, part.region)
        return wants
    if source.leaf.disk is None:
        return []
    return [(source.leaf, region)]


def compose(source: Source, region: Region, piece_of: PieceOf) -> Array:
    if source.parts:
        pieces = [compose(part.source, part.region, piece_of) for part in _parts(source, region)]
        if source.layer is None:
            return np.stack(pieces, source.axis)
        return pieces[0].squeeze(source.axis)
    if source.leaf.disk is None:  # Of size zero.
        shape, _ = dtypes.raw_form(shape_of(region), source.leaf.dtype)
        return np.empty(shape, encodings.numpy_dtype(source.leaf.dtype))
    return piece_of(source.leaf, region)


def read_source(name: str, reader: Reader, source: Source) -> Array:
    """One whole leaf as the edits make it, for a caller that has no target."""
    stored = dict(read_whole(name, reader, list(dict.fromkeys(source.stored()))))

    def piece_of(leaf: Leaf, region: Region) -> Array:
        return np.asarray(stored[leaf][regions.to_index(region)])

    return compose(source, regions.whole(source.shape), piece_of)


def unstacks(source: Source) -> bool:
    return source.layer is not None or any(map(unstacks, source.parts))


def _parts(source: Source, region: Region) -> list[_Part]:
    axis = source.axis
    if source.layer is not None:
        layer = (source.layer, source.layer + 1)
        return [_Part(source.parts[0], (*region[:axis], layer, *region[axis:]))]
    first, last = region[axis]
    within_layer = region[:axis] + region[axis + 1 :]
    return [_Part(layer, within_layer) for layer in source.parts[first:last]]
