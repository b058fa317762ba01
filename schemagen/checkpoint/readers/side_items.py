"""Reads what another writer's step holds beside its arrays, as extras and metrics."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from schemagen.checkpoint import step_metrics
from schemagen.checkpoint.nodes import STRINGS, Node, lists_in, nest, nodes_in
from schemagen.checkpoint.readers import zarr
from schemagen.checkpoint.readers.orbax_steps import ItemFolder
from schemagen.errors import DamageError
from schemagen.fields import MAX_BYTES, Json, parse_json
from schemagen.history.homes import METRICS, Home
from schemagen.plan.layouts.base import array_name
from schemagen.state.tagged import Extra, TaggedCopy
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import Place

_JSON_FILES = ("metadata", "data.json")  # As Orbax's two APIs name them.
_GRAIN_FILE = re.compile(r"process_[0-9]+-of-[0-9]+\.json")
_ORBAXS_OWN = (METRICS, "process_metadata")


class SideItems(NamedTuple):
    extras: dict[str, Extra]
    metrics: dict[str, float]
    homes: dict[str, Home]


def read(step: Place, entries: Entries, folders: Mapping[str, ItemFolder]) -> SideItems:
    if "" in folders:  # A bare tree has nothing beside it.
        return SideItems({}, {}, {})
    metadata = (step / names.STEP_METADATA).read_json() if names.STEP_METADATA in entries else {}
    handlers = _section(metadata, "item_handlers")
    found = SideItems({}, step_metrics.of_orbax(step, entries, metadata), {})
    for name in sorted(name for name in entries if entries[name]):
        handler = handlers.get(name)
        home = Home("other", handler if isinstance(handler, str) else "")
        if name in folders and is_plain(name, folders):
            found.extras[name] = _value(_read_plain(folders[name]), name)
            home = home._replace(kind="plain")
        elif name not in folders and name not in _ORBAXS_OWN:
            found.extras[name], home = _read_item(step / name, home)
        found.homes[name] = home
    for name, value in _section(metadata, "custom_metadata").items():
        if name in found.extras:
            raise DamageError(f"{step} has both an item and custom metadata named {name!r}.")
        found.extras[name], found.homes[name] = _value(value, name), Home("custom")
    return found


def _section(metadata: Json, key: str) -> Json:
    section = metadata.get(key)
    return section if isinstance(section, dict) else {}


def _value(value: Any, name: str) -> Extra:
    return Extra("value", [TaggedCopy(value, name, MAX_BYTES).value], per_host=False)


def _read_item(item: Place, home: Home) -> tuple[Extra, Home]:
    files = {name: file for name, file in item.walk().items() if name != names.COMMIT_MARKER}
    if len(files) == 1 and min(files) in _JSON_FILES:
        try:
            value = parse_json((item / min(files)).require(MAX_BYTES))
        except ValueError as error:
            raise DamageError(f"{item / min(files)} is damaged: {error}") from None
        return _value(value, item.name), home._replace(kind="json", file=min(files))
    # It has no checksums. A position is worth showing, and of other files the size must do.
    shown: dict[str, Any] = {name: files[name].size for name in sorted(files)}
    for name in filter(_GRAIN_FILE.fullmatch, files):
        shown[name] = " ".join((item / name).require(MAX_BYTES).decode(errors="replace").split())
    return Extra("item", _value(shown, item.name).states, per_host=False), home


def is_plain(name: str, folders: Mapping[str, ItemFolder]) -> bool:
    """Whether an item beside the state holds only Python's numbers and strings."""
    if name in names.MAIN_ITEMS or not _has_no_array(folders[name]):
        return False
    return not all(map(_has_no_array, folders.values()))


def _has_no_array(folder: ItemFolder) -> bool:
    if not folder.metadata:
        return False
    nodes = nodes_in(folder.metadata)
    return all(node.is_empty or node.value_type in ("scalar", "string") for node in nodes)


def _read_plain(folder: ItemFolder) -> Any:
    strings = (folder.place / STRINGS).read_json() if STRINGS in folder.entries else {}
    arrays = zarr.Arrays(folder.place, folder.format)

    def value_of(node: Node) -> Any:
        name = array_name(node.path)
        if node.value_type == "string":
            return strings[name]
        if node.value_type == "scalar":
            return arrays.read([(name, (), ())])[0].item()
        return node.empty_container()

    values = [(node.path, value_of(node)) for node in nodes_in(folder.metadata)]
    return nest(values, set(lists_in(folder.metadata, ())))
