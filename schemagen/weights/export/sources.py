"""Exports a state that lies on devices, or a checkpoint without the model's code."""

import functools
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from schemagen import hosts
from schemagen.arrays import checksums, encodings, placement, regions
from schemagen.arrays.regions import Array, Region, shape_of
from schemagen.checkpoint.readers.base import Reader
from schemagen.checkpoint.restore.frozen import (
    FrozenFinder,
    FrozenLeaves,
    FrozenRead,
    open_holders,
    plan_base,
    recorded_leaves,
    without_held,
)
from schemagen.checkpoint.restore.options import Base, read_base
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.restore.tasks import read_source
from schemagen.errors import MismatchError, UsageError, listing
from schemagen.history.changes import History
from schemagen.plan import dtypes
from schemagen.plan.edits import Add, Cast, Drop
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.plan.planner import Load, Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role, Spec
from schemagen.state import trees
from schemagen.state.flat import Flat
from schemagen.state.survey import Rules
from schemagen.storage.files import Directory, StoragePath
from schemagen.storage.run import Run
from schemagen.weights import importing
from schemagen.weights.export.lora import AdapterExport, by_whole_leaves
from schemagen.weights.export.options import ExportOptions
from schemagen.weights.export.subtree import select
from schemagen.weights.export.whole_model import Export, plan_export
from schemagen.weights.mapping.resolution import Resolution, entries_for, resolve_mapping
from schemagen.weights.published import hub


def export_state(
    rules: Rules, directory: Directory, state: object, mapping: str | None, options: ExportOptions
) -> None:
    """Writes a live state to `directory` as safetensors. All hosts call it together."""

    def prepare() -> tuple[Export | AdapterExport, dict[Path, Any]]:
        flat = Flat(state)
        leaves = rules.survey(flat).inventory.leaves
        entries = entries_for(rules.spec, mapping, leaves)
        export = plan_export(resolve_mapping(entries, leaves), options)
        trees.require_concrete(flat.slots, leaves)
        values = {leaf.path: slot.value for leaf, slot in zip(leaves, flat.slots, strict=True)}
        return export, values

    export, values = hosts.main.each(prepare)

    def gather(leaf: Leaf) -> Any:
        return multihost_utils.process_allgather(values[leaf.path], tiled=True)

    from_all_hosts = by_whole_leaves(gather, export.leaves_at_once)

    def fetch(leaf: Leaf, region: Region) -> Array:
        value = values[leaf.path]
        if not isinstance(value, jax.Array):
            return np.asarray(np.asarray(value)[regions.to_index(region)])
        if value.is_fully_addressable or value.is_fully_replicated:
            return _from_devices(value, region)
        return from_all_hosts(leaf, region)

    with jax.set_mesh(None):
        export.write(directory, fetch, hosts.main)


def _from_devices(value: jax.Array, region: Region) -> Array:
    """Returns a region of `value`, sliced on the device so that JAX keeps no whole host copy."""
    piece = np.empty(shape_of(region), value.dtype)
    for held, shard in placement.local_shards(value).items():
        overlap = _overlap(held, region)
        if overlap is None:
            continue
        offsets = [start - origin for (start, _), (origin, _) in zip(overlap, held, strict=True)]
        part = jax.lax.dynamic_slice(shard, offsets, shape_of(overlap))
        if overlap == region:
            return np.asarray(part)
        piece[regions.index_within(overlap, region)] = part
    return piece


def _overlap(first: Region, second: Region) -> Region | None:
    bounds = []
    for (first_start, first_stop), (second_start, second_stop) in zip(first, second, strict=True):
        start = max(first_start, second_start)
        stop = min(first_stop, second_stop)
        if start >= stop:
            return None
        bounds.append((start, stop))
    return tuple(bounds)


Readers = dict[Path, Callable[[], Array]]


def export_checkpoint(
    spec: Spec,
    locked: Inventory | None,
    checkpoint: Directory,
    directory: Directory,
    mapping: str | None,
    options: ExportOptions,
    base: Directory | None,
    subtree: str | None = None,
) -> str:
    """Writes a checkpoint or its `subtree` as safetensors, and returns the checkpoint's name."""

    def read(origin: Origin) -> str:
        wanted = _todays_leaves(origin, spec, locked)
        resolution, stand_ins = select(spec, mapping, wanted.leaves, subtree)
        history = origin.manifest.history
        export = plan_export(
            resolution, _with_recorded_base(options, history), _once_trained(origin)
        )
        needed = {stand_ins.get(path, path) for path in export.needed}
        only = {leaf.collection for leaf in wanted.leaves if leaf.path in needed}
        plan = resolve(Request(spec, origin.manifest.leaves_for(spec, wanted), wanted, only=only))
        if plan.problems:
            raise mismatch_error(plan, origin.name)
        origin.manifest.require_unthinned(needed, origin.name)
        readers = _readers(origin, plan, {})
        sources = list(origin.private_files)
        frozen = {path: source for path, source in plan.frozen.items() if path in needed}
        finder = _FrozenReaders(spec, wanted, resolution, mapping, sources)
        readers |= finder.find(frozen, origin, base or options.like)
        _require_all(needed, readers, origin.name)
        readers |= {path: readers[twin] for path, twin in stand_ins.items() if twin in needed}
        fetch = by_whole_leaves(lambda leaf: readers[leaf.path](), export.leaves_at_once)
        export.write(directory, fetch, hosts.alone, sources)
        return origin.name

    return read_step(Run(checkpoint), None, read, hosts.alone)


def _todays_leaves(origin: Origin, spec: Spec, locked: Inventory | None) -> Inventory:
    stored = origin.manifest.unthinned()
    is_current = (stored.schema, stored.version) == (spec.name, spec.version)
    if is_current and (stored.guarantees.small_leaves or locked is None):
        return stored
    if locked is None:
        raise UsageError(
            f"{origin.name} has another schema or version than today's {spec.name}, "
            "and there is no lock to migrate it to; run `schemagen lock`."
        )
    return locked


def _with_recorded_base(options: ExportOptions, history: History) -> ExportOptions:
    """Makes the run's base on the Hub the default `like`, as an adapter's config must name it."""
    base = history.frozen.base
    if options.adapter and options.like is None and base and hub.is_on_hub(base.location):
        return options._replace(like=base.location)
    return options


def _once_trained(origin: Origin) -> set[Path]:
    """Returns the Frozen leaves whose values the run stored before it froze them."""
    stored = origin.manifest.inventory
    frozen = {leaf.path: leaf for leaf in stored.with_role(Role.FROZEN)}
    trained = set()
    for holder in open_holders(origin, frozen, stored):
        leaves = holder.manifest.inventory.leaves
        trained |= {leaf.path for leaf in leaves if leaf.role is not Role.FROZEN}
    return trained


@dataclass(frozen=True)
class _FrozenReaders:
    """Finds a function that reads each Frozen leaf that an export needs."""

    spec: Spec
    wanted: Inventory
    resolution: Resolution
    mapping: str | None
    sources: list[StoragePath]  # Grows by the files read, whose permissions the export keeps.

    def find(self, frozen: FrozenLeaves, origin: Origin, base: Directory | None) -> Readers:
        """Looks in the run's own checkpoints first, and in `base` for the other leaves."""
        assert origin.copy is not None
        finder = FrozenFinder(self.wanted, self._read, hosts.alone)
        held = finder.in_holders(frozen, origin.manifest, origin.copy.place.parent)
        rest = without_held(frozen, held.holders)
        if not rest:
            return held.values
        if base is None:
            held.require_undamaged()
            hint = origin.manifest.history.frozen.hint()
            raise UsageError(f"{origin.name} holds no Frozen weights. Pass them with --base.{hint}")
        read = functools.partial(finder.in_base, rest)
        source = self._as_base(base, rest)
        found = read_base(source, self.spec, self.wanted, read, importing, hosts.alone)
        return held.values | found.values

    def _as_base(self, directory: Directory, frozen: FrozenLeaves) -> Base:
        base = Base(directory)
        if not importing.needs_mapping(base):
            return base
        # The checkpoint has the other leaves, so Drop and Add excuse the base from fitting them.
        # Any Cast is safe to allow, since each Frozen leaf's checksum is checked after it.
        others = [format_path(path) for path in self.resolution.pairings if path not in frozen]
        recorded = {leaf.dtype for leaf in recorded_leaves(frozen).values()}
        casts = [Cast("", dtype) for dtype in recorded if dtypes.is_floating(dtype)]
        edits = [*map(Drop, others), *map(Add, others), *casts]
        return replace(base, mapping=self.mapping, edits=edits)

    def _read(self, origin: Origin, frozen: FrozenLeaves) -> FrozenRead[Path, Callable[[], Array]]:
        self.sources.extend(origin.private_files)
        plan = plan_base(origin, self.spec, self.wanted, frozen)
        # Each reader checks its leaf's checksum when it is called, so none is wrong yet.
        return FrozenRead(_readers(origin, plan, recorded_leaves(frozen)), wrong=[])


def _readers(origin: Origin, plan: Plan, recorded: Mapping[Path, Leaf]) -> Readers:
    reader = origin.open()
    readers: Readers = {}
    for load in plan.loads:
        path = load.wanted.path
        if not load.resized:  # A resized leaf needs initial values, which only the model has.
            readers[path] = functools.partial(_read, origin.name, reader, load, recorded.get(path))
    return readers


def _read(name: str, reader: Reader, load: Load, recorded: Leaf | None) -> Array:
    """Reads a whole leaf. `recorded` has the checksum of a Frozen leaf, and is None for others."""
    path = format_path(load.wanted.path)

    def convert(array: Array, leaf: Leaf) -> Array:
        try:
            return encodings.convert(array, encodings.numpy_dtype(leaf.dtype), lossy=True)
        except OverflowError as error:
            raise MismatchError(f"{name}: {path}: {error}") from None

    array = read_source(name, reader, load.source)
    if recorded is not None:
        array = convert(array, recorded)
        checksum = checksums.partial_sum(array, regions.whole(array.shape), array.shape)
        if checksum != recorded.checksum:
            raise MismatchError(
                f"The run was trained on other Frozen weights than {name} has: {path} differs. "
                "Pass the right ones with --base."
            )
    return convert(array, load.wanted)


def _require_all(needed: Set[Path], readers: Readers, where: str) -> None:
    lacking = sorted(map(format_path, needed - readers.keys()))
    if lacking:
        raise MismatchError(
            f"Only the model's code can give the values that {where} lacks. Restore it, and call "
            f"`export_weights`:{listing(lacking)}",
            lacking,
        )
