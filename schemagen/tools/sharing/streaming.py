"""Writes a copied or averaged checkpoint chunk by chunk, so that it need not fit in memory.

The checkpoint is claimed, written and committed by the same code as any save.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from schemagen.arrays import checksums, encodings
from schemagen.arrays.regions import Region, groups_of_chunks, shape_of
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
from schemagen.state.tagged import KEY_IMPLEMENTATIONS, StoredExtra
from schemagen.storage import listing, names
from schemagen.storage.files import StoragePath, access_to, restrict
from schemagen.storage.run import Run
from schemagen.threads import Advance, batches, map_ahead, overlapping, progress
from schemagen.tools.sharing.leaf_values import ChunkSource, LeafValues

_BATCH_BYTES = 64 << 20  # Two batches are written while the next is read.


@dataclass(frozen=True)
class NewCheckpoint:
    """A checkpoint that is yet to be written: its manifest, and where its values come from."""

    number: int
    like: StoragePath  # The checkpoint whose items and other files it takes over.
    manifest: Manifest  # The checksums of the leaves in `values` are yet to be filled in.
    values: LeafValues
    threads: int  # How many threads may read at once. With 0, the caller's thread reads.
    sources: list[StoragePath]  # Where its values are read from. It inherits their permissions.


class _Group(NamedTuple):
    """Neighbouring chunks of one leaf, which are read and written as a unit."""

    number: int  # The leaf's index in the inventory.
    region: Region
    nbytes: int


def write_checkpoint(
    new: NewCheckpoint, run: Run, *, compress: bool, with_config: bool
) -> StepInfo:
    """Writes `new` into `run` and commits it. If that fails, no checkpoint is left."""
    require_fit(run, new.number, new.manifest)
    layout = layouts.named(new.manifest.inventory.layout)
    if not new.manifest.inventory.guarantees.exact_dtypes:
        # Another writer's PRNG keys are recognised only if stored as typed keys, so keep them so.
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
    """Reads and writes every chunk, and returns the partial checksums by leaf index."""
    leaves = new.manifest.inventory.leaves
    sums: dict[int, checksums.Sums] = {number: {} for number in range(len(leaves))}

    def read(group: _Group) -> Shard:
        piece, share = new.values[leaves[group.number].path].read(group.region)
        sums[group.number][group.region] = share
        return Shard(group.number, group.region, piece)

    with overlapping() as writes:
        for batch in batches(_groups(new), lambda group: group.nbytes, _BATCH_BYTES):
            shards = list(map_ahead(read, batch, new.threads))
            nbytes = sum(group.nbytes for group in batch)
            writes.start(staged.writing(shards), nbytes)
            advance(nbytes)
    return sums


def _groups(new: NewCheckpoint) -> Iterator[_Group]:
    for number, leaf in enumerate(new.manifest.inventory.leaves):
        if leaf.path not in new.values:
            continue
        for region in groups_of_chunks(leaf.shape, new.values[leaf.path].chunk_shape()):
            yield _Group(number, region, dtypes.byte_size(shape_of(region), leaf.dtype))


def _with_checksums(new: NewCheckpoint, sums: dict[int, checksums.Sums]) -> Manifest:
    leaves = []
    for number, leaf in enumerate(new.manifest.inventory.leaves):
        if leaf.path in new.values or leaf.checksum is None:
            leaf = leaf._replace(checksum=checksums.total([sums[number]]))
        leaves.append(leaf)
    return replace(new.manifest, inventory=replace(new.manifest.inventory, leaves=tuple(leaves)))


def _step_layout(new: NewCheckpoint, layout: layouts.Layout) -> StepLayout:
    """Returns the items, arrays and other files that the new checkpoint will have on disk."""
    inventory = new.manifest.inventory
    arrays = {}
    for number, leaf in enumerate(inventory.leaves):
        if leaf.path in new.values:
            arrays[number] = _zarr_array(leaf, new.values[leaf.path], layout)
            writer.require_writable(arrays[number], leaf.path)
    items = _items_like(new.like, inventory.leaves)
    files, handlers = _other_items(new.like, new.manifest.extras)
    return StepLayout(new.number, inventory, items.main, items.trees, arrays, files, handlers)


def _zarr_array(leaf: Leaf, values: ChunkSource, layout: layouts.Layout) -> writer.ZarrArray:
    """Describes a leaf's Zarr array. It keeps the source's chunks, so each is read only once."""
    dtype = encodings.disk_dtype(leaf, layout)
    if not dtypes.is_key(leaf.dtype):
        return writer.ZarrArray(leaf.shape, dtype, None, None, values.chunk_shape())
    first = next(groups_of_chunks(leaf.shape, values.chunk_shape()))
    words = values.read(first)[0].shape[len(leaf.shape) :]
    impl = KEY_IMPLEMENTATIONS.get(leaf.dtype) if layout.typed_keys else None
    # Orbax restores a typed PRNG key only if a sharding is stored with it.
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0]) if impl else None
    return writer.ZarrArray(leaf.shape + words, dtype, sharding, impl, values.chunk_shape() + words)


def _other_items(
    step: StoragePath, extras: Mapping[str, StoredExtra]
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Returns the files and handlers of the items that are not trees, such as an iterator's."""
    entries = step.list() or {}
    trees = listing.items_of(step, entries)
    # The item "" is a bare tree, which has nothing beside it.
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
            if file == names.COMMIT_MARKER:  # Orbax's marker holds the source's path.
                files[f"{name}/{file}"] = names.MARKER[file]
    return files, handlers


_DEFAULT_ITEM = names.MAIN_ITEMS[0]


class Items(NamedTuple):
    """The Orbax items of a new checkpoint: the main item's name, and the tree of each item."""

    main: str  # "" if there is no main item, and each top-level key of the tree is an item.
    trees: dict[str, Any]  # Each array is replaced by its leaf's index.


class _SourceItems(NamedTuple):
    """The nodes of the source's items and the paths of their lists, from Orbax's metadata."""

    nodes: list[MetadataNode]
    lists: set[Path]


def _items_like(step: StoragePath, leaves: Sequence[Leaf]) -> Items:
    """Arranges `leaves` into the same items and containers as the source checkpoint has."""
    checkpoint = describe(step)
    nodes: list[tuple[Path, Any]] = [(x.disk, number) for number, x in enumerate(leaves) if x.disk]
    if not isinstance(checkpoint, OrbaxCheckpoint):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: nest(nodes)})
    items = _read_source_items(step, checkpoint)
    branches = {path[0] for path, _ in nodes}
    is_whole = len(leaves) == len(checkpoint.manifest.inventory.leaves)
    # Keep an empty container only if its top-level branch is copied. One that stood in for a
    # Frozen leaf is replaced by that leaf.
    for node in items.nodes:
        if node.is_empty and (is_whole or node.path[0] in branches):
            nodes.append((node.path, node.empty_container()))
    tree = nest(nodes, items.lists - {()})
    others = [name for name in checkpoint.items if name != checkpoint.main and name in tree]
    if checkpoint.main is None:
        return Items("", tree)
    if len(others) == len(tree):  # Nothing of the main item is copied, so the rest becomes it.
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: tree})
    trees = {name: tree.pop(name) for name in others}
    main = checkpoint.main or _DEFAULT_ITEM
    return Items(main, trees | {main: tree})


def _read_source_items(step: StoragePath, checkpoint: OrbaxCheckpoint) -> _SourceItems:
    items = _SourceItems([], set())
    for name, entries in listing.items_of(step, step.list() or {}).items():
        if names.TREE_METADATA not in entries or name in checkpoint.manifest.extras:
            continue
        file = step / name / names.TREE_METADATA
        root = () if name == checkpoint.main else (name,)
        try:
            metadata = file.read_json()
            items.nodes.extend(nodes_in(metadata, root))
            items.lists.update(lists_in(metadata, root))
        except (AttributeError, KeyError, TypeError):
            raise DamageError(f"{file} is damaged: it lists no tree.") from None
    return items


def require_fit(run: Run, step: int, manifest: Manifest) -> None:
    """Raises unless `run` can take a checkpoint at `step` and still resume afterwards."""
    _require_outside_steps(run.place)
    latest = run.require_new(step, run.entries())
    if latest is None:
        return
    theirs = describe(latest.place).manifest.inventory
    # The run's latest checkpoint must have the new one's leaves, or those that the source run had
    # before an edit or a migration. Each digest is of the leaves' paths, shapes and dtypes.
    earlier_forms = [manifest.inventory.form_digest(), *manifest.history.earlier_forms]
    is_earlier_form = theirs.form_digest() in earlier_forms or theirs.is_older_version_of(
        manifest.inventory
    )
    if not is_earlier_form or not _roles(theirs) <= _roles(manifest.inventory):
        raise UsageError(
            f"{latest.place} has other leaves than the new checkpoint, which would become the "
            "latest of that run and keep it from resuming. Write to a new folder."
        )


def _roles(inventory: Inventory) -> set[Role | None]:
    """Returns the roles that a new checkpoint must also have for the run to resume from it."""
    return {leaf.role for leaf in inventory.leaves} - {Role.FROZEN}


def _require_outside_steps(out: StoragePath) -> None:
    """Raises if `out` is, or lies inside, a numbered folder of another run.

    That run would take the folder for one of its checkpoints, and could delete all that is in it.
    """
    place = out
    while place.parent != place:
        if is_index(place.name) and Run(place.parent.url).latest() is not None:
            raise UsageError(
                f"{place} is the place of a checkpoint of the run {place.parent}, so {out} cannot "
                "be a run. Write to a folder that lies beside that run."
            )
        place = place.parent
