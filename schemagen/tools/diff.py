"""Compares the leaves, extras and configs of two checkpoints.

Manifests are compared without JAX. Values are read a few leaves at a time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from schemagen import hosts
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.fields import Json
from schemagen.plan import comparison, dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path, sort_key
from schemagen.state.tagged import StoredExtra
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.threads import progress
from schemagen.tools.labels import labelled_by_run, labelled_like

if TYPE_CHECKING:
    from schemagen.arrays.regions import Array


class Difference(NamedTuple):
    """One leaf, extra or config key in which two checkpoints differ."""

    path: str
    change: str  # "only in a", "only in b", "shape", "dtype", "values", "extra" or "config".
    a: str | None  # A leaf's dtype and shape, or an extra's or config key's value. None if absent.
    b: str | None
    largest: float | None = None  # The largest absolute difference, if it was measured.
    relative: float | None = None  # With it, the norm of the difference over the norm of `a`.


class Pair(NamedTuple):
    """The leaves that two checkpoints have at the same path."""

    path: Path
    a: Leaf
    b: Leaf

    def difference(self, change: str) -> Difference:
        return Difference(format_path(self.path), change, self.a.form, self.b.form)


def has_values(leaf: Leaf) -> bool:
    """Returns whether a checkpoint stores the leaf as an array that can be read."""
    return not leaf.is_checksum_only and leaf.dtype != dtypes.OPAQUE


class Differences(NamedTuple):
    """The result of `diff`: all that differs between two checkpoints."""

    leaves: list[Difference]
    others: list[Difference]  # Differences in the extras and the config.


def diff(first: Directory, second: Directory, *, values: bool) -> Differences:
    """Compares two checkpoints. A run stands for its latest checkpoint.

    With `values`, it also reads the leaves that differ and puts the most changed first.
    """

    def compare(a: Origin, b: Origin) -> Differences:
        has_foreign = a.manifest.inventory.is_foreign or b.manifest.inventory.is_foreign
        leaves = list(_compare_leaves(*_with_same_paths(a, b), values, is_loose=has_foreign))
        leaves.sort(key=lambda row: sort_key(tuple(row.path.split("/"))))
        if values:
            leaves.sort(key=_most_changed_first)
        if has_foreign:
            # Another writer's checkpoint records no extras or config to compare.
            return Differences(leaves, [])
        config_a = a.manifest.history.config or {}
        config_b = b.manifest.history.config or {}
        others = [
            *_compare_extras(a.manifest, b.manifest),
            *_compare_keys("config", config_a, config_b),
        ]
        return Differences(leaves, others)

    def against_second(a: Origin) -> Differences:
        return read_step(Run(second), None, lambda b: compare(a, b), hosts.alone)

    return read_step(Run(first), None, against_second, hosts.alone)


def _most_changed_first(row: Difference) -> tuple[int, float]:
    """Puts first NaN, then relative changes, then what grew from zero, then the unmeasured."""
    if row.relative is None or row.largest is None:
        return 3, 0
    if not math.isfinite(row.largest):
        return 0, 0
    if math.isinf(row.relative):  # That is how every bias and moment begins.
        return 2, -row.largest
    return 1, -row.relative


def _compare_extras(a: Manifest, b: Manifest) -> Iterator[Difference]:
    for name in sorted(a.extras.keys() | b.extras.keys()):
        ours, theirs = a.extras.get(name), b.extras.get(name)
        if ours is None or theirs is None:
            yield Difference(name, "extra", _display(ours), _display(theirs))
        else:
            yield from _compare_keys("extra", {name: ours.readable()}, {name: theirs.readable()})


def _display(extra: StoredExtra | None) -> str | None:
    if extra is None:
        return None
    return comparison.display(extra.readable())


def _compare_keys(what: str, a: Json, b: Json) -> Iterator[Difference]:
    for key, old, new in comparison.compare({(): a}, {(): b}):
        shown = [None if x is comparison.ABSENT else comparison.display(x) for x in (old, new)]
        yield Difference(format_path(key), what, shown[0], shown[1])


def _with_same_paths(a: Origin, b: Origin) -> tuple[Origin, Origin]:
    """Gives another writer's leaves their paths in the state, from the other side or the run."""
    a = labelled_by_run(labelled_like(a, b.manifest.inventory))
    b = labelled_by_run(labelled_like(b, a.manifest.inventory))
    return labelled_like(a, b.manifest.inventory), b


def _compare_leaves(a: Origin, b: Origin, values: bool, is_loose: bool) -> Iterator[Difference]:
    """Yields the leaves that differ, and reads arrays only where checksums do not suffice.

    `is_loose` says that one side is another writer's, which has no checksums and no exact dtypes.
    """
    # If one side has only paths on disk, both sides are matched by those.
    on_disk = not all(side.manifest.inventory.guarantees.state_paths for side in (a, b))
    leaves_a = _by_path(a, on_disk)
    leaves_b = _by_path(b, on_disk)
    for path, leaf in leaves_b.items():
        if path not in leaves_a:
            yield Difference(format_path(path), "only in b", None, leaf.form)

    to_read = []
    for path, leaf in leaves_a.items():
        if path not in leaves_b:
            yield Difference(format_path(path), "only in a", leaf.form, None)
            continue
        pair = Pair(path, leaf, leaves_b[path])
        if _comparable_form(pair.a, is_loose) != _comparable_form(pair.b, is_loose):
            yield pair.difference("dtype" if pair.a.shape == pair.b.shape else "shape")
            continue
        if pair.a.checksum is not None and pair.a.checksum == pair.b.checksum:
            continue
        can_read = has_values(pair.a) and has_values(pair.b)
        if can_read and (values or is_loose):
            to_read.append(pair)
        elif not is_loose:
            yield pair.difference("values")

    if to_read:
        yield from _compare_values(a, b, to_read, measure=values)


def _by_path(origin: Origin, on_disk: bool) -> dict[Path, Leaf]:
    leaves = origin.manifest.without_plain_items().leaves
    if on_disk:
        return {leaf.disk: leaf for leaf in leaves if leaf.disk}
    return {leaf.path: leaf for leaf in leaves}


def _comparable_form(leaf: Leaf, is_loose: bool) -> tuple[dtypes.Shape, str]:
    """Returns a leaf's shape and dtype, without distinctions that only some writers record."""
    dtype = dtypes.PYTHON_SCALARS.get(leaf.dtype, leaf.dtype)
    if is_loose:
        return dtypes.raw_form(leaf.shape, dtype)
    return leaf.shape, dtype


_BLOCK = 1 << 20  # How many elements are widened to 64 bits at a time, to bound memory.


def _compare_values(
    a: Origin, b: Origin, pairs: Sequence[Pair], *, measure: bool
) -> Iterator[Difference]:
    from schemagen.checkpoint.readers.base import read_whole

    with progress("Comparing", sum(pair.a.byte_size for pair in pairs)) as advance:
        arrays_a = read_whole(a.name, a.open(), [pair.a for pair in pairs])
        arrays_b = read_whole(b.name, b.open(), [pair.b for pair in pairs])
        for pair, (_, in_a), (_, in_b) in zip(pairs, arrays_a, arrays_b, strict=True):
            if in_a.tobytes() != in_b.tobytes():
                row = pair.difference("values")
                yield _measured(row, in_a, in_b) if measure else row
            advance(pair.a.byte_size)


def _measured(row: Difference, a: "Array", b: "Array") -> Difference:
    """Adds the sizes of the difference to a row. They are NaN if only one side has a NaN."""
    import numpy as np

    from schemagen.arrays.magnitudes import measure, merge

    wide = np.complex128 if a.dtype.kind == "c" else np.float64
    flat_a = a.reshape(-1)
    flat_b = b.reshape(-1)
    of_a, of_gaps = [], []
    for start in range(0, a.size, _BLOCK):
        block_a = flat_a[start : start + _BLOCK].astype(wide)
        block_b = flat_b[start : start + _BLOCK].astype(wide)
        is_same = (block_a == block_b) | (np.isnan(block_a) & np.isnan(block_b))
        with np.errstate(all="ignore"):
            of_gaps.append(measure(np.where(is_same, 0, block_a - block_b)))
        of_a.append(measure(block_a))
    before, gaps = merge(of_a), merge(of_gaps)
    if gaps.nans or gaps.infinities:
        unbounded = math.nan if gaps.nans else math.inf
        return row._replace(largest=unbounded, relative=unbounded)
    from_zero = math.inf if gaps.rms else 0.0
    relative = gaps.rms / before.rms if before.rms else from_zero
    return row._replace(largest=gaps.max_abs, relative=relative)
