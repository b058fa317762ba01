"""Writes a new checkpoint chunk by chunk, through the claim, writer and commit of any save."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from schemagen.arrays import checksums, encodings
from schemagen.arrays.regions import Region, chunks_of, shape_of
from schemagen.checkpoint import record, writer
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers import describe
from schemagen.checkpoint.readers.orbax_metadata import (
    MetadataNode,
    OrbaxCheckpoint,
    lists_in,
    nest,
    nodes_in,
)
from schemagen.checkpoint.save.snapshot import Shard
from schemagen.checkpoint.save.staging import Destination, StagedCheckpoint, StepLayout
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import DamageError, UsageError
from schemagen.history import changes, lineage
from schemagen.history.changes import METRICS
from schemagen.plan import dtypes, layouts
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path, is_index
from schemagen.plan.spec import Role
from schemagen.run.commit_hooks import RunHooks
from schemagen.state.tagged import KEY_IMPLEMENTATIONS, Extra
from schemagen.storage import listing, names
from schemagen.storage.files import StoragePath, access_to, restrict
from schemagen.storage.run import Run
from schemagen.threads import Advance, batches, map_ahead, overlapping, progress
from schemagen.tools.sharing.leaf_values import ChunkSource, LeafValues

_BATCH_BYTES = 64 << 20  # Two batches are written while the next is read.


@dataclass(frozen=True)
class NewCheckpoint:
    number: int
    like: StoragePath  # The step whose items and other files it takes over.
    manifest: Manifest  # The checksums of the leaves in `values` are yet to be filled in.
    values: LeafValues
    threads: int  # How many may read at once.
    sources: list[StoragePath]  # All that its values are read from.


class _Chunk(NamedTuple):
    number: int  # Of the leaf.
    region: Region
    nbytes: int


def write_checkpoint(
    new: NewCheckpoint, run: Run, *, compress: bool, with_config: bool
) -> StepInfo:
    """Commits it whole, or leaves nothing."""
    require_fit(run, new.number, new.manifest)
    layout = layouts.named(new.manifest.inventory.layout)
    if new.manifest.inventory.is_foreign:  # A key is known for one only if its writer typed it.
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
    step_layout = _step_layout(new, layout)
    if not step_layout.main:
        inventory = replace(new.manifest.inventory, layout=layouts.ITEMS.name)
        new = replace(new, manifest=replace(new.manifest, inventory=inventory))
    staged = StagedCheckpoint(step_layout, Destination(run, layout, compress, shared=False), hooks)
    try:
        staged.claim()
        assert staged.staging is not None
        restrict(run.place if is_new_run else staged.staging.folder, access)
        staged.write_files()
        total = new.manifest.inventory.saved_bytes
        with progress(f"Writing {run.place / str(new.number)}", total) as advance:
            sums = _stream(new, staged, advance)
        for values in new.values.values():
            values.require_intact()
        staged.commit(replace(_with_checksums(new, sums), history=history))
    except BaseException as error:
        staged.abandon(error)
        raise
    restrict(run.place / str(new.number), access)
    assert staged.committed is not None
    return staged.committed


def _stream(
    new: NewCheckpoint, staged: StagedCheckpoint, advance: Advance
) -> dict[int, checksums.Sums]:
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
            writes.start(staged.writing(shards), nbytes)
            advance(nbytes)
    return sums


def _chunks(new: NewCheckpoint) -> Iterator[_Chunk]:
    for number, leaf in enumerate(new.manifest.inventory.leaves):
        if leaf.path not in new.values:
            continue
        for region in chunks_of(leaf.shape, new.values[leaf.path].chunk_shape()):
            yield _Chunk(number, region, dtypes.byte_size(shape_of(region), leaf.dtype))


def _with_checksums(new: NewCheckpoint, sums: dict[int, checksums.Sums]) -> Manifest:
    leaves = []
    for number, leaf in enumerate(new.manifest.inventory.leaves):
        if leaf.path in new.values or leaf.checksum is None:
            leaf = leaf._replace(checksum=checksums.total([sums[number]]))
        leaves.append(leaf)
    return replace(new.manifest, inventory=replace(new.manifest.inventory, leaves=tuple(leaves)))


def _step_layout(new: NewCheckpoint, layout: layouts.Layout) -> StepLayout:
    inventory = new.manifest.inventory
    arrays = {}
    for number, leaf in enumerate(inventory.leaves):
        if leaf.path in new.values:
            arrays[number] = _array(leaf, new.values[leaf.path], layout)
            writer.require_writable(arrays[number], leaf.path)
    items = _items_like(new.like, inventory.leaves)
    files, handlers = _other_items(new.like, new.manifest.extras)
    return StepLayout(new.number, inventory, items.main, items.trees, arrays, files, handlers)


def _array(leaf: Leaf, values: ChunkSource, layout: layouts.Layout) -> writer.ZarrArray:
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
    step: StoragePath, extras: Mapping[str, Extra]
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


_DEFAULT_ITEM = names.MAIN_ITEMS[0]


class Items(NamedTuple):
    main: str
    trees: dict[str, Any]  # With the number of a leaf in place of each array.


class _SourceItems(NamedTuple):
    """All items of the source, as its metadata lists them."""

    nodes: list[MetadataNode]
    lists: set[Path]


def _items_like(step: StoragePath, leaves: Sequence[Leaf]) -> Items:
    checkpoint = describe(step)
    nodes: list[tuple[Path, Any]] = [(x.disk, number) for number, x in enumerate(leaves) if x.disk]
    if not isinstance(checkpoint, OrbaxCheckpoint):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: nest(nodes)})
    outline = _outline(step, checkpoint)
    branches = {path[0] for path, _ in nodes}
    is_whole = len(leaves) == len(checkpoint.manifest.inventory.leaves)
    # An empty container goes with its branch. A Frozen leaf takes the place that was left for it.
    for node in outline.nodes:
        if node.is_empty and (is_whole or node.path[0] in branches):
            nodes.append((node.path, node.empty_container()))
    tree = nest(nodes, outline.lists - {()})
    others = [name for name in checkpoint.items if name != checkpoint.main and name in tree]
    if checkpoint.main is None:
        return Items("", tree)
    if len(others) == len(tree):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: tree})
    trees = {name: tree.pop(name) for name in others}
    main = checkpoint.main or _DEFAULT_ITEM
    return Items(main, trees | {main: tree})


def _outline(step: StoragePath, checkpoint: OrbaxCheckpoint) -> _SourceItems:
    outline = _SourceItems([], set())
    for name, entries in listing.items_of(step, step.list() or {}).items():
        if names.TREE_METADATA not in entries or name in checkpoint.manifest.extras:
            continue
        file = step / name / names.TREE_METADATA
        root = () if name == checkpoint.main else (name,)
        try:
            metadata = file.read_json()
            outline.nodes.extend(nodes_in(metadata, root))
            outline.lists.update(lists_in(metadata, root))
        except (AttributeError, KeyError, TypeError):
            raise DamageError(f"{file} is damaged: it lists no tree.") from None
    return outline


def require_fit(run: Run, step: int, manifest: Manifest) -> None:
    _require_outside_steps(run.place)
    latest = run.require_new(step, run.entries())
    if latest is None:
        return
    theirs = describe(latest.place).manifest.inventory
    outlines = [manifest.inventory.outline(), *manifest.history.outlines]
    is_earlier_form = theirs.outline() in outlines or theirs.is_older_version_of(manifest.inventory)
    if not is_earlier_form or not _roles(theirs) <= _roles(manifest.inventory):
        raise UsageError(
            f"{latest.place} has other leaves than the new step, which would become the latest of "
            "that run and keep it from resuming. Write to a new folder."
        )


def _roles(inventory: Inventory) -> set[Role | None]:
    """Those that a step which lacks them would take from the run."""
    return {leaf.role for leaf in inventory.leaves} - {Role.FROZEN}


def _require_outside_steps(out: StoragePath) -> None:
    """A run takes a numbered folder for a step of its own, and deletes all that is in it."""
    place = out
    while place.parent != place:
        if is_index(place.name) and Run(place.parent.url).latest() is not None:
            raise UsageError(
                f"{place} is the place of a step of the run {place.parent}, so {out} cannot be a "
                "run. Write to a folder that lies beside that run."
            )
        place = place.parent
