"""Writes an Orbax item with TensorStore: each host writes its parts, then one writes the index.

A *part* is an OCDBT database with one batch of one host's arrays. The *index* joins the parts.

Orbax's own handlers are not used, because they open one Zarr array after another, and wait for
hosts that may have failed.
"""

import base64
import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts
from jax.sharding import Sharding

from schemagen.arrays.regions import Array, Region, local_regions, to_index
from schemagen.checkpoint.orbax_files import TreeNode, describe_nodes, describe_sharding, nodes_of
from schemagen.checkpoint.readers.orbax import Slice, ZarrArrays
from schemagen.checkpoint.readers.orbax_metadata import Format
from schemagen.errors import DamageError, StateError, StorageError, listing
from schemagen.fields import Json
from schemagen.plan.dtypes import Shape
from schemagen.plan.layouts import array_name
from schemagen.plan.paths import Path, format_path
from schemagen.state.containers import to_path
from schemagen.storage import names
from schemagen.storage.files import StoragePath
from schemagen.threads import THREADS, batches, map_ahead, sharing_the_gil

_CHUNK_BYTES = 32 * 2**20  # Chunks bound the memory that reading part of an array takes.
_MAX_CHUNK_BYTES = 2**31
# A part's files are written side by side, but its last one only after the others. Small files
# shorten that wait, and large ones need fewer requests.
_FILES_AT_ONCE = 32
_MIN_FILE_BYTES, _FILE_BYTES = 16 * 2**20, 64 * 2**20
# A sharded axis must be cut into equal parts. If 3 would be small enough, but 3 does not divide the
# axis, then up to 3 * 2048 parts are tried.
_MAX_CUTS_FACTOR = 2048
# Each axis is cut into this many parts, so that a mesh may split any of them and read no more than
# its share. Smaller chunks or shorter rows than these would cost a save more than they gain.
_CUTS_OF_AN_AXIS = 8
_MIN_CHUNK_BYTES = 2**19
_MIN_ROW_BYTES = 512


class ZarrArray(NamedTuple):
    """The form in which an array is written: its shape, dtype, sharding and chunks."""

    shape: Shape
    dtype: np.dtype[Any]
    sharding: Sharding | None  # None for a host value.
    key_impl: str | None  # For a key that Orbax is to restore typed.
    chunks: Shape | None = None  # None to choose the chunk shape from the shards.

    @property
    def shard(self) -> Shape:
        """The shape of one shard."""
        return self.sharding.shard_shape(self.shape) if self.sharding else self.shape


class Piece(NamedTuple):
    """One region of a named array, with the data to write there."""

    name: str
    form: ZarrArray
    region: Region
    data: Array


def require_writable(form: ZarrArray, path: Path) -> None:
    """Raises StateError if an array's shards cannot be cut into small enough chunks."""
    if math.prod(chunk_shape(form)) * form.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise StateError(
            f"{format_path(path)} has shards of shape {form.shard}, which cannot be cut into equal "
            "chunks of up to 2 GiB. Pad its sharded axes to sizes with small factors."
        )


@functools.lru_cache(4096)
def chunk_shape(form: ZarrArray) -> Shape:
    """Returns the shape of an array's Zarr chunks.

    No chunk may span two shards, so only an unsharded axis may be cut unevenly. A float32 array of
    (8192, 28672) has chunks of (1024, 3584), whether it is whole or sharded in eight.
    """
    if form.chunks is not None:
        return form.chunks
    chunks = _cut_for_other_meshes(form)
    for axis, size in enumerate(chunks):
        needed = math.ceil(math.prod(chunks) * form.dtype.itemsize / _CHUNK_BYTES)
        is_sharded = form.shard[axis] != form.shape[axis]
        if is_sharded and size >= needed:  # If it cannot be cut evenly, a later axis is cut.
            cuts = _even_cuts(size, needed, _MAX_CUTS_FACTOR * needed) or 1
        else:  # Even cuts still suit a later mesh better, if they are not many more.
            cuts = _even_cuts(size, needed, 2 * needed) or needed
        chunks[axis] = math.ceil(size / cuts)
    return tuple(chunks)


def _cut_for_other_meshes(form: ZarrArray) -> list[int]:
    """Halves each axis of a shard, the longest first, for as long as that is worth it."""
    chunks = list(form.shard)
    for axis in sorted(range(len(chunks)), key=lambda axis: -form.shape[axis]):
        while chunks[axis] % 2 == 0 and chunks[axis] * _CUTS_OF_AN_AXIS > form.shape[axis]:
            halved_bytes = math.prod(chunks) * form.dtype.itemsize // 2
            halved_row_bytes = math.prod(chunks[axis:]) * form.dtype.itemsize // 2
            if halved_bytes < _MIN_CHUNK_BYTES or halved_row_bytes < _MIN_ROW_BYTES:
                break
            chunks[axis] //= 2
    return chunks


def _even_cuts(size: int, at_least: int, at_most: int) -> int | None:
    """Returns into how many equal parts to cut an axis, or None if no such number divides it."""
    for cuts in range(at_least, min(size, at_most) + 1):
        if size % cuts == 0:
            return cuts
    return None


class _Zarr(NamedTuple):
    """The `.zarray` metadata of an array, and the TensorStore spec that opens it."""

    metadata: str
    spec: ts.Spec


@functools.lru_cache(4096)
def _zarr(form: ZarrArray, compress: bool) -> _Zarr:
    dtype = form.dtype.str if form.dtype.isbuiltin == 1 else form.dtype.name
    compressor = {"id": "zstd", "level": 1} if compress else None
    metadata = {
        "shape": form.shape,
        "chunks": chunk_shape(form),
        "dtype": dtype,
        "compressor": compressor,
        "fill_value": None,
        "filters": None,
        "order": "C",
        "dimension_separator": ".",
        "zarr_format": 2,
    }
    spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
    return _Zarr(json.dumps(metadata), ts.Spec(spec))


def _open(root: StoragePath, context: ts.Context, file_bytes: int = _FILE_BYTES) -> ts.KvStore:
    spec = root.database() | {"target_data_file_size": file_bytes}
    return ts.KvStore.open(spec, context=context).result()


def write_part(part: StoragePath, pieces: Sequence[Piece], compress: bool) -> Callable[[], None]:
    """Starts to write the pieces, and returns a function that waits until they are written.

    The pieces must not change until that function has returned.
    """
    nbytes = sum(piece.data.nbytes for piece in pieces)
    file_bytes = min(max(nbytes // _FILES_AT_ONCE, _MIN_FILE_BYTES), _FILE_BYTES)

    def start() -> ts.Future[None]:
        context = ts.Context({"file_io_concurrency": {"limit": _FILES_AT_ONCE}})
        transaction = ts.Transaction(atomic=True)  # Else it is committed in several rounds.
        store = _open(part, context, file_bytes)

        @functools.lru_cache(1)  # The pieces of an array follow one another.
        def open_array(name: str, form: ZarrArray) -> ts.TensorStore:
            spec, place = _zarr(form, compress).spec, store / f"{name}/"
            array = ts.open(spec, kvstore=place, open=True, assume_metadata=True, context=context)
            return array.result().with_transaction(transaction)

        copies = []
        for name, form, region, data in sharing_the_gil(pieces):
            target = open_array(name, form)
            if data.shape != form.shape:
                target = target[to_index(region)]
            copies.append(target.write(data, can_reference_source_data_indefinitely=True).copy)
        for copy in sharing_the_gil(copies):
            copy.result()
        return transaction.commit_async()

    started: ts.Future[None] | None = part.with_retries("write to", start)

    def finish() -> None:
        nonlocal started
        commit, started = started, None
        if commit is None:  # This is a retry, which writes everything again.
            part.remove()
            commit = start()
        commit.result()

    return lambda: part.with_retries("write to", finish)


def require_readable(
    item: StoragePath, forms: Mapping[str, ZarrArray], sample: Slice | None, *, is_local: bool
) -> None:
    """Raises StorageError unless a restore could open an item that is about to be committed.

    It reads one chunk at most. If `is_local`, the item needs only this host's shards.
    """
    arrays = ZarrArrays(item, Format(ocdbt=True, zarr3=False, stores_zeros=True))
    try:
        stored = arrays.keys()
        if sample is not None:
            arrays.read([sample])
    except DamageError as error:
        raise StorageError(f"What was written to {item} cannot be read back. {error}") from error
    incomplete = []
    for name, form in forms.items():
        if not all(f"{name}/{key}" in stored for key in _keys(form, is_local)):
            incomplete.append(name)
    if incomplete:
        raise StorageError(
            f"{item} lacks chunks that were written to it. On several hosts, all must share the "
            f"run's folder. These arrays are incomplete:{listing(incomplete, 8)}",
            incomplete,
        )


@functools.lru_cache(4096)
def _keys(form: ZarrArray, is_local: bool) -> list[str]:
    """Returns the storage keys that Zarr needs for one array."""
    keys = [".zarray"]
    for region in local_regions(form.shape, form.sharding if is_local else None):
        axes = []
        for (start, stop), chunk in zip(region, chunk_shape(form), strict=True):
            axes.append([str(index) for index in range(start // chunk, math.ceil(stop / chunk))])
        keys += [".".join(index) or "0" for index in itertools.product(*axes)]
    return keys


class ItemDescription(NamedTuple):
    """What an item holds, apart from the values."""

    arrays: Mapping[str, ZarrArray]  # By name.
    files: dict[str, bytes]  # Orbax's metadata.


def describe_item(tree: Any, forms: Mapping[int, ZarrArray]) -> ItemDescription:
    """Describes the item with this tree, which has a key of `forms` in place of each array."""
    return _describe_item(nodes_of(tree), tuple(forms.items()))


@functools.lru_cache(8)  # The saves of a run have the same items.
def _describe_item(
    nodes: tuple[TreeNode, ...], numbered: tuple[tuple[int, ZarrArray], ...]
) -> ItemDescription:
    forms: dict[Any, ZarrArray] = dict(numbered)
    arrays = {array_name(to_path(x.keys)): forms[x.leaf] for x in nodes if x.leaf is not None}
    shardings = {}
    array_notes = []
    for name, form in arrays.items():
        if form.sharding:
            encoded_name = base64.urlsafe_b64encode(name.encode()).decode()
            shardings[encoded_name] = describe_sharding(form.sharding)
            array_notes.append(_describe_array(name, form))
    metadata = {
        "tree_metadata": describe_nodes(nodes, lambda number: _describe_leaf(forms[number])),
        "use_ocdbt": True,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": {names.OUR_KEY: 1},
    }
    documents = {
        names.TREE_METADATA: metadata,
        "_sharding": shardings,
        "array_metadatas/process_0": {"array_metadatas": array_notes},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return ItemDescription(arrays, files)


def write_index(
    item: StoragePath, parts: Sequence[str], arrays: Mapping[str, ZarrArray], compress: bool
) -> None:
    """Merges the hosts' parts into the item's index."""
    item.with_retries("write to", lambda: _merge(item, parts, arrays, compress))


def _merge(
    item: StoragePath, parts: Sequence[str], arrays: Mapping[str, ZarrArray], compress: bool
) -> None:
    context = ts.Context()
    transaction = ts.Transaction(atomic=True)
    root = _open(item, context).with_transaction(transaction)
    copies = [_open(item / part, context).experimental_copy_range_to(root) for part in parts]
    for copy in copies:
        copy.result()
    for name, form in sharing_the_gil(arrays.items()):
        root.write(f"{name}/.zarray", _zarr(form, compress).metadata)
    transaction.commit_sync()


def unlist(item: StoragePath, arrays: Set[str]) -> None:
    """Takes the named arrays out of an item's index. Their chunks stay in the parts."""

    def delete() -> None:
        transaction = ts.Transaction(atomic=True)
        root = _open(item, ts.Context())
        for key in _keys_in(root):
            if _array_of(key) in arrays:
                root.with_transaction(transaction).write(key, None)
        transaction.commit_sync()

    item.with_retries("write to", delete)


def vacate(item: StoragePath, part: str, dropped: Set[str], confirm: Callable[[], None]) -> bool:
    """Returns whether a part holds any `dropped` array, after moving its other arrays out of it.

    They go to a new part, where the index then finds them. `confirm` may raise to stop that.
    """

    def move() -> bool:
        context = ts.Context()
        old, new = _open(item / part, context), _open(item / f"{part}_thinned", context)
        keys = _keys_in(old)
        kept = {key for key in keys if _array_of(key) not in dropped}
        if not kept or kept == keys:
            return kept != keys
        missing = sorted(kept - _keys_in(new))  # An earlier attempt may have copied some.
        chunks = map_ahead(lambda key: (key, old.read(key).result().value), missing, THREADS)
        for batch in batches(chunks, lambda chunk: len(chunk[1]), _FILE_BYTES):
            transaction = ts.Transaction(atomic=True)
            for key, value in batch:
                new.with_transaction(transaction).write(key, value)
            confirm()
            transaction.commit_sync()
        (item / f"{part}_thinned").sync(deep=True)
        item.sync()
        confirm()
        transaction = ts.Transaction(atomic=True)
        new.experimental_copy_range_to(_open(item, context).with_transaction(transaction)).result()
        transaction.commit_sync()
        return True

    return item.with_retries("write to", move)


def _keys_in(store: ts.KvStore) -> set[str]:
    return {key.decode() for key in store.list().result()}


def _array_of(key: str) -> str:
    return key.rpartition("/")[0]


def _describe_leaf(form: ZarrArray) -> Json:
    if form.sharding is None:
        return {"value_type": "np.ndarray"}
    return {"value_type": "jax.Array", "write_shape": form.shard}


def _describe_array(name: str, form: ZarrArray) -> Json:
    shapes = {"write_shape": form.shard, "chunk_shape": chunk_shape(form)}
    key = form.key_impl and {"random_key_impl": form.key_impl}
    return {"array_metadata": {"param_name": name, **shapes, "ext_metadata": key}}
