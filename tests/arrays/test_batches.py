"""Grouping work by its size."""

from schemagen.threads import batches


def test_a_batch_stays_within_its_bytes_unless_it_has_one_item():
    assert list(batches([20, 4, 6, 1, 30, 0, 2], int, 10)) == [[20], [4, 6], [1], [30], [0, 2]]


def test_a_batch_stays_within_its_count():
    assert list(batches([1, 1, 1, 1, 1], int, 10, max_items=2)) == [[1, 1], [1, 1], [1]]


def test_no_batch_is_empty():
    assert list(batches([], int, 10)) == []
