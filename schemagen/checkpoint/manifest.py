"""A checkpoint's manifest, which lists its leaves, extras, notes and history.

A manifest is JSON from outside. It is checked, and nothing that it names is imported.
"""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Callable, Mapping, Set
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from pydantic_core import core_schema

from schemagen.checkpoint import upgrades
from schemagen.errors import DamageError, MismatchError, UsageError
from schemagen.fields import (
    ANY,
    BOOL,
    INTEGER,
    NUMBER,
    TEXT,
    Checker,
    Json,
    by_name,
    check_format,
    list_of,
    optional,
    record,
)
from schemagen.history.changes import (
    ConfigChange,
    History,
    ItemHandler,
    ItemKind,
    Parent,
    Static,
    config_metadata,
)
from schemagen.history.frozen import BaseRecord, FrozenLocations, Holder
from schemagen.history.lineage import Fork, Lineage, Link
from schemagen.history.retention import (
    KEEP_UNSCORED,
    Best,
    Checksums,
    FormerPolicy,
    Policy,
    RetentionFacts,
)
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory, Leaf, Metadata, decode_inventory, encode_inventory
from schemagen.plan.metadata import extra_leaf
from schemagen.plan.paths import Path, format_path, parse
from schemagen.plan.spec import Role, Spec
from schemagen.state.tagged import StoredExtra, carried

_TEXTS = optional(list_of(TEXT), ())
_FOLDER_NAME = core_schema.str_schema(pattern=r"^\.{0,2}[^/.][^/]*$")
_FILE_NAME = core_schema.literal_schema(["", "metadata", "data.json"])
_POLICY = record(
    keep=ANY,
    keep_every=ANY,
    keep_best=list_of(record(metric=ANY, n=ANY, mode=ANY)),
    keep_unscored=optional(ANY, KEEP_UNSCORED),
    thin=optional(BOOL, False),
)
_LINEAGE = record(
    run=optional(TEXT, ""),
    branch=optional(TEXT, ""),
    forks=optional(list_of(core_schema.tuple_schema([TEXT, INTEGER])), ()),
    number=optional(INTEGER, -1),
    ordinal=optional(INTEGER, -1),
    step=optional(TEXT, ""),
    parent=optional(TEXT, ""),
    links=optional(list_of(core_schema.tuple_schema([INTEGER, TEXT])), ()),
    set_aside=_TEXTS,
    location=_TEXTS,
)
_CHANGE = record(step=INTEGER, key=TEXT, old=ANY, new=ANY, is_accepted=optional(BOOL, True))
_TEXT_BY_PATH = optional(by_name(TEXT), {})
_ITEM_HANDLER = core_schema.tuple_schema(
    [core_schema.literal_schema(list(get_args(ItemKind))), TEXT, _FILE_NAME]
)
_NOTES = Checker(
    record(
        metrics=optional(by_name(NUMBER), {}),
        has_nan=optional(BOOL),
        has_new_infinity=optional(BOOL, False),
        provenance=optional(by_name(ANY), {}),
        is_final=optional(BOOL, False),
        counted_steps=optional(INTEGER),
        lacking_extras=_TEXTS,
        drifted=_TEXTS,
        undeclared=_TEXTS,
        has_declared_extras=optional(BOOL, False),
        nested_metrics=_TEXTS,
        classes=_TEXT_BY_PATH,
        orders=optional(by_name(list_of(ANY)), {}),
        seeds=_TEXT_BY_PATH,
    )
)
_HISTORY = Checker(
    record(
        lineage=_LINEAGE,
        applied=_TEXTS,
        holders=core_schema.dict_schema(_FOLDER_NAME, by_name(TEXT)),
        base=optional(record(location=TEXT, step=optional(INTEGER))),
        unstored=_TEXTS,
        policy=optional(_POLICY),
        former_policies=optional(list_of(record(policy=_POLICY, last_step=INTEGER)), ()),
        passed_metrics=_TEXTS,
        infinities=optional(by_name(INTEGER)),
        outlines=_TEXTS,
        config=optional(by_name(ANY)),
        names=_TEXT_BY_PATH,
        homes=optional(core_schema.dict_schema(TEXT, _ITEM_HANDLER), {}),  # The item handlers.
        origin=optional(record(location=TEXT, step=optional(INTEGER))),
        statics=optional(by_name(core_schema.tuple_schema([ANY, ANY])), {}),
        first_scalars=optional(by_name(ANY), {}),
        accepted=optional(list_of(_CHANGE), ()),
    )
)


@dataclass(frozen=True)
class Notes:
    """What a save observed about one checkpoint. The next checkpoint does not inherit it."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    has_nan: bool | None = None  # In Params or OptState. None if the writer did not look.
    has_new_infinity: bool = False
    provenance: Json = field(default_factory=dict)
    is_final: bool = False  # Whether it was saved in answer to a preemption.
    counted_steps: int | None = None  # The value of the state's Step, or None if it is unknown.
    lacking_extras: tuple[str, ...] = ()  # The extras that could not be stored.
    drifted: tuple[str, ...] = ()  # The leaves whose copies differed. The first copy was saved.
    undeclared: tuple[str, ...] = ()  # The changed static values that no collection named.
    has_declared_extras: bool = False  # Whether its schema declared its extras.
    nested_metrics: tuple[str, ...] = ()  # The metrics that were passed in nested dicts.
    classes: Mapping[Path, str] = field(default_factory=dict)  # Class names in the OptState.
    # The names of each pytree node's children, in order.
    orders: Mapping[Path, list[str | None]] = field(default_factory=dict)
    seeds: Mapping[Path, str] = field(default_factory=dict)  # Generators' seeds for spawning.


def _encode_notes(notes: Notes) -> Json:
    by_path = {name: _spelled(getattr(notes, name)) for name in ("classes", "orders", "seeds")}
    return vars(notes) | by_path


def _spelled(by_path: Mapping[Path, Any]) -> Json:
    return {format_path(path): value for path, value in by_path.items()}


def _parsed(by_text: Json, make: Callable[[Any], Any] = lambda value: value) -> dict[Path, Any]:
    return {parse(text): make(value) for text, value in by_text.items()}


def decode_notes(document: object) -> Notes:
    """Validates and decodes a manifest's notes. Raises ValueError if they are malformed."""
    row = _NOTES.check(document)
    for name in ("drifted", "undeclared", "lacking_extras", "nested_metrics"):
        row[name] = tuple(row[name])
    row |= {name: _parsed(row[name]) for name in ("classes", "orders", "seeds")}
    return Notes(**row)


def encode_history(history: History) -> Json:
    """Returns a history as the JSON that a manifest or a record stores."""
    holders: dict[str, dict[str, str]] = {}
    for path, holder in history.frozen.holders.items():
        holders.setdefault(holder.step, {})[format_path(path)] = format_path(holder.disk)
    former = []
    for policy, last_step in history.former_policies:
        former.append({"policy": asdict(policy), "last_step": last_step})
    infinities = None
    if history.infinities is not None:
        infinities = {format_path(path): count for path, count in history.infinities.items()}
    return {
        "lineage": asdict(history.lineage),
        "applied": history.applied,
        "holders": holders,
        "base": history.frozen.base._asdict() if history.frozen.base else None,
        "unstored": sorted(map(format_path, history.frozen.unstored)),
        "policy": asdict(history.policy) if history.policy else None,
        "former_policies": former,
        "passed_metrics": sorted(history.passed_metrics),
        "infinities": infinities,
        "outlines": history.earlier_forms,
        "config": history.config,
        "homes": {name: list(item_handler) for name, item_handler in history.item_handlers.items()},
        "origin": history.origin._asdict() if history.origin else None,
        "names": _spelled(history.names),
        "statics": _spelled(history.statics),
        "first_scalars": _spelled(history.initial_scalars),
        "accepted": [describe_change(change) for change in history.config_changes],
    }


def describe_change(change: ConfigChange) -> Json:
    """Returns a change of the config as JSON."""
    row = change._asdict() | {"key": format_path(change.key)}
    if change.is_accepted:
        del row["is_accepted"]
    return row


def decode_history(document: object) -> History:
    """Validates and decodes a stored history. Raises ValueError if it is malformed."""
    row = _HISTORY.check(document)
    former = [
        FormerPolicy(_policy(each["policy"]), each["last_step"]) for each in row["former_policies"]
    ]
    changes = [ConfigChange(**each | {"key": parse(each["key"])}) for each in row["accepted"]]
    infinities = row["infinities"] and {parse(path): n for path, n in row["infinities"].items()}
    return History(
        lineage=_lineage(row["lineage"]),
        applied=tuple(row["applied"]),
        frozen=_locations(row),
        policy=row["policy"] and _policy(row["policy"]),
        former_policies=tuple(former),
        passed_metrics=frozenset(row["passed_metrics"]),
        infinities=infinities,
        earlier_forms=tuple(row["outlines"]),
        config=row["config"],
        item_handlers={
            name: ItemHandler._make(item_handler)
            for name, item_handler in row["homes"].items()
            if _is_name(name)
        },
        origin=row["origin"] and BaseRecord(**row["origin"]),
        names=_parsed(row["names"]),
        config_changes=tuple(changes),
        statics=_parsed(row["statics"], Static._make),
        initial_scalars=_parsed(row["first_scalars"]),
    )


def _is_name(name: str) -> bool:
    """Returns whether an item's name stays inside its checkpoint, since a save writes to it."""
    return "/" not in name and name not in ("", ".", "..")


def _lineage(row: Json) -> Lineage:
    row["forks"] = tuple(map(Fork._make, row["forks"]))
    row["links"] = tuple(map(Link._make, row["links"]))
    row["set_aside"], row["location"] = tuple(row["set_aside"]), tuple(row["location"])
    return Lineage(**row)


def _locations(row: Json) -> FrozenLocations:
    holders: dict[Path, Holder] = {}
    for step, held in row["holders"].items():
        holders |= {parse(path): Holder(step, parse(disk)) for path, disk in held.items()}
    base = row["base"] and BaseRecord(**row["base"])
    return FrozenLocations(holders, base, frozenset(map(parse, row["unstored"])))


def _policy(row: Json) -> Policy:
    try:
        bests = tuple(Best(**best) for best in row["keep_best"])
        return Policy(row["keep"], row["keep_every"], bests, row["keep_unscored"], row["thin"])
    except UsageError as error:
        raise ValueError(f"its policy is malformed. {error}") from None


MANIFEST_FORMAT = 4

# A checkpoint's id comes first, so a writer can identify it from the first bytes of its metadata.
OPENING_BYTES = 1 << 14
_ID = re.compile(rb'"schemagen": \{"format": \d+, "id": "(\w+)"')
_COMMIT_TIME = re.compile(rb'"commit_timestamp_nsecs": (\d{1,20})')

_EXTRA = record(
    kind=core_schema.literal_schema(["value", "iterator", "loader", "item"]),
    states=list_of(ANY, min_length=1),
    per_host=BOOL,
)
_MANIFEST = Checker(
    record(extras=by_name(_EXTRA), complete=BOOL, thinned=optional(BOOL, False), notes=ANY)
)


@dataclass(frozen=True)
class Manifest:
    """Everything that a checkpoint records apart from the values of its arrays."""

    inventory: Inventory
    extras: Mapping[str, StoredExtra] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    history: History = field(default_factory=History)
    added_metrics: Mapping[str, float] = field(default_factory=dict)  # Added after the commit.
    thinned: tuple[Leaf, ...] = ()  # The OptState that was deleted. `inventory` lacks it.

    def unthinned(self) -> Inventory:
        """Returns the inventory as it was saved, also if the checkpoint was thinned since."""
        if not self.thinned:
            return self.inventory
        return replace(self.inventory, leaves=self.inventory.leaves + self.thinned)

    def after_thinning(self) -> "Manifest":
        """Returns the manifest that the checkpoint has once its OptState is deleted."""
        whole = self.unthinned()
        kept = tuple(leaf for leaf in whole.leaves if leaf.role is not Role.OPT_STATE)
        thinned = tuple(whole.with_role(Role.OPT_STATE))
        return replace(self, inventory=replace(whole, leaves=kept), thinned=thinned)

    def require_unthinned(self, needed: Set[Path] | None, name: str) -> None:
        """Raises if thinning has deleted a leaf that is `needed`. None stands for all leaves."""
        lost = [format_path(x.path) for x in self.thinned if needed is None or x.path in needed]
        if lost:
            raise MismatchError(
                f"{name} is thinned: its OptState was deleted to save space, so no run can go on "
                "from it. Its other leaves are whole. Read them with `only=`, or start a new run "
                "from them with `init_from=`.",
                lost,
            )

    def history_after(self, name: str, number: int) -> History:
        """Returns the history of a run that continues from this checkpoint, in folder `name`."""
        parent = Parent(name, self.inventory, carried(self.extras), number)
        return replace(
            self.history, parent=parent, lineage=replace(self.history.lineage, number=number)
        )

    def without_plain_items(self, but: Set[str] = frozenset()) -> Inventory:
        """Returns the inventory without the leaves of plain items, except the items in `but`.

        A plain item is another writer's item of numbers and strings, which is listed both as leaves
        and as an extra.
        """
        plain = {
            name
            for name, item_handler in self.history.item_handlers.items()
            if item_handler.kind == "plain"
        } - but
        is_as_stored = self.inventory.is_foreign and not self.inventory.has_checksums
        if not (plain and is_as_stored):  # No other inventory lists them as leaves.
            return self.inventory
        leaves = tuple(leaf for leaf in self.inventory.leaves if leaf.path[0] not in plain)
        return replace(self.inventory, leaves=leaves)

    def for_planning(self, spec: Spec, wanted: Inventory, *, is_resume: bool) -> Inventory:
        """Returns the inventory with the config, the extras and the classes that were recorded.

        A resume must leave no iterator behind, and no value that a schema has declared.
        """
        inventory = self.leaves_for(spec, wanted)
        in_state = {leaf.path[0] for leaf in inventory.leaves if inventory.is_foreign}
        are_declared = bool(spec.extras) or self.notes.has_declared_extras
        extras = []
        for name, extra in self.extras.items():
            handler = self.history.item_handlers.get(name)
            if handler is not None and handler.kind == "plain" and name in in_state:
                continue
            is_iterator = extra.kind != "value"
            is_needed = is_resume and (is_iterator or are_declared)
            extras.append(extra_leaf(name, is_iterator=is_iterator, spare=not is_needed))
        config, _, names, _ = config_metadata(self.history)
        metadata = Metadata(
            config, tuple(extras), {**names, **self.notes.classes}, self.notes.orders
        )
        return replace(inventory, metadata=metadata)

    def leaves_for(self, spec: Spec, wanted: Inventory) -> Inventory:
        """Returns the stored leaves to plan with.

        Another writer's item of plain numbers counts as an extra, and so is left out, unless the
        state has an item of that name.
        """
        tops = {*spec.item_names, *(leaf.path[0] for leaf in wanted.leaves)}
        if self.thinned:  # The migrations must find every leaf that they name.
            return self.unthinned()
        return self.without_plain_items(but=tops)

    def with_metrics(self, added: Mapping[str, float]) -> "Manifest":
        """Returns a copy that has these metrics as the ones added after the commit."""
        return replace(self, added_metrics=added)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were saved with the checkpoint, updated by those added later."""
        return {**self.notes.metrics, **self.added_metrics}

    def facts(self, step: int) -> RetentionFacts:
        """Returns what retention needs to know about this checkpoint."""
        leaves = self.inventory.with_role(Role.FROZEN)
        frozen = {leaf.path: leaf.checksum for leaf in leaves if 0 not in leaf.shape}
        valueless = {leaf.path for leaf in leaves if leaf.is_checksum_only}
        # No checkpoint of the run stores these values, so they lie in the base.
        unheld = (frozen.keys() & valueless) - self.history.frozen.holders.keys()
        return RetentionFacts(
            step,
            self.metrics,
            self.notes.has_nan,
            self.notes.has_new_infinity,
            needs=self.history.frozen.needed_steps,
            frozen=_shared(frozenset(frozen.items())),
            base=_shared(frozenset((path, frozen[path]) for path in unheld)),
            is_ours=not self.inventory.is_foreign,
            has_drifted=bool(self.notes.drifted),
            is_thinned=bool(self.thinned),
            lacks_extras=bool(self.notes.lacking_extras),
            counted_steps=self.notes.counted_steps,
            passed=self.history.passed_metrics.union(self.notes.metrics),
        )


@functools.lru_cache(16)
def _shared(checksums: Checksums) -> Checksums:
    """Interns a set of checksums, so that a run's thousands of checkpoints share one copy."""
    return checksums


def encode_manifest(manifest: Manifest) -> Json:
    """Returns a manifest as JSON. Raises UsageError if it could not be decoded again."""
    try:
        _require_within_limits(manifest)
    except ValueError as error:
        raise UsageError(f"This checkpoint cannot be saved: {error}.") from None
    body = {
        "format": MANIFEST_FORMAT,
        "id": manifest.history.lineage.step,
        **encode_inventory(manifest.unthinned()),
        "thinned": bool(manifest.thinned),
        "extras": {name: vars(extra) for name, extra in manifest.extras.items()},
        "complete": manifest.inventory.guarantees.small_leaves,
        "notes": _encode_notes(manifest.notes) | encode_history(manifest.history),
    }
    return {**body, "digest": digest(body)}


def id_in(opening: bytes) -> str:
    """Returns the id in the first bytes of a checkpoint's metadata, or "" if they have none."""
    found = _ID.search(opening)
    return found[1].decode() if found else ""


def commit_time_in(opening: bytes) -> int:
    """Returns the time of the commit from the first bytes of the metadata, or else 0."""
    found = _COMMIT_TIME.search(opening)
    return int(found[1]) if found else 0


def decode_manifest(document: object, origin: str) -> Manifest:
    """Validates and decodes a manifest of this or an earlier release.

    It raises DamageError for a malformed one, which the message calls `origin`.
    """
    try:
        body = check_format(document, MANIFEST_FORMAT, origin)
        stored_digest = body.pop("digest", None)
        if stored_digest != digest(body):
            raise ValueError("it does not match its digest")
        if body["format"] == MANIFEST_FORMAT:
            return _decode(body)
        manifest = _decode(upgrades.upgrade(body, stored_digest))
        return replace(manifest, history=upgrades.mask_secrets(manifest.history, body["format"]))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{origin} is damaged: {error}") from None


def _decode(body: Json) -> Manifest:
    checked = _MANIFEST.check(body)
    inventory = decode_inventory(body)
    guarantees = inventory.guarantees._replace(small_leaves=checked["complete"])
    inventory = replace(inventory, guarantees=guarantees)
    for leaf in inventory.leaves:
        if leaf.checksum is None:
            raise ValueError(f"{format_path(leaf.path)} has no checksum")
    extras = {name: StoredExtra(**row) for name, row in checked["extras"].items()}
    manifest = Manifest(
        inventory, extras, decode_notes(body["notes"]), decode_history(body["notes"])
    )
    _require_within_limits(manifest)
    return manifest.after_thinning() if checked["thinned"] else manifest


def digest(body: Json) -> str:
    """Returns the SHA-256 of a manifest's JSON, whatever the order of its keys."""
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _require_within_limits(manifest: Manifest) -> None:
    for leaf in manifest.inventory.leaves:
        if dtypes.is_too_large(leaf.shape):
            limit = f"the limit of {dtypes.MAX_ELEMENTS:,} elements"
            raise ValueError(f"{format_path(leaf.path)} is {leaf.form}, which is over {limit}")
    for name, value in manifest.notes.metrics.items():
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"the metric {name[:200]!r} is larger than any float")
