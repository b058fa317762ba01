"""Carries out a plan's loads: from a reader, through the edits, to arrays in their place."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.core import dtypes
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Load
from schemagen.core.sources import Source
from schemagen.runtime.arrays import encodings, placement, regions
from schemagen.runtime.arrays.placement import on_host
from schemagen.runtime.arrays.regions import Array, Pieces, Region
from schemagen.runtime.arrays.threads import map_ahead
from schemagen.runtime.state.kinds import Slot
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.readers.base import Checked, Reader, Want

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
        is_wide = stored in ("int64", "uint64", "float64")
        keeps_width = wanted in dtypes.PYTHON_SCALARS and not is_wide
        return encodings.numpy_dtype(stored if keeps_width else wanted)

    def regions(self) -> dict[Region, Region]:
        """This host's regions, each with that of the source: key data has one more axis."""
        wanted, source, _ = self.load
        more = regions.whole(source.shape[len(wanted.shape) :])
        return {x: x + more for x in regions.local_regions(wanted.shape, self.sharding)}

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
            key_dtype = like.dtype if encodings.is_key(like) else None
            array = placement.to_device(pieces, like.shape, self.sharding, key_dtype)
        return (
            placement.weaken(array) if self.load.source.leaf.weak and not self.load.cast else array
        )


def make_tasks(target: Target, wanted: Sequence[Leaf], loads: Sequence[Load]) -> list[Task]:
    numbers = {leaf.path: number for number, leaf in enumerate(wanted)}
    tasks = []
    for load in loads:
        slot = target.flat.slots[number := numbers[load.wanted.path]]
        tasks.append(Task(number, slot, load, target.sharding(slot)))
    return tasks


def adopt(task: Task, reader: Reader) -> jax.Array | None:
    """The reader's own array in its place, if it needs no trip through the host."""
    wanted, source, _ = task.load
    array = None if source.parts else reader.resident(source.leaf)
    if array is None or on_host(task.slot.value):
        return None
    if dtypes.is_key(wanted.dtype) and not encodings.is_key(array):
        array = jax.random.wrap_key_data(array, dtype=task.slot.value.dtype)
    return placement.place(array, task.sharding) if str(array.dtype) == wanted.dtype else None


def read_pieces(
    reader: Checked, tasks: Sequence[Task], overflows: list[str]
) -> Iterator[tuple[Task, Pieces]]:
    """This host's pieces of each task. Values that do not fit their type go to `overflows`."""
    widening = _widening(tasks)

    def widen(leaf: Leaf, region: Region) -> Region:
        """All layers are read at once: each byte is read once, and the checksum is whole."""
        axis = widening.get(leaf.path, -1)
        return tuple((0, n) if axis in (None, i) else region[i] for i, n in enumerate(leaf.shape))

    def read_batch(batch: list[Task]) -> list[tuple[Task, Pieces]]:
        wants = {
            (leaf.path, wide): (leaf, wide)
            for task in batch
            for region in task.regions().values()
            for leaf, stored in _needs(task.load.source, region)
            for wide in [widen(leaf, stored)]
        }
        read = dict(zip(wants, reader.read(list(wants.values())), strict=True))

        def piece_of(leaf: Leaf, region: Region) -> Array:
            if (wide := widen(leaf, region)) == region:
                return read[leaf.path, wide]
            inner = tuple((a - o, b - o) for (a, b), (o, _) in zip(region, wide, strict=True))
            return np.array(read[leaf.path, wide][regions.to_index(inner)])

        return [(task, convert(task, piece_of)) for task in batch]

    def convert(task: Task, piece_of: Callable[[Leaf, Region], Array]) -> Pieces:
        pieces = {}
        for region, stored in task.regions().items():
            piece = _compose(task.load.source, stored, piece_of)
            try:
                pieces[region] = encodings.convert(piece, task.dtype, task.load.cast)
            except OverflowError as error:
                overflows.append(f"{spell(task.load.wanted.path)}: {error}")
                pieces[region] = np.zeros(piece.shape, task.dtype)
        return pieces

    for batch in map_ahead(read_batch, _batches(tasks), reader.reader.threads):
        yield from batch


def _parts(source: Source, region: Region) -> list[tuple[Source, Region]]:
    axis = source.axis
    if source.layer is not None:
        return [
            (source.parts[0], (*region[:axis], (source.layer, source.layer + 1), *region[axis:]))
        ]
    return [(x, region[:axis] + region[axis + 1 :]) for x in source.parts[slice(*region[axis])]]


def _needs(source: Source, region: Region) -> list[Want]:
    """The regions of stored leaves that make up a region of an edited one."""
    if not source.parts:
        return [(source.leaf, region)] if source.leaf.disk else []
    return [want for part in _parts(source, region) for want in _needs(*part)]


def _compose(source: Source, region: Region, piece_of: Callable[[Leaf, Region], Array]) -> Array:
    if source.parts:
        pieces = [_compose(*part, piece_of) for part in _parts(source, region)]
        axis = source.axis
        return np.stack(pieces, axis) if source.layer is None else pieces[0].squeeze(axis)
    if source.leaf.disk is None:  # Of size zero.
        shape, _ = dtypes.raw_form(tuple(b - a for a, b in region), source.leaf.dtype)
        return np.empty(shape, encodings.numpy_dtype(source.leaf.dtype))
    return piece_of(source.leaf, region)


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
