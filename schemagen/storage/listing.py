"""Tells from the files in a folder whether it is a checkpoint, and whether that is committed.

An *item* is one tree in a checkpoint. A *bare tree* is an item with no checkpoint around it.
Writers put an item's arrays into *parts*, which are databases that its index later joins. Older
Orbax kept small leaves in the item's *aggregate*, a msgpack file.
"""

import enum
import re
from typing import NamedTuple

from schemagen.errors import DamageError
from schemagen.plan.paths import is_index
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import StoragePath

# The start of a msgpack map whose first key is a string.
_MSGPACK = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)
_NPY = b"\x93NUMPY"  # The start of Equinox's file, which holds NumPy arrays end to end.
_FLAX_NAME = re.compile(r"checkpoint_[0-9]+")  # The name counts even if the file is damaged.
_LOGS = re.compile(r"\.(csv|html|jpe?g|jsonl?|log|md|npy|png|py|toml|txt|ya?ml)$|tfevents", re.I)

# How far `find_foreign_checkpoint` looks into a folder of logs.
_MAX_DEPTH, _MAX_WIDTH = 3, 256


class Status(enum.Enum):
    """What an entry of a run's folder turns out to be."""

    COMMITTED = enum.auto()
    UNFINISHED = enum.auto()  # Being written or deleted, or left so by a killed job.
    # Another writer's checkpoint whose files do not show if it was finished, or a dangling link.
    UNPROVEN = enum.auto()
    OTHER = enum.auto()  # Not a checkpoint: the user's own, or gone since it was listed.


class StepFolder(NamedTuple):
    """The folder or file of one checkpoint in a run, with its step and status."""

    number: int
    place: StoragePath
    status: Status

    @property
    def is_committed(self) -> bool:
        """Whether its writer has committed the checkpoint."""
        return self.status is Status.COMMITTED


class ForeignCheckpoint(NamedTuple):
    """A checkpoint that another library wrote, and that library's name."""

    place: StoragePath
    writer: str  # "Orbax", "Flax" or "Equinox".


def _has_tree_files(entries: Entries) -> bool:
    return any(name in entries for name in names.TREE_FILES)


def _has_checkpoint_files(entries: Entries) -> bool:
    return names.STEP_METADATA in entries or names.COMMIT_MARKER in entries


def is_msgpack(file: StoragePath) -> bool:
    """Returns whether a file begins like a msgpack checkpoint of Flax or older Orbax."""
    return _MSGPACK.match(file.read(16) or b"") is not None


def items_of(checkpoint: StoragePath, entries: Entries) -> dict[str, Entries]:
    """Returns the entries of each Orbax item in a checkpoint, by name. A bare tree is at ""."""
    if _is_item(checkpoint, entries):
        return {"": entries}
    folders = [name for name, is_folder in entries.items() if is_folder]
    items = {}
    for name in sorted(folders):
        contents = (checkpoint / name).list() or {}
        if _is_item(checkpoint / name, contents):
            items[name] = contents
    return items


def _is_item(place: StoragePath, entries: Entries) -> bool:
    if _has_tree_files(entries):
        return True
    has_aggregate = names.AGGREGATE in entries and not entries[names.AGGREGATE]
    return has_aggregate and is_msgpack(place / names.AGGREGATE)


def is_checkpoint(place: StoragePath, entries: Entries | None) -> bool:
    """Returns whether `place` is one checkpoint, bare tree or msgpack file, rather than a run."""
    if entries is None:
        return is_msgpack(place)
    if _has_tree_files(entries) or _has_checkpoint_files(entries) or names.CLAIM in entries:
        return True
    if any(is_folder and is_index(name) for name, is_folder in entries.items()):
        return False
    candidates = {name: entries[name] for name in _possible_items(place.name, entries)}
    return bool(items_of(place, candidates))


def _possible_items(folder_name: str, entries: Entries) -> list[str]:
    """Returns the entries that could be items, which would make their folder a checkpoint.

    `weights/` could be an item in `300/` or `step_300/`, but not in `runs/`. Nor could it in a
    `run_3/` that also holds numbered checkpoints.
    """
    others = [x for x in entries if names.step_number(x) is None and not names.is_withdrawn(x)]
    if is_index(folder_name):
        return others
    if names.step_number(folder_name) is None:
        return [name for name in others if name == names.AGGREGATE]
    if len(others) == len(entries):
        return others
    return [name for name in others if name in (names.AGGREGATE, *names.MAIN_ITEMS)]


def enclosing_checkpoint(place: StoragePath) -> StoragePath:
    """Returns the checkpoint whose main item is `place`, or else `place` itself.

    A restore needs the whole checkpoint: the manifest and the item `nnx_aux` lie outside `place`.
    """
    if place.name not in names.MAIN_ITEMS or not _has_tree_files(place.list() or {}):
        return place
    parent = place.parent
    if is_index(parent.name) or _has_checkpoint_files(parent.list() or {}):
        return parent
    return place


def status_of(place: StoragePath, is_folder: bool, *, renames: bool) -> Status:
    """Returns the status of one entry of a run.

    `renames` is true if checkpoints appear whole on this storage, and false if they are written in
    place.
    """
    entries = place.list() if is_folder else None
    if entries is None:
        return _status_without_folder(place, is_folder)
    if names.COMMIT_MARKER in entries:
        return Status.COMMITTED
    if names.CLAIM in entries or not entries:
        return Status.UNFINISHED
    if names.STEP_METADATA in entries:
        return _status_by_metadata(place)
    items = items_of(place, entries)
    if not items:
        return Status.UNFINISHED if _has_begun_an_item(place, entries) else Status.OTHER
    if renames:  # Older Orbax committed by a rename alone, so the final name is proof enough.
        return Status.COMMITTED
    # Here the name proves nothing, yet this may be a whole checkpoint that was copied from a disk.
    statuses = {_status_of_item(item) for item in items.values()}
    if Status.UNPROVEN in statuses:
        return Status.UNPROVEN
    if Status.UNFINISHED in statuses:
        return Status.UNFINISHED
    return Status.COMMITTED


def _status_without_folder(place: StoragePath, was_listed_as_folder: bool) -> Status:
    if place.is_link() and not place.walk():
        return Status.UNPROVEN
    if was_listed_as_folder:
        return Status.OTHER  # It has been deleted since.
    if _FLAX_NAME.fullmatch(place.name) or is_msgpack(place):
        return Status.COMMITTED
    return Status.OTHER


def _status_by_metadata(checkpoint: StoragePath) -> Status:
    """Returns the status by the commit timestamp, which Orbax writes after all the arrays."""
    try:
        metadata = (checkpoint / names.STEP_METADATA).read_json()
    except DamageError:
        # Then a restore reports the damage, instead of passing the checkpoint over as unfinished.
        return Status.COMMITTED
    if metadata.get("commit_timestamp_nsecs") is None:
        return Status.UNFINISHED
    return Status.COMMITTED


def _has_begun_an_item(place: StoragePath, entries: Entries) -> bool:
    """Returns whether an item has only parts or array folders, which a writer creates first."""
    for item in names.MAIN_ITEMS:
        if not entries.get(item):
            continue
        contents = (place / item).list() or {}
        if all(is_folder or name.startswith(names.PART) for name, is_folder in contents.items()):
            return True
    return False


def _status_of_item(item: Entries) -> Status:
    if names.INDEX in item or names.COMMIT_MARKER in item:
        return Status.COMMITTED
    if any(name.startswith(names.PART) for name in item):
        return Status.UNFINISHED
    return Status.UNPROVEN


def find_foreign_checkpoint(
    place: StoragePath, is_folder: bool, depth: int = 0
) -> ForeignCheckpoint | None:
    """Returns a checkpoint of Orbax, Flax or Equinox at or below `place`, if it finds one."""
    is_set_aside = depth > 0 and names.ASIDE.fullmatch(place.name)
    if is_set_aside or names.STAGING_SUFFIX in place.name:
        return None
    if not is_folder:
        return _recognise_file(place)
    entries = place.list() or {}
    if _has_tree_files(entries) or _has_checkpoint_files(entries) or ".zarray" in entries:
        return ForeignCheckpoint(place, "Orbax")
    if depth >= _MAX_DEPTH:
        return None
    candidates = [name for name in entries if entries[name] or not _LOGS.search(name)]
    candidates.sort(key=lambda name: (names.step_number(name) is None, name))  # Numbered first.
    width = _MAX_WIDTH // 4**depth
    for name in candidates[:width]:
        foreign = find_foreign_checkpoint(place / name, entries[name], depth + 1)
        if foreign is not None:
            return foreign
    return None


def _recognise_file(file: StoragePath) -> ForeignCheckpoint | None:
    head = file.read(16) or b""
    if head.startswith(_NPY) and not file.name.lower().endswith(".npy"):
        return ForeignCheckpoint(file, "Equinox")
    if _MSGPACK.match(head):
        return ForeignCheckpoint(file, "Flax")
    return None
