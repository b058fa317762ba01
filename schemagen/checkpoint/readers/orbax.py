"""Reads the Zarr arrays of an Orbax checkpoint, in batches and by region.

Orbax's own restore casts, fills and skips in silence, and reads no part of an array.
"""

import functools
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorstore as ts

from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.checkpoint.readers.base import Reader, ReadRequest
from schemagen.checkpoint.readers.orbax_metadata import Format, OrbaxCheckpoint
from schemagen.checkpoint.readers.trees import read_msgpack
from schemagen.errors import DamageError, summarize
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import array_name
from schemagen.plan.paths import format_path
from schemagen.storage import names, retries
from schemagen.storage.files import StoragePath

T = TypeVar("T")
Slice = tuple[str, Shape, Region]  # The name and the shape of an array, and a region of it.

_SMALL_BYTES = 1 << 16
# Neighbouring chunks of one file are fetched in one request. Orbax sets these options too.
_COALESCING = {
    "experimental_read_coalescing_threshold_bytes": 1,
    "experimental_read_coalescing_merged_bytes": 32 << 20,
    "experimental_read_coalescing_interval": "10ms",
}
_INDEX_CACHE = {"cache_pool#index": {"total_bytes_limit": 10**8}}


class _StartedRead(NamedTuple):
    """A read that has been started."""

    name: str
    future: Any
    buffer: Array | None = None  # Where the values go, unless the future returns them.

    def result(self) -> Array:
        try:
            piece: Array = self.future.result()
        except ValueError as error:
            error.add_note(self.name)
            raise
        return piece if self.buffer is None else self.buffer


class _Session:
    """An open TensorStore key-value store with its caches, which are discarded after an error."""

    def __init__(self, place: StoragePath, form: Format) -> None:
        spec = place.key_store()
        if form.ocdbt:
            spec = {"driver": "ocdbt", "base": spec, "cache_pool": "cache_pool#index"}
        if form.ocdbt and place.is_remote:
            spec |= _COALESCING
        self.began = time.time()  # Reads that were cached after this time count as fresh.
        self.context = ts.Context(_INDEX_CACHE)
        self.store = ts.KvStore.open(spec, context=self.context).result()


class ZarrArrays:
    """The Zarr arrays of one Orbax item, which many threads may read at once.

    `label` turns the stored name of an array into the name that error messages use.
    """

    def __init__(self, place: StoragePath, form: Format, label: Callable[[str], str] = str) -> None:
        self._place = place
        self._form = form
        self._label = label
        self._session: _Session | None = None

    def open(self, arrays: Sequence[str]) -> list[ts.TensorStore]:
        """Opens the named arrays, reading only their metadata."""
        return self._with_retries(lambda session: self._open(session, arrays, raw=False))

    def keys(self) -> set[str]:
        """Returns the keys of every chunk and of every array's metadata. No chunk is read."""
        listed = self._with_retries(lambda session: session.store.list().result())
        return {key.decode() for key in listed}

    def read(self, wants: Sequence[Slice]) -> list[Array]:
        """Reads the requested regions in one batch, and returns them in order."""

        def read(session: _Session) -> list[Array]:
            arrays = list(dict.fromkeys(name for name, _, _ in wants))
            opened = dict(zip(arrays, self._open(session, arrays, raw=True), strict=True))
            readings = []
            with ts.Batch() as batch:
                for name, shape, region in wants:
                    readings.append(self._start(opened[name], name, shape, region, batch))
            return [reading.result() for reading in readings]

        return self._with_retries(read)

    def _open(self, session: _Session, arrays: Sequence[str], raw: bool) -> list[ts.TensorStore]:
        key = "zarr.json" if self._form.zarr3 else ".zarray"
        with ts.Batch() as batch:
            read_key = functools.partial(session.store.read, staleness_bound=session.began)
            reads = [read_key(f"{name}/{key}", batch=batch) for name in arrays]
        opened = []
        for name, read in zip(arrays, reads, strict=True):
            try:
                result = read.result()
                if result.state != "value":
                    raise ValueError(f'NOT_FOUND: "{self._place / name / key}" is missing')
                spec = _spec(result.value, self._form, raw)
                store = session.store / f"{name}/"
                options: Any = {"open": True, "assume_metadata": True, "context": session.context}
                opened.append(ts.open(spec, kvstore=store, **options).result())
            except ValueError as error:
                error.add_note(name)
                raise
        return opened

    def _start(
        self, array: ts.TensorStore, name: str, shape: Shape, region: Region, batch: ts.Batch
    ) -> _StartedRead:
        if array.shape[: len(shape)] != shape:
            raise DamageError(
                f"{self._label(name)} is damaged: its shape is {array.shape}, not {shape}."
            )
        part = array if region == regions.whole(shape) else array[regions.to_index(region)]
        dtype = array.dtype.numpy_dtype
        if part.size * dtype.itemsize < _SMALL_BYTES:
            return _StartedRead(name, part.read(batch=batch))
        buffer = regions.empty(part.shape, dtype)
        future = ts.array(buffer, copy=False).write(part.translate_to[0])
        return _StartedRead(name, future, buffer)

    def _with_retries(self, request: Callable[[_Session], T]) -> T:
        """Calls `request` on the session, with retries.

        A failure counts as damage only if it happens twice and a listing of the files does not
        contradict it.
        """

        def attempt() -> T:
            try:
                session = self._session or _Session(self._place, self._form)
                self._session = session
                return request(session)
            except ValueError:
                self._session = None
                raise

        def twice() -> T:
            try:
                return attempt()
            except ValueError as error:
                if not retries.blames_the_bytes(error):
                    raise
            try:
                return attempt()
            except ValueError as error:
                if not retries.blames_the_bytes(error) or self._is_contradicted(error):
                    raise
                what = str(self._place)
                if hasattr(error, "__notes__"):  # The first note names the array.
                    what = self._label(error.__notes__[0])
                raise DamageError(f"{what} is damaged. {summarize(error)}") from error

        return self._place.with_retries("read", twice)

    def _is_contradicted(self, error: ValueError) -> bool:
        """Returns whether storage lists a file that the error says was not found.

        The read has then failed for another reason, and the checkpoint must not count as damaged.
        """
        text = str(error)
        if not text.startswith("NOT_FOUND"):
            return False
        files = self._place.walk()
        if self._form.ocdbt and names.INDEX in files:
            (self._place / names.INDEX).require(1)
        mentioned = re.findall(rf'{re.escape(self._place.name)}/([^\s"]+)', text)
        return any(name in files for name in mentioned)


@functools.lru_cache(4096)
def _spec(metadata: bytes, form: Format, raw: bool) -> ts.Spec:
    """Returns the TensorStore spec of an array from its Zarr metadata.

    If `raw`, bools are read as bytes, since TensorStore refuses any but 0 and 1.
    """
    try:
        document = json.loads(metadata)
        if raw and isinstance(document, dict) and document.get("dtype") == "|b1":
            document |= {"dtype": "|u1", "fill_value": int(document.get("fill_value") is True)}
        spec = {"driver": "zarr3" if form.zarr3 else "zarr", "metadata": document}
        settings = {"fill_missing_data_reads": not form.stores_zeros, "recheck_cached_data": False}
        return ts.Spec(spec | settings)
    except ValueError as error:
        raise ValueError(f"DATA_LOSS: its metadata is invalid: {error}") from None


class OrbaxReader(Reader):
    """A reader of the leaves of an Orbax checkpoint, from its Zarr arrays and msgpack files."""

    def __init__(self, step: StoragePath, checkpoint: OrbaxCheckpoint) -> None:
        # Object stores need many requests in flight; a disk gains nothing but memory use from it.
        self.threads = 32 if step.is_remote else min(2 * (os.cpu_count() or 1), 16)
        self._checkpoint = checkpoint
        self._arrays: dict[str, ZarrArrays] = {}
        self._aggregates: dict[str, Reader] = {}
        for name, item in checkpoint.items.items():
            self._arrays[name] = ZarrArrays(step / name, item.format, self._label)
            if item.aggregated:
                self._aggregates[name] = read_msgpack(step / name / names.AGGREGATE)

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]:
        pieces: dict[int, Array] = {}  # By their position in `wants`.
        by_item: dict[str, dict[int, Slice]] = defaultdict(dict)
        for position, (leaf, region) in enumerate(wants):
            item, path = self._checkpoint.locate(leaf)
            if path in self._checkpoint.items[item].aggregated:
                want = (leaf._replace(disk=path), region)
                pieces[position] = self._aggregates[item].read([want])[0]
            else:
                by_item[item][position] = (array_name(path), leaf.shape, region)
        for item, slices in by_item.items():
            arrays = self._arrays[item].read(list(slices.values()))
            pieces.update(zip(slices, arrays, strict=True))
        return [_decode(pieces[position], leaf) for position, (leaf, _) in enumerate(wants)]

    def chunk_shape(self, leaf: Leaf) -> tuple[int, ...]:
        item, path = self._checkpoint.locate(leaf)
        if path in self._checkpoint.items[item].aggregated:
            return leaf.shape
        (array,) = self._arrays[item].open([array_name(path)])
        if array.shape[: len(leaf.shape)] != leaf.shape:
            raise DamageError(f"{format_path(leaf.path)} is damaged: its shape is {array.shape}.")
        chunk = array.chunk_layout.read_chunk.shape or ()
        return tuple(part or size for part, size in zip(chunk, leaf.shape, strict=False))

    def _label(self, name: str) -> str:
        for leaf in self._checkpoint.manifest.inventory.leaves:
            _, path = self._checkpoint.locate(leaf)
            if leaf.disk and array_name(path) == name:
                return format_path(leaf.path)
        return name


def _decode(piece: Array, leaf: Leaf) -> Array:
    try:
        return encodings.decode(piece, leaf)
    except ValueError:
        problem = f"{format_path(leaf.path)} is damaged: its array is no {leaf.form}."
        raise DamageError(problem, [problem]) from None
