"""Describes a checkpoint that another writer saved with Orbax, and that has no manifest.

Its leaves are listed by opening its arrays. Its other items become extras and metrics.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from schemagen.checkpoint import step_metrics
from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.checkpoint.readers.orbax import ZarrArrays
from schemagen.checkpoint.readers.orbax_metadata import (
    STRINGS,
    Item,
    ItemFolder,
    MetadataNode,
    OrbaxCheckpoint,
    lists_in,
    main_item,
    nest,
    nodes_in,
)
from schemagen.checkpoint.readers.trees import read_msgpack
from schemagen.errors import DamageError, summarize
from schemagen.fields import MAX_BYTES, Json, parse_json
from schemagen.history.changes import METRICS, History, ItemHandler
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.layouts import MAXTEXT, array_name
from schemagen.plan.paths import Path
from schemagen.state.tagged import StoredExtra, TaggedCopy
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import StoragePath

_JSON_FILES = ("metadata", "data.json")  # As Orbax's two APIs name them.
_GRAIN_FILE = re.compile(r"process_[0-9]+-of-[0-9]+\.json")
_ORBAXS_OWN = (METRICS, "process_metadata")


class SideItems(NamedTuple):
    """What another writer's checkpoint holds beside the state, and how each item is stored."""

    extras: dict[str, StoredExtra]
    metrics: dict[str, float]
    item_handlers: dict[str, ItemHandler]


def _read_side_items(
    step: StoragePath, entries: Entries, folders: Mapping[str, ItemFolder]
) -> SideItems:
    if "" in folders:  # A bare tree has nothing beside it.
        return SideItems({}, {}, {})
    metadata = (step / names.STEP_METADATA).read_json() if names.STEP_METADATA in entries else {}
    handlers = _section(metadata, "item_handlers")
    found = SideItems({}, step_metrics.of_orbax(step, entries, metadata), {})
    for name in sorted(name for name in entries if entries[name]):
        handler = handlers.get(name)
        item_handler = ItemHandler("other", handler if isinstance(handler, str) else "")
        if name in folders and is_plain(name, folders):
            found.extras[name] = _value(_read_plain(folders[name]), name)
            item_handler = item_handler._replace(kind="plain")
        elif name not in folders and name not in _ORBAXS_OWN:
            found.extras[name], item_handler = _read_item(step / name, item_handler)
        found.item_handlers[name] = item_handler
    for name, value in _section(metadata, "custom_metadata").items():
        if name in found.extras:
            raise DamageError(f"{step} has both an item and custom metadata named {name!r}.")
        found.extras[name], found.item_handlers[name] = _value(value, name), ItemHandler("custom")
    return found


def _section(metadata: Json, key: str) -> Json:
    section = metadata.get(key)
    return section if isinstance(section, dict) else {}


def _value(value: Any, name: str) -> StoredExtra:
    return StoredExtra("value", [TaggedCopy(value, name, MAX_BYTES).value], per_host=False)


def _read_item(item: StoragePath, item_handler: ItemHandler) -> tuple[StoredExtra, ItemHandler]:
    files = {name: file for name, file in item.walk().items() if name != names.COMMIT_MARKER}
    if len(files) == 1 and min(files) in _JSON_FILES:
        try:
            value = parse_json((item / min(files)).require(MAX_BYTES))
        except ValueError as error:
            raise DamageError(f"{item / min(files)} is damaged: {error}") from None
        return _value(value, item.name), item_handler._replace(kind="json", file=min(files))
    # Such an item has no checksums, so describe it by its file sizes and Grain's positions.
    shown: dict[str, Any] = {name: files[name].size for name in sorted(files)}
    for name in filter(_GRAIN_FILE.fullmatch, files):
        shown[name] = " ".join((item / name).require(MAX_BYTES).decode(errors="replace").split())
    return StoredExtra("item", _value(shown, item.name).states, per_host=False), item_handler


def is_plain(name: str, folders: Mapping[str, ItemFolder]) -> bool:
    """Returns whether an item is not the state, and holds only Python numbers and strings."""
    if name in names.MAIN_ITEMS or not _has_no_array(folders[name]):
        return False
    # If no item has an array, these numbers must be the state itself.
    return not all(map(_has_no_array, folders.values()))


def _has_no_array(folder: ItemFolder) -> bool:
    if not folder.metadata:
        return False
    nodes = nodes_in(folder.metadata)
    return all(node.is_empty or node.value_type in ("scalar", "string") for node in nodes)


def _read_plain(folder: ItemFolder) -> Any:
    strings = (folder.place / STRINGS).read_json() if STRINGS in folder.entries else {}
    arrays = ZarrArrays(folder.place, folder.format)

    def value_of(node: MetadataNode) -> Any:
        name = array_name(node.path)
        if node.value_type == "string":
            return strings[name]
        if node.value_type == "scalar":
            return arrays.read([(name, (), ())])[0].item()
        return node.empty_container()

    values = [(node.path, value_of(node)) for node in nodes_in(folder.metadata)]
    return nest(values, set(lists_in(folder.metadata, ())))


_PLACEHOLDER = "PLACEHOLDER://"  # In the msgpack file, for an array that lies outside it.
_PYTHON_TYPES = {"int64": "int", "float64": "float"}  # The types of Orbax's "scalar" values.


class Tree(NamedTuple):
    """The leaves of one item."""

    leaves: list[Leaf]
    aggregated: frozenset[Path]  # The leaves in the *aggregate*, the item's msgpack file.


def describe_foreign(
    step: StoragePath, entries: Entries, folders: Mapping[str, ItemFolder]
) -> OrbaxCheckpoint:
    """Describes another writer's Orbax checkpoint, making a manifest from its metadata."""
    try:
        side = _read_side_items(step, entries, folders)
    except (AttributeError, KeyError, TypeError) as error:
        raise DamageError(f"The metadata of {step} is damaged. {summarize(error)}") from None
    main = main_item({name: x for name, x in folders.items() if name not in side.extras})
    trees = {name: _checked_tree(folder) for name, folder in folders.items()}
    other_items = folders.keys() - {main}
    if main is not None and any(leaf.path[0] in other_items for leaf in trees[main].leaves):
        main = None  # Its paths would be taken for another item's, so they keep its name.
    items = {}
    leaves = []
    for name, tree in trees.items():
        items[name] = Item(folders[name].format, tree.aggregated)
        for leaf in tree.leaves:
            path = leaf.path if name == main else (name, *leaf.path)
            leaves.append(leaf._replace(path=path, disk=path))
    if not leaves:
        raise DamageError(f"{step} holds no array.")
    if len({leaf.path for leaf in leaves}) < len(leaves):
        raise DamageError(f"{step} holds one array twice.")
    layout = "maxtext" if main == MAXTEXT.item else "native"
    notes = Notes(side.metrics | step_metrics.added(step, entries))
    inventory = Inventory.of_plain_tree(leaves, layout)
    manifest = Manifest(inventory, side.extras, notes, History(item_handlers=side.item_handlers))
    return OrbaxCheckpoint(manifest, items, main)


def _checked_tree(folder: ItemFolder) -> Tree:
    try:
        return _list_tree(folder)
    except (AttributeError, KeyError, TypeError) as error:
        cause = summarize(error)
        raise DamageError(f"The metadata of {folder.place} is damaged. {cause}") from None


def _list_tree(folder: ItemFolder) -> Tree:
    value_types: dict[Path, str] = {}
    has_aggregate = not folder.metadata  # The oldest trees have no `_METADATA`.
    nodes = nodes_in(folder.metadata) if folder.metadata else ()
    for node in nodes:
        if node.is_empty:
            continue
        value_types[node.path] = node.value_type
        if node.is_skipped:
            has_aggregate = True

    leaves = []
    if has_aggregate:
        aggregate = read_msgpack(folder.place / names.AGGREGATE)
        for leaf in aggregate.manifest.inventory.leaves:
            if _is_placeholder(leaf, aggregate.arrays[leaf.path]):
                value_types.setdefault(leaf.path, "")  # An array, of a type that is not recorded.
            else:
                leaves.append(leaf)
    aggregated = frozenset(leaf.path for leaf in leaves)

    array_types = {}
    for path, value_type in value_types.items():
        if path in aggregated:
            continue
        if value_type == "string":
            leaves.append(Leaf(path, (), dtypes.OPAQUE))
        else:
            array_types[path] = value_type
    leaves += _list_arrays(folder, array_types)
    return Tree(sorted(leaves, key=lambda leaf: leaf.path), aggregated)


def _is_placeholder(leaf: Leaf, value: object) -> bool:
    return leaf.dtype == dtypes.OPAQUE and str(value).startswith(_PLACEHOLDER)


def _list_arrays(folder: ItemFolder, value_types: dict[Path, str]) -> list[Leaf]:
    key_types = _key_types(folder)
    if not value_types:
        return []
    array_names = [array_name(path) for path in value_types]
    arrays = ZarrArrays(folder.place, folder.format).open(array_names)
    leaves = []
    for path, name, array in zip(value_types, array_names, arrays, strict=True):
        shape = tuple(array.shape)
        dtype = str(array.dtype.numpy_dtype)
        if name in key_types:
            shape = shape[:-1]
            dtype = key_types[name]
        elif value_types[path] == "scalar":
            dtype = _PYTHON_TYPES.get(dtype, dtype)
        leaves.append(Leaf(path, shape, dtype))
    return leaves


def _key_types(folder: ItemFolder) -> dict[str, str]:
    """Returns the dtype of each array that is a typed PRNG key, by the array's name.

    Orbax stores a key as its key data, and notes its implementation in `array_metadatas`.
    """
    if not folder.entries.get("array_metadatas"):
        return {}
    notes = folder.place / "array_metadatas"
    files = [name for name in notes.list() or () if name.startswith("process_")]
    if not files:
        return {}
    key_types = {}
    for entry in (notes / min(files)).read_json()["array_metadatas"]:
        array = entry["array_metadata"]
        implementation = (array.get("ext_metadata") or {}).get("random_key_impl")
        if implementation:
            with contextlib.suppress(ValueError):  # Unknown to this JAX: it stays plain data.
                key_types[array["param_name"]] = str(jax.random.key_dtype(implementation))
    return key_types
