"""Reads regions of stored arrays with TensorStore, and sums their checksums on the way.

Orbax's restore casts, fills and skips in silence, and knows no edits. So Orbax only says where an
array is, and each region goes from there straight to the shard that wants it.
"""

import collections
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from schemagen.core import dtypes
from schemagen.core.errors import DamageError, listing
from schemagen.core.inventory import Leaf
from schemagen.core.layouts.base import array_name
from schemagen.core.paths import Path, spell
from schemagen.core.sources import Source
from schemagen.runtime.arrays import checksums, values
from schemagen.runtime.arrays.values import Array, Region
from schemagen.runtime.store import storage
from schemagen.runtime.store.checkpoint import Checkpoint

T = TypeVar("T")
R = TypeVar("R")

_SMALL_BYTES = 1 << 16


class Reader(Protocol):
    def read(self, leaf: Leaf, region: Region) -> Array: ...


def read_source(reader: Reader, source: Source, region: Region) -> Array:
    """A region of an edited leaf, from just the regions of stored leaves that it needs."""
    axis = source.axis
    if not source.parts:
        if source.leaf.disk is None:  # Of size zero.
            shape, _ = dtypes.raw_form(tuple(b - a for a, b in region), source.leaf.dtype)
            return np.empty(shape, values.numpy_dtype(source.leaf.dtype))
        return reader.read(source.leaf, region)
    if source.layer is not None:
        wider = (*region[:axis], (source.layer, source.layer + 1), *region[axis:])
        return read_source(reader, source.parts[0], wider).squeeze(axis)
    inner = region[:axis] + region[axis + 1 :]
    layers = source.parts[slice(*region[axis])]
    return np.stack([read_source(reader, layer, inner) for layer in layers], axis)


class DiskReader:
    """Safe to use from many threads."""

    def __init__(self, path: epath.Path, checkpoint: Checkpoint) -> None:
        self.sums: dict[Path, checksums.Sums] = collections.defaultdict(dict)
        # Object stores need many requests in flight; a disk gains nothing but memory use from it.
        self.threads = 32 if storage.is_remote(path) else min(2 * (os.cpu_count() or 1), 16)
        self._checkpoint = checkpoint
        self._items = {name: path / name for name in checkpoint.items}
        self._context = ocp.type_handlers.get_ts_context()
        self._stores: dict[Path, Any] = {}
        self._lock = threading.Lock()

    def _open(self, leaf: Leaf) -> Any:
        assert leaf.disk is not None
        if leaf.disk in self._stores:
            return self._stores[leaf.disk]
        item, inner = self._checkpoint.locate(leaf.disk)
        tree = self._checkpoint.items[item]
        info = ocp.type_handlers.ParamInfo(
            name=array_name(inner),
            parent_dir=self._items[item],
            is_ocdbt_checkpoint=tree.ocdbt,
            use_zarr3=tree.zarr3,
            ts_context=self._context,
        )
        spec = ocp.type_handlers.get_json_tspec_read(
            info, tree.ocdbt, raise_array_data_missing_error=tree.stores_zeros
        )
        store = ts.open(spec, open=True, read=True, context=self._context).result()
        self._stores[leaf.disk] = store
        return store

    def chunk_shape(self, leaf: Leaf) -> tuple[int, ...]:
        with storage.reading(spell(leaf.path)):
            return tuple(self._open(leaf).chunk_layout.read_chunk.shape or ())[: len(leaf.shape)]

    def read(self, leaf: Leaf, region: Region) -> Array:
        with storage.reading(spell(leaf.path)):
            store = self._open(leaf)
            if store.shape[: len(leaf.shape)] != leaf.shape:
                raise ValueError(f"its shape is {store.shape}, not {leaf.shape}")
            part = store if region == values.whole(leaf.shape) else store[values.to_index(region)]
            dtype = store.dtype.numpy_dtype
            if part.size * dtype.itemsize < _SMALL_BYTES:
                piece: Array = part.read().result()
            else:
                piece = values.empty(part.shape, dtype)
                ts.array(piece, copy=False).write(part.translate_to[0]).result()
            piece = _decode(piece, leaf)
        if leaf.checksum is not None:
            share = checksums.partial_sum(piece, region, leaf.shape)
            with self._lock:
                self.sums[leaf.path][region] = share
        return piece


def _decode(piece: Array, leaf: Leaf) -> Array:
    """Every encoding keeps the bits, so decoding is a view."""
    dtype = values.numpy_dtype(leaf.dtype)
    if piece.dtype != dtype or (piece.ndim > len(leaf.shape) and not dtypes.is_key(leaf.dtype)):
        piece = piece.reshape(-1).view(dtype).reshape(piece.shape[: len(leaf.shape)])
    if (mask := checksums.narrow_mask(dtype)) is not None:
        piece = np.asarray(piece.view(np.uint8) & mask).view(dtype)
    return piece


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map` on threads, never far ahead of its consumer, so that memory stays bounded."""
    pending: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(threads, "schemagen") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def find_damage(leaves: Iterable[Leaf], hosts: Sequence[dict[Path, checksums.Sums]]) -> list[str]:
    return [
        f"{spell(leaf.path)} does not match its checksum"
        for leaf in leaves
        if leaf.checksum not in (None, checksums.total(sums.get(leaf.path, {}) for sums in hosts))
    ]


def damage_error(path: object, problems: Sequence[str]) -> DamageError:
    return DamageError(f"{path} is damaged:{listing(problems)}", problems)
