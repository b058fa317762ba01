"""Reads the arrays of Orbax's steps and trees.

Orbax's own restore casts, fills and skips in silence, and reads no part of an array.
"""

import os
from collections import defaultdict
from collections.abc import Sequence

from schemagen.arrays import encodings
from schemagen.arrays.regions import Array
from schemagen.checkpoint.readers import zarr
from schemagen.checkpoint.readers.base import Reader, Want
from schemagen.checkpoint.readers.msgpack import read_tree
from schemagen.checkpoint.readers.orbax_steps import OrbaxCheckpoint
from schemagen.errors import DamageError
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts.base import array_name
from schemagen.plan.paths import spell
from schemagen.storage import names
from schemagen.storage.files import Place


class OrbaxReader(Reader):
    def __init__(self, step: Place, checkpoint: OrbaxCheckpoint) -> None:
        # Object stores need many requests in flight; a disk gains nothing but memory use from it.
        self.threads = 32 if step.is_remote else min(2 * (os.cpu_count() or 1), 16)
        self._checkpoint = checkpoint
        self._arrays: dict[str, zarr.Arrays] = {}
        self._aggregates: dict[str, Reader] = {}
        for name, item in checkpoint.items.items():
            self._arrays[name] = zarr.Arrays(step / name, item.format, self._label)
            if item.aggregated:
                self._aggregates[name] = read_tree(step / name / names.AGGREGATE)

    def read(self, wants: Sequence[Want]) -> list[Array]:
        pieces: dict[int, Array] = {}  # By their position in `wants`.
        by_item: dict[str, dict[int, zarr.Slice]] = defaultdict(dict)
        for position, (leaf, region) in enumerate(wants):
            item, path = self._checkpoint.locate(leaf)
            if path in self._checkpoint.items[item].aggregated:
                want = (leaf._replace(disk=path), region)
                pieces[position] = self._aggregates[item].read([want])[0]
            else:
                by_item[item][position] = (array_name(path), leaf.shape, region)
        for item, slices in by_item.items():
            arrays = self._arrays[item].read(list(slices.values()))
            pieces.update(zip(slices, arrays, strict=True))
        return [_decode(pieces[position], leaf) for position, (leaf, _) in enumerate(wants)]

    def chunk_shape(self, leaf: Leaf) -> tuple[int, ...]:
        item, path = self._checkpoint.locate(leaf)
        if path in self._checkpoint.items[item].aggregated:
            return leaf.shape
        (array,) = self._arrays[item].open([array_name(path)])
        if array.shape[: len(leaf.shape)] != leaf.shape:
            raise DamageError(f"{spell(leaf.path)} is damaged: its shape is {array.shape}.")
        chunk = array.chunk_layout.read_chunk.shape or ()
        return tuple(part or size for part, size in zip(chunk, leaf.shape, strict=False))

    def _label(self, name: str) -> str:
        for leaf in self._checkpoint.manifest.inventory.leaves:
            _, path = self._checkpoint.locate(leaf)
            if leaf.disk and array_name(path) == name:
                return spell(leaf.path)
        return name


def _decode(piece: Array, leaf: Leaf) -> Array:
    try:
        return encodings.decode(piece, leaf)
    except ValueError:
        problem = f"{spell(leaf.path)} is damaged: its array is no {leaf.form}."
        raise DamageError(problem, [problem]) from None
