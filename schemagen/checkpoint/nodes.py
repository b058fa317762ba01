"""The nodes of an Orbax tree, as its `_METADATA` file lists them.

If the metadata is damaged, these functions raise AttributeError, KeyError or TypeError.
"""

from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

from schemagen.fields import Json
from schemagen.plan.paths import Path

# Orbax's words for an empty container, and for the two kinds of key.
EMPTY_TYPES: dict[type, str] = {list: "List", tuple: "Tuple", dict: "Dict"}
SEQUENCE_KEY, DICT_KEY = 1, 2
STRINGS = "_strings.json"  # The file in which a tree keeps its strings.
_EMPTY_WORDS = ("None", "NamedTuple", *EMPTY_TYPES.values())


class Node(NamedTuple):
    """A value, or an empty container."""

    path: Path
    value_type: str
    is_empty: bool
    is_skipped: bool  # Whether no array is stored for it.

    def empty_container(self) -> Any:
        kinds = {word: kind for kind, word in EMPTY_TYPES.items()}
        return kinds.get(self.value_type, type(None))()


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


def nest(nodes: Iterable[tuple[Path, Any]], lists: Set[Path] = frozenset()) -> Any:
    """The tree that has these nodes. Of two at one path, the first stays."""
    tree: dict[str, Any] = {}
    for path, node in nodes:
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch.setdefault(path[-1], node)
    return _with_lists(tree, (), lists)


def _with_lists(node: Any, path: Path, lists: Set[Path]) -> Any:
    if not isinstance(node, dict) or not node:
        return node
    children = {key: _with_lists(child, (*path, key), lists) for key, child in node.items()}
    if path not in lists:
        return children
    return [children.get(str(index)) for index in range(max(map(int, children)) + 1)]


def _path(row: Json) -> Path:
    return tuple(str(key["key"]) for key in row["key_metadata"])
