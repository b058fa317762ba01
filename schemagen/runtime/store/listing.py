"""Which of a folder's entries are steps."""

import re
from collections.abc import Callable
from typing import NamedTuple

from etils import epath

from schemagen.core.paths import is_index
from schemagen.runtime.store import storage
from schemagen.runtime.store.storage import COMMIT_MARKER, MAIN_ITEMS, STEP_METADATA, TREE_METADATA

_PREFIXED_STEP = re.compile(r"\w+_([0-9]{1,18})")


class Listing(NamedTuple):
    committed: dict[int, epath.Path]
    unfinished: dict[int, epath.Path]


def is_tree(path: epath.Path) -> bool:
    return any((path / name).exists() for name in (TREE_METADATA, "manifest.ocdbt", "_sharding"))


def is_checkpoint(path: epath.Path) -> bool:
    """Whether it is one step or one bare tree, as opposed to a run."""
    if is_tree(path) or (path / STEP_METADATA).exists() or (path / COMMIT_MARKER).exists():
        return True
    return is_index(path.name) and any(
        is_tree(item) for item in folders(path) if not is_index(item.name)
    )


def step_number(path: epath.Path) -> int | None:
    if is_index(path.name):
        return int(path.name)
    return int(match[1]) if (match := _PREFIXED_STEP.fullmatch(path.name)) else None


def folders(path: epath.Path) -> list[epath.Path]:
    return [entry for entry in path.iterdir() if entry.is_dir()] if path.is_dir() else []


def step_of(path: epath.Path) -> epath.Path:
    """For the main item of a step, the step: the manifest and `nnx_aux` lie beside the item."""
    marks = (path.parent / name for name in (STEP_METADATA, COMMIT_MARKER))
    in_step = is_index(path.parent.name) or any(mark.exists() for mark in marks)
    return path.parent if path.name in MAIN_ITEMS and in_step and is_tree(path) else path


def list_steps(run: epath.Path, is_committed: Callable[[epath.Path], bool]) -> Listing:
    with storage.reading(run):
        listing, entries = Listing({}, {}), folders(run)
        for folder in (folder for folder in entries if is_index(folder.name)):
            side = listing.committed if is_committed(folder) else listing.unfinished
            side[int(folder.name)] = folder
        # Orbax's `step_prefix`. Beside plain steps, `best_900` is somebody's copy.
        for f in [] if listing.committed else sorted(entries):
            if _PREFIXED_STEP.fullmatch(f.name) and is_checkpoint(f) and is_committed(f):
                listing.committed[step_number(f) or 0] = f
        return listing
