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
_FLAX_STEP = re.compile(r"checkpoint_[0-9]+")  # The name counts even if the file is damaged.
_LOGS = re.compile(r"\.(csv|html|jpe?g|jsonl?|log|md|npy|png|py|toml|txt|ya?ml)$|tfevents", re.I)

_STEP_FILES = frozenset({names.STEP_METADATA, names.COMMIT_MARKER})

# How far `find_checkpoint` looks into a folder of logs.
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


def _is_tree(folder: Entries | None) -> bool:
    return not names.TREE_FILES.isdisjoint(folder or ())


def is_msgpack(file: StoragePath) -> bool:
    """Returns whether a file begins like a msgpack checkpoint of Flax or older Orbax."""
    return _MSGPACK.match(file.read(16) or b"") is not None


def items_of(step: StoragePath, entries: Entries) -> dict[str, Entries]:
    """Returns the entries of each Orbax item in a checkpoint, by name. A bare tree is at ""."""
    if _is_item(step, entries):
        return {"": entries}
    items = {}
    for name in sorted(entries):
        if not entries[name]:
            continue
        folder = (step / name).list() or {}
        if _is_item(step / name, folder):
            items[name] = folder
    return items


def _is_item(place: StoragePath, folder: Entries) -> bool:
    if _is_tree(folder):
        return True
    has_aggregate = folder.get(names.AGGREGATE) is False
    return has_aggregate and is_msgpack(place / names.AGGREGATE)


def is_checkpoint(place: StoragePath, entries: Entries | None) -> bool:
    """Returns whether `place` is one checkpoint, bare tree or msgpack file, rather than a run."""
    if entries is None:
        return is_msgpack(place)
    if _is_tree(entries) or names.CLAIM in entries or not _STEP_FILES.isdisjoint(entries):
        return True
    if any(is_folder and is_index(name) for name, is_folder in entries.items()):
        return False
    return bool(items_of(place, _possible_items(place, entries)))


def _possible_items(place: StoragePath, entries: Entries) -> Entries:
    """Returns the entries that could be items, which would make `place` a checkpoint.

    The less the folder is named like a checkpoint, the fewer entries qualify. `weights/` could be
    an item in `300/`, but not in `step_300/`, where `state/` could. In `runs/`, neither could.
    """
    if is_index(place.name):
        allowed = list(entries)
    elif names.step_number(place.name) is not None:
        allowed = [names.AGGREGATE, *names.MAIN_ITEMS]
    else:
        allowed = [names.AGGREGATE]
    possible = {}
    for name in allowed:
        if name in entries and names.step_number(name) is None and not names.is_withdrawn(name):
            possible[name] = entries[name]
    return possible


def status_of(step: StoragePath, is_folder: bool, *, renames: bool) -> Status:
    """Returns the status of one entry of a run.

    `renames` is true if checkpoints appear whole on this storage, and false if they are written in
    place.
    """
    entries = step.list() if is_folder else None
    if entries is None:
        return _status_without_folder(step, is_folder)
    if names.COMMIT_MARKER in entries:
        return Status.COMMITTED
    if names.CLAIM in entries or not entries:
        return Status.UNFINISHED
    if names.STEP_METADATA in entries:
        return _status_by_metadata(step)
    items = items_of(step, entries)
    if not items:
        return Status.UNFINISHED if _has_begun_an_item(step, entries) else Status.OTHER
    # Older Orbax committed by a rename alone, with no marker, so the final name is proof enough.
    if renames:
        return Status.COMMITTED
    # Without renames the name proves nothing. Yet this may be a whole checkpoint that was copied
    # from a disk, so each item's own files decide.
    statuses = [_status_of_item(item) for item in items.values()]
    for status in (Status.UNPROVEN, Status.UNFINISHED):
        if status in statuses:
            return status
    return Status.COMMITTED


def _status_without_folder(step: StoragePath, was_listed_as_folder: bool) -> Status:
    if step.is_link() and not step.walk():
        return Status.UNPROVEN
    if was_listed_as_folder:
        return Status.OTHER  # It has been deleted since.
    if _FLAX_STEP.fullmatch(step.name) or is_msgpack(step):
        return Status.COMMITTED
    return Status.OTHER


def _status_by_metadata(step: StoragePath) -> Status:
    """Returns the status by the commit timestamp, which Orbax writes after all the arrays."""
    try:
        metadata = (step / names.STEP_METADATA).read_json()
    except DamageError:
        # Then a restore reports the damage, instead of passing the checkpoint over as unfinished.
        return Status.COMMITTED
    if metadata.get("commit_timestamp_nsecs") is None:
        return Status.UNFINISHED
    return Status.COMMITTED


def _has_begun_an_item(step: StoragePath, entries: Entries) -> bool:
    """Returns whether an item has only parts or array folders, which a writer creates first."""
    for item in names.MAIN_ITEMS:
        if not entries.get(item):
            continue
        inner = (step / item).list() or {}
        if all(is_folder or name.startswith(names.PART) for name, is_folder in inner.items()):
            return True
    return False


def _status_of_item(item: Entries) -> Status:
    if names.INDEX in item or names.COMMIT_MARKER in item:
        return Status.COMMITTED
    if any(name.startswith(names.PART) for name in item):
        return Status.UNFINISHED
    return Status.UNPROVEN


def find_checkpoint(
    place: StoragePath, is_folder: bool, depth: int = 0
) -> ForeignCheckpoint | None:
    """Returns a checkpoint of Orbax, Flax or Equinox at or below `place`, if it finds one."""
    if names.STAGING_SUFFIX in place.name or (depth and names.ASIDE.fullmatch(place.name)):
        return None
    if not is_folder:
        return _recognise_file(place)
    entries = place.list() or {}
    if _is_tree(entries) or ".zarray" in entries or not _STEP_FILES.isdisjoint(entries):
        return ForeignCheckpoint(place, "Orbax")
    if depth >= _MAX_DEPTH:
        return None
    candidates = [name for name in entries if entries[name] or not _LOGS.search(name)]
    candidates.sort(key=lambda name: (names.step_number(name) is None, name))  # Numbered first.
    width = _MAX_WIDTH // 4**depth
    for name in candidates[:width]:
        foreign = find_checkpoint(place / name, entries[name], depth + 1)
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


def step_of(place: StoragePath) -> StoragePath:
    """Returns the checkpoint whose main item is `place`, or else `place` itself.

    A restore needs the whole checkpoint: the manifest and the item `nnx_aux` lie outside `place`.
    """
    if place.name not in names.MAIN_ITEMS or not _is_tree(place.list()):
        return place
    parent = place.parent
    if is_index(parent.name) or not _STEP_FILES.isdisjoint(parent.list() or ()):
        return parent
    return place
