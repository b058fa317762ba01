"""Checksums follow their formula, however an array is cut."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from schemagen.arrays import checksums, regions


@given(
    st.data(),
    st.lists(st.integers(1, 6), max_size=3).map(tuple),
    st.sampled_from(["u1", "u2", "u4", "u8"]),
)
def test_a_checksum_is_its_formula_under_any_sharding(data, shape, dtype):
    array = np.asarray(np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype))
    cells = [()]
    for size in shape:
        cuts = sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=2))})
        cells = [(*region, bounds) for region in cells for bounds in itertools.pairwise(cuts)]
    pieces = {region: array[regions.to_index(region)] for region in cells}
    assert checksums.total([checksums.partial_sums(pieces, shape)]) == by_formula(array)


def by_formula(array):
    total = 0
    for word in reversed(array.reshape(-1).view(f"u{min(array.itemsize, 4)}").tolist()):
        total = (total + word) * 0x9E3779B97F4A7C15 % 2**64
    return total


def test_a_checksum_spans_blocks_and_depends_on_position():
    array = np.random.default_rng(0).integers(0, 2**32, (3, 150_001), np.uint32)
    halves = {
        ((0, 3), bounds): array[:, slice(*bounds)] for bounds in ((0, 70_000), (70_000, 150_001))
    }
    assert checksums.total([checksums.partial_sums(halves, array.shape)]) == by_formula(array)
    whole = regions.whole(array.shape)
    sums = {
        checksums.partial_sum(x, whole, array.shape)
        for x in (array, array[::-1], array ^ np.uint32(2**31))
    }
    assert len(sums) == 3
