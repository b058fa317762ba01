"""A step's manifest. It is JSON from outside: it is checked, and nothing it names is imported."""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from pydantic_core import core_schema

from schemagen.checkpoint import upgrades
from schemagen.checkpoint.notes import (
    Notes,
    decode_history,
    decode_notes,
    encode_history,
    encode_notes,
)
from schemagen.errors import DamageError, UsageError
from schemagen.fields import ANY, BOOL, Checker, Json, by_name, check_format, list_of, record
from schemagen.history.changes import History, Parent
from schemagen.history.retention import Checksums, Facts
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory
from schemagen.plan.leaf_lists import decode_inventory, encode_inventory
from schemagen.plan.paths import spell
from schemagen.plan.spec import Role
from schemagen.state.tagged import Extra, carried

MANIFEST_FORMAT = 4

# A step's id comes first, so that a writer can tell the latest step by the opening of its file.
OPENING_BYTES = 1 << 14
_ID = re.compile(rb'"schemagen": \{"format": \d+, "id": "(\w+)"')
_COMMIT_TIME = re.compile(rb'"commit_timestamp_nsecs": (\d{1,20})')

_EXTRA = record(
    kind=core_schema.literal_schema(["value", "iterator", "loader", "item"]),
    states=list_of(ANY, min_length=1),
    per_host=BOOL,
)
_MANIFEST = Checker(record(extras=by_name(_EXTRA), complete=BOOL, notes=ANY))


@dataclass(frozen=True)
class Manifest:
    inventory: Inventory
    extras: Mapping[str, Extra] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    history: History = field(default_factory=History)
    added_metrics: Mapping[str, float] = field(default_factory=dict)  # After the commit.

    def history_after(self, name: str, number: int) -> History:
        """For whoever goes on from this step, which lies in the folder `name`."""
        parent = Parent(name, self.inventory, carried(self.extras), number)
        return replace(
            self.history, parent=parent, lineage=replace(self.history.lineage, number=number)
        )

    def without_plain_items(self, but: Set[str] = frozenset()) -> Inventory:
        """Another writer's item of numbers and strings is listed both as leaves and as an extra."""
        plain = {name for name, home in self.history.homes.items() if home.kind == "plain"} - but
        if not plain or self.inventory.has_checksums:
            return self.inventory
        leaves = tuple(leaf for leaf in self.inventory.leaves if leaf.path[0] not in plain)
        return replace(self.inventory, leaves=leaves)

    def with_metrics(self, added: Mapping[str, float]) -> "Manifest":
        return replace(self, added_metrics=added)

    @property
    def metrics(self) -> dict[str, float]:
        return {**self.notes.metrics, **self.added_metrics}

    def facts(self, step: int) -> Facts:
        leaves = self.inventory.with_role(Role.FROZEN)
        frozen = {leaf.path: leaf.checksum for leaf in leaves if 0 not in leaf.shape}
        valueless = {leaf.path for leaf in leaves if leaf.is_checksum_only}
        unheld = (frozen.keys() & valueless) - self.history.frozen.holders.keys()
        return Facts(
            step,
            self.metrics,
            self.notes.has_nan,
            self.notes.has_new_infinity,
            needs=self.history.frozen.needed_steps,
            frozen=_shared(frozenset(frozen.items())),
            base=_shared(frozenset((path, frozen[path]) for path in unheld)),
            is_ours=self.inventory.schema is not None,
            has_drifted=bool(self.notes.drifted),
            lacks_extras=bool(self.notes.lacking_extras),
            counted_steps=self.notes.counted_steps,
            passed=self.history.passed_metrics.union(self.notes.metrics),
        )


@functools.lru_cache(16)
def _shared(checksums: Checksums) -> Checksums:
    """One copy for the thousands of steps of a run."""
    return checksums


def encode_manifest(manifest: Manifest) -> Json:
    """Raises UsageError for a manifest that could not be decoded again."""
    try:
        _require_within_limits(manifest)
    except ValueError as error:
        raise UsageError(f"This step cannot be saved: {error}.") from None
    body = {
        "format": MANIFEST_FORMAT,
        "id": manifest.history.lineage.step,
        **encode_inventory(manifest.inventory),
        "extras": {name: vars(extra) for name, extra in manifest.extras.items()},
        "complete": manifest.inventory.complete,
        "notes": encode_notes(manifest.notes) | encode_history(manifest.history),
    }
    return {**body, "digest": digest(body)}


def id_in(opening: bytes) -> str:
    """From the first bytes of a step's metadata. It is empty if they show none."""
    found = _ID.search(opening)
    return found[1].decode() if found else ""


def commit_time_in(opening: bytes) -> int:
    """Returns the time of the commit from the first bytes of the metadata, or else 0."""
    found = _COMMIT_TIME.search(opening)
    return int(found[1]) if found else 0


def decode_manifest(document: object, origin: str) -> Manifest:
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
    inventory = replace(decode_inventory(body), complete=checked["complete"])
    for leaf in inventory.leaves:
        if leaf.checksum is None:
            raise ValueError(f"{spell(leaf.path)} has no checksum")
    extras = {name: Extra(**row) for name, row in checked["extras"].items()}
    manifest = Manifest(
        inventory, extras, decode_notes(body["notes"]), decode_history(body["notes"])
    )
    _require_within_limits(manifest)
    return manifest


def digest(body: Json) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _require_within_limits(manifest: Manifest) -> None:
    for leaf in manifest.inventory.leaves:
        if dtypes.is_too_large(leaf.shape):
            limit = f"the limit of {dtypes.MAX_ELEMENTS:,} elements"
            raise ValueError(f"{spell(leaf.path)} is {leaf.form}, which is over {limit}")
    for name, value in manifest.notes.metrics.items():
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"the metric {name[:200]!r} is larger than any float")
