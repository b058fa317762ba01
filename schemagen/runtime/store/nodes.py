"""The nodes of an Orbax tree, as its `_METADATA` file lists them."""

from collections.abc import Iterator
from typing import NamedTuple

from schemagen.core.documents import Json
from schemagen.core.paths import Path

# Orbax's words for an empty container, and for the two kinds of key.
EMPTY_TYPES: dict[type, str] = {list: "List", tuple: "Tuple", dict: "Dict"}
SEQUENCE_KEY, DICT_KEY = 1, 2


class Node(NamedTuple):
    """A value, or an empty container."""

    path: Path
    lists: list[Path]  # The containers above it that are lists.
    value_type: str
    is_skipped: bool  # Whether no array is stored for it.

    @property
    def is_empty(self) -> bool:
        return self.value_type in ("None", "NamedTuple", *EMPTY_TYPES.values())


def nodes_in(metadata: Json) -> Iterator[Node]:
    """Raises AttributeError, KeyError or TypeError if the metadata is damaged."""
    for row in metadata["tree_metadata"].values():
        path: Path = ()
        lists = []
        for key in row["key_metadata"]:
            if key.get("key_type") == SEQUENCE_KEY:
                lists.append(path)
            path = (*path, str(key["key"]))
        value = row["value_metadata"]
        yield Node(path, lists, value["value_type"], bool(value.get("skip_deserialize")))
