"""Captures and restores extras: the values, data iterators and folders saved beside a state.

Values and iterator states are stored in the checkpoint's manifest.
"""

import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from schemagen.errors import (
    DamageError,
    MismatchError,
    UsageError,
    count,
    did_you_mean,
    listing,
    summarize,
    warn,
)
from schemagen.fields import MAX_BYTES
from schemagen.plan.layouts import AUX_KEY
from schemagen.plan.paths import quote
from schemagen.plan.spec import Spec
from schemagen.state import iterators, tagged
from schemagen.state.tagged import (
    StoredExtra,
    TaggedCopy,
    file_digests,
    load_folder,
    read_folder,
    save_folder,
    writes_folder,
)
from schemagen.storage.files import StoragePath
from schemagen.storage.names import MAIN_ITEMS

Extras = Mapping[str, Any]

_TAKEN_FOLDERS = (*MAIN_ITEMS, AUX_KEY, "metrics")
_MAX_LOADER_BYTES = MAX_BYTES // 2  # For all hosts' states together, as JSON in the manifest.


class HostExtra(NamedTuple):
    """One host's copy of one extra. `kind` takes the same values as `Extra.kind`."""

    kind: str
    state: Any
    files: Mapping[str, bytes] = {}  # Empty unless `kind` is "item".


Captured = dict[str, HostExtra]


def validate(extras: object) -> Extras:
    """Checks that `extras` is a mapping with string keys and returns it, or `{}` for None."""
    if extras is None:
        return {}
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise UsageError('`extras` maps names to JSON values and iterators: {"data": iterator}.')
    return extras


def require_declared(spec: Spec, extras: Extras) -> None:
    """Raises UsageError for an extra that the schema does not declare so, if it declares any."""
    if not spec.extras:
        return
    declared = {extra.name: extra for extra in spec.extras}
    for name, value in extras.items():
        if name not in declared:
            line = "Extra = Extra()" if has_state(value) else "Extra = Extra(default=...)"
            hint = did_you_mean(name, declared) or f". Add `{name}: {line}` to it."
            raise UsageError(f"Schema {spec.name!r} declares no extra {name!r}{hint}")
        if declared[name].is_iterator and not has_state(value):
            raise UsageError(
                f"The extra {name!r} has no default, so it must be an iterator, a random generator "
                f"or an object with files, and a {type(value).__name__} has no state to restore. "
                "Give it `get_state` and `set_state`, or declare a plain value with a default."
            )
        if has_state(value) and not declared[name].is_iterator:
            raise UsageError(
                f"The extra {name!r} has a default, so it must be a plain value, and not a "
                f"{type(value).__name__}. Declare an iterator as `{name}: Extra = Extra()`."
            )


def require_iterators(spec: Spec, extras: Extras) -> None:
    """Raises UsageError if `extras` lacks an iterator that the schema declares."""
    missing = [x.name for x in spec.extras if x.is_iterator and x.name not in extras]
    if missing:
        pairs = ", ".join(f"{quote(name)}: ..." for name in missing)
        raise UsageError(
            f"Schema {spec.name!r} declares iterators that were not passed, so a resume would lose "
            f"their position. Pass `extras={{{pairs}}}` to `restore_or_init`."
        )


def with_defaults(spec: Spec, extras: object) -> Extras:
    """Checks `extras` against the schema, and adds a copy of each default that they lack."""
    given = validate(extras)
    require_declared(spec, given)
    defaults = {x.name: copy.deepcopy(x.default) for x in spec.extras if not x.is_iterator}
    return {**defaults, **given}


def capture(extras: Extras | None) -> Captured:
    """Copies the current state of each extra, so that training can go on during a save."""
    captured = {}
    for name, value in validate(extras).items():
        if _has_folder(value):
            captured[name] = _capture_folder(name, value)
            continue
        kind, state, _ = _current_state(value)
        if kind == "loader":
            copied = TaggedCopy(state, f"extras[{name!r}].state_dict()")
        else:
            copied = TaggedCopy(state, f"extras[{name!r}]", MAX_BYTES)
        captured[name] = HostExtra(kind, copied.value)
    return captured


def require_within(name: str, extra: HostExtra, room: int) -> int:
    """Returns the bytes that an extra takes in the manifest, and raises if they exceed `room`.

    An extra of up to 1 KiB always passes, even if no room is left.
    """
    size = len(json.dumps(extra.state))
    if size > max(room, 1 << 10):
        raise UsageError(
            f"extras[{name!r}] takes {size >> 20} MiB as text, so the manifest would be larger "
            f"than the limit of {MAX_BYTES >> 20} MiB. Put its large arrays in the state."
        )
    return size


def has_state(value: object) -> bool:
    """Returns whether a restore sets this object in place, instead of returning a plain value."""
    return iterators.is_iterator(value) or _has_folder(value)


def _has_folder(value: object) -> bool:
    return writes_folder(value) and not iterators.is_iterator(value)


def _capture_folder(name: str, value: object) -> HostExtra:
    if not name.isidentifier() or name.startswith("_") or name in _TAKEN_FOLDERS:
        raise UsageError(f"The extra {name!r} gets a folder of that name, so choose another word.")
    files = save_folder(name, value)
    return HostExtra("item", TaggedCopy(file_digests(files), name).value, files)


def _require_distinct_files(name: str, states: Sequence[Any]) -> None:
    digests: dict[str, str] = {}
    for file, digest in (pair for state in states for pair in state["dict"]):
        if digests.setdefault(file, digest) != digest:
            raise UsageError(f"The hosts write {name}/{file} with different contents.")


def _current_state(value: Any) -> HostExtra:
    if not iterators.is_iterator(value):
        return HostExtra("value", value)
    state = iterators.get_state(value)
    if iterators.is_grain(value) and not isinstance(state, bytes):
        state = json.loads(json.dumps(state))  # Grain's own handler does the same.
    return HostExtra("loader" if iterators.is_loader(value) else "iterator", state)


def combine(hosts: Sequence[Captured]) -> dict[str, StoredExtra]:
    """Merges the extras that all hosts captured into the form that the manifest stores.

    A value or folder that all hosts agree on is stored once, and anything else for each host.
    """
    if any(captured.keys() != hosts[0].keys() for captured in hosts):
        raise UsageError("Every host must save extras of the same names.")
    combined = {}
    for name, (kind, first_state, _) in hosts[0].items():
        # A `HostExtra` from another host arrives as a plain sequence, so it is rebuilt.
        states = [HostExtra(*captured[name]).state for captured in hosts]
        if kind == "item":
            _require_distinct_files(name, states)
        if kind in ("value", "item") and len({json.dumps(state) for state in states}) == 1:
            combined[name] = StoredExtra(kind, [first_state], per_host=False)
        else:
            combined[name] = StoredExtra(kind, states, per_host=True)
    _require_room(combined)
    return combined


def _require_room(extras: Mapping[str, StoredExtra]) -> None:
    states = [extra.states for extra in extras.values() if extra.kind != "value"]
    if len(json.dumps(states)) > _MAX_LOADER_BYTES:
        raise UsageError(
            "The states of all hosts' loaders are larger than the limit of "
            f"{_MAX_LOADER_BYTES >> 20} MiB. Put their large arrays in the state."
        )


class GrainItems(NamedTuple):
    """The files and handler names of Grain's iterators, for readers that do not use schemagen."""

    files: dict[str, bytes]
    handlers: dict[str, str]


def grain_items(extras: Extras | None) -> GrainItems:
    """Serializes the Grain iterators among `extras` with Grain's own checkpoint handler."""
    items = GrainItems({}, {})
    for name, value in validate(extras).items():
        can_name_folder = name.isidentifier() and name not in _TAKEN_FOLDERS
        if can_name_folder and iterators.is_grain(value):
            for file, data in iterators.to_grain_files(value).items():
                items.files[f"{name}/{file}"] = data
            items.handlers[name] = iterators.grain_handler().typestr()
    return items


class ExtrasRestore:
    """A restore of a checkpoint's extras, checked against those that the caller passed.

    Nothing changes until `apply` is called. `step` is the checkpoint's folder, or None for an
    origin that has none, such as a tree in memory. `folders` has the name under which an extra
    was stored, if an edit has renamed it.

    Attributes:
        values: the extras of the restore's result.
        unclaimed: the stored iterators that nobody passed, and the values of other hosts.
    """

    def __init__(
        self,
        stored: Mapping[str, StoredExtra],
        given: Extras | None,
        step: StoragePath | None,
        folders: Mapping[str, str] | None = None,
    ) -> None:
        given = validate(given)
        self.values = dict(given)
        self.unclaimed: list[str] = []
        self._moves: dict[str, Callable[[], None]] = {}  # Each sets one iterator.
        self._moved: list[str] = []
        self._earlier_states: dict[str, Any] = {}
        for name, extra in stored.items():
            if extra.kind == "item":
                folder = folders[name] if folders else name
                self._take_item(name, extra, step and step / folder)
            else:
                self._take(name, extra)

    def require_all_claimed(self, where: str) -> None:
        """Raises if a resume from `where` would leave a stored extra unused."""
        if self.unclaimed:
            raise MismatchError(
                f"A resume from {where} would leave these extras behind: "
                f"{', '.join(self.unclaimed)}. Pass each iterator in `extras=`, on as many hosts "
                f"as saved it. To forget them, pass `fresh={self.unclaimed}`.",
                self.unclaimed,
            )

    def apply(self) -> None:
        """Sets every iterator to its stored state. If one refuses, all are put back."""
        self._earlier_states = self._current_states()
        for name, move in self._moves.items():
            self._moved.append(name)  # Noted first, since a failed move may be half done.
            try:
                move()
            except Exception as error:
                self.undo()
                message = f"The iterator {name!r} refused its stored state. {summarize(error)}"
                raise MismatchError(message) from error

    def undo(self) -> None:
        """Puts the iterators back where they were before `apply`, if that was called."""
        stuck = []
        while self._moved:
            name = self._moved.pop()
            if not self._put_back(name):
                stuck.append(name)
        if stuck:
            warn(
                "The restore failed, and these iterators could not be put back where they were. "
                f"Make them anew before you use them:{listing(sorted(stuck))}"
            )

    def _current_states(self) -> dict[str, Any]:
        states = {}
        for name in self._moves:
            try:
                states[name] = self._state_of(name)
            except Exception:
                continue  # Some have no state until they are started, and must still resume.
        return states

    def _state_of(self, name: str) -> Any:
        # Copied, since `get_state` may return the very object that `set_state` changes.
        return copy.deepcopy(iterators.get_state(self.values[name]))

    def _put_back(self, name: str) -> bool:
        """Returns an iterator to its state before `apply`, and reports whether that worked."""
        if name not in self._earlier_states:
            return False
        earlier = self._earlier_states[name]
        try:
            iterators.set_state(self.values[name], earlier)
        except Exception:
            return self._is_at(name, earlier)  # One that refuses every state may never have moved.
        return True

    def _is_at(self, name: str, state: Any) -> bool:
        try:
            current = self._state_of(name)
            # Compared as tagged JSON, since `==` cannot compare arrays.
            return bool(TaggedCopy(current, name).value == TaggedCopy(state, name).value)
        except Exception:
            return False

    def _take_item(self, name: str, extra: StoredExtra, folder: StoragePath | None) -> None:
        """Prepares the restore of an extra that was stored as a folder."""
        given = self.values.get(name)
        if folder is not None and iterators.is_grain(given):
            files = read_folder(folder, extra)
            self._moves[name] = functools.partial(iterators.set_from_grain_files, given, files)
        elif folder is not None and writes_folder(given):
            self._moves[name] = functools.partial(load_folder, given, read_folder(folder, extra))
        elif iterators.is_iterator(given):
            raise MismatchError(f"The extra {name!r} is a folder, so it needs `load(folder)`.")
        else:
            self.unclaimed.append(name)

    def _take(self, name: str, extra: StoredExtra) -> None:
        """Prepares the restore of a value or an iterator that was stored in the manifest."""
        given = self.values.get(name)
        is_usable = not extra.per_host or _has_our_hosts(extra) or _is_elastic(extra, given)
        if _has_folder(given):
            raise MismatchError(f"The extra {name!r} was not saved as a folder.")
        if not iterators.is_iterator(given):
            if is_usable:
                self.values[name] = _own_state(extra)
            if extra.kind != "value" or not is_usable:
                self.unclaimed.append(name)
            return
        if not is_usable:
            raise MismatchError(
                f"The iterator {name!r} was saved by {count(len(extra.states), 'host')}, each with "
                f"its own position, and this job has {jax.process_count()}: examples would be "
                "repeated or skipped. Use as many hosts, use Grain's ElasticIterator over a "
                f"MapDataset, or start it anew with `restore_or_init(fresh=[{name!r}])`."
            )
        self._moves[name] = functools.partial(iterators.set_state, given, _own_state(extra))


def _has_our_hosts(extra: StoredExtra) -> bool:
    """Returns whether an extra has one stored state for each host of this job."""
    return extra.per_host and len(extra.states) == jax.process_count()


def _is_elastic(extra: StoredExtra, given: object) -> bool:
    """Returns whether `given` is an ElasticIterator that can resume on any number of hosts.

    That holds only over a MapDataset, where the state is one position that all hosts share.
    """
    first = extra.states[0]
    keys = tagged.readable(first)
    is_global = isinstance(keys, dict) and keys.keys() == {"global_next_index"}
    is_shared = all(state == first for state in extra.states)
    return iterators.is_elastic(given) and is_global and is_shared


def _own_state(extra: StoredExtra) -> Any:
    """Decodes this host's stored state, or the first host's if there is not one for each host."""
    state = extra.states[0]
    if _has_our_hosts(extra):
        state = extra.states[jax.process_index()]
    try:
        return tagged.decode(state)
    except ValueError as error:
        raise DamageError(f"A stored extra is malformed. {error}") from None
