"""Finding NaN and counting infinities, in every type."""

import numpy as np
import pytest

from schemagen.arrays.encodings import NonFinite, non_finite, numpy_dtype
from schemagen.plan import dtypes


def count_one_by_one(piece):
    with np.errstate(all="ignore"):
        wide = piece if piece.dtype.kind == "c" else piece.astype(np.float64)
    return NonFinite(bool(np.isnan(wide).any()), int(np.isinf(wide).sum()))


@pytest.mark.parametrize("name", sorted(dtypes.BITS))
def test_every_type_agrees_with_counting_one_by_one(name):
    rows = [[], [1, 2], [np.inf], [-np.inf, 1], [np.inf, -np.inf, 3], [-np.nan], [np.nan, np.inf]]
    for row in rows:
        with np.errstate(all="ignore"):
            piece = np.array([row, row, row], np.float32).astype(numpy_dtype(name))
        for view in (piece, piece.T, piece[::2]):
            assert non_finite(view) == count_one_by_one(view), row


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_the_bits_around_infinity(name):
    values = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(name))
    for bits in (0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7F81, 0x7FFF):
        for sign in (0, 0x8000):
            piece = values[sign + bits, ...]
            assert non_finite(piece) == count_one_by_one(piece)
    assert non_finite(values) == NonFinite(has_nan=True, infinities=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_finite_values_whose_sum_overflows(dtype):
    assert non_finite(np.full(100, np.finfo(dtype).max)) == NonFinite(False, 0)


def test_either_part_of_a_complex_number_counts():
    piece = np.array([complex(0, np.inf), complex(-np.inf, np.inf), complex(1, np.nan)])
    assert non_finite(piece) == NonFinite(has_nan=True, infinities=2)
