"""Measures how large an array's values are, and counts its NaNs and infinities.

The usual dtypes are measured in float32, block by block while each block is in the cache.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCK = 1 << 18  # Elements at a time. Smaller blocks would have to wait for the GIL more often.
_ROW = 1 << 11  # How many squares are added in float32. The rows' sums are added in float64.
# Between these magnitudes, a row's sum of squares neither overflows nor vanishes in float32.
_SMALLEST, _LARGEST = 2.0**-50, 2.0**55


class Magnitudes(NamedTuple):
    """The measures of some elements. `rms` and `max_abs` are over the finite ones, or else 0."""

    finite: int = 0
    rms: float = 0.0
    max_abs: float = 0.0
    nans: int = 0
    infinities: int = 0


def measure(piece: NDArray[Any]) -> Magnitudes:
    """Measures an array of any floating or complex dtype."""
    values = piece.ravel("K")
    starts = range(0, values.size, _BLOCK)
    return merge([_measure_block(values[start : start + _BLOCK]) for start in starts])


def merge(parts: Sequence[Magnitudes]) -> Magnitudes:
    """Returns the measures of all the parts' elements together."""
    if len(parts) < 2:
        return parts[0] if parts else Magnitudes()
    (merged,) = merge_tables([[part] for part in parts])
    return merged


def merge_tables(tables: Sequence[Sequence[Magnitudes] | NDArray[np.float64]]) -> list[Magnitudes]:
    """Merges the first rows of all tables, then their second rows, and so on."""
    stacked = np.array(tables, np.float64).reshape(len(tables), -1, len(Magnitudes._fields))
    finite, rms, max_abs, nans, infinities = np.moveaxis(stacked, 2, 0)
    count, largest = finite.sum(axis=0), max_abs.max(axis=0)
    # `hypot` squares nothing, so that a large float64 does not overflow.
    with np.errstate(all="ignore"):
        root = np.hypot.reduce(rms * np.sqrt(finite / np.maximum(count, 1)), axis=0)
    columns = [
        count.astype(int),
        np.minimum(root, largest),
        largest,
        nans.sum(axis=0).astype(int),
        infinities.sum(axis=0).astype(int),
    ]
    return list(map(Magnitudes, *(column.tolist() for column in columns)))


def _measure_block(block: NDArray[Any]) -> Magnitudes:
    if block.dtype.kind == "c" or block.itemsize > 4:
        return _measure_in_float64(block)
    values = _as_float32(block)
    max_abs = max(float(np.maximum.reduce(values)), -float(np.minimum.reduce(values)))
    if max_abs == 0:
        return Magnitudes(values.size)
    if not _SMALLEST <= max_abs <= _LARGEST:  # Also true of NaN.
        return _measure_in_float64(block)
    return Magnitudes(values.size, math.sqrt(_sum_of_squares(values) / values.size), max_abs)


def _as_float32(block: NDArray[Any]) -> NDArray[np.float32]:
    """Returns the block's values as float32, in any order."""
    if block.itemsize == 4:
        return block
    if block.size <= _ROW or block.size % 2 or block.dtype.name != "bfloat16":
        return block.astype(np.float32)
    # A bfloat16 is the upper half of a float32. Splitting pairs takes half the time of a cast.
    pairs = block.view(np.uint32)
    bits = np.empty(block.size, np.uint32)
    np.left_shift(pairs, 16, out=bits[: pairs.size])
    np.bitwise_and(pairs, 0xFFFF0000, out=bits[pairs.size :])
    return bits.view(np.float32)


def _sum_of_squares(values: NDArray[np.float32]) -> float:
    if values.size <= _ROW:
        return float(values.dot(values))
    rest = values.size % _ROW
    rows = values[rest:].reshape(-1, _ROW)
    total = float(np.vecdot(rows, rows).sum(dtype=np.float64))
    return total + _sum_of_squares(values[:rest])


def _measure_in_float64(block: NDArray[Any]) -> Magnitudes:
    with np.errstate(all="ignore"):  # A signalling NaN would warn, and so would an underflow.
        wide = block.astype(np.complex128 if block.dtype.kind == "c" else np.float64, copy=False)
        is_finite = np.isfinite(wide)
        sizes = np.abs(wide[is_finite])
        nans = int(np.count_nonzero(np.isnan(wide)))
        infinities = wide.size - sizes.size - nans
        max_abs = float(sizes.max(initial=0))
        if not 0 < max_abs < math.inf:  # The size of a finite complex number may overflow.
            return Magnitudes(sizes.size, max_abs, max_abs, nans, infinities)
        rms = max_abs * math.sqrt(np.square(sizes / max_abs).mean())
    return Magnitudes(sizes.size, rms, max_abs, nans, infinities)
