"""The two stored forms of an inventory: a checkpoint's manifest and a schema's lock.

Both are JSON from outside, so everything is validated, and nothing they name is ever imported.
"""

import base64
import hashlib
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from schemagen.core import dtypes
from schemagen.core.errors import DamageError, UsageError, VersionError
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.paths import parse, sort_key, spell
from schemagen.core.retention import Best, Policy
from schemagen.core.spec import Role, Spec
from schemagen.core.vartypes import NNX_LINEAGE, Lineage

MANIFEST_FORMAT = 1
LOCK_FORMAT = 1

MAX_BYTES = 128 * 2**20
MAX_DEPTH = 100  # Of a path, of a shape, and of a JSON value among the extras.

T = TypeVar("T")
Json = dict[str, Any]

_CHECKSUM = re.compile(r"[0-9a-f]{16}")
_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_DTYPES = frozenset({*dtypes.BITS, *dtypes.PYTHON_SCALARS, dtypes.OPAQUE})
_KEY_DTYPE = re.compile(r"key<.*>", re.DOTALL)  # Of any implementation.
_ROLES = {role.value: role for role in Role}


@dataclass(frozen=True)
class Extra:
    """One named extra: a single value that all hosts share, or one per host."""

    kind: str  # "value", "iterator", or "bytes" for an iterator whose state is in base64.
    states: list[Any]
    per_host: bool


@dataclass(frozen=True)
class Notes:
    """What a step says of its place in the run."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    has_nan: bool | None = None  # In Params or OptState. None if the writer did not look.
    applied: tuple[str, ...] = ()  # The edits that it descends from, as text.
    holder: str = ""  # An earlier step of the run, which has the values of its Frozen leaves.
    policy: Policy | None = None  # Of the manager that wrote it.
    rollbacks: tuple[str, ...] = ()  # Later steps that were rolled back before it was saved.


@dataclass(frozen=True)
class Manifest:
    inventory: Inventory
    extras: Mapping[str, Extra] = field(default_factory=dict)
    notes: Notes = Notes()


@dataclass(frozen=True)
class Lock:
    inventory: Inventory
    lineage: Lineage
    history: Mapping[int, list[str]]
    factory: str


def history_of(spec: Spec) -> dict[int, list[str]]:
    return {v: [repr(edit) for edit in spec.migrations[v]] for v in sorted(spec.migrations)}


def encode_manifest(manifest: Manifest) -> Json:
    """Raises UsageError for a manifest that could not be decoded again."""
    try:
        _require_within_limits(manifest)
    except ValueError as error:
        raise UsageError(f"This step cannot be saved: {error}.") from None
    body = {
        **_encode_header(manifest.inventory, MANIFEST_FORMAT),
        "leaves": [_encode_leaf(leaf) for leaf in manifest.inventory.leaves],
        "extras": {name: vars(extra) for name, extra in manifest.extras.items()},
        "complete": manifest.inventory.complete,
        "notes": asdict(manifest.notes),
    }
    return {**body, "digest": digest(body)}


def decode_manifest(document: object, origin: str) -> Manifest:
    try:
        body = dict(_check_format(document, MANIFEST_FORMAT, origin))
        if body.pop("digest", None) != digest(body):
            raise ValueError("it does not match its digest")
        extras = {name: _decode_extra(row) for name, row in _get(body, "extras", dict).items()}
        inventory = replace(_decode_inventory(body), complete=body.get("complete") is True)
        for leaf in inventory.leaves:
            if leaf.checksum is None:
                raise ValueError(f"{spell(leaf.path)} has no checksum")
        manifest = Manifest(inventory, extras, _decode_notes(body.get("notes")))
        _require_within_limits(manifest)
        return manifest
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{origin} is damaged: {error}") from None


def digest(body: Json) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def encode_lock(lock: Lock) -> str:
    """JSON with one leaf a line, in the order of their paths."""
    leaves = sorted(lock.inventory.leaves, key=lambda leaf: sort_key(leaf.path))
    header = {
        **_encode_header(lock.inventory, LOCK_FORMAT),
        "factory": lock.factory,
        "migrations": lock.history,
        "types": {
            name: sorted(lock.lineage[name] - {name})
            for name in sorted(lock.lineage.keys() - NNX_LINEAGE.keys())
        },
    }
    rows = ",\n".join(f"    {json.dumps(_encode_leaf(x), ensure_ascii=False)}" for x in leaves)
    opening = json.dumps(header, indent=2, ensure_ascii=False).removesuffix("\n}")
    return f'{opening},\n  "leaves": [\n{rows}\n  ]\n}}\n'


def decode_lock(data: bytes, origin: str) -> Lock:
    try:
        body = _check_format(parse_json(data), LOCK_FORMAT, origin)
        lineage = {n: {n, *_strings(bases)} for n, bases in _get(body, "types", dict).items()}
        history = {int(v): _strings(edits) for v, edits in _get(body, "migrations", dict).items()}
        return Lock(
            _decode_inventory(body), {**lineage, **NNX_LINEAGE}, history, _get(body, "factory", str)
        )
    except ValueError as error:
        raise DamageError(f"{origin} is unreadable: {error}") from None


def parse_json(data: bytes) -> Any:
    """Raises ValueError for anything but JSON within the limits."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    text = data.decode("utf-8-sig")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        if marker := _MERGE_MARKER.search(text):
            line = text.count("\n", 0, marker.start()) + 1
            raise ValueError(f"it has a merge conflict marker on line {line}") from None
        raise


def _require_within_limits(manifest: Manifest) -> None:
    for leaf in manifest.inventory.leaves:
        if dtypes.is_too_large(leaf.shape):
            limit = f"the limit of {dtypes.MAX_ELEMENTS:,} elements"
            raise ValueError(f"{spell(leaf.path)} is {leaf.form}, which is over {limit}")
    for name, value in manifest.notes.metrics.items():
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise ValueError(f"the metric {name[:200]!r} is larger than any float")


def _check_format(document: object, supported: int, origin: str) -> Json:
    if not isinstance(document, dict):
        raise ValueError("it is no JSON object")
    found = _get(document, "format", int)
    if found > supported:
        raise VersionError(
            f"{origin} has format {found}, and this schemagen reads up to format {supported}. "
            "Upgrade schemagen."
        )
    if found < 1:
        raise ValueError(f"there is no format {found}")
    return document


def _encode_header(inventory: Inventory, format_version: int) -> Json:
    roles = {leaf.collection: leaf.role.value for leaf in inventory.leaves if leaf.role}
    return {
        "format": format_version,
        "schema": inventory.schema,
        "version": inventory.version,
        "layout": inventory.layout,
        "collections": dict(sorted(roles.items())),
    }


def _encode_leaf(leaf: Leaf) -> Json:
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
    return row


def _decode_inventory(body: Json) -> Inventory:
    declared = _get(body, "collections", dict)
    if not _ROLES.keys() >= set(_strings(list(declared.values()))):
        raise ValueError("a collection has an unknown role")
    roles = {name: _ROLES[role] for name, role in declared.items()}
    leaves = tuple(_decode_leaf(row, roles) for row in _get(body, "leaves", list))
    if len({leaf.path for leaf in leaves}) < len(leaves):
        raise ValueError("it lists a path twice")
    if (version := _get(body, "version", int)) < 1:
        raise ValueError(f"there is no schema version {version}")
    return Inventory(leaves, _get(body, "schema", str), version, _get(body, "layout", str))


def _decode_leaf(row: Any, roles: Mapping[str, Role]) -> Leaf:
    # Few calls and no helpers: this is most of the time that `lint` takes.
    try:
        path, shape, dtype, kind = row["path"], row["shape"], row["dtype"], row["type"]
        collection, disk, checksum = row["collection"], row.get("disk"), row.get("checksum")
        valid = type(dtype) is type(kind) is str and type(shape) is list and disk != ""
        for size in shape:
            valid = valid and type(size) is int and 0 <= size < 2**63
        if valid and (checksum is None or _CHECKSUM.fullmatch(checksum)):
            # Counted before they are parsed, so that a huge path is refused quickly.
            slashes = max(path.count("/"), (disk or "").count("/"))
            if slashes >= MAX_DEPTH or len(shape) > MAX_DEPTH:
                raise ValueError(f"a path or shape is deeper than the limit of {MAX_DEPTH}")
            if dtype not in _DTYPES and not _KEY_DTYPE.fullmatch(dtype):
                raise ValueError(f"the leaf {path[:200]!r} has the unknown dtype {dtype[:40]!r}")
            path, disk = parse(path), None if disk is None else parse(disk)
            checksum = checksum and int(checksum, 16)
            role, weak = roles[collection], row.get("weak") is True
            return Leaf(path, tuple(shape), dtype, kind, collection, role, disk, checksum, weak)
    except (KeyError, TypeError, AttributeError):
        pass
    name = row.get("path") if isinstance(row, dict) else None
    raise ValueError(f"the leaf {name[:200] if isinstance(name, str) else '?'!r} is malformed")


def _decode_extra(row: object) -> Extra:
    if not isinstance(row, dict) or not _get(row, "states", list):
        raise ValueError("an extra is malformed")
    if row.get("kind") == "bytes":
        for state in _strings(row["states"]):
            base64.b64decode(state, validate=True)
    elif row.get("kind") not in ("value", "iterator"):
        raise ValueError("an extra is of an unknown kind")
    return Extra(_get(row, "kind", str), row["states"], _get(row, "per_host", bool))


def _decode_notes(row: Any) -> Notes:
    if row is None:
        return Notes()
    try:
        metrics, has_nan, policy = row["metrics"], row["has_nan"], row["policy"]
        if policy is not None:
            policy = Policy(**policy | {"keep_best": tuple(Best(**x) for x in policy["keep_best"])})
        if all(type(x) in (int, float) for x in metrics.values()) and has_nan in (
            None,
            True,
            False,
        ):
            applied, rollbacks = (tuple(_strings(row[key])) for key in ("applied", "rollbacks"))
            return Notes(metrics, has_nan, applied, _get(row, "holder", str), policy, rollbacks)
    except (AttributeError, KeyError, TypeError, UsageError):
        pass
    raise ValueError("its notes are malformed")


def _get(row: Json, key: str, kind: type[T]) -> T:
    value = row.get(key)
    if type(value) is not kind:
        raise ValueError(f"{key!r} is missing, or is no {kind.__name__}")
    return value


def _strings(values: object) -> list[str]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise ValueError("expected a list of strings")
    return list(values)
