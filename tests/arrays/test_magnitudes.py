"""The magnitudes of an array, against NumPy in float64, in every floating dtype."""

import numpy as np
import pytest

from schemagen.arrays.encodings import numpy_dtype
from schemagen.arrays.magnitudes import Magnitudes, measure, merge
from schemagen.plan import dtypes

pytestmark = pytest.mark.filterwarnings("error")
INEXACT = sorted(filter(dtypes.is_inexact, dtypes.BITS))


def expected(piece):
    with np.errstate(all="ignore"):
        wide = piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64)
        sizes = np.abs(wide[np.isfinite(wide)])
        nans = int(np.isnan(wide).sum())
    rms = float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0
    infinities = wide.size - sizes.size - nans
    return pytest.approx((sizes.size, rms, sizes.max(initial=0), nans, infinities), rel=2e-6, abs=0)


def as_dtype(values, name):
    with np.errstate(all="ignore"):
        return np.asarray(values, np.float64).astype(numpy_dtype(name))


@pytest.mark.parametrize("name", INEXACT)
def test_nan_and_infinity_in_every_dtype(name):
    rows = [[], [0, -0.0], [1, -2], [np.inf], [-np.inf, 1], [-np.nan, 3], [np.nan, np.inf]]
    for row in rows:
        piece = as_dtype([row, row, row], name)
        for view in (piece, piece.T, piece[::2], piece[::-1, ::-1]):
            assert measure(view) == expected(view), row


@pytest.mark.parametrize("name", INEXACT)
@pytest.mark.parametrize("size", [1, 2049, 6000, 2**20 + 2050])
def test_random_values_of_any_scale(name, size):
    normal = np.random.default_rng(size).standard_normal(size)
    for scale in (1, 1e-14, 1e-30, 1e-41, 1e16, 1e36)[: 2 if size > 2**20 else None]:
        piece = as_dtype(normal * scale, name)
        assert measure(piece) == expected(piece), scale


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_value_of_sixteen_bits(name):
    values = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(name))
    assert measure(values) == expected(values)
    assert measure(values).infinities == 2
    assert measure(values[0x3001:0x4001]) == expected(values[0x3001:0x4001])


@pytest.mark.parametrize("size", [np.finfo(np.float64).max, 1e-320])
def test_a_float64_whose_square_is_out_of_range(size):
    parts = [measure(np.full(count, -size)) for count in (100, 3)]
    assert merge(parts) == pytest.approx(Magnitudes(103, size, size), rel=1e-3, abs=0)


def test_either_part_of_a_complex_number_counts():
    piece = np.array([complex(0, np.inf), complex(-np.inf, np.inf), complex(1, np.nan), 3 + 4j])
    assert measure(piece) == Magnitudes(1, 5, 5, nans=1, infinities=2)
