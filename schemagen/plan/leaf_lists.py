"""An inventory as JSON, in the form that manifests and locks share."""

import re
from collections.abc import Mapping

from pydantic_core import core_schema

from schemagen.fields import (
    BOOL,
    MAX_DEPTH,
    TEXT,
    Checker,
    Json,
    by_name,
    list_of,
    optional,
    record,
)
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import parse, spell
from schemagen.plan.spec import Role

_DTYPES = frozenset({*dtypes.BITS, *dtypes.PYTHON_SCALARS, dtypes.OPAQUE})
_KEY_DTYPE = re.compile(r"key<.*>", re.DOTALL)  # Of any implementation.

_LEAF = record(
    path=TEXT,
    shape=list_of(core_schema.int_schema(strict=True, ge=0, lt=2**63), max_length=MAX_DEPTH),
    dtype=TEXT,
    type=TEXT,
    collection=TEXT,
    disk=optional(TEXT),
    checksum=optional(core_schema.str_schema(pattern="^[0-9a-f]{16}$")),
    weak=optional(BOOL, False),
    setting=optional(BOOL, False),
)
_INVENTORY = Checker(
    record(
        schema=optional(TEXT),
        version=core_schema.int_schema(strict=True, ge=1),
        layout=TEXT,
        collections=by_name(core_schema.literal_schema([role.value for role in Role])),
        leaves=list_of(_LEAF, fail_fast=True),
    )
)


def encode_header(inventory: Inventory) -> Json:
    roles = {leaf.collection: leaf.role.value for leaf in inventory.leaves if leaf.role}
    return {
        "schema": inventory.schema,
        "version": inventory.version,
        "layout": inventory.layout,
        "collections": dict(sorted(roles.items())),
    }


def encode_inventory(inventory: Inventory) -> Json:
    return encode_header(inventory) | {"leaves": [encode_leaf(leaf) for leaf in inventory.leaves]}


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


def decode_inventory(document: object) -> Inventory:
    """Raises ValueError."""
    body = _INVENTORY.check(document)
    roles: dict[str, Role | None] = {name: Role(role) for name, role in body["collections"].items()}
    if body["schema"] is None:
        roles = {"": None}
    leaves = tuple(_decode_leaf(row, roles) for row in body["leaves"])
    if len({leaf.path for leaf in leaves}) < len(leaves):
        raise ValueError("it lists a path twice")
    return Inventory(leaves, body["schema"], body["version"], body["layout"])


def _decode_leaf(row: Json, roles: Mapping[str, Role | None]) -> Leaf:
    """It makes few calls, since this is most of the time that `lint` takes."""
    path, dtype, disk, checksum = row["path"], row["dtype"], row["disk"], row["checksum"]
    # Counted before they are parsed, so that a huge path is refused quickly.
    if path.count("/") >= MAX_DEPTH or (disk and disk.count("/") >= MAX_DEPTH):
        raise ValueError(f"a path is deeper than the limit of {MAX_DEPTH}")
    if dtype not in _DTYPES and not _KEY_DTYPE.fullmatch(dtype):
        raise ValueError(f"the leaf {path[:200]!r} has the unknown dtype {dtype[:40]!r}")
    if row["collection"] not in roles or disk == "":
        raise ValueError(f"the leaf {path[:200]!r} is malformed")
    return Leaf(
        parse(path),
        tuple(row["shape"]),
        dtype,
        row["type"],
        row["collection"],
        roles[row["collection"]],
        disk and parse(disk),
        checksum and int(checksum, 16),
        row["weak"],
        setting=row["setting"],
    )
