"""The checksums of a state's Frozen leaves, at the cost of a transfer only if one has changed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from schemagen.arrays import fingerprints
from schemagen.arrays.checksums import Sums, checksum_in_place
from schemagen.plan.paths import Path


class _Known(NamedTuple):
    sums: Sums
    fingerprints: fingerprints.Fingerprints


class FrozenSums:
    """This host's share of each checksum. It remembers them from one save to the next."""

    def __init__(self) -> None:
        self._known: dict[Path, _Known] = {}

    def of(self, values: Mapping[Path, Any]) -> dict[Path, Sums]:
        # Even the very same array may have changed, if it shares its memory with a NumPy array.
        on_devices = {path: x for path, x in values.items() if fingerprints.is_on_devices(x)}
        wait = fingerprints.start(on_devices)
        current = wait()
        sums = {}
        for path, known in self._known.items():
            if known.fingerprints == current.get(path):
                sums[path] = known.sums
        sums |= sum_up({path: value for path, value in values.items() if path not in sums})
        self._known = {path: _Known(sums[path], current[path]) for path in current}
        return sums


def sum_up(values: Mapping[Path, Any]) -> dict[Path, Sums]:
    if not values:
        return {}
    sums = checksum_in_place(dict(enumerate(values.values())))
    return dict(zip(values, sums.values(), strict=True))
