"""Encodes and decodes a schema's lock file, which lists the leaves that its factories build.

A lock is untrusted JSON, so everything is validated, and nothing it names is ever imported. A
*variant* is one of a schema's named factories, such as one size of a model.
"""

import json
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass

from schemagen.errors import DamageError
from schemagen.fields import (
    ANY,
    TEXT,
    Checker,
    Json,
    by_name,
    check_format,
    list_of,
    optional,
    parse_json,
    record,
)
from schemagen.plan.inventory import Inventory, decode_inventory, encode_header, encode_leaf
from schemagen.plan.paths import sort_key
from schemagen.plan.spec import NNX_ANCESTRY, Spec, TypeAncestry

ONE_FACTORY_FORMAT = 1
VARIANTS_FORMAT = 2

UNNAMED = ""  # The variant of a schema whose `factory` is no mapping.
VARIANT_NAME = re.compile(r"\w[\w.-]{0,63}")

_VARIANTS = Checker(record(variants=by_name(by_name(ANY))))
_LOCK = Checker(
    record(
        schema=TEXT,
        factory=TEXT,
        types=by_name(list_of(TEXT)),
        migrations=by_name(list_of(TEXT)),
        statics=optional(list_of(TEXT), ()),
    )
)


@dataclass(frozen=True)
class Lock:
    """The record of one variant in a lock file: its leaves, types, migrations and factory."""

    inventory: Inventory
    ancestry: TypeAncestry  # For each Variable type, the names that select it.
    migrations: Mapping[int, list[str]]  # The migrations, as `migrations_of` gives them.
    factory: str
    # Selectors that match a plain attribute and no leaf, which `lint` must not report as unused.
    statics: tuple[str, ...] = ()


def migrations_of(spec: Spec) -> dict[int, list[str]]:
    """Returns a schema's migrations as a lock records them: each version's edits, as text."""
    migrations = {}
    for version in sorted(spec.migrations):
        migrations[version] = [repr(edit) for edit in spec.migrations[version]]
    return migrations


def encode_locks(variants: Mapping[str, Lock]) -> str:
    """Returns the text of a lock file: JSON with one leaf a line, sorted by variant and path."""
    if UNNAMED in variants:
        return _encode_one_factory(variants[UNNAMED])
    names = sorted(variants)
    first = variants[names[0]]
    ancestry: dict[str, Set[str]] = {}
    blocks = []
    for name in names:
        ancestry.update(variants[name].ancestry)
        blocks.append(f"{_dump(name)}: {_encode_variant(variants[name])}")
    header = {
        "format": VARIANTS_FORMAT,
        "schema": first.inventory.schema,
        "version": first.inventory.version,
        "migrations": first.migrations,
        "types": _encode_types(ancestry),
    }
    # Not `textwrap.indent`, which also breaks lines at characters that a path may hold.
    body = ",\n".join(blocks).replace("\n", "\n    ")
    return f'{_left_open(header)},\n  "variants": {{\n    {body}\n  }}\n}}\n'


def _encode_one_factory(lock: Lock) -> str:
    header = {
        "format": ONE_FACTORY_FORMAT,
        **encode_header(lock.inventory),
        "factory": lock.factory,
        **_encode_statics(lock),
        "migrations": lock.migrations,
        "types": _encode_types(lock.ancestry),
    }
    return _with_leaves(header, lock.inventory) + "\n"


def _encode_variant(lock: Lock) -> str:
    whole = encode_header(lock.inventory)
    header = {
        "factory": lock.factory,
        "layout": whole["layout"],
        "collections": whole["collections"],
        **_encode_statics(lock),
    }
    return _with_leaves(header, lock.inventory)


def _encode_statics(lock: Lock) -> Json:
    return {"statics": lock.statics} if lock.statics else {}


def _encode_types(ancestry: TypeAncestry) -> Json:
    custom = sorted(ancestry.keys() - NNX_ANCESTRY.keys())
    return {name: sorted(ancestry[name] - {name}) for name in custom}


def _with_leaves(header: Json, inventory: Inventory) -> str:
    leaves = sorted(inventory.leaves, key=lambda leaf: sort_key(leaf.path))
    rows = ",\n".join(f"    {_dump(encode_leaf(leaf))}" for leaf in leaves)
    return f'{_left_open(header)},\n  "leaves": [\n{rows}\n  ]\n}}'


def _left_open(header: Json) -> str:
    """Returns a header as indented JSON without its closing brace, so that more keys can follow."""
    return json.dumps(header, indent=2, ensure_ascii=False).removesuffix("\n}")


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def decode_locks(data: bytes, origin: str) -> dict[str, Lock]:
    """Parses a lock file, and returns the lock of each variant by name, in the file's order."""
    try:
        body = check_format(parse_json(data), VARIANTS_FORMAT, origin)
        if body["format"] == ONE_FACTORY_FORMAT:
            return {UNNAMED: _decode_lock(body)}
        return _decode_variants(body)
    except ValueError as error:
        raise DamageError(f"{origin} is unreadable: {error}") from None


def _decode_variants(body: Json) -> dict[str, Lock]:
    rows = _VARIANTS.check(body)["variants"]
    if not rows:
        raise ValueError("it lists no variant")
    shared = {key: body.get(key) for key in ("schema", "version", "migrations", "types")}
    variants = {}
    for name in rows:
        if not VARIANT_NAME.fullmatch(name):
            raise ValueError(f"{name[:200]!r} is no name of a variant")
        variants[name] = _decode_lock(rows[name] | shared)
    return variants


def _decode_lock(body: Json) -> Lock:
    row = _LOCK.check(body)
    # The file lists only a type's bases, and only for the types that are not Flax's own.
    ancestry = {name: {name, *bases} for name, bases in row["types"].items()}
    migrations = {int(version): edits for version, edits in row["migrations"].items()}
    with_nnx = {**ancestry, **NNX_ANCESTRY}
    return Lock(decode_inventory(body), with_nnx, migrations, row["factory"], tuple(row["statics"]))
