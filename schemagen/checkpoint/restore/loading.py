"""Carries out a plan's loads: from a reader, through the edits, to arrays in their place."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from schemagen import hosts
from schemagen.arrays import checksums, encodings, regions
from schemagen.arrays.placement import Replica
from schemagen.arrays.regions import Array, Pieces, Region, shape_of
from schemagen.checkpoint.readers.base import ChecksummingReader, ReadRequest, mismatches
from schemagen.checkpoint.restore import exchange
from schemagen.checkpoint.restore.origins import Origin
from schemagen.checkpoint.restore.tasks import (
    PieceOf,
    Task,
    compose,
    in_batches,
    make_tasks,
    needs,
    reuse_device_array,
    unstacks,
    wanted_bytes,
)
from schemagen.errors import DamageError, MismatchError, listing
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.plan.planner import Plan
from schemagen.state.flat import Values
from schemagen.state.target import Target
from schemagen.threads import BYTES_IN_FLIGHT, Advance, map_ahead, progress

# Leaves are handed to a thread in batches of about this size. Each batch waits for the GIL anew.
_BATCH_BYTES = 1 << 24
_BATCH_LEAVES = 256
# Half the budget, since a host holds both an `exchange.Parcel` and a copy of the pieces in it.
_PARCEL_BYTES = BYTES_IN_FLIGHT // 2


class Loaded(NamedTuple):
    """The values that a load has produced."""

    values: Values
    wrong: list[str]  # The leaves of a base that differ from what the run was trained on.


@dataclass
class _Findings:
    """The checksum shares and the overflows that one host found while reading."""

    stored: dict[Path, checksums.Sums] = field(default_factory=dict)  # Of the arrays as read.
    # Of a base's leaves after conversion, to compare with the Frozen leaves that the run knew.
    frozen: dict[Path, checksums.Sums] = field(default_factory=dict)
    overflows: list[str] = field(default_factory=list)


def load(
    origin: Origin, plan: Plan, target: Target, recorded: Mapping[Path, Leaf] | None = None
) -> Loaded:
    """Reads, verifies and places the leaves that a plan loads. All hosts call it together.

    When the origin is a base, `recorded` has its leaves as the run knew them, to compare with.
    """
    expected = recorded or {}
    loading = _Loading(origin, hosts.main.each(lambda: make_tasks(target, plan, expected)))

    def check(results: list[_Findings]) -> list[str]:
        _require_intact(origin.name, plan, results)
        return mismatches(expected, [findings.frozen for findings in results])

    copy = origin.copy
    try:
        if copy is not None and copy.replica is not None:
            loading.read_and_broadcast(copy.replica)
        elif copy is not None and copy.place.is_remote and jax.process_count() > 1:
            loading.read_and_exchange()
        else:
            hosts.main.each(loading.read)
        return Loaded(loading.values, hosts.main.agree(lambda: loading.findings, check))
    except BaseException:
        loading.values.clear()  # Otherwise the traceback would keep the arrays on the devices.
        raise


def _require_intact(name: str, plan: Plan, results: Sequence[_Findings]) -> None:
    stored: dict[Path, Leaf] = {}
    for each in plan.loads:
        stored.update((leaf.path, leaf) for leaf in each.source.stored())
    damaged = mismatches(stored, [findings.stored for findings in results])
    if damaged:
        damage = [f"{path} does not match its checksum" for path in damaged]
        raise DamageError(f"{name} is damaged:{listing(damage)}", damage)
    overflows = []
    for findings in results:
        overflows += findings.overflows
    if overflows:
        raise MismatchError(f"{name} cannot be converted:{listing(overflows)}", overflows)


class _Loading:
    """One host's part of a load."""

    def __init__(self, origin: Origin, tasks: Sequence[Task]) -> None:
        self._origin = origin
        self._tasks = tasks
        self._layer_axes = _layer_axes(tasks)
        self.values: Values = {}
        self.findings = _Findings()

    def read(self) -> None:
        """Reads everything that this host needs, without help from the others."""
        reader = self._open()
        with progress(self._origin.name, wanted_bytes(self._unread())) as advance:
            self._read_rest(reader, advance)

    def read_and_exchange(self) -> None:
        """Reads each leaf that all hosts need on just one of them, which sends it to the rest."""
        reader = hosts.main.each(self._open)
        common = exchange.agree_on_common(self._tasks)
        with progress(self._origin.name, wanted_bytes(self._tasks)) as advance:
            for group in in_batches(common, _PARCEL_BYTES):
                self._exchange(reader, group)
                advance(wanted_bytes(group))
            hosts.main.each(lambda: self._read_rest(reader, advance))

    def read_and_broadcast(self, source: Replica) -> None:
        """Reads on the hosts of `source`, which alone have the checkpoint, and sends to all."""
        has_copy = jax.process_index() in source.hosts
        reader = hosts.main.each(lambda: self._open() if has_copy else None)
        for group in in_batches(self._tasks, BYTES_IN_FLIGHT):
            self._broadcast(reader, source, group)

    def _open(self) -> ChecksummingReader:
        reader = self._origin.open()
        for task in self._tasks:
            array = reuse_device_array(task, reader)
            if array is not None:
                self.values[task.number] = array
        return ChecksummingReader(reader, self.findings.stored)

    def _unread(self) -> list[Task]:
        return [task for task in self._tasks if task.number not in self.values]

    def _read_rest(self, reader: ChecksummingReader, advance: Advance) -> None:
        for task, pieces in self._read_pieces(reader, self._unread()):
            self.values[task.number] = task.assemble(pieces)
            advance(task.load.wanted.byte_size)

    def _exchange(self, reader: ChecksummingReader, group: Sequence[Task]) -> None:
        def pack() -> exchange.Parcel:
            parcel = exchange.Parcel(group)
            for task, pieces in self._read_pieces(reader, exchange.own_share(group)):
                parcel.pack(task, pieces)
            return parcel

        def unpack(parcel: exchange.Parcel) -> None:
            for task in group:
                self.values[task.number] = task.assemble(parcel.unpack(task))

        # All must hear of a failed read first: the devices would wait for that host for ever.
        parcel = hosts.main.each(pack)
        parcel.exchange()
        hosts.main.each(lambda: unpack(parcel))

    def _broadcast(
        self, reader: ChecksummingReader | None, source: Replica, group: Sequence[Task]
    ) -> None:
        def stack() -> list[jax.Array]:
            held = {}
            if reader is not None:
                stored = [exchange.as_stored(source, task) for task in group]
                held = {task.number: pieces for task, pieces in self._read_pieces(reader, stored)}
            return exchange.stack_replicas(source, group, held)

        def unpack(arrays: list[jax.Array]) -> None:
            for task, array in zip(group, arrays, strict=True):
                self.values[task.number] = task.assemble(exchange.unpack_shards(task, array))

        sent = exchange.broadcast(source, group, hosts.main.each(stack))
        hosts.main.each(lambda: unpack(sent))

    def _read_pieces(
        self, reader: ChecksummingReader, tasks: Sequence[Task]
    ) -> Iterator[tuple[Task, Pieces]]:
        def read(batch: list[Task]) -> list[tuple[Task, Pieces]]:
            return self._read_batch(reader, batch)

        work = in_batches(tasks, _BATCH_BYTES, _BATCH_LEAVES)
        for batch in map_ahead(read, work, reader.reader.threads, _local_bytes):
            yield from batch

    def _read_batch(
        self, reader: ChecksummingReader, batch: list[Task]
    ) -> list[tuple[Task, Pieces]]:
        wants: dict[tuple[Path, Region], ReadRequest] = {}
        for task in batch:
            for leaf, region in _needs(task):
                wide = self._widen(leaf, region)
                wants[leaf.path, wide] = (leaf, wide)
        read = dict(zip(wants, reader.read(list(wants.values())), strict=True))

        def piece_of(leaf: Leaf, region: Region) -> Array:
            wide = self._widen(leaf, region)
            if wide == region:
                return read[leaf.path, wide]
            return np.array(read[leaf.path, wide][regions.index_within(region, wide)])

        return [(task, self._convert(task, piece_of)) for task in batch]

    def _widen(self, leaf: Leaf, region: Region) -> Region:
        """Widens a region of a stacked array to all its layers.

        That way each byte is read once, and the checksum is complete. With 12 layers on axis 0,
        `((3, 4), (0, 64))` becomes `((0, 12), (0, 64))`.
        """
        region = region[: len(leaf.shape)]
        if leaf.path not in self._layer_axes:
            return region
        axis = self._layer_axes[leaf.path]
        if axis is None:
            return regions.whole(leaf.shape)
        return (*region[:axis], (0, leaf.shape[axis]), *region[axis + 1 :])

    def _convert(self, task: Task, piece_of: PieceOf) -> Pieces:
        pieces = {}
        for region, stored in task.regions().items():
            piece = None
            if not _is_new(task, stored):
                piece = compose(task.load.source, stored, piece_of)
            try:
                pieces[region] = self._finish(task, region, stored, piece)
            except OverflowError as error:
                self.findings.overflows.append(f"{format_path(task.load.wanted.path)}: {error}")
                # A stand-in. `_require_intact` raises once all hosts have reported.
                pieces[region] = np.zeros(shape_of(region), task.dtype)
        return pieces

    def _finish(self, task: Task, region: Region, stored: Region, piece: Array | None) -> Array:
        """Converts and resizes a piece.

        A Frozen leaf from a base is checksummed in the dtype that the checkpoint has recorded for
        it.
        """
        wanted, recorded = task.load.wanted, task.recorded
        dtype = task.dtype if recorded is None else encodings.numpy_dtype(recorded.dtype)
        if piece is not None:
            piece = encodings.convert(piece, dtype, task.load.cast or recorded is not None)
        if piece is None or task.load.resized:
            piece = task.resize(region, stored, piece).astype(dtype, copy=False)
        if recorded is not None:
            sums = self.findings.frozen.setdefault(wanted.path, {})
            sums[region] = checksums.partial_sum(piece, region, wanted.shape)
        return encodings.convert(piece, task.dtype, task.load.cast)


def _is_new(task: Task, stored: Region) -> bool:
    """Returns whether a region lies wholly in what a Resize has added."""
    return task.load.resized and regions.is_empty(stored)


def _needs(task: Task) -> list[ReadRequest]:
    wants = []
    for stored in task.regions().values():
        if not _is_new(task, stored):
            wants += needs(task.load.source, stored)
    return wants


def _local_bytes(tasks: Sequence[Task]) -> int:
    total = 0
    for task in tasks:
        for region in task.regions().values():
            total += task.dtype.itemsize * math.prod(shape_of(region))
    return total


class _StackedRead(NamedTuple):
    """The way in which one task reads a stacked array."""

    axis: int | None
    sharding: Sharding | None


def _layer_axes(tasks: Sequence[Task]) -> dict[Path, int | None]:
    """Returns, for each stored array that an Unstack splits, the axis of its layers.

    All layers of a region are read at once along that axis. None means that the layers are wanted
    in different ways, so the entire array is read.
    """
    readings: dict[Path, set[_StackedRead]] = collections.defaultdict(set)
    for task in tasks:
        source = task.load.source
        if not unstacks(source):
            continue
        is_direct = source.layer is not None and not source.parts[0].parts
        reading = _StackedRead(source.axis if is_direct else None, task.sharding)
        for leaf in source.stored():
            readings[leaf.path].add(reading)
    axes: dict[Path, int | None] = dict.fromkeys(readings)
    for path, ways in readings.items():
        if len(ways) == 1:
            axes[path] = ways.pop().axis
    return axes
