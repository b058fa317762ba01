"""Writes an Orbax item with TensorStore: each host its own part, and then one host the index.

Orbax's handlers open one Zarr array after another, and wait for hosts that may have failed.
"""

import base64
import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore as ts
from jax.sharding import NamedSharding, Sharding

from schemagen.core.documents import MANIFEST_FORMAT, Json
from schemagen.core.dtypes import Shape
from schemagen.core.errors import DamageError, StateError, StorageError, listing
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.arrays.regions import Array, Region, local_regions, to_index
from schemagen.runtime.hosts.orbax import ocp
from schemagen.runtime.store import names
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.readers import zarr
from schemagen.runtime.store.readers.orbax_steps import Format

HANDLER = ocp.PyTreeCheckpointHandler.typestr()

_CHUNK_BYTES = 32 * 2**20  # Chunks bound the memory that reading part of an array takes.
_MAX_CHUNK_BYTES = 2**31
_FILE_BYTES = 64 * 2**20  # Files are written and synced side by side.
_EMPTY: dict[type, str] = {list: "List", tuple: "Tuple", dict: "Dict"}


class ZarrArray(NamedTuple):
    """How an array lies on disk."""

    shape: Shape
    dtype: np.dtype[Any]
    sharding: Sharding | None  # None for a host value.
    key_impl: str | None  # For a key that Orbax is to restore typed.

    @property
    def shard(self) -> Shape:
        return self.sharding.shard_shape(self.shape) if self.sharding else self.shape


class Piece(NamedTuple):
    name: str
    form: ZarrArray
    region: Region
    data: Array


def require_writable(form: ZarrArray, path: Path) -> None:
    if math.prod(_zarr(form, False)[0]["chunks"]) * form.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise StateError(
            f"{spell(path)} has shards of shape {form.shard}, which cannot be cut into equal "
            "chunks of up to 2 GiB. Pad its sharded axes to sizes with small factors."
        )


def _chunks(form: ZarrArray) -> Shape:
    """No chunk spans two shards, so only an axis that is whole may be cut unevenly."""
    chunks = list(form.shard)
    for axis, size in enumerate(form.shard):
        least = math.ceil(math.prod(chunks) * form.dtype.itemsize / _CHUNK_BYTES)
        even = (n for n in range(least, min(size, 2048 * least) + 1) if size % n == 0)
        uneven = size == form.shape[axis] or size < least
        chunks[axis] = math.ceil(size / (least if uneven else next(even, 1)))
    return tuple(chunks)


@functools.lru_cache(4096)
def _zarr(form: ZarrArray, compress: bool) -> tuple[Json, ts.Spec]:
    metadata = {
        "shape": form.shape,
        "chunks": _chunks(form),
        "dtype": form.dtype.str if form.dtype.isbuiltin == 1 else form.dtype.name,
        "compressor": {"id": "zstd", "level": 1} if compress else None,
        "fill_value": None,
        "filters": None,
        "order": "C",
        "dimension_separator": ".",
        "zarr_format": 2,
    }
    spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
    return metadata, ts.Spec(spec)


def _open(root: Place, context: ts.Context) -> ts.KvStore:
    spec = root.database() | {"target_data_file_size": _FILE_BYTES}
    return ts.KvStore.open(spec, context=context).result()


def write_part(part: Place, pieces: Sequence[Piece], compress: bool) -> Callable[[], None]:
    """Starts to write. The pieces must not change until the result has been called."""

    def start() -> ts.Future[None]:
        context, transaction = ts.Context(), ts.Transaction()
        store, copies = _open(part, context), []
        for name, form, region, data in pieces:
            spec, place = _zarr(form, compress)[1], store / f"{name}/"
            array = ts.open(spec, kvstore=place, open=True, assume_metadata=True, context=context)
            target = array.result().with_transaction(transaction)
            target = target if data.shape == form.shape else target[to_index(region)]
            copies.append(target.write(data, can_reference_source_data_indefinitely=True).copy)
        for copy in copies:
            copy.result()
        return transaction.commit_async()

    started = [part.ask("write to", start)]
    return lambda: part.ask("write to", lambda: (started.pop() if started else start()).result())


def require_readable(
    item: Place,
    tree: Any,
    forms: Mapping[int, ZarrArray],
    sample: zarr.Slice | None,
    *,
    is_local: bool,
) -> None:
    """Opens the item as a restore would, before it is committed. It reads one chunk at most.

    A local item needs only this host's shards.
    """
    arrays = zarr.Arrays(item, Format(ocdbt=True, zarr3=False, stores_zeros=True))
    try:
        stored = arrays.keys()
        if sample is not None:
            arrays.read([sample])
    except DamageError as error:
        raise StorageError(f"What was written to {item} cannot be read back. {error}") from error
    incomplete = []
    for name, form in _by_name(tree, forms).items():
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
    """The keys that Zarr needs for one array."""
    keys = [".zarray"]
    for region in local_regions(form.shape, form.sharding if is_local else None):
        axes = []
        for (start, stop), chunk in zip(region, _chunks(form), strict=True):
            axes.append([str(index) for index in range(start // chunk, math.ceil(stop / chunk))])
        keys += [".".join(index) or "0" for index in itertools.product(*axes)]
    return keys


def _by_name(tree: Any, forms: Mapping[int, ZarrArray]) -> dict[str, ZarrArray]:
    numbers = jax.tree.leaves_with_path(tree)
    return {".".join(to_path(keys)): forms[number] for keys, number in numbers}


def write_index(
    item: Place, parts: Sequence[str], tree: Any, forms: Mapping[int, ZarrArray], compress: bool
) -> None:
    """Merges the parts, and describes `tree`, which holds a key of `forms` for each array."""
    flat = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not _has_children(node))
    arrays = _by_name(tree, forms)

    def merge() -> None:
        context, transaction = ts.Context(), ts.Transaction(atomic=True)
        root = _open(item, context).with_transaction(transaction)
        for copy in [_open(item / x, context).experimental_copy_range_to(root) for x in parts]:
            copy.result()
        for name, form in arrays.items():
            root.write(f"{name}/.zarray", json.dumps(_zarr(form, compress)[0]))
        transaction.commit_sync()

    item.ask("write to", merge)
    on_device = {name: form for name, form in arrays.items() if form.sharding}
    files = {
        names.TREE_METADATA: {
            "tree_metadata": {str(to_path(k)): _describe(k, node, forms) for k, node in flat},
            "use_ocdbt": True,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": {names.OUR_KEY: MANIFEST_FORMAT},
        },
        "_sharding": {
            base64.urlsafe_b64encode(name.encode()).decode(): _spell_sharding(form.sharding)
            for name, form in on_device.items()
        },
        "array_metadatas/process_0": {
            "array_metadatas": [_describe_array(*pair) for pair in on_device.items()]
        },
    }
    item.write({name: json.dumps(x).encode() for name, x in files.items()} | names.MARKER)


def _has_children(node: Any) -> bool:
    if isinstance(node, int | dict | None):
        return isinstance(node, dict) and bool(node)
    return bool(jax.tree.leaves(node, is_leaf=lambda child: child is not node))


def _describe(keys: Sequence[Any], node: Any, forms: Mapping[int, ZarrArray]) -> Json:
    value: Json = {"value_type": _EMPTY.get(type(node), "None"), "skip_deserialize": True}
    if type(node) is int:
        value = {"value_type": "np.ndarray", "skip_deserialize": False}
        if forms[node].sharding:
            value |= {"value_type": "jax.Array", "write_shape": forms[node].shard}
    kinds = [1 if isinstance(key, jax.tree_util.SequenceKey) else 2 for key in keys]
    named = [{"key": key, "key_type": kind} for key, kind in zip(to_path(keys), kinds, strict=True)]
    return {"key_metadata": named, "value_metadata": value}


def _describe_array(name: str, form: ZarrArray) -> Json:
    shapes = {"write_shape": form.shard, "chunk_shape": _zarr(form, False)[0]["chunks"]}
    key = form.key_impl and {"random_key_impl": form.key_impl}
    return {"array_metadata": {"param_name": name, **shapes, "ext_metadata": key}}


@functools.lru_cache(1024)
def _spell_sharding(sharding: Sharding) -> str:
    named = isinstance(sharding, NamedSharding)
    kind = (
        ocp.metadata.NamedShardingMetadata if named else ocp.metadata.SingleDeviceShardingMetadata
    )
    return str(kind.from_jax_sharding(sharding).to_serialized_string())
