"""The nodes of an Orbax tree, as its `_METADATA` file lists them.

If the metadata is damaged, these functions raise AttributeError, KeyError or TypeError.
"""

from collections.abc import Iterator
from typing import NamedTuple

from schemagen.fields import Json
from schemagen.plan.paths import Path

# Orbax's words for an empty container, and for the two kinds of key.
EMPTY_TYPES: dict[type, str] = {list: "List", tuple: "Tuple", dict: "Dict"}
SEQUENCE_KEY, DICT_KEY = 1, 2
_EMPTY_WORDS = ("None", "NamedTuple", *EMPTY_TYPES.values())


class Node(NamedTuple):
    """A value, or an empty container."""

    path: Path
    value_type: str
    is_empty: bool
    is_skipped: bool  # Whether no array is stored for it.


def nodes_in(metadata: Json, root: Path = ()) -> Iterator[Node]:
    for row in metadata["tree_metadata"].values():
        value = row["value_metadata"]
        is_empty = value["value_type"] in _EMPTY_WORDS
        is_skipped = is_empty or bool(value["skip_deserialize"])
        yield Node(root + _path(row), value["value_type"], is_empty, is_skipped)


def lists_in(metadata: Json, root: Path) -> Iterator[Path]:
    """The containers that are lists, once for each node in them."""
    for row in metadata["tree_metadata"].values():
        path = _path(row)
        for depth, key in enumerate(row["key_metadata"]):
            if key["key_type"] == SEQUENCE_KEY:
                yield root + path[:depth]


def _path(row: Json) -> Path:
    return tuple(str(key["key"]) for key in row["key_metadata"])
