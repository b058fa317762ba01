"""Writes a new step chunk by chunk, through the claim, the writer and the commit of any save."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from schemagen.arrays import checksums, encodings
from schemagen.arrays.progress import Advance, progress
from schemagen.arrays.regions import Region, chunks_of, shape_of
from schemagen.checkpoint import record, writer
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.save.blueprints import Blueprint
from schemagen.checkpoint.save.drafts import Destination, Draft
from schemagen.checkpoint.save.overlap import overlapping
from schemagen.checkpoint.save.snapshot import Shard
from schemagen.checkpoint.step_info import StepInfo
from schemagen.history import changes, lineage
from schemagen.history.homes import METRICS
from schemagen.plan import dtypes, layouts
from schemagen.plan.inventory import Leaf
from schemagen.run.commit_hooks import RunHooks
from schemagen.state.tagged import KEY_IMPLEMENTATIONS, Extra
from schemagen.storage import listing, names
from schemagen.storage.access import access_to, restrict
from schemagen.storage.files import Place
from schemagen.storage.run import Run
from schemagen.threads import batches, map_ahead
from schemagen.tools.sharing.items import items_like
from schemagen.tools.sharing.leaf_values import LeafValues, Values
from schemagen.tools.sharing.outputs import require_fit

_BATCH_BYTES = 64 << 20  # Two batches are written while the next is read.


@dataclass(frozen=True)
class NewStep:
    number: int
    like: Place  # The step whose items and other files it takes over.
    manifest: Manifest  # The checksums of the leaves in `values` are yet to be filled in.
    values: LeafValues
    threads: int  # How many may read at once.
    sources: list[Place]  # All that its values are read from.


class _Chunk(NamedTuple):
    number: int  # Of the leaf.
    region: Region
    nbytes: int


def write_step(new: NewStep, run: Run, *, compress: bool, with_config: bool) -> StepInfo:
    """Commits it whole, or leaves nothing."""
    require_fit(run, new.number, new.manifest)
    layout = layouts.named(new.manifest.inventory.layout)
    if new.manifest.inventory.schema is None:  # A key is known for one only if its writer typed it.
        layout = replace(layout, typed_keys=True)
    access = access_to(new.sources, run.place)
    is_new_run = run.place.list() is None
    standing = record.RunHead(run).history()
    history = changes.for_another_run(
        new.manifest.history, standing, new.number, record.new_id(), with_config=with_config
    )
    hooks = RunHooks(
        run,
        lineage.with_next_step(standing.lineage, new.number, history.lineage.step, is_durable=True),
    )
    blueprint = _blueprint(new, layout)
    if not blueprint.main:
        inventory = replace(new.manifest.inventory, layout=layouts.ITEMS.name)
        new = replace(new, manifest=replace(new.manifest, inventory=inventory))
    draft = Draft(blueprint, Destination(run, layout, compress, shared=False), hooks)
    try:
        draft.claim()
        assert draft.staging is not None
        restrict(run.place if is_new_run else draft.staging.folder, access)
        draft.write_files()
        total = new.manifest.inventory.saved_bytes
        with progress(f"Writing {run.place / str(new.number)}", total) as advance:
            sums = _stream(new, draft, advance)
        for values in new.values.values():
            values.require_intact()
        draft.commit(replace(_with_checksums(new, sums), history=history))
    except BaseException as error:
        draft.abandon(error)
        raise
    restrict(run.place / str(new.number), access)
    assert draft.committed is not None
    return draft.committed


def _stream(new: NewStep, draft: Draft, advance: Advance) -> dict[int, checksums.Sums]:
    leaves = new.manifest.inventory.leaves
    sums: dict[int, checksums.Sums] = {number: {} for number in range(len(leaves))}

    def read(chunk: _Chunk) -> Shard:
        piece, share = new.values[leaves[chunk.number].path].read(chunk.region)
        sums[chunk.number][chunk.region] = share
        return Shard(chunk.number, chunk.region, piece)

    with overlapping() as writes:
        for batch in batches(_chunks(new), lambda chunk: chunk.nbytes, _BATCH_BYTES):
            shards = list(map_ahead(read, batch, new.threads))
            nbytes = sum(chunk.nbytes for chunk in batch)
            writes.start(draft.writing(shards), nbytes)
            advance(nbytes)
    return sums


def _chunks(new: NewStep) -> Iterator[_Chunk]:
    for number, leaf in enumerate(new.manifest.inventory.leaves):
        if leaf.path not in new.values:
            continue
        for region in chunks_of(leaf.shape, new.values[leaf.path].chunk_shape()):
            yield _Chunk(number, region, dtypes.byte_size(shape_of(region), leaf.dtype))


def _with_checksums(new: NewStep, sums: dict[int, checksums.Sums]) -> Manifest:
    leaves = []
    for number, leaf in enumerate(new.manifest.inventory.leaves):
        if leaf.path in new.values or leaf.checksum is None:
            leaf = leaf._replace(checksum=checksums.total([sums[number]]))
        leaves.append(leaf)
    return replace(new.manifest, inventory=replace(new.manifest.inventory, leaves=tuple(leaves)))


def _blueprint(new: NewStep, layout: layouts.Layout) -> Blueprint:
    inventory = new.manifest.inventory
    arrays = {}
    for number, leaf in enumerate(inventory.leaves):
        if leaf.path in new.values:
            arrays[number] = _array(leaf, new.values[leaf.path], layout)
            writer.require_writable(arrays[number], leaf.path)
    items = items_like(new.like, inventory.leaves)
    files, handlers = _other_items(new.like, new.manifest.extras)
    return Blueprint(new.number, inventory, items.main, items.trees, arrays, files, handlers)


def _array(leaf: Leaf, values: Values, layout: layouts.Layout) -> writer.ZarrArray:
    """It keeps the source's chunks, so that each of those is read once."""
    dtype = encodings.disk_dtype(leaf, layout)
    if not dtypes.is_key(leaf.dtype):
        return writer.ZarrArray(leaf.shape, dtype, None, None, values.chunk_shape())
    first = next(chunks_of(leaf.shape, values.chunk_shape()))
    words = values.read(first)[0].shape[len(leaf.shape) :]
    impl = KEY_IMPLEMENTATIONS.get(leaf.dtype) if layout.typed_keys else None
    # Orbax gives a key its type back only if it lay on a device.
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0]) if impl else None
    return writer.ZarrArray(leaf.shape + words, dtype, sharding, impl, values.chunk_shape() + words)


def _other_items(
    step: Place, extras: Mapping[str, Extra]
) -> tuple[dict[str, bytes], dict[str, str]]:
    """The files and the handlers of the items that are no trees, such as a data iterator's."""
    entries = step.list() or {}
    trees = listing.items_of(step, entries)
    if "" in trees or names.STEP_METADATA not in entries:
        return {}, {}
    listed = (step / names.STEP_METADATA).read_json().get("item_handlers")
    files, handlers = {}, {}
    for name in entries:
        # The commit writes the metrics and the plain values anew.
        is_plain = name in extras and extras[name].kind == "value"
        if name in trees or not entries[name] or is_plain or name in (METRICS, "process_metadata"):
            continue
        if isinstance(listed, dict) and name in listed:
            handlers[name] = listed[name]
        for file in (step / name).walk():
            files[f"{name}/{file}"] = (step / name / file).require()
            if file == names.COMMIT_MARKER:  # Orbax's own names the folder that it was written to.
                files[f"{name}/{file}"] = names.MARKER[file]
    return files, handlers
