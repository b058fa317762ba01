"""Compares two configs, each in the plain form in which a step stores it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from schemagen.errors import ConfigError, SchemaError, UsageError, listing
from schemagen.fields import Json
from schemagen.history.masking import MASK, may_be_equal
from schemagen.plan.paths import Path, any_covers, parse_pattern, quote, spell

WHOLE: Path = ("config",)  # The key by which the config as a whole is accepted.
ABSENT = "(absent)"

_SHOWN_CHARACTERS = 100


class Change(NamedTuple):
    key: Path
    old: Any
    new: Any


class Entry(NamedTuple):
    key: Path
    value: Any


@dataclass
class Comparison:
    changed: list[Change] = field(default_factory=list)
    added: list[Entry] = field(default_factory=list)
    removed: list[Entry] = field(default_factory=list)

    @property
    def unmatched(self) -> list[Change]:
        gone = [Change(key, value, ABSENT) for key, value in self.removed]
        return gone + [Change(key, ABSENT, value) for key, value in self.added]


def compare(old: Json, new: Json, ignored: Sequence[Path] = ()) -> Comparison:
    """Leaves out the keys that lie under a pattern of `ignored`."""
    found = Comparison()

    def visit(key: Path, before: Any, after: Any) -> None:
        if any_covers(ignored, key) or may_be_equal(before, after):
            return
        if _are_lists_of_sections(before, after):
            before, after = _by_index(before), _by_index(after)
        if not (isinstance(before, dict) and isinstance(after, dict)):
            if not are_equal(before, after):
                found.changed.append(Change(key, before, after))
            return
        for name in {**before, **after}:
            inner = (*key, name)
            if name in before and name in after:
                visit(inner, before[name], after[name])
            elif name in before:
                found.removed += _guarded(inner, before[name], ignored)
            else:
                found.added += _guarded(inner, after[name], ignored)

    visit((), old, new)
    return found


def flatten(value: Any, key: Path = ()) -> Iterator[Entry]:
    if not isinstance(value, dict) or (key and not value):
        yield Entry(key, value)
        return
    for name, inner in value.items():
        yield from flatten(inner, (*key, name))


def display(value: Any) -> str:
    """One short line, in which no character steers a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    if not text.isprintable():
        text = json.dumps(value)
    if len(text) > _SHOWN_CHARACTERS:
        return text[:_SHOWN_CHARACTERS] + "..."
    return text


def parse_keys(keys: Iterable[str] | None) -> tuple[Path, ...]:
    """Of `accept=`, which often comes straight from a flag."""
    if keys is None:
        return ()
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        keys = [keys]
    try:  # An empty flag accepts nothing, although an empty path would cover every key.
        return tuple(parse_pattern(key) for key in keys if key != "")
    except SchemaError as error:
        raise UsageError(f"`accept` is a list of the config's keys: {error}.") from None


def describe_changes(changes: Sequence[Change]) -> list[str]:
    return [f"{spell(key)}: {display(old)} there, {display(new)} now" for key, old, new in changes]


def accept_advice(keys: Sequence[Path]) -> str:
    listed = ", ".join(quote(spell(key)) for key in keys[:20])
    return f"If you mean this change, pass `accept=[{listed}]` to `restore_or_init`."


def changed_error(changes: Sequence[Change], where: str) -> ConfigError:
    problems = describe_changes(changes)
    return ConfigError(
        f"{where} was saved with another config, so this would be another run:{listing(problems)}\n"
        f"{accept_advice([change.key for change in changes])} List a key that may always differ "
        "in the schema's `Options(may_change=[...])`, and run `schemagen build`.",
        problems,
    )


def require_same_on_all_hosts(configs: Sequence[Json | None], may_change: Sequence[Path]) -> None:
    first = configs[0]
    for host, own in enumerate(configs):
        if (own is None) != (first is None):
            raise ConfigError(f"Of hosts 0 and {host}, only one passes `config=`.")
        found = compare(first or {}, own or {}, may_change)
        problems = []
        for key, ours, theirs in found.changed:
            problems.append(f"{spell(key)}: {display(ours)} on host 0, {display(theirs)} on {host}")
        problems += [f"{spell(key)}: only on host 0" for key, _ in found.removed]
        problems += [f"{spell(key)}: only on host {host}" for key, _ in found.added]
        if problems:
            raise ConfigError(
                f"Hosts 0 and {host} have different configs:{listing(problems)}\nList a key that "
                "each host has its own value of in the schema's `Options(may_change=[...])`.",
                problems,
            )


def _guarded(key: Path, value: Any, ignored: Sequence[Path]) -> list[Entry]:
    settings = [setting for setting in flatten(value, key) if setting.value != MASK]
    return [setting for setting in settings if not any_covers(ignored, setting.key)]


def _are_lists_of_sections(before: Any, after: Any) -> bool:
    """Those are compared item by item, so that a pattern can name a key in them."""
    if not (isinstance(before, list) and isinstance(after, list)) or len(before) != len(after):
        return False
    return any(isinstance(item, dict | list) for item in before)


def _by_index(items: list[Any]) -> Json:
    return {str(index): item for index, item in enumerate(items)}


def are_equal(before: Any, after: Any) -> bool:
    """Of two JSON values. NaN equals NaN, and a mask equals whatever it may hide."""
    if isinstance(before, dict) and isinstance(after, dict):
        same_keys = before.keys() == after.keys()
        return same_keys and all(are_equal(before[name], after[name]) for name in before)
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(are_equal, before, after))
    are_both_nan = before != before and after != after
    return bool(before == after or are_both_nan or may_be_equal(before, after))
