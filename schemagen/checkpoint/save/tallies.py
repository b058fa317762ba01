"""What each host reports of the shards that it owns: one sum for a leaf, however many they are."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schemagen.arrays import checksums, encodings
from schemagen.arrays.regions import Array
from schemagen.checkpoint.save.snapshot import Shard
from schemagen.history import changes
from schemagen.plan.inventory import Leaf


class Tally(NamedTuple):
    """Leaves go by the numbers of their slots."""

    sums: Array  # Of uint64, so they wrap round.
    with_nan: set[int]
    infinities: collections.Counter[int]


def add_up(tallies: Sequence[Tally]) -> Tally:
    total = Tally(np.zeros_like(tallies[0].sums), set(), collections.Counter())
    for tally in tallies:
        total.sums[:] += tally.sums
        total.with_nan.update(tally.with_nan)
        total.infinities.update(tally.infinities)
    return total


class Teller:
    """Makes this host's tally."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves
        self._sums = [0] * len(leaves)
        self._with_nan: set[int] = set()
        self._infinities: collections.Counter[int] = collections.Counter()

    def add(self, fetched: Sequence[Shard]) -> None:
        for shard in fetched:
            if not shard.is_own:
                continue
            leaf = self._leaves[shard.number]
            self._sums[shard.number] += checksums.partial_sum(shard.data, shard.region, leaf.shape)
            if leaf.role in changes.TRAINED:
                self._count_non_finite(shard)

    def finish(self) -> Tally:
        sums = np.array([total % 2**64 for total in self._sums], np.uint64)
        return Tally(sums, self._with_nan, self._infinities)

    def _count_non_finite(self, shard: Shard) -> None:
        found = encodings.non_finite(shard.data)
        if found.has_nan:
            self._with_nan.add(shard.number)
        if found.infinities:
            self._infinities[shard.number] += found.infinities
