"""Compares two checkpoints leaf by leaf."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schemagen.core import dtypes
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, sort_key, spell
from schemagen.runtime import hosts
from schemagen.runtime.arrays.progress import progress
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.restore.origins import Origin, read_step
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.readers.base import read_whole
from schemagen.runtime.store.run import Run
from schemagen.runtime.tools.reading import has_values

_BLOCK = 1 << 20  # Elements that are widened at a time.


class Difference(NamedTuple):
    path: str
    change: str  # "only in a", "only in b", "shape", "dtype" or "values".
    a: str | None  # The leaf's dtype and shape there.
    b: str | None
    largest: float | None = None


def diff(first: Directory, second: Directory, *, values: bool) -> list[Difference]:
    def against_second(a: Origin) -> list[Difference]:
        return read_step(Run(second), None, lambda b: list(_compare(a, b, values)), hosts.alone)

    found = read_step(Run(first), None, against_second, hosts.alone)
    return sorted(found, key=lambda row: sort_key(tuple(row.path.split("/"))))


def _compare(a: Origin, b: Origin, values: bool) -> Iterator[Difference]:
    # A tree without a manifest knows only the paths on disk.
    on_disk = any(origin.manifest.inventory.schema is None for origin in (a, b))
    ours, theirs = (_by_path(origin, on_disk) for origin in (a, b))
    unread = []
    for path in ours | theirs:
        x, y = ours.get(path), theirs.get(path)
        forms = (x.form if x else None, y.form if y else None)
        if x is None or y is None:
            yield Difference(spell(path), "only in a" if x else "only in b", *forms)
        elif _plain(x, on_disk) != _plain(y, on_disk):
            yield Difference(spell(path), "dtype" if x.shape == y.shape else "shape", *forms)
        elif x.checksum is None or x.checksum != y.checksum:
            if has_values(x) and has_values(y) and (values or on_disk):
                unread.append((path, x, y))
            elif not on_disk:
                yield Difference(spell(path), "values", *forms)
    if not unread:
        return
    with progress("Comparing", sum(x.byte_size for _, x, _ in unread)) as advance:
        left = read_whole(a.name, a.open(), [x for _, x, _ in unread])
        right = read_whole(b.name, b.open(), [y for _, _, y in unread])
        for (path, _, _), (x, one), (y, other) in zip(unread, left, right, strict=True):
            if one.tobytes() != other.tobytes():
                largest = _largest_difference(one, other) if values else None
                yield Difference(spell(path), "values", x.form, y.form, largest)
            advance(x.byte_size)


def _by_path(origin: Origin, on_disk: bool) -> dict[Path, Leaf]:
    leaves = origin.manifest.inventory.leaves
    return {x.disk: x for x in leaves if x.disk} if on_disk else {x.path: x for x in leaves}


def _plain(leaf: Leaf, on_disk: bool) -> tuple[dtypes.Shape, str]:
    dtype = dtypes.PYTHON_SCALARS.get(leaf.dtype, leaf.dtype)
    return dtypes.raw_form(leaf.shape, dtype) if on_disk else (leaf.shape, dtype)


def _largest_difference(one: Array, other: Array) -> float:
    """NaN if one side has NaN where the other has not."""
    wide = np.complex128 if one.dtype.kind == "c" else np.float64
    largest, flat = np.float64(0), (one.reshape(-1), other.reshape(-1))
    for start in range(0, one.size, _BLOCK):
        x, y = (side[start : start + _BLOCK].astype(wide) for side in flat)
        differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
        largest = np.maximum(largest, np.abs(x[differs] - y[differs]).max(initial=0))
    return float(largest)
