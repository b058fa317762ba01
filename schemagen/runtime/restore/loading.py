"""Carries out a plan's loads: from a reader, through the edits, to arrays in their place."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from schemagen.core import dtypes
from schemagen.core.errors import DamageError, MismatchError, listing
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Plan
from schemagen.core.sources import Source
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums, encodings, regions
from schemagen.runtime.arrays.progress import progress
from schemagen.runtime.arrays.regions import Array, Pieces, Region
from schemagen.runtime.arrays.threads import BYTES_IN_FLIGHT, map_ahead
from schemagen.runtime.hosts.replicas import Replica
from schemagen.runtime.restore.broadcast import broadcast
from schemagen.runtime.restore.origins import Origin
from schemagen.runtime.restore.tasks import Task, adopt, make_tasks
from schemagen.runtime.state.flat import Values
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.readers.base import Checked, Reader, Want, mismatches, read_whole

# Small leaves are handed to a thread in batches of about this size.
_BATCH_BYTES, _BATCH_LEAVES = 1 << 20, 32


@dataclass
class _Findings:
    """What one host saw while it read."""

    stored: dict[Path, checksums.Sums]
    trained: dict[Path, checksums.Sums] = field(default_factory=dict)
    overflows: list[str] = field(default_factory=list)


def load(
    origin: Origin, plan: Plan, target: Target, trained: Mapping[Path, Leaf] | None = None
) -> tuple[Values, list[str]]:
    """The values, and the paths of those that do not match their leaf in `trained`."""
    tasks = hosts.main.each(lambda: make_tasks(target, plan, trained or {}))
    replica = origin.copy.replica if origin.copy else None
    found: Values = {}
    findings = _Findings({})

    def open_reader() -> Checked:
        checked = Checked(reader := origin.open(), findings.stored)
        found.update((t.number, x) for t in tasks if (x := adopt(t, reader)) is not None)
        return checked

    def read() -> _Findings:
        if replica is None:
            checked = open_reader()
            unread = [task for task in tasks if task.number not in found]
            with progress(origin.name, sum(x.load.wanted.byte_size for x in unread)) as advance:
                for task, pieces in _read_pieces(checked, unread, findings):
                    found[task.number] = task.assemble(pieces)
                    advance(task.load.wanted.byte_size)
        return findings

    def read_and_broadcast(source: Replica, group: list[Task], checked: Checked | None) -> None:
        def read_group() -> dict[int, Pieces]:
            return (
                {t.number: x for t, x in _read_pieces(checked, group, findings)} if checked else {}
            )

        held = hosts.main.each(read_group)
        found.update((t.number, t.assemble(x)) for t, x in broadcast(source, group, held))

    def check(results: list[_Findings]) -> list[str]:
        stored = {x.path: x for load in plan.loads for x in load.source.stored()}
        if damaged := mismatches(stored, [each.stored for each in results]):
            damage = [f"{path} does not match its checksum" for path in damaged]
            raise DamageError(f"{origin.name} is damaged:{listing(damage)}", damage)
        if overflows := [line for each in results for line in each.overflows]:
            raise MismatchError(
                f"{origin.name} cannot be converted:{listing(overflows)}", overflows
            )
        return mismatches(trained or {}, [each.trained for each in results])

    try:
        if replica is not None:
            holds = jax.process_index() in replica.hosts
            checked = hosts.main.each(lambda: open_reader() if holds else None)
            for group in filter(None, _batches(tasks, BYTES_IN_FLIGHT, len(tasks))):
                read_and_broadcast(replica, group, checked)
        return found, hosts.main.agree(read, check)
    except BaseException:
        found.clear()  # Whoever keeps the error would keep a state on the devices.
        raise


def read_source(name: str, reader: Reader, source: Source) -> Array:
    """One whole leaf as the edits make it, for a caller that has no target."""
    stored = dict(read_whole(name, reader, list(dict.fromkeys(source.stored()))))
    return _compose(
        source, regions.whole(source.shape), lambda x, at: stored[x][regions.to_index(at)]
    )


def _read_pieces(
    reader: Checked, tasks: Sequence[Task], findings: _Findings
) -> Iterator[tuple[Task, Pieces]]:
    """This host's pieces of each task."""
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
            if not (task.load.resized and regions.is_empty(region))
            for leaf, stored in _needs(task.load.source, region)
            for wide in [widen(leaf, stored)]
        }
        read = dict(zip(wants, reader.read(list(wants.values())), strict=True))

        def piece_of(leaf: Leaf, region: Region) -> Array:
            if (wide := widen(leaf, region)) == region:
                return read[leaf.path, wide]
            return np.array(read[leaf.path, wide][regions.index_within(region, wide)])

        return [(task, convert(task, piece_of)) for task in batch]

    def convert(task: Task, piece_of: Callable[[Leaf, Region], Array]) -> Pieces:
        pieces = {}
        for region, stored in task.regions().items():
            is_new = task.load.resized and regions.is_empty(stored)
            piece = None if is_new else _compose(task.load.source, stored, piece_of)
            try:
                pieces[region] = _finish(task, region, stored, piece, findings)
            except OverflowError as error:
                findings.overflows.append(f"{spell(task.load.wanted.path)}: {error}")
                pieces[region] = np.zeros([stop - start for start, stop in region], task.dtype)
        return pieces

    batches = _batches(tasks, _BATCH_BYTES, _BATCH_LEAVES)
    for batch in map_ahead(read_batch, batches, reader.reader.threads, _local_bytes):
        yield from batch


def _finish(
    task: Task, region: Region, stored: Region, piece: Array | None, findings: _Findings
) -> Array:
    """Converts and resizes a piece. A base's passes through the type that it was trained in."""
    dtype = encodings.numpy_dtype(task.trained.dtype) if task.trained else task.dtype
    if piece is not None:
        piece = encodings.convert(piece, dtype, task.load.cast or task.trained is not None)
    if piece is None or task.load.resized:
        piece = task.resize(region, stored, piece).astype(dtype, copy=False)
    if task.trained is not None:
        sums = findings.trained.setdefault(task.load.wanted.path, {})
        sums[region] = checksums.partial_sum(piece, region, task.load.wanted.shape)
    return encodings.convert(piece, task.dtype, task.load.cast)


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


def _local_bytes(batch: Sequence[Task]) -> int:
    sizes = ((task.dtype.itemsize, region) for task in batch for region in task.regions().values())
    return sum(width * math.prod(b - a for a, b in region) for width, region in sizes)


def _batches(tasks: Sequence[Task], max_bytes: int, max_leaves: int) -> Iterator[list[Task]]:
    """Keeps the layers of one stored array together."""
    groups = collections.defaultdict(list)
    for task in tasks:
        groups[task.load.source.leaf.path].append(task)
    batch: list[Task] = []
    size = 0
    for group in groups.values():
        batch += group
        size += sum(task.load.wanted.byte_size for task in group)
        if size >= max_bytes or len(batch) >= max_leaves:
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
