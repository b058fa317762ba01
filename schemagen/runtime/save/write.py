"""One save on its way: claim the step, take the values, write them, and commit."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from schemagen.core.documents import MAX_BYTES, Json
from schemagen.core.errors import StepError, StorageError
from schemagen.core.inventory import Leaf
from schemagen.core.layouts import Layout
from schemagen.core.layouts.base import AUX_KEY, array_name
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums, encodings, placement
from schemagen.runtime.save.saver import Pending, Share
from schemagen.runtime.save.snapshot import Shard, fetch
from schemagen.runtime.state import extras
from schemagen.runtime.store import cleaning, storage, writer
from schemagen.runtime.store.run import Run


class Destination(NamedTuple):
    run: Run
    layout: Layout
    compress: bool
    keep: int | None = None
    shared: bool = True  # Whether all hosts write it together. Otherwise it is this host's own.
    files: Mapping[str, object] | None = None  # More JSON files for the step.

    @classmethod
    def of(cls, run: Run, layout: Layout, compress: bool | None, keep: int | None) -> "Destination":
        # Zstd saves about a tenth of the bytes and doubles the time, unless a network is the limit.
        return cls(run, layout, storage.is_remote(run.path) if compress is None else compress, keep)

    @property
    def is_led_here(self) -> bool:
        return not self.shared or jax.process_index() == 0


class Save:
    """Once it is made, the state may change. `finish` does the rest, on any thread."""

    def __init__(self, pending: Pending, places: Sequence[Destination], *, detach: bool) -> None:
        self._pending = pending
        self._drafts = [_Draft(pending, place) for place in places]
        with self._discarding_on_error():
            names = hosts.main.agree(lambda: [d.claim() for d in self._drafts], lambda x: x[0])
            for draft in (draft for draft in self._drafts if draft.place.shared):
                draft.folder = draft.place.run.path / names[0]
            self._shards = hosts.main.each(lambda: self._take(detach))

    def _take(self, detach: bool) -> list[Shard]:
        for draft in self._drafts:
            draft.write_iterators()
        values, self._pending.values = self._pending.values, []
        shards = [
            Shard(number, region, data)
            for number, leaf in enumerate(self._pending.survey.inventory.leaves)
            for region, data in (
                placement.local_shards(values[number]).items() if leaf.disk else ()
            )
        ]
        return fetch(shards, detach=detach)

    def finish(self, channel: hosts.Channel) -> None:
        with self._discarding_on_error():
            manifest = channel.agree(self._write, self._pending.seal)
            channel.each(lambda: self._commit(manifest))

    def _commit(self, manifest: Json) -> None:
        for draft in self._drafts:
            draft.commit(manifest)

    def _write(self) -> Share:
        leaves, sums = self._pending.survey.inventory.leaves, dict(self._pending.frozen)
        with contextlib.ExitStack() as writes:
            for draft in self._drafts:
                writes.enter_context(draft.writing(self._shards))
            for number, region, piece in self._shards:  # While the arrays are on their way.
                share = checksums.partial_sum(piece, region, leaves[number].shape)
                sums.setdefault(number, {})[region] = share
        return Share(sums, self._pending.extras)

    @contextlib.contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for draft in self._drafts:
                draft.discard(error)
            raise


class _Draft:
    """The step in one destination, until it is committed."""

    def __init__(self, pending: Pending, place: Destination) -> None:
        self.place, self.folder, self._claimed = place, place.run.path, False
        self._pending, self._final = pending, place.run.path / str(pending.step)
        self._what = f"save step {pending.step} to {place.run.path}"
        self._handlers: Json = {}
        pairs = enumerate(zip(pending.survey.inventory.leaves, pending.values, strict=True))
        self._forms = {n: _form(x, value, place.layout) for n, (x, value) in pairs if x.disk}
        tree = pending.survey.skeleton
        self._items = {place.layout.item: tree}
        if place.layout.aux_item and AUX_KEY in tree and len(tree) > 1:
            rest = {key: node for key, node in tree.items() if key != AUX_KEY}
            self._items = {AUX_KEY: tree[AUX_KEY], place.layout.item: rest}

    def claim(self) -> str:
        if not self.place.is_led_here:
            return ""
        run = self.place.run
        with storage.writing(self._what):
            run.require_run()
            run.require_new(self._pending.step)
            run.path.mkdir(parents=True, exist_ok=True)
            if self._final.exists() and any(self._final.iterdir()):
                raise StepError(
                    f"{self._final} is unfinished: another job is writing it, or one was killed "
                    "doing so. `restore_or_init` sets such a step aside."
                )
            self.folder, self._claimed = run.commits.claim(self._final), True
        return str(self.folder.name)

    def write_iterators(self) -> None:
        with storage.writing(self._what):
            if self.place.shared:
                self._handlers |= extras.write_grain_items(self._pending.iterators, self.folder)

    @contextlib.contextmanager
    def writing(self, shards: Sequence[Shard]) -> Iterator[None]:
        leaves = self._pending.survey.inventory.leaves
        pieces: dict[str, list[Any]] = {item: [] for item in self._items}
        for number, region, piece in shards:
            form, disk = self._forms[number], leaves[number].disk or ()
            if not self.place.shared or _owner(form, region, number) == jax.process_index():
                apart = len(pieces) > 1 and disk[0] == AUX_KEY
                row = (array_name(disk[apart:]), form, region, piece.view(form.dtype))
                pieces[AUX_KEY if apart else self.place.layout.item].append(row)
        part = f"ocdbt.process_{jax.process_index()}"
        with storage.writing(self._what), contextlib.ExitStack() as writes:
            for item, rows in pieces.items():  # Each is awaited, even if another fails.
                started = writer.write_part(self.folder / item / part, rows, self.place.compress)
                writes.callback(started.result)
            yield

    def commit(self, manifest: Json) -> None:
        if not self.place.is_led_here:
            return
        run, now = self.place.run, time.time_ns()
        writers = range(jax.process_count()) if self.place.shared else [jax.process_index()]
        parts = [f"ocdbt.process_{host}" for host in writers]
        metadata = {
            "item_handlers": self._handlers | dict.fromkeys(self._items, writer.HANDLER),
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": now,
            "commit_timestamp_nsecs": now,
            "custom_metadata": {storage.OUR_KEY: manifest},
        }
        with storage.writing(self._what):
            if len(text := json.dumps(metadata)) > MAX_BYTES:
                raise ValueError(f"the manifest is larger than the limit of {MAX_BYTES >> 20} MiB")
            for item, tree in self._items.items():
                writer.write_index(
                    self.folder / item, parts, tree, self._forms, self.place.compress
                )
            for name, document in (self.place.files or {}).items():
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.folder / name).write_text(json.dumps(document))
            run.require_new(self._pending.step)
            (self.folder / storage.STEP_METADATA).write_text(text)
            run.commits.commit(self.folder, self._final)
        self._claimed = False
        cleaning.tidy(run, self._pending.step, self.place.keep)

    def discard(self, cause: Exception) -> None:
        if self._claimed:
            cleaning.discard(self.folder)
            if isinstance(cause, StorageError):  # Another writer may have won, which says more.
                self.place.run.require_new(self._pending.step)


def _form(leaf: Leaf, value: Any, layout: Layout) -> writer.Form:
    shape, sharding, impl = leaf.shape, None, None
    if isinstance(value, jax.Array):
        sharding = placement.replicated(None) if placement.is_host_local(value) else value.sharding
    if encodings.is_key(value):
        shape += encodings.key_words(value.dtype)
        impl = str(jax.random.key_impl(value)) if layout.typed_keys else None
    return writer.Form(shape, encodings.disk_dtype(leaf, layout), sharding, impl)


def _owner(form: writer.Form, region: Any, number: int) -> int:
    """The hosts that hold a region take turns to write it."""
    holders = placement.holders(form.sharding, form.shape, len(region))[region]
    return holders[number % len(holders)]
