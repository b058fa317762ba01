"""Describes an Orbax checkpoint from its `_METADATA` files and its manifest.

An *item* is one tree in a checkpoint. If the checkpoint has a manifest, no array is opened.

The functions that walk an item's metadata raise AttributeError, KeyError or TypeError if it is
damaged.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from schemagen.checkpoint import step_metrics
from schemagen.checkpoint.manifest import Manifest, decode_manifest
from schemagen.errors import DamageError, StorageError
from schemagen.fields import Json
from schemagen.plan.inventory import FROZEN_ITEM, Leaf
from schemagen.plan.layouts import AUX_KEY, ITEMS
from schemagen.plan.paths import Path
from schemagen.storage import listing, names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import StoragePath

# Orbax's words for an empty container, and for the two kinds of key.
EMPTY_TYPES: dict[type, str] = {list: "List", tuple: "Tuple", dict: "Dict"}
SEQUENCE_KEY, DICT_KEY = 1, 2
STRINGS = "_strings.json"  # The file in which a tree keeps its strings.
_EMPTY_WORDS = ("None", "NamedTuple", *EMPTY_TYPES.values())


class MetadataNode(NamedTuple):
    """One entry in the metadata of an item's tree: a value or an empty container."""

    path: Path
    value_type: str
    is_empty: bool
    is_skipped: bool  # Whether no array is stored for it.

    def empty_container(self) -> Any:
        """Returns the empty list, tuple or dict that this node stands for, or else None."""
        kinds = {word: kind for kind, word in EMPTY_TYPES.items()}
        return kinds.get(self.value_type, type(None))()


def nodes_in(metadata: Json, root: Path = ()) -> Iterator[MetadataNode]:
    """Yields the nodes that an item's metadata lists, with `root` before each path."""
    for row in metadata["tree_metadata"].values():
        value = row["value_metadata"]
        is_empty = value["value_type"] in _EMPTY_WORDS
        is_skipped = is_empty or bool(value["skip_deserialize"])
        yield MetadataNode(root + path_of(row), value["value_type"], is_empty, is_skipped)


def lists_in(metadata: Json, root: Path) -> Iterator[Path]:
    """Yields the path of each list in an item's tree, once for every node under it."""
    for row in metadata["tree_metadata"].values():
        path = path_of(row)
        for depth, key in enumerate(row["key_metadata"]):
            if key["key_type"] == SEQUENCE_KEY:
                yield root + path[:depth]


def nest(nodes: Iterable[tuple[Path, Any]], lists: Set[Path] = frozenset()) -> Any:
    """Builds a tree of dicts from paths and nodes, with lists at the paths in `lists`.

    If two nodes have the same path, the first is kept. The node 7 at `("a", "1")` gives
    `{"a": {"1": 7}}`, or `{"a": [None, 7]}` if `lists` has `("a",)`.
    """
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


def path_of(row: Json) -> Path:
    """Returns the path of one row of an item's `tree_metadata`."""
    return tuple(str(key["key"]) for key in row["key_metadata"])


class Format(NamedTuple):
    """The storage format of an item's arrays."""

    ocdbt: bool
    zarr3: bool
    stores_zeros: bool  # Older writers left out chunks that held only the fill value.


class ItemFolder(NamedTuple):
    """The folder of one item, with its listing and its parsed `_METADATA`."""

    place: StoragePath
    entries: Entries
    metadata: Json  # Empty for the oldest trees, which have only a msgpack file.

    @property
    def format(self) -> Format:
        return Format(
            ocdbt=bool(self.metadata.get("use_ocdbt", names.INDEX in self.entries)),
            zarr3=bool(self.metadata.get("use_zarr3")),
            stores_zeros=bool(self.metadata.get("store_array_data_equal_to_fill_value")),
        )


class Item(NamedTuple):
    """What a reader needs to know to open the arrays of one item."""

    format: Format
    aggregated: frozenset[Path] = frozenset()  # The leaves that lie in its msgpack file.


@dataclass(frozen=True)
class OrbaxCheckpoint:
    """The description of an Orbax checkpoint, whose items together form one tree."""

    manifest: Manifest
    items: dict[str, Item]  # By name. A tree saved by itself is one item, named "".
    # The item at the root of the tree. Other items lie under their names, as all do if it is None.
    main: str | None

    def locate(self, leaf: Leaf) -> tuple[str, Path]:
        """Returns the item that holds a leaf's array, and the array's path in that item."""
        disk = leaf.disk or ("",)
        if self.main is None or (disk[0] in self.items and disk[0] != self.main):
            return disk[0], disk[1:]
        return self.main, disk


def manifest_in(metadata: Json, step: StoragePath) -> Manifest | None:
    """Decodes the manifest in a checkpoint's metadata, or returns None if there is none."""
    if not _is_ours(metadata):
        return None
    return decode_manifest(metadata["custom_metadata"][names.OUR_KEY], _manifest_name(step))


def describe(
    step: StoragePath, entries: Entries, folders: Mapping[str, ItemFolder]
) -> OrbaxCheckpoint | None:
    """Describes a checkpoint from its manifest, or returns None if another writer made it."""
    manifest = None
    if names.STEP_METADATA in entries:
        manifest = manifest_in((step / names.STEP_METADATA).read_json(), step)
    if manifest is None:
        _require_another_writers(step, folders)
        return None

    manifest = manifest.with_metrics(step_metrics.added(step, entries))
    items = {name: Item(folder.format) for name, folder in folders.items()}
    trees = {name: folder for name, folder in folders.items() if name not in manifest.extras}
    main = None if manifest.inventory.layout == ITEMS.name else main_item(trees or folders)
    checkpoint = OrbaxCheckpoint(manifest, items, main)
    lost = set()
    for leaf in manifest.inventory.leaves:
        item, _ = checkpoint.locate(leaf)
        if leaf.disk and item not in items:
            lost.add(item)
    if lost:
        raise DamageError(f"{step} lacks its item {min(lost)}.")
    return checkpoint


def _require_another_writers(step: StoragePath, folders: Mapping[str, ItemFolder]) -> None:
    """Raises DamageError if a checkpoint without a manifest was written by schemagen."""
    if not any(_is_ours(folder.metadata) for folder in folders.values()):
        return
    if "" not in folders:
        raise DamageError(
            f"{_manifest_name(step)} is missing, although schemagen wrote this checkpoint."
        )
    raise DamageError(
        f"{step} is one item of a checkpoint, without its {names.STEP_METADATA}, so its "
        "checksums are lost. Copy the whole folder of the checkpoint, as `schemagen copy` does."
    )


def _require_no_dangling_item(step: StoragePath, entries: Entries) -> None:
    for name in (*names.MAIN_ITEMS, AUX_KEY):
        if entries.get(name) is False and (step / name).is_link():
            raise StorageError(f"{step / name} is a link to nowhere. Is its disk mounted?")


def item_folders(step: StoragePath, entries: Entries) -> dict[str, ItemFolder]:
    """Returns the items of a checkpoint that are Orbax trees, by name."""
    _require_no_dangling_item(step, entries)
    folders = {}
    for name, inner in listing.items_of(step, entries).items():
        place = step / name
        if names.TREE_METADATA not in inner and names.AGGREGATE in inner:
            metadata = {}  # The oldest trees have their structure in the msgpack file alone.
        else:
            metadata = (place / names.TREE_METADATA).read_json()
        folders[name] = ItemFolder(place, inner, metadata)
    if not folders:
        raise DamageError(f"{step} holds no Orbax tree.")
    return folders


def main_item(folders: Mapping[str, ItemFolder]) -> str | None:
    """Returns the name of the item at the root of the state's tree, or None if no item is."""
    for name in names.MAIN_ITEMS:
        if name in folders:
            return name
    candidates = [name for name in folders if name not in (AUX_KEY, FROZEN_ITEM)]
    if len(candidates) == 1:
        return candidates[0]
    return None


def _is_ours(metadata: Json) -> bool:
    custom = metadata.get("custom_metadata")
    return isinstance(custom, dict) and names.OUR_KEY in custom


def _manifest_name(step: StoragePath) -> str:
    return f"The manifest in {step / names.STEP_METADATA}"
