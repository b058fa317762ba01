"""The documents by which Orbax knows a tree, as Orbax writes them.

Importing Orbax for these alone would add a quarter to the time of a restart. Tests compare each
with Orbax's own.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from schemagen.arrays.keypaths import to_path
from schemagen.checkpoint.nodes import DICT_KEY, EMPTY_TYPES, SEQUENCE_KEY
from schemagen.fields import Json

# The names under which a step lists the readers of its items.
TREE_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
JSON_HANDLER = "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler"


def describe_nodes(tree: Any, describe_leaf: Callable[[Any], Json]) -> Json:
    """The leaves of `tree` are numbers or strings."""
    rows = {}
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_childless):
        value = {"value_type": EMPTY_TYPES.get(type(node), "None"), "skip_deserialize": True}
        if isinstance(node, int | float | str):
            value = {"skip_deserialize": False, **describe_leaf(node)}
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
    if not isinstance(sharding, NamedSharding):
        device = next(iter(sharding.device_set))
        return json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": str(device)})
    mesh: Any = sharding.mesh
    described = {
        "sharding_type": "NamedSharding",
        "shape": mesh.axis_sizes,
        "axis_names": mesh.axis_names,
        "axis_types": list(map(str, mesh.axis_types)),
        "partition_spec": tuple(sharding.spec),
        "device_mesh": {"mesh": jax.tree.map(lambda x: {"id": x.id}, mesh.devices.tolist())},
    }
    return json.dumps(described)
