"""Compares the leaves, extras and configs of two checkpoints. Manifests need no JAX."""

from collections.abc import Iterator
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.fields import Json
from schemagen.history import comparison
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, sort_key, spell
from schemagen.state.tagged import Extra
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.tools.pairs import Difference, Pair, has_values


class Differences(NamedTuple):
    leaves: list[Difference]
    others: list[Difference]  # Among the extras and the config.


def diff(first: Directory, second: Directory, *, values: bool) -> Differences:
    def compare(a: Origin, b: Origin) -> Differences:
        leaves = list(_compare(a, b, values))
        leaves.sort(key=lambda row: sort_key(tuple(row.path.split("/"))))
        if a.manifest.inventory.schema is None or b.manifest.inventory.schema is None:
            return Differences(leaves, [])  # Another writer's checkpoint has neither.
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


def _compare_extras(a: Manifest, b: Manifest) -> Iterator[Difference]:
    for name in sorted(a.extras.keys() | b.extras.keys()):
        ours, theirs = a.extras.get(name), b.extras.get(name)
        if ours is None or theirs is None:
            yield Difference(name, "extra", _display(ours), _display(theirs))
        else:
            yield from _compare_keys("extra", {name: ours.readable()}, {name: theirs.readable()})


def _display(extra: Extra | None) -> str | None:
    if extra is None:
        return None
    return comparison.display(extra.readable())


def _compare_keys(what: str, a: Json, b: Json) -> Iterator[Difference]:
    for key, old, new in comparison.compare({(): a}, {(): b}):
        shown = [None if x is comparison.ABSENT else comparison.display(x) for x in (old, new)]
        yield Difference(spell(key), what, shown[0], shown[1])


def _compare(a: Origin, b: Origin, values: bool) -> Iterator[Difference]:
    # A tree without a manifest knows only the paths on disk.
    on_disk = a.manifest.inventory.schema is None or b.manifest.inventory.schema is None
    leaves_a = _by_path(a, on_disk)
    leaves_b = _by_path(b, on_disk)
    for path, leaf in leaves_b.items():
        if path not in leaves_a:
            yield Difference(spell(path), "only in b", None, leaf.form)

    to_read = []
    for path, leaf in leaves_a.items():
        if path not in leaves_b:
            yield Difference(spell(path), "only in a", leaf.form, None)
            continue
        pair = Pair(path, leaf, leaves_b[path])
        if _comparable_form(pair.a, on_disk) != _comparable_form(pair.b, on_disk):
            yield pair.difference("dtype" if pair.a.shape == pair.b.shape else "shape")
            continue
        if pair.a.checksum is not None and pair.a.checksum == pair.b.checksum:
            continue
        can_read = has_values(pair.a) and has_values(pair.b)
        if can_read and (values or on_disk):
            to_read.append(pair)
        elif not on_disk:
            yield pair.difference("values")

    if to_read:
        from schemagen.tools.values import compare_values

        yield from compare_values(a, b, to_read, measure=values)


def _by_path(origin: Origin, on_disk: bool) -> dict[Path, Leaf]:
    leaves = origin.manifest.without_plain_items().leaves
    if on_disk:
        return {leaf.disk: leaf for leaf in leaves if leaf.disk}
    return {leaf.path: leaf for leaf in leaves}


def _comparable_form(leaf: Leaf, on_disk: bool) -> tuple[dtypes.Shape, str]:
    dtype = dtypes.PYTHON_SCALARS.get(leaf.dtype, leaf.dtype)
    if on_disk:
        return dtypes.raw_form(leaf.shape, dtype)
    return leaf.shape, dtype
