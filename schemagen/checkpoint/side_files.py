"""A step's metrics and plain extras as Orbax stores them, for code that reads no manifest."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.nodes import DICT_KEY, EMPTY_TYPES, SEQUENCE_KEY
from schemagen.fields import MAX_BYTES, Json, parse_json
from schemagen.history.homes import METRICS, Home
from schemagen.state import tagged
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import Place

STRINGS = "_strings.json"
_JSON_HANDLER = "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler"


class SideFiles(NamedTuple):
    files: dict[str, bytes]
    handlers: dict[str, str]
    custom: Json


def side_files(manifest: Manifest) -> SideFiles:
    side, homes = SideFiles({}, {}, {}), manifest.history.homes
    if manifest.notes.metrics:
        home = Home("json", homes.get(METRICS, Home("json")).handler or _JSON_HANDLER, METRICS)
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
    import numpy as np

    files, rows, strings = {}, {}, {}
    pending: list[tuple[tuple[int | str, ...], Any]] = [((), value)]
    for keys, node in pending:
        path = tuple(map(str, keys))
        if isinstance(node, dict | list) and node:
            children = node.items() if isinstance(node, dict) else enumerate(node)
            pending += [((*keys, key), child) for key, child in children]
            continue
        kind = EMPTY_TYPES.get(type(node), "None")
        if isinstance(node, str):
            kind, strings[".".join(path)] = "string", node
        elif isinstance(node, int | float):
            kind, array = "scalar", np.asarray(node)
            files[f"{'.'.join(path)}/.zarray"] = json.dumps(_zarray(array.dtype.str)).encode()
            files[f"{'.'.join(path)}/0"] = array.tobytes()
        rows[str(path)] = {
            "key_metadata": list(map(_describe_key, keys)),
            "value_metadata": {
                "value_type": kind,
                "skip_deserialize": kind not in ("string", "scalar"),
            },
        }
    tree = {"tree_metadata": rows, "use_ocdbt": False, "use_zarr3": False, "custom_metadata": None}
    documents = {names.TREE_METADATA: tree, STRINGS: strings}
    return files | {name: json.dumps(document).encode() for name, document in documents.items()}


def _describe_key(key: int | str) -> Json:
    return {"key": str(key), "key_type": SEQUENCE_KEY if isinstance(key, int) else DICT_KEY}


def _zarray(dtype: str) -> Json:
    nothing = dict.fromkeys(("compressor", "fill_value", "filters"))
    return {"shape": [], "chunks": [], "dtype": dtype, "order": "C", "zarr_format": 2, **nothing}


def stored_metrics(step: Place, entries: Entries, metadata: Json) -> Any:
    data = (step / METRICS / METRICS).read(MAX_BYTES) if entries.get(METRICS) else None
    try:
        return parse_json(data) if data else metadata.get("metrics")
    except ValueError:
        return None  # Orbax, too, takes the step for one without metrics.


def read_metrics(step: Place, entries: Entries, metadata: Json) -> dict[str, float]:
    """Of another writer's step: those that are numbers."""
    stored = stored_metrics(step, entries, metadata)
    if not isinstance(stored, Mapping):
        return {}
    return {name: value for name, value in stored.items() if type(value) in (int, float)}
