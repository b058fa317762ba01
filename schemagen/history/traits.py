"""Traits: what makes a run without being a value of its config, such as a schedule's closure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from schemagen.fields import Json
from schemagen.history.configs import Change, are_equal
from schemagen.plan.paths import Path, any_covers


class Trait(NamedTuple):
    versions: str  # Of the libraries whose insides `values` shows.
    values: Json  # Flat.


Traits = Mapping[Path, Trait]


def compare(old: Traits, new: Traits, ignored: Sequence[Path] = ()) -> list[Change]:
    changes = []
    for key in sorted(old.keys() & new.keys()):
        names = _differing(old[key], new[key])
        if names and not any_covers(ignored, key):
            changes.append(Change(key, _shown(old[key], names), _shown(new[key], names)))
    return changes


def _differing(old: Trait, new: Trait) -> list[str]:
    """An upgrade may rename and rearrange a library's insides, but leaves a rate as it is."""
    names = list({**old.values, **new.values})
    if old.versions != new.versions:
        names = [name for name in names if _has_float(old, name) and _has_float(new, name)]
    return [name for name in names if not are_equal(old.values.get(name), new.values.get(name))]


def _has_float(trait: Trait, name: str) -> bool:
    return isinstance(trait.values.get(name), float)


def _shown(trait: Trait, names: Sequence[str]) -> Any:
    if names == [""]:
        return trait.values.get("")
    return {name.rpartition(".")[2]: trait.values.get(name) for name in names[:4]}
