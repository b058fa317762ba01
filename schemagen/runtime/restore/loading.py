"""Carries out a plan's loads: from a reader, through the edits, to arrays in their place."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.core import dtypes
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Load
from schemagen.core.sources import Source
from schemagen.runtime.arrays import values
from schemagen.runtime.arrays.values import Array, Pieces, Region
from schemagen.runtime.state.kinds import Slot
from schemagen.runtime.state.target import Target, on_host
from schemagen.runtime.store.reading import Reader, map_ahead, read_source

# Small leaves are handed to a thread in batches of about this size.
_BATCH_BYTES, _BATCH_LEAVES = 1 << 20, 32


class Task(NamedTuple):
    number: int  # Of the slot.
    slot: Slot
    load: Load
    sharding: Any

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the pieces. A Python number keeps the width that it was saved with."""
        wanted, stored = self.load.wanted.dtype, self.load.source.leaf.dtype
        keeps_width = wanted in dtypes.PYTHON_SCALARS and stored not in (
            "int64",
            "uint64",
            "float64",
        )
        return values.numpy_dtype(stored if keeps_width else wanted)

    def assemble(self, pieces: Pieces) -> Any:
        """The restored value, of the kind that the target has in this slot."""
        like, sample = self.slot.value, next(iter(pieces.values()))
        if isinstance(like, np.generic):
            return sample[()]
        if isinstance(like, bool | int | float):
            if sample.dtype == np.asarray(like).dtype:
                return sample.item()
            array = jax.device_put(sample)  # `jit` had made an array of it before it was saved.
        elif on_host(like):
            return np.array(sample)
        else:
            key_dtype = like.dtype if values.is_key(like) else None
            array = values.to_device(pieces, like.shape, self.sharding, key_dtype)
        return values.weaken(array) if self.load.source.leaf.weak and not self.load.cast else array


def make_tasks(target: Target, wanted: Sequence[Leaf], loads: Sequence[Load]) -> list[Task]:
    numbers = {leaf.path: number for number, leaf in enumerate(wanted)}
    tasks = []
    for load in loads:
        slot = target.flat.slots[number := numbers[load.wanted.path]]
        tasks.append(Task(number, slot, load, target.sharding(slot)))
    return tasks


def read_pieces(
    reader: Reader, tasks: Sequence[Task], threads: int, overflows: list[str]
) -> Iterator[tuple[Task, Pieces]]:
    """This host's pieces of each task. Values that do not fit their type go to `overflows`."""
    widen = _widening(tasks)

    def read_batch(batch: list[Task]) -> list[tuple[Task, Pieces]]:
        layers = _LayerReader(reader, widen)
        return [(task, read_task(layers, task)) for task in batch]

    def read_task(layers: Reader, task: Task) -> Pieces:
        wanted, source, cast = task.load
        pieces = {}
        for region in values.local_regions(wanted.shape, task.sharding):
            # Key data from another writer has one more axis than the key that it becomes.
            stored_region = region + values.whole(source.shape[len(region) :])
            piece = read_source(layers, source, stored_region)
            try:
                pieces[region] = values.convert(piece, task.dtype, cast)
            except OverflowError as error:
                overflows.append(f"{spell(wanted.path)}: {error}")
                pieces[region] = np.zeros(piece.shape, task.dtype)
        return pieces

    for batch in map_ahead(read_batch, _batches(tasks), threads):
        yield from batch


def _batches(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    """Keeps the layers of one stored array together."""
    groups = collections.defaultdict(list)
    for task in tasks:
        groups[task.load.source.leaf.path].append(task)
    batch: list[Task] = []
    size = 0
    for group in groups.values():
        batch += group
        size += sum(task.load.wanted.byte_size for task in group)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_LEAVES:
            yield batch
            batch, size = [], 0
    yield batch


def _widening(tasks: Sequence[Task]) -> dict[Path, int | None]:
    """For each unstacked array, the axis to read in full; None if it must be read whole."""
    ways: dict[Path, set[tuple[int | None, Any]]] = collections.defaultdict(set)
    for task in tasks:
        source = task.load.source
        if _unstacks(source):
            direct = source.layer is not None and not source.parts[0].parts
            for leaf in source.stored():
                ways[leaf.path].add((source.axis if direct else None, task.sharding))
    return {path: way.pop()[0] if len(way) == 1 else None for path, way in ways.items()}


def _unstacks(source: Source) -> bool:
    return source.layer is not None or any(map(_unstacks, source.parts))


class _LayerReader:
    """Reads all layers of a region at once: each byte is read once, and the checksum is whole."""

    def __init__(self, reader: Reader, widen: Mapping[Path, int | None]) -> None:
        self._reader, self._widen = reader, widen
        self._cache: dict[tuple[Path, Region], Array] = {}

    def read(self, leaf: Leaf, region: Region) -> Array:
        if leaf.path not in self._widen:
            return self._reader.read(leaf, region)
        axis = self._widen[leaf.path]
        wide = tuple((0, n) if axis in (None, i) else region[i] for i, n in enumerate(leaf.shape))
        if (leaf.path, wide) not in self._cache:
            self._cache[leaf.path, wide] = self._reader.read(leaf, wide)
        inner = tuple((a - o, b - o) for (a, b), (o, _) in zip(region, wide, strict=True))
        return np.array(self._cache[leaf.path, wide][values.to_index(inner)])
