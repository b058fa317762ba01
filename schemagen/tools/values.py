"""Compares the values of two checkpoints, a few leaves at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from schemagen.arrays.progress import progress
from schemagen.arrays.regions import Array
from schemagen.checkpoint.readers.base import read_whole
from schemagen.checkpoint.restore.origins import Origin
from schemagen.tools.pairs import Difference, Pair

_BLOCK = 1 << 20  # Elements that are widened at a time.


def compare_values(
    a: Origin, b: Origin, pairs: Sequence[Pair], *, measure: bool
) -> Iterator[Difference]:
    with progress("Comparing", sum(pair.a.byte_size for pair in pairs)) as advance:
        arrays_a = read_whole(a.name, a.open(), [pair.a for pair in pairs])
        arrays_b = read_whole(b.name, b.open(), [pair.b for pair in pairs])
        for pair, (_, in_a), (_, in_b) in zip(pairs, arrays_a, arrays_b, strict=True):
            if in_a.tobytes() != in_b.tobytes():
                largest = _largest_difference(in_a, in_b) if measure else None
                yield pair.difference("values", largest)
            advance(pair.a.byte_size)


def _largest_difference(a: Array, b: Array) -> float:
    """NaN if one side has NaN where the other has not."""
    wide = np.complex128 if a.dtype.kind == "c" else np.float64
    flat_a = a.reshape(-1)
    flat_b = b.reshape(-1)
    largest = np.float64(0)
    for start in range(0, a.size, _BLOCK):
        block_a = flat_a[start : start + _BLOCK].astype(wide)
        block_b = flat_b[start : start + _BLOCK].astype(wide)
        both_nan = np.isnan(block_a) & np.isnan(block_b)
        differs = (block_a != block_b) & ~both_nan
        gaps = np.abs(block_a[differs] - block_b[differs])
        largest = np.maximum(largest, gaps.max(initial=0))
    return float(largest)
