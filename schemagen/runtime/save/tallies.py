"""What each host reports of its shards: two numbers for a leaf, however many shards it has.

Of the hosts that hold a shard, one is its owner, and reports its sum. To show that their copies are
equal, each of them adds a hash of its copy to the leaf's balance, and the owner takes its own hash
off again once for each holder. Over all hosts, the balance of equal copies is zero.
"""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.core import history
from schemagen.core.inventory import Leaf
from schemagen.runtime.arrays import checksums, encodings, placement
from schemagen.runtime.arrays.fingerprints import fingerprint
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.save.snapshot import Shard, is_in_device_memory

_WORTH_A_FINGERPRINT = 1 << 16  # Bytes. A smaller shard is fetched, which compiles nothing.


class Tally(NamedTuple):
    """Leaves go by the numbers of their slots. The arrays are uint64, so their sums wrap round."""

    sums: Array
    balances: Array
    with_nan: set[int]
    infinities: collections.Counter[int]

    def checksum(self, number: int) -> int | None:
        """For the tally of all hosts. None if two of them hold different values for one shard."""
        if self.balances[number]:
            return None
        return int(self.sums[number])


def add_up(tallies: Sequence[Tally]) -> Tally:
    sums = np.zeros_like(tallies[0].sums)
    balances = np.zeros_like(sums)
    with_nan: set[int] = set()
    infinities: collections.Counter[int] = collections.Counter()
    for tally in tallies:
        sums += tally.sums
        balances += tally.balances
        with_nan |= tally.with_nan
        infinities.update(tally.infinities)
    return Tally(sums, balances, with_nan, infinities)


class Teller:
    """Makes this host's tally. It keeps none of the state's arrays alive."""

    def __init__(self, leaves: Sequence[Leaf], values: Sequence[Any]) -> None:
        self._leaves = leaves
        self._host = jax.process_index()
        self._is_alone = jax.process_count() == 1
        self._sums = [0] * len(leaves)
        self._balances = [0] * len(leaves)
        self._with_nan: set[int] = set()
        self._infinities: collections.Counter[int] = collections.Counter()
        self._fingerprints: list[Shard] = []  # Each in place of the shard's data.
        self._failure: Exception | None = None
        # Only of global arrays is it sure that all hosts keep them alike, and so compare alike.
        self._shardings: dict[int, jax.sharding.Sharding] = {}
        self._on_devices: set[int] = set()
        for number, value in enumerate(values):
            if isinstance(value, jax.Array) and not value.is_fully_addressable:
                self._shardings[number] = value.sharding
                if is_in_device_memory(value):
                    self._on_devices.add(number)

    def needs_values(self, shard: Shard) -> bool:
        """Whether the shard must be fetched for `add`, even if this host does not write it."""
        return self._owns(shard) or not self._is_compared_on_device(shard)

    def add(self, fetched: Sequence[Shard]) -> None:
        for shard in filter(self.needs_values, fetched):
            leaf = self._leaves[shard.number]
            share = checksums.partial_sum(shard.data, shard.region, leaf.shape)
            if not self._is_compared_on_device(shard):
                self._vouch(shard, share)
            if self._owns(shard):
                self._sums[shard.number] += share
                if leaf.role in history.TRAINED:
                    self._count_non_finite(shard)

    def start_fingerprints(self, shards: Sequence[Shard]) -> None:
        """It does not wait. A device reads them before any later step to which they are donated."""
        try:
            with jax.set_mesh(None):  # Each shard lies on one device, which a mesh would refuse.
                for shard in filter(self._is_compared_on_device, shards):
                    result = fingerprint(shard.data)
                    result.copy_to_host_async()
                    self._fingerprints.append(shard._replace(data=result))
        except Exception as error:  # `finish` raises it, since all hosts hear of an error there.
            self._failure = error

    def finish(self) -> Tally:
        if self._failure is not None:
            raise self._failure
        for shard in self._fingerprints:
            self._vouch(shard, int(shard.data))
        sums, balances = _wrapped(self._sums), _wrapped(self._balances)
        return Tally(sums, balances, self._with_nan, self._infinities)

    def _holders(self, shard: Shard) -> list[int]:
        if self._is_alone:
            return [self._host]
        shape = self._leaves[shard.number].shape
        sharding = self._shardings.get(shard.number)
        return placement.holders(sharding, shape, len(shape))[shard.region]

    def _owns(self, shard: Shard) -> bool:
        return shard.owner(self._holders(shard)) == self._host

    def _is_compared_on_device(self, shard: Shard) -> bool:
        if shard.number not in self._on_devices or shard.nbytes < _WORTH_A_FINGERPRINT:
            return False
        return len(self._holders(shard)) > 1

    def _vouch(self, shard: Shard, evidence: int) -> None:
        """`evidence` is the sum or the fingerprint of this host's copy."""
        holders = self._holders(shard)
        if len(holders) == 1:
            return
        # Without a hash, one copy that is too large would make up for one that is too small.
        digest = hashlib.blake2b(repr((shard.region, evidence)).encode(), digest_size=8).digest()
        hashed = int.from_bytes(digest)
        self._balances[shard.number] += hashed
        if self._owns(shard):
            self._balances[shard.number] -= hashed * len(holders)

    def _count_non_finite(self, shard: Shard) -> None:
        found = encodings.non_finite(shard.data)
        if found.has_nan:
            self._with_nan.add(shard.number)
        if found.infinities:
            self._infinities[shard.number] += found.infinities


def _wrapped(numbers: Sequence[int]) -> Array:
    return np.array([number % 2**64 for number in numbers], np.uint64)
