"""Compares the copies of each replicated leaf, on all devices of all hosts.

A host compares its own copies by itself. To compare with the other hosts in 8 bytes a leaf, it
adds a hash of its copy to the leaf's *balance*, and the first holder takes its own hash off again
once for each holder. Over all hosts, the balance of equal copies is zero.
"""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from schemagen.arrays import encodings, fingerprints, placement, regions
from schemagen.arrays.fingerprints import Fingerprints
from schemagen.arrays.regions import Array
from schemagen.plan.inventory import Leaf


class Evidence(NamedTuple):
    """One host's. Leaves go by the numbers of their slots."""

    unequal: set[int]  # Among this host's own copies.
    balances: Array  # Of uint64, so their sums wrap round.


def unequal_leaves(hosts: Sequence[Evidence]) -> set[int]:
    balances = np.sum([evidence.balances for evidence in hosts], axis=0, dtype=np.uint64)
    return set(np.flatnonzero(balances).tolist()).union(*(each.unequal for each in hosts))


class Comparison:
    """Once it is made, the state may change. It keeps none of the state's arrays alive."""

    def __init__(self, leaves: Sequence[Leaf], values: Mapping[int, Any]) -> None:
        self._leaves = leaves
        self._shardings: dict[int, Sharding | None] = {}
        on_devices = {}
        self._found: dict[int, Fingerprints] = {}
        for number, value in values.items():
            if not _has_copies(value):
                continue
            sharding = self._shardings[number] = placement.global_sharding(value)
            # Only of a global array is it sure that all hosts keep it alike, and so compare alike.
            if sharding is not None and fingerprints.is_on_devices(value):
                on_devices[number] = value
            else:
                self._found[number] = _on_the_host(value)
        self._wait = fingerprints.start(on_devices)

    def evidence(self) -> Evidence:
        """Waits for the devices."""
        found = self._found | self._wait()
        evidence = Evidence(set(), np.zeros(len(self._leaves), np.uint64))
        for number, by_region in found.items():
            if any(len(set(copies)) > 1 for copies in by_region.values()):
                evidence.unequal.add(number)
            evidence.balances[number] = self._balance(number, by_region)
        return evidence

    def _balance(self, number: int, by_region: Fingerprints) -> int:
        shape = self._leaves[number].shape
        holders = placement.holders(self._shardings[number], shape, len(shape))
        balance = 0
        for region, copies in by_region.items():
            # Without a hash, one copy that is too large would make up for one that is too small.
            digest = hashlib.blake2b(repr((region, copies[0])).encode(), digest_size=8).digest()
            is_first = holders[region][0] == jax.process_index()
            balance += int.from_bytes(digest) * (1 - is_first * len(holders[region]))
        return balance % 2**64


def _has_copies(value: Any) -> bool:
    sharding = placement.global_sharding(value)
    if sharding is None:
        return bool(jax.process_count() > 1)
    shards = placement.holders(sharding, value.shape, value.ndim)
    return bool(sharding.num_devices > len(shards))


def _on_the_host(value: Any) -> Fingerprints:
    shape = np.shape(value)
    data = encodings.plain(value)
    if isinstance(data, jax.Array) and (
        data.is_fully_replicated or not placement.is_host_local(data)
    ):
        copies = [
            (regions.to_region(each.index, shape), each.data) for each in data.addressable_shards
        ]
    else:
        copies = [(regions.whole(shape), data)]
    found: Fingerprints = {}
    for region, copy in copies:
        piece = encodings.canonical(placement.to_host(copy))
        found.setdefault(region, []).append(zlib.crc32(piece.tobytes()))
    return found
