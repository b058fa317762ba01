"""Describes a config and extras as leaves, and compares what lies around a state's arrays.

The key `optimizer/lr` of a config is the leaf `config:optimizer/lr`, and the extra `data` is the
leaf `extras:data`. So the edits that move the leaves of a state also move these.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from schemagen.fields import Json
from schemagen.plan import dtypes
from schemagen.plan.comparison import ABSENT, Change, compare, flatten
from schemagen.plan.edits import Accept, Edit, Rename
from schemagen.plan.inventory import Leaf, Metadata
from schemagen.plan.migrate import Source, moved
from schemagen.plan.paths import (
    CONFIG,
    EXTRAS,
    Path,
    covers,
    format_in_section,
    section_of,
    split_section,
)
from schemagen.plan.spec import ExtraSpec

# The types of these leaves. An iterator is any extra that a restore sets in place.
CONFIG_KEY, VALUE, ITERATOR = "config key", "value", "iterator"

# The JAX flags that change what a program computes. They count as keys of its config.
JAX_FLAGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
)


def config_leaves(config: Json | None) -> tuple[Leaf, ...] | None:
    """Returns a leaf for each key of a config, or None if there is no config."""
    if config is None:
        return None
    return tuple(config_leaf(key, value) for key, value in flatten(config))


def config_leaf(key: Path, value: object) -> Leaf:
    """Returns the leaf of one key of a config."""
    return Leaf(CONFIG + key, (), dtypes.OPAQUE, CONFIG_KEY, value=json.dumps(value))


def in_config(names: Mapping[Path, Any]) -> dict[Path, Any]:
    """Returns a mapping by the keys of a config as one by the paths of their leaves."""
    return {CONFIG + key: name for key, name in names.items()}


def config_of(leaves: Mapping[Path, Leaf]) -> Json:
    """Returns the config that has these leaves at these paths.

    It raises ValueError if one path lies below another that holds a value.
    """
    config: Json = {}
    for path in sorted(leaves, key=len):
        section = config
        for name in path[1:-1]:
            section = section.setdefault(name, {})
            if not isinstance(section, dict):
                raise ValueError(f"{format_in_section(path)} would lie within another key's value")
        section[path[-1]] = json.loads(leaves[path].value or "null")
    return config


def extra_leaf(name: str, *, is_iterator: bool, spare: bool = False) -> Leaf:
    """Returns the leaf of an extra. A stored one that is `spare` need not be wanted."""
    return Leaf((*EXTRAS, name), (), dtypes.OPAQUE, ITERATOR if is_iterator else VALUE, spare=spare)


def declared_leaves(extras: Iterable[ExtraSpec]) -> tuple[Leaf, ...]:
    """Returns the leaves of a schema's extras, each with its annotation as its value."""
    leaves = []
    for extra in extras:
        leaf = extra_leaf(extra.name, is_iterator=extra.is_iterator)
        leaves.append(leaf._replace(value=json.dumps(extra.annotation)))
    return tuple(sorted(leaves))


def accepted_paths(accept: Iterable[Path], edits: Sequence[Edit]) -> tuple[Path, ...]:
    """Returns the patterns that `accept=` and the Accept edits cover, once all edits are applied.

    A pattern without a section, such as `lr`, covers both that path and that key of the config.
    """
    patterns: list[Path] = []
    for edit in edits:
        old, new = edit.patterns()
        if isinstance(edit, Accept):
            patterns += _in_each_section(old)
        elif isinstance(edit, Rename) and new is not None:
            renamed = [new if covers(path, old) else moved(path, [edit]) for path in patterns]
            patterns = list(dict.fromkeys([*patterns, *filter(None, renamed)]))
    for pattern in accept:
        patterns += _in_each_section(split_section(pattern))
    return tuple(patterns)


def _in_each_section(pattern: Path) -> list[Path]:
    if section_of(pattern):
        return [pattern]
    return [pattern, CONFIG + pattern]


def moved_names(names: Mapping[Path, str], edits: Sequence[Edit]) -> dict[Path, str]:
    """Returns the names that belong to a config, at the paths that the edits give their keys."""
    found = {}
    for path, name in names.items():
        new_path = moved(path, edits) if section_of(path) == CONFIG else None
        if new_path is not None:
            found[new_path] = name
    return found


def config_changes(
    stored: Json | None, stored_names: Mapping[Path, str], wanted: Metadata
) -> list[Change]:
    """Returns the keys of a stored config that are gone or have changed. A new key is no change."""
    old: dict[Path, Any] = dict(stored_names)
    new: dict[Path, Any] = dict(wanted.names)
    if stored is not None and wanted.config is not None:
        old[CONFIG] = stored
        new[CONFIG] = config_of({leaf.path: leaf for leaf in wanted.config})
    return [change for change in compare(old, new) if change.old is not ABSENT]


def class_changes(stored: Metadata, wanted: Metadata) -> list[Change]:
    """Returns the containers of the optimizer's state that have another class."""
    of_state = {path: name for path, name in stored.names.items() if not section_of(path)}
    return compare(of_state, wanted.names)


def moved_children(stored: Metadata, wanted: Metadata) -> Iterator[tuple[Path, int, int]]:
    """Yields each pytree that flattens a child to another position, with the old and the new one.

    An attribute that was only renamed keeps its position.
    """
    for path, names in wanted.orders.items():
        stored_names = stored.orders.get(path, [])
        for position, name in enumerate(names):
            if name is not None and name in stored_names and stored_names.index(name) != position:
                yield path, stored_names.index(name), position


def unmoved_containers(
    sources: Mapping[Path, Source], wanted: Iterable[Leaf], *, is_own_tree: bool
) -> set[Path]:
    """Returns each path at or above a wanted leaf that no edit has moved.

    If the state `is_own_tree`, as a TrainState is, its containers go by their paths on disk.
    """
    containers: set[Path] = set()
    for leaf in wanted:
        source = sources.get(leaf.path)
        if source is None or source.parts or source.leaf.path != leaf.path:
            continue
        path = leaf.disk if is_own_tree and leaf.disk else leaf.path
        containers.update(path[:length] for length in range(len(path) + 1))
    return containers
