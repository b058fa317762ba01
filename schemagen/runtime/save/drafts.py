"""A step in one destination, from its claim to its commit."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax

from schemagen.core.documents import MAX_BYTES, Manifest, decode_manifest, encode_manifest
from schemagen.core.errors import DamageError, StateError, StorageError, UsageError, log
from schemagen.core.inventory import Leaf
from schemagen.core.layouts import Layout
from schemagen.core.layouts.base import AUX_KEY, array_name
from schemagen.runtime.arrays import encodings, placement
from schemagen.runtime.save.saver import Pending
from schemagen.runtime.save.snapshot import Shard
from schemagen.runtime.state.flat import Value
from schemagen.runtime.store import leftovers, names, retries, writer
from schemagen.runtime.store.backends.base import Entries
from schemagen.runtime.store.commits import Staging
from schemagen.runtime.store.readers import zarr
from schemagen.runtime.store.run import Run

_VISIBLE_SECONDS = 5.0  # How long a network disk may take to show one host another's file.


class Retention(Protocol):
    def make_room(self) -> None:
        """Runs before a save, and finishes the deletions that were cut short."""

    def tidy(self, step: int, manifest: Manifest, entries: Entries) -> None:
        """Runs after a commit, given the run's `entries` from just before it."""


class Destination(NamedTuple):
    run: Run
    layout: Layout
    compress: bool
    retention: Retention | None = None
    shared: bool = True  # Whether all hosts write it together. Otherwise it is this host's own.
    files: Mapping[str, object] | None = None  # More JSON files for the step.

    @classmethod
    def of(cls, run: Run, layout: Layout, compress: bool | None) -> "Destination":
        # Zstd saves about a tenth of the bytes, which only a slow network makes worth its time.
        return cls(run, layout, bool(compress))


class Draft:
    def __init__(self, pending: Pending, destination: Destination) -> None:
        self.destination, self._pending = destination, pending
        self._start = time.perf_counter()
        self.staging: Staging | None = None
        self._is_led_here = not destination.shared or jax.process_index() == 0
        layout, tree = destination.layout, pending.survey.skeleton
        pairs = enumerate(zip(pending.survey.inventory.leaves, pending.values, strict=True))
        self._forms = {n: _form(leaf, value, layout) for n, (leaf, value) in pairs if leaf.disk}
        self._items = {layout.item: tree}
        if layout.aux_item and AUX_KEY in tree and len(tree) > 1:
            rest = {key: node for key, node in tree.items() if key != AUX_KEY}
            self._items = {AUX_KEY: tree[AUX_KEY], layout.item: rest}
        self._samples: dict[str, zarr.Slice] = {}  # A small piece of each item, to read back.
        self._sees_claim = self._is_led_here

    def claim(self) -> Staging | None:
        if not self._is_led_here:
            return None
        run, step = self.destination.run, self._pending.step
        entries = run.entries()
        latest = run.require_new(step, entries)
        number = latest.number if latest else -1
        leftovers.clear_before_save(run, entries, number, is_local=not self.destination.shared)
        if self.destination.retention is not None:
            self.destination.retention.make_room()
        self.staging = run.commits.claim(run.place / str(step), is_first=latest is None)
        return self.staging

    def require_shared(self) -> None:
        """Before this host writes: what it wrote to a disk of its own would be lost."""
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

    def takes(self, shard: Shard) -> bool:
        """The hosts that hold a region take turns to write it."""
        if not self.destination.shared or jax.process_count() == 1:
            return True
        form = self._forms[shard.number]
        holders = placement.holders(form.sharding, form.shape, len(shard.region))[shard.region]
        return holders[shard.number % len(holders)] == jax.process_index()

    @contextlib.contextmanager
    def writing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """The shards are written while the block runs."""
        assert self.staging is not None
        self.require_shared()
        leaves, main = self._pending.survey.inventory.leaves, self.destination.layout.item
        pieces: dict[str, list[writer.Piece]] = {item: [] for item in self._items}
        for number, region, data in filter(self.takes, shards):
            form, disk = self._forms[number], leaves[number].disk or ()
            apart = len(pieces) > 1 and disk[0] == AUX_KEY
            piece = writer.Piece(array_name(disk[apart:]), form, region, data.view(form.dtype))
            pieces[AUX_KEY if apart else main].append(piece)
        with contextlib.ExitStack() as writes:  # Each is awaited, even if another fails.
            for item, rows in pieces.items():
                part = self.staging.folder / item / self.staging.part(jax.process_index())
                writes.callback(writer.write_part(part, rows, self.destination.compress))
                for name, form, region, _ in sorted(rows, key=lambda row: row.data.nbytes)[:1]:
                    corner = tuple((start, start + 1) for start, _ in region)
                    self._samples[item] = (name, form.shape[: len(region)], corner)
            yield

    def write_iterators(self) -> None:
        assert self.staging is not None
        if self.destination.shared and self._pending.iterators.files:
            self.require_shared()
            self.staging.folder.write(self._pending.iterators.files)

    def commit(self, manifest: Manifest | None) -> None:
        if not self._is_led_here:
            return
        assert self.staging is not None and manifest is not None
        staging, destination, step = self.staging, self.destination, self._pending.step
        run = destination.run
        writers = range(jax.process_count()) if destination.shared else [jax.process_index()]
        files = {name: json.dumps(x).encode() for name, x in (destination.files or {}).items()}
        files[names.STEP_METADATA] = self._metadata(manifest)
        staging.confirm()
        for item, tree in self._items.items():
            parts = [staging.part(host) for host in writers]
            writer.write_index(
                staging.folder / item, parts, tree, self._forms, destination.compress
            )
            sample = self._samples.get(item)
            writer.require_readable(
                staging.folder / item, tree, self._forms, sample, is_local=not destination.shared
            )
        staging.folder.write(files)
        entries = run.entries()
        previous = run.require_new(step, entries)
        run.commits.commit(staging)
        self.staging = None
        if previous is None:  # The run's own folder may be new too.
            with retries.at_once():
                run.place.parent.sync()
        log("Saved", step, staging.step, manifest.inventory.saved_bytes, self._start)
        if destination.retention is not None:
            destination.retention.tidy(step, manifest, entries)
        leftovers.clear_after_commit(run, entries, previous.number if previous else -1, step)

    def _metadata(self, manifest: Manifest) -> bytes:
        now, iterators = time.time_ns(), self._pending.iterators.handlers
        document = encode_manifest(manifest)
        try:
            decode_manifest(document, "Its manifest")
        except DamageError as error:
            message = f"Step {self._pending.step} could not be restored, so it was not saved."
            raise StateError(f"{message} {error}") from None
        metadata = {
            "item_handlers": dict.fromkeys(self._items, writer.HANDLER)
            | (iterators if self.destination.shared else {}),
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
            "custom_metadata": {names.OUR_KEY: document},
        }
        if len(data := json.dumps(metadata).encode()) > MAX_BYTES:
            raise UsageError(f"The manifest is larger than the limit of {MAX_BYTES >> 20} MiB.")
        return data

    def abandon(self, cause: BaseException) -> None:
        if self.staging is None or not self._is_led_here:
            return
        run = self.destination.run
        with retries.at_once():
            run.commits.abandon(self.staging)
            if isinstance(cause, StorageError) and not self.staging.is_in_place:
                # Another writer may have won, and removed our folder. That says more.
                run.require_new(self._pending.step, run.entries())


def _form(leaf: Leaf, value: Value, layout: Layout) -> writer.ZarrArray:
    shape, sharding, impl = leaf.shape, None, None
    if isinstance(value, jax.Array):
        sharding = placement.replicated(None) if placement.is_host_local(value) else value.sharding
        if encodings.is_key(value):
            shape += encodings.key_words(value.dtype)
            impl = str(jax.random.key_impl(value)) if layout.typed_keys else None
    form = writer.ZarrArray(shape, encodings.disk_dtype(leaf, layout), sharding, impl)
    writer.require_writable(form, leaf.path)
    return form
