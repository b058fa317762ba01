"""Orbax's steps and trees, of today and of older releases.

Orbax's own restore casts, fills and skips in silence, and reads no part of an array.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from schemagen.core import dtypes
from schemagen.core.documents import Json, Manifest, decode_manifest
from schemagen.core.errors import DamageError, StorageError, summarize, warn
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.layouts.base import AUX_KEY, array_name
from schemagen.core.paths import Path, spell
from schemagen.runtime.arrays import encodings
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.store import listing, names
from schemagen.runtime.store.backends.base import Entries
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.readers import msgpack, zarr
from schemagen.runtime.store.readers.base import Reader, Want

_EMPTY_TYPES = ("None", "Dict", "List", "Tuple", "NamedTuple")
_PLACEHOLDER = "PLACEHOLDER://"  # In the msgpack file, for an array that lies outside it.


class _Item(NamedTuple):
    format: zarr.Format
    aggregated: frozenset[Path] = frozenset()  # The leaves that lie in its msgpack file.


@dataclass(frozen=True)
class OrbaxCheckpoint:
    """Its items form one tree."""

    manifest: Manifest
    items: dict[str, _Item]  # "" for a bare tree.
    main: str | None  # The item at the root of the tree; each other one is a key of it.

    def open(self, place: Place) -> Reader:
        return OrbaxReader(place, self)

    def locate(self, leaf: Leaf) -> tuple[str, Path]:
        """The item that holds an array, and its path there."""
        disk = leaf.disk or ("",)
        if self.main is None or (disk[0] in self.items and disk[0] != self.main):
            return disk[0], disk[1:]
        return self.main, disk


def manifest_in(metadata: Json, step: Place) -> Manifest | None:
    custom = metadata.get("custom_metadata")
    if not (isinstance(custom, dict) and names.OUR_KEY in custom):
        return None
    return decode_manifest(custom[names.OUR_KEY], f"The manifest in {step / names.STEP_METADATA}")


def describe(step: Place, entries: Entries) -> OrbaxCheckpoint:
    for name in (name for name in (*names.MAIN_ITEMS, AUX_KEY) if entries.get(name) is False):
        if (step / name).is_link():
            raise StorageError(f"{step / name} is a link to nowhere. Is its disk mounted?")
    if not (folders := listing.items_of(step, entries)):
        raise DamageError(f"{step} holds no Orbax tree.")
    candidates = [name for name in folders if name != AUX_KEY]
    main = next((name for name in names.MAIN_ITEMS if name in folders), None)
    if main is None and len(candidates) == 1:
        (main,) = candidates
    metadata = {name: _read_metadata(step / name, folder) for name, folder in folders.items()}
    items = {name: _Item(_format(metadata[name], folder)) for name, folder in folders.items()}

    has_metadata = names.STEP_METADATA in entries
    if manifest := has_metadata and manifest_in((step / names.STEP_METADATA).read_json(), step):
        checkpoint = OrbaxCheckpoint(manifest, items, main)
        leaves_of = (leaf for leaf in manifest.inventory.leaves if leaf.disk)
        if lost := {checkpoint.locate(leaf)[0] for leaf in leaves_of} - items.keys():
            raise DamageError(f"{step} lacks its item {min(lost)}.")
        return checkpoint
    customs = (document.get("custom_metadata") for document in metadata.values())
    if any(isinstance(custom, dict) and names.OUR_KEY in custom for custom in customs):
        if "" not in items:
            origin = f"The manifest in {step / names.STEP_METADATA}"
            raise DamageError(f"{origin} is missing, although schemagen wrote this step.")
        warn(f"{step} lies outside its step, which holds the manifest, so no checksum is checked.")

    leaves: list[Leaf] = []
    for name, folder in folders.items():
        try:
            found, aggregated = _list_leaves(
                step / name, folder, metadata[name], items[name].format
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise DamageError(
                f"The metadata of {step / name} is damaged. {summarize(error)}"
            ) from None
        items[name] = items[name]._replace(aggregated=aggregated)
        prefix = () if name == main else (name,)
        leaves += [x._replace(path=prefix + x.path, disk=prefix + x.path) for x in found]
    if not leaves or len({leaf.path for leaf in leaves}) < len(leaves):
        raise DamageError(f"{step} holds {'one array twice' if leaves else 'no array'}.")
    return OrbaxCheckpoint(Manifest(Inventory(tuple(leaves))), items, main)


def _read_metadata(item: Place, folder: Entries) -> Json:
    """The oldest trees have their structure in the msgpack file alone."""
    is_oldest = names.TREE_METADATA not in folder and names.AGGREGATE in folder
    return {} if is_oldest else (item / names.TREE_METADATA).read_json()


def _format(metadata: Json, folder: Entries) -> zarr.Format:
    return zarr.Format(
        bool(metadata.get("use_ocdbt", names.INDEX in folder)),
        bool(metadata.get("use_zarr3")),
        bool(metadata.get("store_array_data_equal_to_fill_value")),
    )


def _list_leaves(
    item: Place, folder: Entries, metadata: Json, form: zarr.Format
) -> tuple[list[Leaf], frozenset[Path]]:
    """The leaves of a tree that has no manifest, and which of them are aggregated."""
    kinds: dict[Path, str] = {}
    aggregated = set()
    for row in metadata["tree_metadata"].values() if metadata else ():
        path, value = tuple(str(key["key"]) for key in row["key_metadata"]), row["value_metadata"]
        if value["value_type"] not in _EMPTY_TYPES:
            kinds[path] = value["value_type"]
            aggregated |= {path} if value["skip_deserialize"] else set()
    leaves = []
    if aggregated or not metadata:
        tree = msgpack.read_tree(item / names.AGGREGATE)
        for leaf in tree.manifest.inventory.leaves:
            if str(leaf.dtype == dtypes.OPAQUE and tree.arrays[leaf.path]).startswith(_PLACEHOLDER):
                kinds.setdefault(leaf.path, "")
            else:
                leaves.append(leaf)
        aggregated = {leaf.path for leaf in leaves}

    leaves += [
        Leaf(path, (), dtypes.OPAQUE)
        for path in kinds.keys() - aggregated
        if kinds[path] == "string"
    ]
    paths = [path for path, kind in kinds.items() if path not in aggregated and kind != "string"]
    key_types = _key_types(item) if folder.get("array_metadatas") else {}
    arrays = zarr.Arrays(item, form).open([array_name(path) for path in paths]) if paths else []
    for path, array in zip(paths, arrays, strict=True):
        shape, dtype = tuple(array.shape), str(array.dtype.numpy_dtype)
        if array_name(path) in key_types:
            shape, dtype = shape[:-1], key_types[array_name(path)]
        elif kinds[path] == "scalar":
            dtype = {"int64": "int", "float64": "float"}.get(dtype, dtype)
        leaves.append(Leaf(path, shape, dtype))
    return sorted(leaves, key=lambda leaf: leaf.path), frozenset(aggregated)


def _key_types(item: Place) -> dict[str, str]:
    """Orbax stores a key as its data, and notes its implementation elsewhere."""
    folder, found = item / "array_metadatas", {}
    files = sorted(name for name in folder.list() or () if name.startswith("process_"))
    for entry in (folder / files[0]).read_json()["array_metadatas"] if files else ():
        array = entry["array_metadata"]
        if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
            with contextlib.suppress(ValueError):  # Unknown to this JAX: it stays plain data.
                found[array["param_name"]] = str(jax.random.key_dtype(impl))
    return found


def _decode(piece: Array, leaf: Leaf) -> Array:
    try:
        return encodings.decode(piece, leaf)
    except ValueError:
        problem = f"{spell(leaf.path)} is damaged: its array is no {leaf.form}."
        raise DamageError(problem, [problem]) from None


class OrbaxReader(Reader):
    def __init__(self, step: Place, checkpoint: OrbaxCheckpoint) -> None:
        # Object stores need many requests in flight; a disk gains nothing but memory use from it.
        self.threads = 32 if step.is_remote else min(2 * (os.cpu_count() or 1), 16)
        self._checkpoint = checkpoint
        self._arrays = {
            name: zarr.Arrays(step / name, item.format, self._label)
            for name, item in checkpoint.items.items()
        }
        self._aggregates = {
            name: msgpack.read_tree(step / name / names.AGGREGATE)
            for name, item in checkpoint.items.items()
            if item.aggregated
        }

    def read(self, wants: Sequence[Want]) -> list[Array]:
        pieces: dict[int, Array] = {}
        by_item: dict[str, dict[int, zarr.Slice]] = defaultdict(dict)
        for at, (leaf, region) in enumerate(wants):
            item, path = self._checkpoint.locate(leaf)
            if path in self._checkpoint.items[item].aggregated:
                (pieces[at],) = self._aggregates[item].read([(leaf._replace(disk=path), region)])
            else:
                by_item[item][at] = (array_name(path), leaf.shape, region)
        for item, asked in by_item.items():
            pieces |= zip(asked, self._arrays[item].read(list(asked.values())), strict=True)
        return [_decode(pieces[at], leaf) for at, (leaf, _) in enumerate(wants)]

    def chunk_shape(self, leaf: Leaf) -> tuple[int, ...]:
        item, path = self._checkpoint.locate(leaf)
        if path in self._checkpoint.items[item].aggregated:
            return leaf.shape
        (array,) = self._arrays[item].open([array_name(path)])
        if array.shape[: len(leaf.shape)] != leaf.shape:
            raise DamageError(f"{spell(leaf.path)} is damaged: its shape is {array.shape}.")
        chunk = array.chunk_layout.read_chunk.shape or ()
        return tuple(part or size for part, size in zip(chunk, leaf.shape, strict=False))

    def _label(self, name: str) -> str:
        leaves = (x for x in self._checkpoint.manifest.inventory.leaves if x.disk)
        matching = (x for x in leaves if array_name(self._checkpoint.locate(x)[1]) == name)
        return next((spell(leaf.path) for leaf in matching), name)
