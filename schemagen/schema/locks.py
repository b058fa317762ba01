"""Encodes and decodes a schema's lock file, which lists all that a resume compares.

A lock is untrusted JSON, so everything is validated, and nothing it names is ever imported. A
*variant* is one of a schema's named factories, such as one size of a model.
"""

import json
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from pydantic_core import core_schema

from schemagen.errors import DamageError, VersionError
from schemagen.fields import (
    ANY,
    BOOL,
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
from schemagen.plan import metadata
from schemagen.plan.inventory import (
    Inventory,
    Leaf,
    Metadata,
    decode_inventory,
    encode_header,
    encode_leaf,
)
from schemagen.plan.paths import (
    CONFIG,
    Path,
    format_in_section,
    format_path,
    parse,
    sort_key,
    split_section,
)
from schemagen.plan.spec import NNX_ANCESTRY, ExtraSpec, Spec, TypeAncestry

# Format 1 had one factory and format 2 had variants. Both listed only the leaves.
LOCK_FORMAT = 3
_UNSET = "(not set by the code)"  # The value of a JAX flag that a lock does not list.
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
        config_from=optional(TEXT),
        config=optional(by_name(ANY)),
        extras=optional(by_name(record(iterator=BOOL, type=TEXT)), {}),
        names=optional(by_name(TEXT), {}),
        orders=optional(by_name(list_of(core_schema.nullable_schema(TEXT))), {}),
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
    config_from: str | None = None  # The `Options(config=...)` whose defaults it has.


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
        "format": LOCK_FORMAT,
        "schema": first.inventory.schema,
        "version": first.inventory.version,
        "migrations": first.migrations,
        "types": _encode_types(ancestry),
        **_encode_declared(first),
    }
    # Not `textwrap.indent`, which also breaks lines at characters that a path may hold.
    body = ",\n".join(blocks).replace("\n", "\n    ")
    return f'{_left_open(header)},\n  "variants": {{\n    {body}\n  }}\n}}\n'


def _encode_one_factory(lock: Lock) -> str:
    header = {
        "format": LOCK_FORMAT,
        **encode_header(lock.inventory),
        "factory": lock.factory,
        **_encode_statics(lock),
        "migrations": lock.migrations,
        "types": _encode_types(lock.ancestry),
        **_encode_declared(lock),
        **_encode_containers(lock.inventory.metadata),
    }
    return _with_leaves(header, lock.inventory) + "\n"


def _encode_variant(lock: Lock) -> str:
    whole = encode_header(lock.inventory)
    header = {
        "factory": lock.factory,
        "layout": whole["layout"],
        "collections": whole["collections"],
        **_encode_statics(lock),
        **_encode_containers(lock.inventory.metadata),
    }
    return _with_leaves(header, lock.inventory)


def _encode_statics(lock: Lock) -> Json:
    return {"statics": lock.statics} if lock.statics else {}


def _encode_declared(lock: Lock) -> Json:
    """Returns the config and the extras, which all variants share."""
    config, extras, _, _ = lock.inventory.metadata
    rows: Json = {}
    if config is not None:
        rows["config_from"] = lock.config_from
        rows["config"] = {format_path(x.path[1:]): _value_of(x) for x in sorted(config)}
    if extras:
        rows["extras"] = {
            leaf.path[-1]: {"iterator": leaf.type == metadata.ITERATOR, "type": _value_of(leaf)}
            for leaf in sorted(extras)
        }
    return rows


def _value_of(leaf: Leaf) -> object:
    return json.loads(leaf.value or "null")


def _encode_containers(described: Metadata) -> Json:
    rows = {"names": _by_text(described.names), "orders": _by_text(described.orders)}
    return {key: row for key, row in rows.items() if row}


def _by_text(by_path: Mapping[Path, object]) -> Json:
    return {format_in_section(path): by_path[path] for path in sorted(by_path, key=sort_key)}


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
        body = check_format(parse_json(data), LOCK_FORMAT, origin)
        has_variants = body["format"] == 2 or (body["format"] > 2 and "variants" in body)
        if not has_variants:
            return {UNNAMED: _decode_lock(body)}
        return _decode_variants(body)
    except ValueError as error:
        raise DamageError(f"{origin} is unreadable: {error}") from None


def _decode_variants(body: Json) -> dict[str, Lock]:
    rows = _VARIANTS.check(body)["variants"]
    if not rows:
        raise ValueError("it lists no variant")
    shared = {key: value for key, value in body.items() if key != "variants"}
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
    inventory = decode_inventory(body)
    if body["format"] == LOCK_FORMAT:
        inventory = replace(inventory, metadata=_decode_metadata(row))
    for leaf in inventory.leaves:
        if leaf.value is not None:
            parse_json(leaf.value.encode())
    statics = tuple(row["statics"])
    return Lock(inventory, with_nnx, migrations, row["factory"], statics, row["config_from"])


def _decode_metadata(row: Json) -> Metadata:
    config = None
    if row["config"] is not None:
        config = tuple(metadata.config_leaf(parse(key), x) for key, x in row["config"].items())
        metadata.config_of({leaf.path: leaf for leaf in config})  # Raises if two keys clash.
    extras = []
    for name, extra in row["extras"].items():
        extras.append(ExtraSpec(name, extra["iterator"], annotation=extra["type"]))
    names = {(*CONFIG, flag): _UNSET for flag in metadata.JAX_FLAGS}
    names |= {split_section(parse(text)): name for text, name in row["names"].items()}
    orders = {parse(text): order for text, order in row["orders"].items()}
    return Metadata(config, metadata.declared_leaves(extras), names, orders)


def has_only_an_older_format(old: str, new: str) -> bool:
    """Returns whether the lock `old` says all that `new` does, as far as its format can."""
    try:
        before, now = (decode_locks(text.encode(), "the lock") for text in (old, new))
    except (DamageError, VersionError):
        return False
    return before == {name: _only_leaves(lock) for name, lock in now.items()}


def _only_leaves(lock: Lock) -> Lock:
    """Returns a lock as the formats 1 and 2 have it. A declared config or extra is kept."""
    described = lock.inventory.metadata
    declared = Metadata(described.config, described.extras or None)
    leaves = tuple(leaf._replace(value=None) for leaf in lock.inventory.leaves)
    return replace(lock, inventory=replace(lock.inventory, leaves=leaves, metadata=declared))
