"""Exports a checkpoint, without the model's code."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from schemagen.core import dtypes
from schemagen.core.edits import Add, Cast, Drop
from schemagen.core.errors import MismatchError, UsageError, listing
from schemagen.core.explain import mismatch_error
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.mappings import resolution as mappings
from schemagen.core.mappings.entries import choose
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Plan, Request
from schemagen.core.resolve import resolve
from schemagen.core.sources import Source
from schemagen.core.spec import Spec
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums, encodings, regions
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.restore import base as bases
from schemagen.runtime.restore.loading import read_source
from schemagen.runtime.restore.origins import Origin, read_step
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.run import Run
from schemagen.runtime.weights.export import Export, Settings

Readers = dict[Path, Callable[[], Array]]


def export_checkpoint(
    spec: Spec,
    locked: Inventory | None,
    checkpoint: Directory,
    directory: Directory,
    mapping: str | None,
    settings: Settings,
    base: Directory | None,
) -> str:
    """Returns the name of the step that it exported."""
    entries = spec.mappings[choose(spec.mappings, mapping)]

    def read(origin: Origin) -> str:
        stored = origin.manifest.inventory
        is_current = (stored.schema, stored.version) == (spec.name, spec.version)
        wanted = stored if is_current and (stored.complete or not locked) else locked
        if wanted is None:
            raise UsageError(f"{origin.name} is not of today's {spec.name}; run `schemagen lock`.")
        resolution = mappings.resolve_mapping(entries, wanted.leaves)
        export = Export(resolution, settings)
        adapters = [x for listed in resolution.adapters.values() for x in listed]
        needed = {*resolution.pairings, *(x.path for each in adapters for x in (each.a, each.b))}
        only = {leaf.collection for leaf in wanted.leaves if leaf.path in needed}
        plan = resolve(Request(spec, stored, wanted, only=only))
        if plan.problems:
            raise mismatch_error(plan, origin.name)
        readers = _readers(origin, plan, {})
        if frozen := {path: source for path, source in plan.frozen.items() if path in needed}:
            holder = origin.manifest.notes.holder
            own = (origin.copy.place.parent / holder).url if holder and origin.copy else None
            source = base or own or settings.like
            if source is None:
                raise UsageError(f"{origin.name} holds no Frozen weights. Pass them with --base.")
            readers |= _base_readers(source, mapping, spec, wanted, frozen)
        _require_all(needed, readers, origin.name)
        export.write(directory, export.by_whole_leaves(lambda x: readers[x.path]()), hosts.alone)
        return origin.name

    return read_step(Run(checkpoint), None, read, hosts.alone)


def _base_readers(
    source: Directory,
    mapping: str | None,
    spec: Spec,
    wanted: Inventory,
    frozen: Mapping[Path, Source | None],
) -> Readers:
    base = bases.Base(source)
    trained = {path: found.leaf for path, found in frozen.items() if found}
    if bases.is_mapped(base):
        # The step has the other leaves, whatever became of them, and checksums vouch for a cast.
        mapped = mappings.resolve_mapping(
            spec.mappings[choose(spec.mappings, mapping)], wanted.leaves
        )
        others = [spell(path) for path in mapped.pairings if path not in frozen]
        floats = {x.dtype for x in trained.values() if dtypes.is_floating(x.dtype)}
        edits = [*map(Drop, others), *map(Add, others), *(Cast("", dtype) for dtype in floats)]
        base = replace(base, mapping=mapping, edits=edits)

    def read(origin: Origin) -> Readers:
        return _readers(origin, bases.plan_base(origin, spec, wanted, frozen), trained)

    return bases.read_base(base, spec, wanted, read, hosts.alone)


def _readers(origin: Origin, plan: Plan, trained: Mapping[Path, Leaf]) -> Readers:
    reader = origin.open()

    def reader_of(wanted: Leaf, source: Source) -> Callable[[], Array]:
        def read() -> Array:
            array = read_source(origin.name, reader, source)
            known = trained.get(wanted.path)
            steps: Sequence[Leaf] = [known, wanted] if known else [wanted]
            for leaf in steps:
                try:
                    array = encodings.convert(array, encodings.numpy_dtype(leaf.dtype), lossy=True)
                except OverflowError as error:
                    raise MismatchError(f"{origin.name}: {spell(wanted.path)}: {error}") from None
                if leaf is known and leaf.checksum != _checksum(array):
                    raise MismatchError(
                        f"The run was trained on other Frozen weights than {origin.name} has: "
                        f"{spell(wanted.path)} differs. Pass the right ones with --base."
                    )
            return array

        return read

    return {x.wanted.path: reader_of(x.wanted, x.source) for x in plan.loads if not x.resized}


def _checksum(array: Array) -> int | None:
    whole = regions.whole(array.shape)
    return checksums.total([{whole: checksums.partial_sum(array, whole, array.shape)}])


def _require_all(needed: Set[Path], readers: Readers, where: str) -> None:
    if lacking := sorted(map(spell, needed - readers.keys())):
        raise MismatchError(
            f"Only the model's code can give the values that {where} lacks. Restore it, and call "
            f"`export_weights`:{listing(lacking)}",
            lacking,
        )
