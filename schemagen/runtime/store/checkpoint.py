"""One stored step or bare tree, described without reading any array."""

from dataclasses import dataclass

from etils import epath

from schemagen.core.documents import Manifest, decode_manifest
from schemagen.core.errors import DamageError, warn
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.layouts.base import AUX_KEY
from schemagen.core.paths import Path, is_index
from schemagen.runtime.store import storage
from schemagen.runtime.store.directory import is_tree
from schemagen.runtime.store.storage import COMMIT_MARKER, OUR_KEY, STEP_METADATA, TreeFormat

# What schemagen, MaxText and Orbax's managers call the item that holds the state.
MAIN_ITEMS = ("state", "items", "default")


@dataclass(frozen=True)
class Checkpoint:
    """The same on every host, so it holds no path. Its items form one tree."""

    manifest: Manifest
    items: dict[str, TreeFormat]  # "" for a bare tree.
    main: str | None  # The item at the root of the tree; each other one is a key of it.

    @property
    def inventory(self) -> Inventory:
        return self.manifest.inventory

    def locate(self, disk: Path) -> tuple[str, Path]:
        """The item that holds an array, and its path there."""
        if self.main is None or (disk[0] in self.items and disk[0] != self.main):
            return disk[0], disk[1:]
        return self.main, disk


def step_of(path: epath.Path) -> epath.Path:
    """For the main item of a step, the step: the manifest and `nnx_aux` lie beside the item."""
    marks = (path.parent / name for name in (STEP_METADATA, COMMIT_MARKER))
    in_step = is_index(path.parent.name) or any(mark.exists() for mark in marks)
    return path.parent if path.name in MAIN_ITEMS and in_step and is_tree(path) else path


def describe(path: epath.Path) -> Checkpoint:
    with storage.reading(path):
        bare = is_tree(path)
        names = (
            [""] if bare else sorted(p.name for p in path.iterdir() if p.is_dir() and is_tree(p))
        )
        items = {name: storage.read_tree_format(path / name) for name in names}
        has_metadata = (path / STEP_METADATA).exists()
    if not items:
        raise DamageError(f"{path} holds no Orbax tree.")
    candidates = [name for name in items if name != AUX_KEY]
    main = next((name for name in MAIN_ITEMS if name in items), None)
    if main is None and len(candidates) == 1:
        (main,) = candidates

    origin = f"The manifest in {path / STEP_METADATA}"
    custom = (
        storage.read_json(path / STEP_METADATA).get("custom_metadata") if has_metadata else None
    )
    if isinstance(custom, dict) and OUR_KEY in custom:
        return Checkpoint(decode_manifest(custom[OUR_KEY], origin), items, main)
    if any(tree.ours for tree in items.values()):
        if not bare:
            raise DamageError(f"{origin} is missing, although schemagen wrote this step.")
        warn(f"{path} lies outside its step, which holds the manifest, so no checksum is checked.")

    leaves: list[Leaf] = []
    for name in items:
        prefix = () if name == main else (name,)
        for leaf in storage.read_tree_leaves(path / name):
            leaves.append(leaf._replace(path=prefix + leaf.path, disk=prefix + leaf.path))
    if not leaves or len({leaf.path for leaf in leaves}) < len(leaves):
        raise DamageError(f"{path} holds {'one array twice' if leaves else 'no array'}.")
    return Checkpoint(Manifest(Inventory(tuple(leaves))), items, main)
