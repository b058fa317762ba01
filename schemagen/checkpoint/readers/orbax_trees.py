"""Lists the leaves of an Orbax tree that has no manifest, which means opening its arrays."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import jax

from schemagen.checkpoint import step_metrics
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.nodes import nodes_in
from schemagen.checkpoint.notes import Notes
from schemagen.checkpoint.readers import msgpack, side_items, zarr
from schemagen.checkpoint.readers.orbax_steps import Item, ItemFolder, OrbaxCheckpoint, main_item
from schemagen.errors import DamageError, summarize
from schemagen.history.changes import History
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.layouts.base import array_name
from schemagen.plan.layouts.maxtext import MAXTEXT
from schemagen.plan.paths import Path
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import Place

_PLACEHOLDER = "PLACEHOLDER://"  # In the msgpack file, for an array that lies outside it.
_PYTHON_TYPES = {"int64": "int", "float64": "float"}  # Of what Orbax calls a scalar.


class Tree(NamedTuple):
    leaves: list[Leaf]
    aggregated: frozenset[Path]  # Those that lie in its msgpack file.


def describe(step: Place, entries: Entries, folders: Mapping[str, ItemFolder]) -> OrbaxCheckpoint:
    try:
        side = side_items.read(step, entries, folders)
    except (AttributeError, KeyError, TypeError) as error:
        raise DamageError(f"The metadata of {step} is damaged. {summarize(error)}") from None
    main = main_item({name: x for name, x in folders.items() if name not in side.extras})
    items = {}
    leaves = []
    for name, folder in folders.items():
        tree = _checked_tree(folder)
        items[name] = Item(folder.format, tree.aggregated)
        for leaf in tree.leaves:
            path = leaf.path if name == main else (name, *leaf.path)
            leaves.append(leaf._replace(path=path, disk=path))
    if not leaves:
        raise DamageError(f"{step} holds no array.")
    if len({leaf.path for leaf in leaves}) < len(leaves):
        raise DamageError(f"{step} holds one array twice.")
    layout = "maxtext" if main == MAXTEXT.item else "native"
    notes = Notes(side.metrics | step_metrics.added(step, entries))
    inventory = Inventory(tuple(leaves), layout=layout)
    manifest = Manifest(inventory, side.extras, notes, History(homes=side.homes))
    return OrbaxCheckpoint(manifest, items, main)


def _checked_tree(folder: ItemFolder) -> Tree:
    try:
        return _list_tree(folder)
    except (AttributeError, KeyError, TypeError) as error:
        cause = summarize(error)
        raise DamageError(f"The metadata of {folder.place} is damaged. {cause}") from None


def _list_tree(folder: ItemFolder) -> Tree:
    value_types: dict[Path, str] = {}
    has_aggregate = not folder.metadata
    nodes = nodes_in(folder.metadata) if folder.metadata else ()
    for node in nodes:
        if node.is_empty:
            continue
        value_types[node.path] = node.value_type
        if node.is_skipped:
            has_aggregate = True

    leaves = []
    if has_aggregate:
        aggregate = msgpack.read_tree(folder.place / names.AGGREGATE)
        for leaf in aggregate.manifest.inventory.leaves:
            if _is_placeholder(leaf, aggregate.arrays[leaf.path]):
                value_types.setdefault(leaf.path, "")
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
    arrays = zarr.Arrays(folder.place, folder.format).open(array_names)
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
    """Orbax stores a key as its data, and notes its implementation elsewhere."""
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
