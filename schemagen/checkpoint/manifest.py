"""A checkpoint's manifest, and the way to list leaves that it shares with a lock.

It is JSON from outside, so everything is validated, and nothing it names is ever imported.
"""

import base64
import functools
import hashlib
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from schemagen.checkpoint import tagged
from schemagen.checkpoint.notes import Notes, decode_notes, encode_notes
from schemagen.errors import DamageError, UsageError, VersionError
from schemagen.fields import MAX_BYTES as MAX_BYTES
from schemagen.fields import MAX_DEPTH as MAX_DEPTH
from schemagen.fields import Json as Json
from schemagen.fields import get_field, get_optional, require_strings
from schemagen.fields import parse_json as parse_json
from schemagen.history.changes import History, Parent, with_secrets_masked
from schemagen.history.masking import MASK, Secrets
from schemagen.history.retention import Checksums, Facts
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import parse, spell
from schemagen.plan.spec import Role

MANIFEST_FORMAT = 3

_CHECKSUM = re.compile(r"[0-9a-f]{16}")
_DTYPES = frozenset({*dtypes.BITS, *dtypes.PYTHON_SCALARS, dtypes.OPAQUE})
_KEY_DTYPE = re.compile(r"key<.*>", re.DOTALL)  # Of any implementation.
_ROLES = {role.value: role for role in Role}


@dataclass(frozen=True)
class Extra:
    """One named extra: a single value that all hosts share, or one per host."""

    # "value" or "iterator" for JSON, "bytes" for an iterator whose state is in base64, and
    # "state_dict" for a loader whose state is tagged JSON.
    kind: str
    states: list[Any]
    per_host: bool

    def readable(self) -> Any:
        """As commands show it. It is a list if each of several hosts has its own state."""
        states = self.states
        if self.kind == "state_dict":
            states = tagged.readable(states)
        if len(states) == 1:
            return states[0]
        return states


@dataclass(frozen=True)
class Manifest:
    inventory: Inventory
    extras: Mapping[str, Extra] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    history: History = field(default_factory=History)

    def history_after(self, name: str, number: int = 0) -> History:
        """For whoever goes on from this step, which lies in the folder `name`."""
        parent = Parent(name, self.inventory, frozenset(self.extras), number)
        return replace(self.history, parent=parent)

    def facts(self, step: int) -> Facts:
        leaves = self.inventory.with_role(Role.FROZEN)
        frozen = {leaf.path: leaf.checksum for leaf in leaves if 0 not in leaf.shape}
        valueless = {leaf.path for leaf in leaves if leaf.is_checksum_only}
        unheld = (frozen.keys() & valueless) - self.history.holders.keys()
        return Facts(
            step,
            self.notes.metrics,
            self.notes.has_nan,
            self.notes.has_new_infinity,
            needs=self.history.needed_steps,
            frozen=_shared(frozenset(frozen.items())),
            base=_shared(frozenset((path, frozen[path]) for path in unheld)),
            is_ours=self.inventory.schema is not None,
            has_drifted=bool(self.notes.drifted),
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
        **encode_header(manifest.inventory, MANIFEST_FORMAT),
        "leaves": [encode_leaf(leaf) for leaf in manifest.inventory.leaves],
        "extras": {name: vars(extra) for name, extra in manifest.extras.items()},
        "complete": manifest.inventory.complete,
        "notes": encode_notes(manifest.notes, manifest.history),
    }
    return {**body, "digest": digest(body)}


def decode_manifest(document: object, origin: str) -> Manifest:
    try:
        body = dict(check_format(document, MANIFEST_FORMAT, origin))
        if body.pop("digest", None) != digest(body):
            raise ValueError("it does not match its digest")
        extras = {name: _decode_extra(row) for name, row in get_field(body, "extras", dict).items()}
        inventory = decode_inventory(body, needs_schema=body["format"] == 1)
        inventory = replace(inventory, complete=body.get("complete") is True)
        for leaf in inventory.leaves:
            if leaf.checksum is None:
                raise ValueError(f"{spell(leaf.path)} has no checksum")
        notes, history = decode_notes(body.get("notes"), inventory)
        if body["format"] < 3:
            history = _with_old_secrets_masked(history)
        manifest = Manifest(inventory, extras, notes, history)
        _require_within_limits(manifest)
        return manifest
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{origin} is damaged: {error}") from None


def _with_old_secrets_masked(history: History) -> History:
    """Until format 3, a config was stored as it was, with the text of each `oc.env` in it."""
    config = _without_interpolations(history.config)
    masked = with_secrets_masked(replace(history, config=config), Secrets())
    return replace(masked, unmasked_config=config)


def _without_interpolations(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_interpolations(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_interpolations(item) for item in value]
    return MASK if isinstance(value, str) and "${" in value else value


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


def check_format(document: object, supported: int, origin: str) -> Json:
    if not isinstance(document, dict):
        raise ValueError("it is no JSON object")
    found = get_field(document, "format", int)
    if found > supported:
        raise VersionError(
            f"{origin} has format {found}, and this schemagen reads up to format {supported}. "
            "Upgrade schemagen."
        )
    if found < 1:
        raise ValueError(f"there is no format {found}")
    return document


def encode_header(inventory: Inventory, format_version: int) -> Json:
    roles = {leaf.collection: leaf.role.value for leaf in inventory.leaves if leaf.role}
    return {
        "format": format_version,
        "schema": inventory.schema,
        "version": inventory.version,
        "layout": inventory.layout,
        "collections": dict(sorted(roles.items())),
    }


def encode_leaf(leaf: Leaf) -> Json:
    row: Json = {
        "path": spell(leaf.path),
        "shape": list(leaf.shape),
        "dtype": leaf.dtype,
        "type": leaf.type,
        "collection": leaf.collection,
    }
    if leaf.disk is not None:
        row["disk"] = spell(leaf.disk)
    if leaf.checksum is not None:
        row["checksum"] = f"{leaf.checksum:016x}"
    if leaf.weak:
        row["weak"] = True
    if leaf.is_saved_setting:
        row["setting"] = True
    return row


def decode_inventory(body: Json, *, needs_schema: bool = True) -> Inventory:
    read_field = get_field if needs_schema else get_optional
    schema = read_field(body, "schema", str)
    declared = get_field(body, "collections", dict)
    if not _ROLES.keys() >= set(require_strings(list(declared.values()))):
        raise ValueError("a collection has an unknown role")
    roles: dict[str, Role | None] = {name: _ROLES[role] for name, role in declared.items()}
    if schema is None:
        roles = {"": None}
    leaves = tuple(_decode_leaf(row, roles) for row in get_field(body, "leaves", list))
    if len({leaf.path for leaf in leaves}) < len(leaves):
        raise ValueError("it lists a path twice")
    version = get_field(body, "version", int)
    if version < 1:
        raise ValueError(f"there is no schema version {version}")
    return Inventory(leaves, schema, version, get_field(body, "layout", str))


def _decode_leaf(row: Any, roles: Mapping[str, Role | None]) -> Leaf:
    try:
        return _parse_leaf(row, roles)
    except (KeyError, TypeError, AttributeError):
        name = row.get("path") if isinstance(row, dict) else None
    shown = name[:200] if isinstance(name, str) else "?"
    raise ValueError(f"the leaf {shown!r} is malformed")


def _parse_leaf(row: Any, roles: Mapping[str, Role | None]) -> Leaf:
    """It makes few calls, since this is most of the time that `lint` takes."""
    path, shape, dtype, kind = row["path"], row["shape"], row["dtype"], row["type"]
    collection, disk, checksum = row["collection"], row.get("disk"), row.get("checksum")
    if type(dtype) is not str or type(kind) is not str or type(shape) is not list or disk == "":
        raise TypeError
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            raise TypeError
    if checksum is not None:
        if not _CHECKSUM.fullmatch(checksum):
            raise TypeError
        checksum = int(checksum, 16)
    # Counted before they are parsed, so that a huge path is refused quickly.
    slashes = max(path.count("/"), (disk or "").count("/"))
    if slashes >= MAX_DEPTH or len(shape) > MAX_DEPTH:
        raise ValueError(f"a path or shape is deeper than the limit of {MAX_DEPTH}")
    if dtype not in _DTYPES and not _KEY_DTYPE.fullmatch(dtype):
        raise ValueError(f"the leaf {path[:200]!r} has the unknown dtype {dtype[:40]!r}")
    if disk is not None:
        disk = parse(disk)
    role, weak = roles[collection], row.get("weak") is True
    leaf = Leaf(parse(path), tuple(shape), dtype, kind, collection, role, disk, checksum, weak)
    if row.get("setting") is True:
        return leaf._replace(setting=True)
    return leaf


def _decode_extra(row: object) -> Extra:
    if not isinstance(row, dict) or not get_field(row, "states", list):
        raise ValueError("an extra is malformed")
    if row.get("kind") == "bytes":
        for state in require_strings(row["states"]):
            base64.b64decode(state, validate=True)
    elif row.get("kind") == "state_dict":
        for state in row["states"]:
            tagged.validate(state)
    elif row.get("kind") not in ("value", "iterator"):
        raise ValueError("an extra is of an unknown kind")
    return Extra(get_field(row, "kind", str), row["states"], get_field(row, "per_host", bool))
