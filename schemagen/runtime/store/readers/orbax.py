"""Reads Orbax's steps and trees with TensorStore.

Orbax's own restore casts, fills and skips in silence, and reads no part of an array.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from schemagen.core.documents import Manifest, decode_manifest
from schemagen.core.errors import DamageError, warn
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.layouts.base import AUX_KEY, array_name
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.arrays.regions import Array, Region
from schemagen.runtime.store import storage
from schemagen.runtime.store.listing import is_tree
from schemagen.runtime.store.readers.base import Reader, Want
from schemagen.runtime.store.storage import (
    MAIN_ITEMS,
    OUR_KEY,
    STEP_METADATA,
    TREE_METADATA,
    read_json,
    reading,
)

_SMALL_BYTES = 1 << 16


class TreeFormat(NamedTuple):
    """What it takes to open the arrays of one item."""

    ocdbt: bool
    zarr3: bool
    stores_zeros: bool  # Older writers left out chunks that held only the fill value.
    ours: bool


def read_tree_format(item: epath.Path) -> TreeFormat:
    metadata = read_json(item / TREE_METADATA)
    custom = metadata.get("custom_metadata")
    ocdbt = metadata.get("use_ocdbt")
    ours = isinstance(custom, dict) and OUR_KEY in custom
    return TreeFormat(
        ocp.type_handlers.is_ocdbt_checkpoint(item) if ocdbt is None else bool(ocdbt),
        bool(metadata.get("use_zarr3")),
        bool(metadata.get("store_array_data_equal_to_fill_value")),
        ours,
    )


def read_tree_leaves(item: epath.Path) -> list[Leaf]:
    """The arrays of an item, by Orbax's own account."""
    with reading(item):
        stored = jax.tree.leaves_with_path(ocp.PyTreeCheckpointHandler().metadata(item).tree)
        key_types = _key_types(item)
        leaves = []
        for key_path, metadata in stored:
            path, dtype = to_path(key_path), getattr(metadata, "dtype", None)
            shape, name = tuple(getattr(metadata, "shape", None) or ()), str(dtype or "object")
            if array_name(path) in key_types:
                shape, name = shape[:-1], key_types[array_name(path)]
            elif isinstance(metadata, ocp.metadata.ScalarMetadata):
                name = {"int64": "int", "float64": "float"}.get(name, name)
            leaves.append(Leaf(path, shape, name, disk=path))
        return leaves


def _key_types(item: epath.Path) -> dict[str, str]:
    """Orbax's metadata shows a key as its data, and notes its implementation elsewhere."""
    file = next(iter((item / "array_metadatas").glob("process_*")), None)
    found = {}
    for entry in read_json(file)["array_metadatas"] if file else ():
        array = entry["array_metadata"]
        if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
            with contextlib.suppress(ValueError):  # Unknown to this JAX: it stays plain data.
                found[array["param_name"]] = str(jax.random.key_dtype(impl))
    return found


@dataclass(frozen=True)
class OrbaxCheckpoint:
    """The same on every host, so it holds no path. Its items form one tree."""

    manifest: Manifest
    items: dict[str, TreeFormat]  # "" for a bare tree.
    main: str | None  # The item at the root of the tree; each other one is a key of it.

    def open(self, path: epath.Path) -> Reader:
        return OrbaxReader(path, self)

    def locate(self, disk: Path) -> tuple[str, Path]:
        """The item that holds an array, and its path there."""
        if self.main is None or (disk[0] in self.items and disk[0] != self.main):
            return disk[0], disk[1:]
        return self.main, disk


def describe(path: epath.Path) -> OrbaxCheckpoint:
    with storage.reading(path):
        bare = is_tree(path)
        names = (
            [""] if bare else sorted(p.name for p in path.iterdir() if p.is_dir() and is_tree(p))
        )
        items = {name: read_tree_format(path / name) for name in names}
        has_metadata = (path / STEP_METADATA).exists()
    if not items:
        raise DamageError(f"{path} holds no Orbax tree.")
    candidates = [name for name in items if name != AUX_KEY]
    main = next((name for name in MAIN_ITEMS if name in items), None)
    if main is None and len(candidates) == 1:
        (main,) = candidates

    origin = f"The manifest in {path / STEP_METADATA}"
    custom = (
        storage.read_json(path / STEP_METADATA).get("custom_metadata") if has_metadata else None
    )
    if isinstance(custom, dict) and OUR_KEY in custom:
        return OrbaxCheckpoint(decode_manifest(custom[OUR_KEY], origin), items, main)
    if any(tree.ours for tree in items.values()):
        if not bare:
            raise DamageError(f"{origin} is missing, although schemagen wrote this step.")
        warn(f"{path} lies outside its step, which holds the manifest, so no checksum is checked.")

    leaves: list[Leaf] = []
    for name in items:
        prefix = () if name == main else (name,)
        for leaf in read_tree_leaves(path / name):
            leaves.append(leaf._replace(path=prefix + leaf.path, disk=prefix + leaf.path))
    if not leaves or len({leaf.path for leaf in leaves}) < len(leaves):
        raise DamageError(f"{path} holds {'one array twice' if leaves else 'no array'}.")
    return OrbaxCheckpoint(Manifest(Inventory(tuple(leaves))), items, main)


class OrbaxReader(Reader):
    def __init__(self, path: epath.Path, checkpoint: OrbaxCheckpoint) -> None:
        # Object stores need many requests in flight; a disk gains nothing but memory use from it.
        self.threads = 32 if storage.is_remote(path) else min(2 * (os.cpu_count() or 1), 16)
        self._checkpoint = checkpoint
        self._items = {name: path / name for name in checkpoint.items}
        self._context = ocp.type_handlers.get_ts_context()
        self._stores: dict[Path, Any] = {}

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

    def read(self, wants: Sequence[Want]) -> list[Array]:
        return [self._read(*want) for want in wants]

    def _read(self, leaf: Leaf, region: Region) -> Array:
        with storage.reading(spell(leaf.path)):
            store = self._open(leaf)
            if store.shape[: len(leaf.shape)] != leaf.shape:
                raise ValueError(f"its shape is {store.shape}, not {leaf.shape}")
            part = store if region == regions.whole(leaf.shape) else store[regions.to_index(region)]
            dtype = store.dtype.numpy_dtype
            if part.size * dtype.itemsize < _SMALL_BYTES:
                piece: Array = part.read().result()
            else:
                piece = regions.empty(part.shape, dtype)
                ts.array(piece, copy=False).write(part.translate_to[0]).result()
            return encodings.decode(piece, leaf)
