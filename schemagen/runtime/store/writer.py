"""Writes an Orbax item with TensorStore: each host its own part, and then one host the index.

Orbax's handlers open one Zarr array after another, and wait for hosts that may have failed.
"""

import base64
import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath
from jax.sharding import NamedSharding, Sharding

from schemagen.core.documents import MANIFEST_FORMAT, Json
from schemagen.core.dtypes import Shape
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.arrays.regions import Array, Region, to_index
from schemagen.runtime.store import storage

HANDLER = ocp.PyTreeCheckpointHandler.typestr()

_CHUNK_BYTES = 32 * 2**20  # Chunks bound the memory that reading part of an array takes.
_FILE_BYTES = 64 * 2**20  # Files are written and synced side by side.
_EMPTY: dict[type, str] = {list: "List", tuple: "Tuple", dict: "Dict"}


class Form(NamedTuple):
    """How an array lies on disk."""

    shape: Shape
    dtype: np.dtype[Any]
    sharding: Sharding | None  # None for a host value.
    key_impl: str | None  # For a key that Orbax is to restore typed.

    @property
    def shard(self) -> Shape:
        return self.sharding.shard_shape(self.shape) if self.sharding else self.shape


def _chunks(form: Form) -> Shape:
    """No chunk spans two shards, so only an axis that is whole may be cut unevenly."""
    chunks = list(form.shard)
    for axis, size in enumerate(form.shard):
        least = math.ceil(math.prod(chunks) * form.dtype.itemsize / _CHUNK_BYTES)
        even = (n for n in range(least, min(size, 2048 * least) + 1) if size % n == 0)
        uneven = size == form.shape[axis] or size < least
        chunks[axis] = math.ceil(size / (least if uneven else next(even, 1)))
    return tuple(chunks)


@functools.lru_cache(4096)
def _zarr(form: Form, compress: bool) -> tuple[Json, ts.Spec]:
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


def _open(root: epath.Path, context: ts.Context) -> ts.KvStore:
    spec = storage.keyed_store(root) | {"target_data_file_size": _FILE_BYTES}
    return ts.KvStore.open(spec, context=context).result()


def write_part(
    part: epath.Path, pieces: Iterable[tuple[str, Form, Region, Array]], compress: bool
) -> ts.Future[None]:
    """Starts to write, in one transaction. The pieces must not change until that has ended."""
    context, transaction = ts.Context(), ts.Transaction()
    store, copies = _open(part, context), []
    for name, form, region, piece in pieces:
        spec, place = _zarr(form, compress)[1], store / f"{name}/"
        array = ts.open(spec, kvstore=place, open=True, assume_metadata=True, context=context)
        target = array.result().with_transaction(transaction)
        target = target if piece.shape == form.shape else target[to_index(region)]
        copies.append(target.write(piece, can_reference_source_data_indefinitely=True).copy)
    for copy in copies:
        copy.result()
    return transaction.commit_async()


def write_index(
    item: epath.Path, parts: Sequence[str], tree: Any, forms: Mapping[int, Form], compress: bool
) -> None:
    """Merges the parts, and describes `tree`, which holds a key of `forms` for each array."""
    flat = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not _has_children(node))
    arrays = {".".join(to_path(keys)): forms[node] for keys, node in flat if type(node) is int}
    context, transaction = ts.Context(), ts.Transaction(atomic=True)
    root = _open(item, context).with_transaction(transaction)
    for copy in [_open(item / x, context).experimental_copy_range_to(root) for x in parts]:
        copy.result()
    for name, form in arrays.items():
        root.write(f"{name}/.zarray", json.dumps(_zarr(form, compress)[0]))
    transaction.commit_sync()

    on_device = {name: form for name, form in arrays.items() if form.sharding}
    files = {
        storage.TREE_METADATA: {
            "tree_metadata": {str(to_path(k)): _describe(k, node, forms) for k, node in flat},
            "use_ocdbt": True,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": {storage.OUR_KEY: MANIFEST_FORMAT},
        },
        "_sharding": {
            base64.urlsafe_b64encode(name.encode()).decode(): _spell_sharding(form.sharding)
            for name, form in on_device.items()
        },
        "array_metadatas/process_0": {
            "array_metadatas": [_describe_array(*pair) for pair in on_device.items()]
        },
    }
    (item / "array_metadatas").mkdir(exist_ok=True)
    for name, document in files.items():
        (item / name).write_text(json.dumps(document))
    (item / storage.COMMIT_MARKER).write_text("Checkpoint commit was successful")


def _has_children(node: Any) -> bool:
    if isinstance(node, int | dict | None):
        return isinstance(node, dict) and bool(node)
    return bool(jax.tree.leaves(node, is_leaf=lambda child: child is not node))


def _describe(keys: Sequence[Any], node: Any, forms: Mapping[int, Form]) -> Json:
    value: Json = {"value_type": _EMPTY.get(type(node), "None"), "skip_deserialize": True}
    if type(node) is int:
        value = {"value_type": "np.ndarray", "skip_deserialize": False}
        if forms[node].sharding:
            value |= {"value_type": "jax.Array", "write_shape": forms[node].shard}
    kinds = [1 if isinstance(key, jax.tree_util.SequenceKey) else 2 for key in keys]
    named = [{"key": key, "key_type": kind} for key, kind in zip(to_path(keys), kinds, strict=True)]
    return {"key_metadata": named, "value_metadata": value}


def _describe_array(name: str, form: Form) -> Json:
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
