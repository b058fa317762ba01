"""Finds the weights that grew faster than training makes them, and the save at which that began.

Every comparison is between *peaks*, a leaf's highest rms so far, so that a value that passes
through zero does not seem to jump.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemagen.tools.health.series import Series, Table, first_values

_FACTOR = 10  # A jump is this many times the growth that a healthy weight may have.
_MARGIN = 3  # A weight is small or large if its rms differs this much from a typical matrix's.
_LEAST_RISE = 1.05  # A weight that grows less than this from one save to the next is at rest.


class Jump(NamedTuple):
    """The first jump of one leaf. Saves and leaves are given by their index in the series."""

    began: int  # The first save that has part of the growth.
    seen: int  # The first save at which the growth was beyond doubt.
    growth: float  # From before `began` up to `seen`.
    column: int


def find_jumps(weights: Series) -> list[list[Jump]]:
    """Returns the jumps of `weights`, in groups that overlap in time. The earliest come first."""
    peaks = np.maximum.accumulate(weights.rows["rms"], axis=0)
    distances = _distances(weights, peaks)
    jumps = []
    for column in np.flatnonzero(distances.any(axis=0)).tolist():
        seen = int((distances[:, column] > 0).argmax())
        began = _beginning(peaks[:, column], seen - distances[seen, column])
        growth = float(peaks[seen, column]) / float(peaks[began - 1, column])
        jumps.append(Jump(began, seen, growth, column))

    groups: list[list[Jump]] = []
    end = -2
    for jump in sorted(jumps, key=lambda jump: (jump.began, -jump.growth)):
        if jump.began > end + 1:
            groups.append([])
        groups[-1].append(jump)
        end = max(end, jump.seen)
    return groups


def _distances(weights: Series, peaks: Table) -> Table:
    """Returns how many saves back each leaf has jumped from, or 0 where it has not jumped.

    A healthy weight grows at most in proportion to the number of saves. A small one, such as a bias
    or a LoRA factor that began at zero, grows with the square of its age during a warm-up.
    """
    is_begun = peaks > 0
    saves = np.cumsum(is_begun, axis=0)
    steps = np.broadcast_to(weights.steps[:, None], peaks.shape)
    ages = (steps - first_values(steps, is_begun)).astype(float)
    typical = _typical_rms(weights, peaks)
    is_small = peaks < typical / _MARGIN
    with np.errstate(all="ignore"):  # An age or a count of 0 gives infinity or NaN, and no jump.
        per_save, per_square = peaks / saves, peaks / ages**2
        limits = _FACTOR * np.where(is_small, per_square, per_save)

    distances = np.zeros(peaks.shape, int)
    for distance in 2 ** np.arange(max(len(peaks) - 1, 0).bit_length())[::-1]:
        before, after = slice(None, -distance), slice(distance, None)
        rates = np.where(is_small[before], per_square[after], per_save[after])
        is_large = peaks[after] > _MARGIN * typical[before]
        distances[after][is_begun[before] & is_large & (rates > limits[before])] = distance
    return distances


def _typical_rms(weights: Series, peaks: Table) -> Table:
    """Returns a column with the lower median of the matrices' non-zero peaks at each save."""
    matrices = [number for number, leaf in enumerate(weights.leaves) if len(leaf.shape) > 1]
    ordered = np.sort(peaks[:, matrices] if matrices else peaks, axis=1)
    zeros = (ordered == 0).sum(axis=1)
    middle = np.minimum((zeros + ordered.shape[1] - 1) // 2, ordered.shape[1] - 1)
    return np.take_along_axis(ordered, middle[:, None], axis=1)


def _beginning(peaks: NDArray[np.float64], start: int) -> int:
    """Returns the first save of a rise that has at least doubled one leaf since the save `start`.

    It goes back for as long as each save rose by three times as much as the earlier ones did.
    """
    first = int((peaks > 0).argmax())
    rises = np.diff(np.log(peaks[first:]), prepend=np.nan)  # From the save before.
    usual = np.median(rises[1 : start - first + 1]) if start > first else 0
    least = max(3 * usual, np.log(_LEAST_RISE))
    began = int((peaks > 2 * peaks[start]).argmax())
    while rises[began - first - 1] > least:  # The NaN at the first save ends it.
        began -= 1
    return began
