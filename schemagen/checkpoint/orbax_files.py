"""Writes the files that let plain Orbax read a checkpoint: its tree, its metrics and its extras.

They are written without Orbax, whose import would add a quarter to the time of a restart. Tests
compare each file with Orbax's own.
"""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.checkpoint.readers.orbax_metadata import (
    DICT_KEY,
    EMPTY_TYPES,
    SEQUENCE_KEY,
    STRINGS,
    nest,
)
from schemagen.fields import Json
from schemagen.history.changes import METRICS, ItemHandler
from schemagen.plan.layouts import array_name
from schemagen.state import tagged
from schemagen.state.containers import to_path
from schemagen.storage import names

# The names under which a checkpoint's metadata lists the handlers of its items.
TREE_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
JSON_HANDLER = "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler"


class TreeNode(NamedTuple):
    """A leaf or an empty container of a tree, as plain data."""

    keys: tuple[Any, ...]
    leaf: int | float | str | None  # None for a container.
    empty_type: str = "None"  # Orbax's word for that container.


def nodes_of(tree: Any) -> tuple[TreeNode, ...]:
    """Flattens a tree whose leaves are numbers or strings, and keeps its empty containers."""
    nodes = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_childless):
        if isinstance(node, int | float | str):
            nodes.append(TreeNode(keys, node))
        else:
            nodes.append(TreeNode(keys, None, EMPTY_TYPES.get(type(node), "None")))
    return tuple(nodes)


def describe_nodes(nodes: Iterable[TreeNode], describe_leaf: Callable[[Any], Json]) -> Json:
    """Returns Orbax's `tree_metadata` for the nodes of a tree.

    `{"a": [7], "b": {}}` has two rows: "('a', '0')" for the leaf, and "('b',)" for the empty dict.
    """
    rows = {}
    for keys, leaf, empty_type in nodes:
        value = {"value_type": empty_type, "skip_deserialize": True}
        if leaf is not None:
            value = {"skip_deserialize": False, **describe_leaf(leaf)}
        path = to_path(keys)
        described = list(map(_describe_key, keys, path))
        rows[str(path)] = {"key_metadata": described, "value_metadata": value}
    return rows


def _is_childless(node: Any) -> bool:
    if isinstance(node, dict):
        return not node
    if isinstance(node, int | None):
        return True
    return not jax.tree.leaves(node, is_leaf=lambda child: child is not node)


def _describe_key(key: Any, name: str) -> Json:
    kind = SEQUENCE_KEY if isinstance(key, jax.tree_util.SequenceKey) else DICT_KEY
    return {"key": name, "key_type": kind}


@functools.lru_cache(1024)
def describe_sharding(sharding: Sharding) -> str:
    """Returns a sharding as the JSON text that Orbax keeps in its `_sharding` file."""
    if not isinstance(sharding, NamedSharding):
        device = next(iter(sharding.device_set))
        return json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": str(device)})
    mesh: Any = sharding.mesh
    described = {
        "sharding_type": "NamedSharding",
        "shape": mesh.axis_sizes,
        "axis_names": mesh.axis_names,
        "axis_types": list(map(str, mesh.axis_types)),
        "partition_spec": sharding.spec.partitions,
        "device_mesh": {"mesh": jax.tree.map(lambda x: {"id": x.id}, mesh.devices.tolist())},
    }
    return json.dumps(described)


class SideFiles(NamedTuple):
    """The files, item handlers and custom metadata that a checkpoint has beside its arrays."""

    files: dict[str, bytes]
    handlers: dict[str, str]
    custom: Json


def side_files(manifest: Manifest) -> SideFiles:
    """Returns a manifest's metrics and extras in the forms in which plain Orbax reads them."""
    side, item_handlers = SideFiles({}, {}, {}), manifest.history.item_handlers
    if manifest.notes.metrics:
        known = item_handlers.get(METRICS, ItemHandler("json"))
        item_handler = ItemHandler("json", known.handler or JSON_HANDLER, METRICS)
        _add_item(side, METRICS, item_handler, _metrics_as_passed(manifest.notes))
    for name, extra in manifest.extras.items():
        has_item = name in item_handlers and item_handlers[name].kind != "other"
        if extra.kind != "value" or not has_item:
            continue
        value = as_json(tagged.decode(extra.states[0]))
        if item_handlers[name].kind == "custom":
            side.custom[name] = value
        else:
            _add_item(side, name, item_handlers[name], value)
    return side


def _metrics_as_passed(notes: Notes) -> Any:
    """Returns the metrics with those nested again that the trainer had nested."""
    nested = set(notes.nested_metrics)
    paths = [tuple(name.split("/")) if name in nested else (name,) for name in notes.metrics]
    return nest(zip(paths, notes.metrics.values(), strict=True))


def as_json(value: Any) -> Any:
    """Returns a value as plain JSON, with each array as a list or a number.

    Code that saved the value with plain Orbax had to convert it in the same way.
    """
    return json.loads(json.dumps(value, default=_simplify))


def _simplify(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _add_item(side: SideFiles, name: str, item_handler: ItemHandler, value: Any) -> None:
    files = (
        {item_handler.file: json.dumps(value).encode()}
        if item_handler.kind == "json"
        else _plain_tree(value)
    )
    side.files.update({f"{name}/{file}": data for file, data in (files | names.MARKER).items()})
    if item_handler.handler:
        side.handlers[name] = item_handler.handler


def _plain_tree(value: Any) -> dict[str, bytes]:
    """Returns the files of an Orbax tree of numbers and strings.

    Each number is a Zarr array in a folder of its own.
    """
    files, strings = {}, {}
    for keys, leaf in jax.tree.leaves_with_path(value):
        name = array_name(to_path(keys))
        if isinstance(leaf, str):
            strings[name] = leaf
            continue
        array = np.asarray(leaf)
        files[f"{name}/.zarray"] = json.dumps(_zarray(array.dtype.str)).encode()
        files[f"{name}/0"] = array.tobytes()
    rows = describe_nodes(
        nodes_of(value),
        lambda leaf: {"value_type": "string" if isinstance(leaf, str) else "scalar"},
    )
    tree = {"tree_metadata": rows, "use_ocdbt": False, "use_zarr3": False, "custom_metadata": None}
    documents = {names.TREE_METADATA: tree, STRINGS: strings}
    return files | {name: json.dumps(document).encode() for name, document in documents.items()}


def _zarray(dtype: str) -> Json:
    nothing = dict.fromkeys(("compressor", "fill_value", "filters"))
    return {"shape": [], "chunks": [], "dtype": dtype, "order": "C", "zarr_format": 2, **nothing}
