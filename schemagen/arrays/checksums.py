"""Checksums that depend on position, and add up over any sharding.

The checksum of an array is the sum of `word[i] * G**(i + 1)` modulo 2**64, over the words of
its row-major bytes. A word is an element, or 32 bits of a wider one. G is odd, so a change to
any single word changes the sum. This guards against accidents, not against an adversary.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from schemagen.arrays.encodings import canonical, narrow_mask
from schemagen.arrays.placement import local_shards, to_host
from schemagen.arrays.regions import Array, Pieces, Region, shape_of
from schemagen.plan.dtypes import Shape
from schemagen.threads import THREADS, map_ahead

Sums = dict[Region, int]

_G = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_BLOCK = 1 << 15  # Words at a time: their weights stay in the cache.


def _powers(base: int, count: int) -> Array:
    """Returns the first `count` powers of `base` modulo 2**64, starting at `base**0`."""
    factors = np.full(count, base % _MODULUS, np.uint64)
    factors[:1] = 1
    return np.cumprod(factors, dtype=np.uint64)


@functools.cache
def _block_weights() -> Array:
    return _powers(_G, _BLOCK)


def partial_sum(piece: Array, region: Region, shape: Shape) -> int:
    """Returns the share of the checksum that `region` of an array of `shape` contributes."""
    if not piece.size:
        return 0
    words = np.ascontiguousarray(piece).reshape(-1).view(f"<u{min(piece.itemsize, 4)}")
    mask = narrow_mask(piece.dtype)
    if mask is not None:
        words = words & mask

    # The piece is a list of rows, each of which is contiguous in the whole array. Columns 2 and 3
    # of a (2, 4) float32 array are words 2, 3 and 6, 7: `first_power` is 3, `row_weights` 1, G**4.
    stride = words.size // math.prod(shape_of(region))  # In words.
    first_power = 1
    row_weights: Array | None = None
    is_within_row = True
    for (start, stop), size in zip(reversed(region), reversed(shape), strict=True):
        if not is_within_row:
            weights = _powers(pow(_G, stride, _MODULUS), stop - start)
            if row_weights is not None:
                weights = np.outer(weights, row_weights).ravel()
            row_weights = weights
        if stop - start != size:
            is_within_row = False
        first_power += start * stride
        stride *= size

    if row_weights is None:
        (weighted,) = _row_sums(words.reshape(1, -1))
    else:
        weighted = _row_sums(words.reshape(row_weights.size, -1)) @ row_weights
    return int(weighted) * pow(_G, first_power, _MODULUS) % _MODULUS


def _row_sums(rows: Array) -> Array:
    """Returns the sum of `word[i] * G**i` for each row."""
    blocks, rest = divmod(rows.shape[1], _BLOCK)
    weights = _block_weights()
    tail = rows[:, blocks * _BLOCK :]
    tail_sums: Array = np.einsum("ik,k->i", tail, weights[:rest], dtype=np.uint64)
    if not blocks:
        return tail_sums
    body = rows[:, : blocks * _BLOCK].reshape(len(rows), blocks, _BLOCK)
    block_sums = np.einsum("ijk,k->ij", body, weights, dtype=np.uint64)
    block_offsets = _powers(pow(_G, _BLOCK, _MODULUS), blocks + 1)
    sums: Array = np.column_stack([block_sums, tail_sums]) @ block_offsets
    return sums


def partial_sums(pieces: Pieces, shape: Shape) -> Sums:
    """Returns each piece's share of the checksum of an array of `shape`."""
    sums = {}
    for region, piece in pieces.items():
        sums[region] = partial_sum(canonical(to_host(piece)), region, shape)
    return sums


def total(hosts: Iterable[Mapping[Region, int]]) -> int | None:
    """Adds up the hosts' shares, or returns None if two hosts disagree about a region."""
    merged: Sums = {}
    for sums in hosts:
        for region, share in sums.items():
            if merged.setdefault(region, share) != share:
                return None
    return sum(merged.values()) % _MODULUS


def total_of_first_copies(hosts: Iterable[Mapping[Region, int]]) -> int:
    """Adds up the hosts' shares, taking each region from the first host that holds it."""
    merged: Sums = {}
    for sums in hosts:
        merged = {**sums, **merged}
    return sum(merged.values()) % _MODULUS


def checksum_in_place(arrays: Mapping[int, Any]) -> dict[int, Sums]:
    """Returns this host's shares of the checksums of live arrays, without writing them."""

    def share(value: Any) -> Sums:
        return partial_sums(local_shards(value), np.shape(value))

    def size(value: Any) -> int:
        return sum(getattr(shard, "nbytes", 0) for shard in local_shards(value).values())

    shares = map_ahead(share, arrays.values(), THREADS, size)
    return dict(zip(arrays, shares, strict=True))
