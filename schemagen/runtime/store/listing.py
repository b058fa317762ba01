"""What one entry of a run is, by the evidence in it."""

import enum
import re
from typing import NamedTuple

from schemagen.core.errors import DamageError
from schemagen.core.paths import is_index
from schemagen.runtime.store import names
from schemagen.runtime.store.backends.base import Entries
from schemagen.runtime.store.files import Place

# A map whose first key is a string; and the first of the arrays that Equinox writes end to end.
_MSGPACK = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[ -~]", re.DOTALL)
_NPY = b"\x93NUMPY"
_FLAX_STEP = re.compile(r"checkpoint_[0-9]+")  # Whatever is left of its bytes.
_LOGS = re.compile(r"\.(csv|html|jpe?g|jsonl?|log|md|npy|png|py|toml|txt|ya?ml)$|tfevents", re.I)

# How far `find_checkpoint` looks into a folder of logs.
_MAX_DEPTH, _MAX_WIDTH = 3, 256


class Status(enum.Enum):
    COMMITTED = enum.auto()
    UNFINISHED = enum.auto()  # Being written, or deleted; or whoever did that was killed.
    UNPROVEN = enum.auto()  # Another writer's, which may be whole, or a link to nowhere.
    OTHER = enum.auto()  # No step: the user's own, or gone since it was listed.


class Found(NamedTuple):
    number: int
    place: Place
    status: Status

    @property
    def is_committed(self) -> bool:
        return self.status is Status.COMMITTED


def is_tree(folder: Entries | None) -> bool:
    return not names.TREE_FILES.isdisjoint(folder or ())


def is_msgpack(file: Place) -> bool:
    return _MSGPACK.match(file.read(16) or b"") is not None


def items_of(step: Place, entries: Entries) -> dict[str, Entries]:
    """The Orbax trees in a step, or the step itself under "" if it is a bare tree."""

    def is_item(place: Place, folder: Entries) -> bool:
        has_aggregate = folder.get(names.AGGREGATE) is False
        return is_tree(folder) or (has_aggregate and is_msgpack(place / names.AGGREGATE))

    if is_item(step, entries):
        return {"": entries}
    inner = {name: (step / name).list() or {} for name in sorted(entries) if entries[name]}
    return {name: folder for name, folder in inner.items() if is_item(step / name, folder)}


def is_checkpoint(place: Place, entries: Entries | None) -> bool:
    """Whether it is one step, bare tree or file, as opposed to a run."""
    if entries is None:
        return is_msgpack(place)
    if is_tree(entries) or {names.STEP_METADATA, names.COMMIT_MARKER, names.CLAIM} & entries.keys():
        return True
    if any(is_folder and is_index(name) for name, is_folder in entries.items()):
        return False
    unnumbered = {name: kind for name, kind in entries.items() if names.step_number(name) is None}
    if not is_index(place.name):
        is_step = names.step_number(place.name) is not None
        kept = (names.AGGREGATE, *(names.MAIN_ITEMS if is_step else ()))
        unnumbered = {name: kind for name, kind in unnumbered.items() if name in kept}
    return bool(items_of(place, {n: x for n, x in unnumbered.items() if not names.is_withdrawn(n)}))


def status_of(step: Place, is_folder: bool, *, renames: bool) -> Status:
    """`renames` says whether a step appears whole on this storage, or is written in place."""
    entries = step.list() if is_folder else None
    if entries is None:
        if step.is_link() and not step.walk():
            return Status.UNPROVEN
        is_flax = not is_folder and (_FLAX_STEP.fullmatch(step.name) or is_msgpack(step))
        return Status.COMMITTED if is_flax else Status.OTHER
    if names.COMMIT_MARKER in entries:
        return Status.COMMITTED
    if names.CLAIM in entries or not entries:
        return Status.UNFINISHED
    if names.STEP_METADATA in entries:  # Its time of commit is written after all the arrays.
        try:
            stamp = (step / names.STEP_METADATA).read_json().get("commit_timestamp_nsecs")
        except DamageError:
            return Status.COMMITTED
        return Status.UNFINISHED if stamp is None else Status.COMMITTED
    if not (items := items_of(step, entries)):
        begun = ((step / name).list() or {} for name in names.MAIN_ITEMS if entries.get(name))
        is_begun = any(
            all(name.startswith(names.PART) or item[name] for name in item) for item in begun
        )
        return Status.UNFINISHED if is_begun else Status.OTHER
    # Older Orbax wrote no marker where it could rename, and such a run may have been copied here.
    return (
        Status.COMMITTED if renames else max(map(_unmarked, items.values()), key=lambda x: x.value)
    )


def _unmarked(item: Entries) -> Status:
    has_parts = any(name.startswith(names.PART) for name in item)
    if names.INDEX in item or names.COMMIT_MARKER in item:
        return Status.COMMITTED
    return Status.UNFINISHED if has_parts else Status.UNPROVEN


def find_checkpoint(place: Place, is_folder: bool, depth: int = 0) -> tuple[Place, str] | None:
    """Something at or below `place` that Orbax, Flax or Equinox wrote, and which of them."""
    if names.STAGING_SUFFIX in place.name or (depth and names.ASIDE.fullmatch(place.name)):
        return None
    if not is_folder:
        head = place.read(16) or b""
        if head.startswith(_NPY) and not place.name.lower().endswith(".npy"):
            return place, "Equinox"
        return (place, "Flax") if _MSGPACK.match(head) else None
    entries = place.list() or {}
    if is_tree(entries) or entries.keys() & {names.STEP_METADATA, names.COMMIT_MARKER, ".zarray"}:
        return place, "Orbax"
    unread = (name for name in entries if entries[name] or not _LOGS.search(name))
    inner = sorted(unread, key=lambda name: (names.step_number(name) is None, name))
    inner = inner[: _MAX_WIDTH >> 2 * depth] if depth < _MAX_DEPTH else []
    return next(
        filter(None, (find_checkpoint(place / x, entries[x], depth + 1) for x in inner)), None
    )


def step_of(place: Place) -> Place:
    """For the main item of a step, the step: the manifest and `nnx_aux` lie beside the item."""
    if place.name not in names.MAIN_ITEMS or not is_tree(place.list()):
        return place
    marks = {names.STEP_METADATA, names.COMMIT_MARKER}
    in_step = is_index(place.parent.name) or marks & (place.parent.list() or {}).keys()
    return place.parent if in_step else place
