"""A checkpoint while it is being written: its layout on disk, its claim and its commit."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax

from schemagen.arrays import encodings, placement
from schemagen.checkpoint import statistics_log, writer
from schemagen.checkpoint.manifest import Manifest, decode_manifest, encode_manifest
from schemagen.checkpoint.orbax_files import TREE_HANDLER, SideFiles, side_files
from schemagen.checkpoint.readers.orbax import Slice
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.checkpoint.save.snapshot import Shard
from schemagen.checkpoint.statistics_log import StepStatistics
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import DamageError, StateError, StorageError, UsageError, log
from schemagen.fields import MAX_BYTES
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.layouts import AUX_KEY, Layout, array_name
from schemagen.plan.paths import Path
from schemagen.state.flat import Value
from schemagen.storage import claims, names, retries
from schemagen.storage.claims import Claim
from schemagen.storage.commits import Staging
from schemagen.storage.files import StoragePath
from schemagen.storage.run import Run


@dataclass(frozen=True)
class StepLayout:
    """The arrangement of one checkpoint on disk: its items, arrays and other files.

    A leaf is identified by its *number*, which is its index in the inventory.
    """

    step: int
    inventory: Inventory
    # The item at the root of the tree. Other items lie under their names, as all do if it is "".
    main: str
    items: Mapping[str, Any]  # Each item's tree, with a leaf's number in place of each array.
    arrays: Mapping[int, writer.ZarrArray]
    # The files and handlers of the items that are not trees, such as a data iterator's.
    files: Mapping[str, bytes] = field(default_factory=dict)
    handlers: Mapping[str, str] = field(default_factory=dict)

    def locate(self, number: int) -> tuple[str, Path]:
        """Returns the item that holds a leaf's array, and the array's path in that item."""
        disk = self.inventory.leaves[number].disk
        assert disk is not None
        if disk[0] != self.main and disk[0] in self.items:
            return disk[0], disk[1:]
        return self.main, disk


def step_layout_of(
    pending: PendingSave, values: Sequence[Value], layout: Layout, *, has_iterators: bool
) -> StepLayout:
    """Arranges the leaves and extras of a pending save into the items of `layout`."""
    survey = pending.survey
    arrays = {}
    for number, leaf in enumerate(survey.inventory.leaves):
        if leaf.disk is not None:
            arrays[number] = _array(leaf, values[number], layout)
    items = _items(survey.skeleton, layout)
    if pending.stores_frozen:
        leaves = survey.inventory.leaves
        items[FROZEN_ITEM] = {
            str(number): number for number in arrays if not leaves[number].disk_in_tree
        }
    step_layout = StepLayout(pending.step, survey.inventory, layout.item, items, arrays)
    files: dict[str, bytes] = {}
    for name, extra in pending.extras.items():
        files |= {f"{name}/{file}": data for file, data in extra.files.items()}
    if not has_iterators:
        return replace(step_layout, files=files)
    grain = pending.iterators
    return replace(step_layout, files=files | grain.files, handlers=grain.handlers)


def _items(tree: Any, layout: Layout) -> dict[str, Any]:
    if not layout.item:  # There is no main item, so each top-level key is an item of its own.
        return dict(tree)
    if not (layout.aux_item and AUX_KEY in tree and len(tree) > 1):
        return {layout.item: tree}
    rest = {key: node for key, node in tree.items() if key != AUX_KEY}
    return {AUX_KEY: tree[AUX_KEY], layout.item: rest}


def _array(leaf: Leaf, value: Value, layout: Layout) -> writer.ZarrArray:
    shape, sharding, impl = leaf.shape, None, None
    if isinstance(value, jax.Array):
        sharding = placement.replicated(None) if placement.is_host_local(value) else value.sharding
        if encodings.is_key(value):
            shape += encodings.key_words(value.dtype)
            impl = str(jax.random.key_impl(value)) if layout.typed_keys else None
    array = writer.ZarrArray(shape, encodings.disk_dtype(leaf, layout), sharding, impl)
    writer.require_writable(array, leaf.path)
    return array


_VISIBLE_SECONDS = 5.0  # How long a network disk may take to show one host another's file.


class Destination(NamedTuple):
    """The run that a checkpoint is written to, and how it is written there."""

    run: Run
    layout: Layout
    compress: bool = False
    shared: bool = True  # Whether all hosts write it together. Otherwise this host does, alone.
    is_local: bool = False  # Whether it lies on this host's own disk, and takes only its shards.
    files: Mapping[str, object] | None = None  # More JSON files for the checkpoint.


class CommitHooks(Protocol):
    """The callbacks through which a run takes part in a save. A hook raises to refuse it."""

    is_final: bool  # Whether the save answers a preemption.

    def before_claim(self, nbytes: int) -> bool:
        """Makes room for that many bytes, and returns whether the run has no checkpoint yet."""

    def after_claim(self, folder: StoragePath) -> None:
        """Prepares the claimed folder, before any value is written to it."""

    def before_commit(self) -> None:
        """Runs when all files are written, as the last chance to refuse the checkpoint."""

    def after_commit(self, manifest: Manifest) -> None:
        """Runs once the checkpoint is committed, on the host that committed it."""


class StagedCheckpoint:
    """A checkpoint between its claim and its commit.

    Each host writes its own shards. The leading host claims, commits and abandons: host 0, or this
    host if the destination is not shared.
    """

    def __init__(
        self, step_layout: StepLayout, destination: Destination, hooks: CommitHooks
    ) -> None:
        self._hooks = hooks
        self.destination = destination
        self.staging: Staging | None = None
        self.committed: StepInfo | None = None  # Set only on the host that commits.
        self.batches: dict[int, int] = {}  # The known number of written batches, by host.
        self._step_layout = step_layout
        self._start = time.perf_counter()
        self._is_led_here = not destination.shared or jax.process_index() == 0
        self._sees_claim = self._is_led_here
        self._samples: dict[str, Slice] = {}  # A small piece of each item, to read back.

    def claim(self) -> None:
        """Claims the checkpoint's folder against other writers, if this host leads."""
        if not self._is_led_here:
            return
        run, step = self.destination.run, self._step_layout.step
        is_first = self._hooks.before_claim(self._step_layout.inventory.saved_bytes)
        claim = Claim(is_first=is_first, is_final=self._hooks.is_final)
        self.staging = run.commits.claim(run.place / run.name_of(step), claim)
        self._hooks.after_claim(self.staging.folder)

    def require_shared(self) -> None:
        """Waits until this host sees host 0's claim, and raises StorageError if it never does.

        Call it before writing, since whatever a host wrote to a disk of its own would be lost.
        """
        assert self.staging is not None
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not self._sees_claim:
            if time.monotonic() > deadline:
                raise StorageError(
                    f"Host {jax.process_index()} cannot see {self.staging.folder}, which host 0 "
                    "has made, so they do not share the run's folder. Put it on a network disk or "
                    "in a bucket. `local_directory` is for each host's own disk."
                )
            self._sees_claim = self.staging.is_claimed()
            if not self._sees_claim:
                time.sleep(0.1)

    def chunk_shape(self, number: int) -> Shape:
        """Returns the shape of the chunks in which a leaf is written."""
        return writer.chunk_shape(self._step_layout.arrays[number])

    def takes(self, shard: Shard) -> bool:
        """Returns whether this host writes the shard."""
        return shard.is_own or not self.destination.shared

    @contextlib.contextmanager
    def writing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Writes the shards while the block runs. Several blocks may be open at once."""
        assert self.staging is not None
        self.require_shared()
        host = jax.process_index()
        batch = self.batches.get(host, 0)
        self.batches[host] = batch + 1
        with contextlib.ExitStack() as writes:  # Each is awaited, even if another fails.
            for item, pieces in self._pieces(shards).items():
                part = self.staging.folder / item / self.staging.part(host, batch)
                writes.callback(writer.write_part(part, pieces, self.destination.compress))
                if pieces:
                    self._samples[item] = _sample(pieces)
            yield

    def _pieces(self, shards: Sequence[Shard]) -> dict[str, list[writer.Piece]]:
        """Returns the pieces that this host writes, by item."""
        pieces: dict[str, list[writer.Piece]] = {item: [] for item in self._step_layout.items}
        for shard in filter(self.takes, shards):
            array = self._step_layout.arrays[shard.number]
            item, disk = self._step_layout.locate(shard.number)
            data = shard.data.view(array.dtype)
            pieces[item].append(writer.Piece(array_name(disk), array, shard.region, data))
        return pieces

    def write_files(self) -> None:
        """Writes this host's files of the items that are not trees."""
        assert self.staging is not None
        if self._step_layout.files:
            self.require_shared()
            self.staging.folder.write(self._step_layout.files)

    def commit(self, manifest: Manifest | None, statistics: StepStatistics | None = None) -> None:
        """Writes the index and the manifest and commits the checkpoint, if this host leads."""
        if not self._is_led_here:
            return
        assert self.staging is not None and manifest is not None
        staging, step = self.staging, self._step_layout.step
        run = self.destination.run
        now = time.time_ns()
        self._complete(staging, manifest, now)
        self._hooks.before_commit()
        run.commits.commit(staging)
        claims.release(staging.token)
        self.staging = None
        self.committed = StepInfo.of(step, staging.step, now / 1e9, manifest)
        log("Saved", step, staging.step, manifest.inventory.saved_bytes, self._start)
        if statistics is not None and not self.destination.is_local:
            statistics_log.write(staging.step, statistics)
        self._hooks.after_commit(manifest)

    def _complete(self, staging: Staging, manifest: Manifest, now: int) -> None:
        """Writes all that the checkpoint still lacks, and checks it as a reader would."""
        destination = self.destination
        side = side_files(manifest)
        metadata = self._metadata(manifest, side, now)
        files = dict(side.files)
        for name, document in (destination.files or {}).items():
            files[name] = json.dumps(document).encode()
        parts = []
        for host, batches in self.batches.items():
            parts += [staging.part(host, batch) for batch in range(batches)]
        staging.confirm()
        for name, tree in self._step_layout.items.items():
            item, sample = staging.folder / name, self._samples.get(name)
            arrays, own_files = writer.describe_item(tree, self._step_layout.arrays)
            writer.write_index(item, parts, arrays, destination.compress)
            writer.require_readable(item, arrays, sample, is_local=destination.is_local)
            files |= {f"{name}/{file}": data for file, data in (own_files | names.MARKER).items()}
        staging.folder.write(files | {names.STEP_METADATA: metadata})

    def _metadata(self, manifest: Manifest, side: SideFiles, now: int) -> bytes:
        document = encode_manifest(manifest)
        try:
            decode_manifest(document, "Its manifest")
        except DamageError as error:
            message = f"Step {self._step_layout.step} could not be restored, so it was not saved."
            raise StateError(f"{message} {error}") from None
        handlers = dict.fromkeys(self._step_layout.items, TREE_HANDLER)
        handlers.update(self._step_layout.handlers)
        written = {*handlers, *(file.partition("/")[0] for file in self._step_layout.files)}
        for name, item_handler in manifest.history.item_handlers.items():
            if name in written and item_handler.handler:  # Keep the handler that old code expects.
                handlers[name] = item_handler.handler
        handlers.update(side.handlers)
        metadata = {
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
            "custom_metadata": {names.OUR_KEY: document, **side.custom},
            "item_handlers": handlers,
        }
        data = json.dumps(metadata).encode()
        if len(data) > MAX_BYTES:
            raise UsageError(f"The manifest is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return data

    def abandon(self, cause: BaseException) -> None:
        """Gives up the claim and what was written under it, after a save has failed."""
        if self.staging is None or not self._is_led_here:
            return
        run = self.destination.run
        with retries.best_effort():
            run.commits.abandon(self.staging)
            if isinstance(cause, StorageError) and not self.staging.is_in_place:
                # Another writer may have won, and removed our folder. If so, report that instead.
                run.require_new(self._step_layout.step, run.entries())


def _sample(pieces: Sequence[writer.Piece]) -> Slice:
    """Returns the location of one element of the smallest piece, to read back."""
    name, array, region, _ = min(pieces, key=lambda piece: piece.data.nbytes)
    corner = tuple((start, start + 1) for start, _ in region)
    return name, array.shape[: len(region)], corner
