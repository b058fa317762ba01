"""The task of loading one leaf, and how its regions are put together from stored ones.

A *piece* is the NumPy array with the values of one region. A source's *parts* are the layers that
an edit stacks, or the one stacked array from which it takes a layer.
"""

import collections
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from schemagen.arrays import encodings, placement, regions
from schemagen.arrays.placement import on_host
from schemagen.arrays.regions import Array, Pieces, Region, shape_of
from schemagen.checkpoint.readers.base import Reader, ReadRequest, read_whole
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.migrate import Source
from schemagen.plan.paths import Path
from schemagen.plan.planner import Load, Plan
from schemagen.state.flat import Slot, Value
from schemagen.state.leaves import NUMBERS
from schemagen.state.target import Target
from schemagen.threads import batches

PieceOf = Callable[[Leaf, Region], Array]


class _Part(NamedTuple):
    """A region of one of the sources that a stacked or unstacked leaf is made from."""

    source: Source
    region: Region


def needs(source: Source, region: Region) -> list[ReadRequest]:
    """Returns the regions of stored leaves that make up a region of an edited leaf.

    If the leaf is layer 3 of an array stacked on axis 0, `((0, 64),)` needs `((3, 4), (0, 64))`.
    """
    if source.parts:
        wants = []
        for part in _parts(source, region):
            wants += needs(part.source, part.region)
        return wants
    if source.leaf.disk is None:
        return []
    return [(source.leaf, region)]


def compose(source: Source, region: Region, piece_of: PieceOf) -> Array:
    """Builds a region of an edited leaf from the stored pieces that `piece_of` returns."""
    if source.parts:
        pieces = [compose(part.source, part.region, piece_of) for part in _parts(source, region)]
        if source.layer is None:
            return np.stack(pieces, source.axis)
        return pieces[0].squeeze(source.axis)
    if source.leaf.disk is None:  # An array of size zero is not stored.
        shape, _ = dtypes.raw_form(shape_of(region), source.leaf.dtype)
        return np.empty(shape, encodings.numpy_dtype(source.leaf.dtype))
    return piece_of(source.leaf, region)


def read_source(name: str, reader: Reader, source: Source) -> Array:
    """Reads one whole leaf as the edits make it, for a caller that has no target."""
    stored = dict(read_whole(name, reader, list(dict.fromkeys(source.stored()))))

    def piece_of(leaf: Leaf, region: Region) -> Array:
        return np.asarray(stored[leaf][regions.to_index(region)])

    return compose(source, regions.whole(source.shape), piece_of)


def unstacks(source: Source) -> bool:
    """Returns whether a source, or any part of it, is one layer of a stacked array."""
    return source.layer is not None or any(map(unstacks, source.parts))


def _parts(source: Source, region: Region) -> list[_Part]:
    axis = source.axis
    if source.layer is not None:
        layer = (source.layer, source.layer + 1)
        return [_Part(source.parts[0], (*region[:axis], layer, *region[axis:]))]
    first, last = region[axis]
    within_layer = region[:axis] + region[axis + 1 :]
    return [_Part(layer, within_layer) for layer in source.parts[first:last]]


class Task(NamedTuple):
    """The work of loading one leaf into its slot in the target."""

    number: int  # The index of the slot.
    slot: Slot
    load: Load
    sharding: Sharding | None  # None if this host loads the whole leaf.
    recorded: Leaf | None  # The run's record of a Frozen leaf, whose checksum must match, or None.
    initial: Value | None  # The initial value, if the leaf is resized.

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the pieces.

        A Python number is read in its stored dtype if that is narrower than 64 bits. `jit` had
        then made an array of it before the save, and the restore returns that array.
        """
        wanted, stored = self.load.wanted.dtype, self.load.source.leaf.dtype
        is_wide = stored in ("int64", "uint64", "float64", "complex128")
        keeps_width = wanted in dtypes.PYTHON_SCALARS and not is_wide
        return encodings.numpy_dtype(stored if keeps_width else wanted)

    @property
    def key_words(self) -> dtypes.Shape:
        """The trailing axes that hold a PRNG key's data, or () for any other leaf."""
        like = self.slot.value
        return encodings.key_words(like.dtype) if encodings.is_key(like) else ()

    @property
    def width(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize * math.prod(self.key_words)

    def as_piece(self, data: Array, region: Region) -> Array:
        """Views the raw bytes of a region as a piece of this leaf."""
        return data.reshape(-1).view(self.dtype).reshape((*shape_of(region), *self.key_words))

    def regions(self) -> dict[Region, Region]:
        """Returns this host's regions, each with the region of the source that it needs."""
        wanted, source = self.load.wanted, self.load.source
        local = regions.local_regions(wanted.shape, self.sharding)
        if not self.load.resized:  # Another writer's key data has one more axis than the key.
            words = regions.whole(source.shape[len(wanted.shape) :])
            return {region: region + words for region in local}
        # A Resize that shrinks the leaf reads all of it, since the checksum covers all.
        if any(map(operator.gt, source.shape, wanted.shape)):
            return dict.fromkeys(local, regions.whole(source.shape))
        return {region: regions.clip(region, source.shape) for region in local}

    def resize(self, region: Region, stored: Region, piece: Array | None) -> Array:
        """Returns a region of the initial value, overwritten where the stored piece overlaps it."""
        initial = placement.local_shards(self.initial)[region]
        result = np.array(placement.to_host(initial), self.dtype)
        if piece is not None:
            overlap = regions.clip(region, self.load.source.shape)
            kept = piece[regions.index_within(overlap, stored)]
            result[regions.index_within(overlap, region)] = kept
        return result

    def assemble(self, pieces: Pieces) -> Any:
        """Builds the restored value from its pieces, of the kind that the target's slot has."""
        like, sample = self.slot.value, next(iter(pieces.values()))
        if isinstance(like, np.generic):
            return sample[()]
        if isinstance(like, NUMBERS):
            if sample.dtype == np.asarray(like).dtype:
                return sample.item()
            array = jax.device_put(sample)  # `jit` had made an array of it before it was saved.
        elif on_host(like):
            return np.array(sample)
        else:
            key_dtype = like.dtype if encodings.is_key(like) else None
            array = placement.to_device(pieces, like.shape, self.sharding, key_dtype)
        if self.load.source.leaf.weak and not self.load.cast:
            return placement.weaken(array)
        return array


def make_tasks(target: Target, plan: Plan, recorded: Mapping[Path, Leaf]) -> list[Task]:
    """Returns a task for each load of a plan."""
    numbers = {leaf.path: number for number, leaf in enumerate(plan.request.wanted.leaves)}
    initial = target.initial([numbers[load.wanted.path] for load in plan.loads if load.resized])
    tasks = []
    for load in plan.loads:
        number = numbers[load.wanted.path]
        task = Task(
            number=number,
            slot=target.flat.slots[number],
            load=load,
            sharding=target.sharding(number),
            recorded=recorded.get(load.wanted.path),
            initial=initial.get(number),
        )
        tasks.append(task)
    return tasks


def reuse_device_array(task: Task, reader: Reader) -> jax.Array | None:
    """Returns the reader's own device array, resharded, or None if it must go via the host."""
    wanted, source = task.load.wanted, task.load.source
    if source.parts or task.load.resized:
        return None
    array = reader.resident(source.leaf)
    if array is None or on_host(task.slot.value):
        return None
    if dtypes.is_key(wanted.dtype) and not encodings.is_key(array):
        array = jax.random.wrap_key_data(array, dtype=task.slot.value.dtype)
    if str(array.dtype) != wanted.dtype:
        return None
    placed: jax.Array = placement.place(array, task.sharding)
    return placed


def wanted_bytes(tasks: Sequence[Task]) -> int:
    """Returns the total size of the leaves that these tasks load, over all hosts."""
    return sum(task.load.wanted.byte_size for task in tasks)


def by_array(tasks: Sequence[Task]) -> list[list[Task]]:
    """Groups the tasks that read the layers of one stored array."""
    by_path = collections.defaultdict(list)
    for task in tasks:
        by_path[task.load.source.leaf.path].append(task)
    return list(by_path.values())


def in_batches(
    tasks: Sequence[Task], max_bytes: int, max_arrays: int | None = None
) -> Iterator[list[Task]]:
    """Splits tasks into batches of limited size, keeping the layers of a stored array together."""
    for groups in batches(by_array(tasks), wanted_bytes, max_bytes, max_arrays):
        yield [task for group in groups for task in group]
