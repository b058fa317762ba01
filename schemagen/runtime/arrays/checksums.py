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

from schemagen.core.dtypes import Shape
from schemagen.runtime.arrays.encodings import canonical, narrow_mask
from schemagen.runtime.arrays.placement import local_shards, to_host
from schemagen.runtime.arrays.regions import Array, Pieces, Region
from schemagen.runtime.arrays.threads import THREADS, map_ahead

Sums = dict[Region, int]

_G = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_BLOCK = 1 << 15  # Words at a time: their weights stay in the cache.


def _powers(base: int, count: int) -> Array:
    """base**0, base**1, and so on."""
    factors = np.full(count, base % _MODULUS, np.uint64)
    factors[:1] = 1
    return np.cumprod(factors, dtype=np.uint64)


@functools.cache
def _block_weights() -> Array:
    return _powers(_G, _BLOCK)


def partial_sum(piece: Array, region: Region, shape: Shape) -> int:
    """The share of the checksum that `region` of an array of `shape` contributes."""
    if not piece.size:
        return 0
    words = np.ascontiguousarray(piece).reshape(-1).view(f"<u{min(piece.itemsize, 4)}")
    if (mask := narrow_mask(piece.dtype)) is not None:
        words = words & mask

    stride = words.size // math.prod(stop - start for start, stop in region)
    offset, row_weights, contiguous = 1, None, True
    for (start, stop), size in zip(reversed(region), reversed(shape), strict=True):
        if not contiguous:
            axis = _powers(pow(_G, stride, _MODULUS), stop - start)
            row_weights = axis if row_weights is None else np.outer(axis, row_weights).ravel()
        contiguous = contiguous and stop - start == size
        offset += start * stride
        stride *= size

    sums = _row_sums(words.reshape(1 if row_weights is None else row_weights.size, -1))
    total = sums[0] if row_weights is None else sums @ row_weights
    return int(total) * pow(_G, offset, _MODULUS) % _MODULUS


def _row_sums(rows: Array) -> Array:
    blocks, rest = divmod(rows.shape[1], _BLOCK)
    weights = _block_weights()
    sums: Array = np.einsum("ik,k->i", rows[:, blocks * _BLOCK :], weights[:rest], dtype=np.uint64)
    if blocks:
        body = rows[:, : blocks * _BLOCK].reshape(len(rows), blocks, _BLOCK)
        per_block = np.einsum("ijk,k->ij", body, weights, dtype=np.uint64)
        sums = np.column_stack([per_block, sums]) @ _powers(pow(_G, _BLOCK, _MODULUS), blocks + 1)
    return sums


def partial_sums(pieces: Pieces, shape: Shape) -> Sums:
    sums = {}
    for region, piece in pieces.items():
        sums[region] = partial_sum(canonical(to_host(piece)), region, shape)
    return sums


def total(hosts: Iterable[Mapping[Region, int]]) -> int | None:
    """Adds up the hosts' shares. None if two hosts hold different values for one region."""
    merged: Sums = {}
    for sums in hosts:
        for region, share in sums.items():
            if merged.setdefault(region, share) != share:
                return None
    return sum(merged.values()) % _MODULUS


def checksum_in_place(arrays: Mapping[int, Any]) -> dict[int, Sums]:
    """This host's shares of the checksums of arrays that are not written."""

    def share(value: Any) -> Sums:
        return partial_sums(local_shards(value), np.shape(value))

    return dict(zip(arrays, map_ahead(share, arrays.values(), THREADS), strict=True))
