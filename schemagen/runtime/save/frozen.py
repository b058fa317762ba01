"""The checksums of a state's Frozen leaves, at the cost of a transfer only if one has changed."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from schemagen.core.paths import Path
from schemagen.runtime.arrays import placement
from schemagen.runtime.arrays.checksums import Sums, checksum_in_place
from schemagen.runtime.arrays.fingerprints import fingerprint
from schemagen.runtime.arrays.regions import Region

Fingerprints = dict[Region, int]


@dataclass
class _Known:
    sums: Sums
    fingerprints: Fingerprints
    array: Callable[[], object]  # Weak, so that it keeps no memory alive.


class FrozenSums:
    """This host's share of each checksum. It remembers them from one save to the next."""

    def __init__(self) -> None:
        self._known: dict[Path, _Known] = {}

    def of(self, values: Mapping[Path, Any]) -> dict[Path, Sums]:
        sums: dict[Path, Sums] = {}
        new_arrays: dict[Path, jax.Array] = {}
        for path, value in values.items():
            known = self._known.get(path)
            if known is not None and known.array() is value:
                sums[path] = known.sums
            elif _is_on_a_device(value):  # A jitted step returns a new array with the old values.
                new_arrays[path] = value

        fingerprints = _fingerprints(new_arrays)
        for path in new_arrays:
            known = self._known.get(path)
            if known is not None and known.fingerprints == fingerprints[path]:
                sums[path] = known.sums

        sums |= sum_up({path: value for path, value in values.items() if path not in sums})
        for path, array in new_arrays.items():
            self._known[path] = _Known(sums[path], fingerprints[path], weakref.ref(array))
        return sums


def sum_up(values: Mapping[Path, Any]) -> dict[Path, Sums]:
    if not values:
        return {}
    sums = checksum_in_place(dict(enumerate(values.values())))
    return dict(zip(values, sums.values(), strict=True))


def _is_on_a_device(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.sharding.memory_kind not in placement.HOST_MEMORY


def _fingerprints(arrays: Mapping[Path, jax.Array]) -> dict[Path, Fingerprints]:
    started: dict[Path, dict[Region, jax.Array]] = {}
    with jax.set_mesh(None):  # Each shard lies on one device, which a mesh would refuse.
        for path, array in arrays.items():
            shards = placement.local_shards(array)
            started[path] = {region: fingerprint(shard) for region, shard in shards.items()}
    fingerprints: dict[Path, Fingerprints] = {}
    for path, results in jax.device_get(started).items():
        fingerprints[path] = {region: int(result) for region, result in results.items()}
    return fingerprints
