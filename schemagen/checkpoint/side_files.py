"""A step's metrics and plain extras as Orbax stores them, for code that reads no manifest."""

import json
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.arrays.keypaths import to_path
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.nodes import STRINGS
from schemagen.checkpoint.orbax_files import JSON_HANDLER, describe_nodes
from schemagen.fields import Json
from schemagen.history.homes import METRICS, Home
from schemagen.plan.layouts.base import array_name
from schemagen.state import tagged
from schemagen.storage import names


class SideFiles(NamedTuple):
    files: dict[str, bytes]
    handlers: dict[str, str]
    custom: Json


def side_files(manifest: Manifest) -> SideFiles:
    side, homes = SideFiles({}, {}, {}), manifest.history.homes
    if manifest.notes.metrics:
        home = Home("json", homes.get(METRICS, Home("json")).handler or JSON_HANDLER, METRICS)
        _add_item(side, METRICS, home, dict(manifest.notes.metrics))
    for name, extra in manifest.extras.items():
        if extra.kind != "value" or name not in homes or homes[name].kind == "other":
            continue
        value = as_json(tagged.decode(extra.states[0]))
        if homes[name].kind == "custom":
            side.custom[name] = value
        else:
            _add_item(side, name, homes[name], value)
    return side


def as_json(value: Any) -> Any:
    """An array becomes a list or a number, as it must for the old code too."""
    return json.loads(json.dumps(value, default=_simplify))


def _simplify(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _add_item(side: SideFiles, name: str, home: Home, value: Any) -> None:
    files = {home.file: json.dumps(value).encode()} if home.kind == "json" else _plain_tree(value)
    side.files.update({f"{name}/{file}": data for file, data in (files | names.MARKER).items()})
    if home.handler:
        side.handlers[name] = home.handler


def _plain_tree(value: Any) -> dict[str, bytes]:
    """An Orbax tree of numbers and strings. Each number is a Zarr array in a folder of its own."""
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
        value, lambda leaf: {"value_type": "string" if isinstance(leaf, str) else "scalar"}
    )
    tree = {"tree_metadata": rows, "use_ocdbt": False, "use_zarr3": False, "custom_metadata": None}
    documents = {names.TREE_METADATA: tree, STRINGS: strings}
    return files | {name: json.dumps(document).encode() for name, document in documents.items()}


def _zarray(dtype: str) -> Json:
    nothing = dict.fromkeys(("compressor", "fill_value", "filters"))
    return {"shape": [], "chunks": [], "dtype": dtype, "order": "C", "zarr_format": 2, **nothing}
