"""Compares the values that a checkpoint has recorded with those that the code gives now.

It serves the config, the settings, the JAX flags and the optimizer's classes. Each of those is a
mapping from paths to JSON values. A whole config is one value, at the empty path.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemagen.errors import ConfigError, SchemaError, UsageError, listing
from schemagen.plan.masking import MASK, may_be_equal
from schemagen.plan.paths import Path, any_covers, format_path, parse_pattern, quote

ABSENT = "(absent)"

MAY_CHANGE_ADVICE = (
    "List a key that may always differ in `open_manager(may_change=[...])`, or in the schema's "
    "`Options(may_change=[...])`."
)
_SHOWN_CHARACTERS = 100
_ADVISED_KEYS = 20


class Change(NamedTuple):
    """A key whose value differs. The side that lacks the key has `ABSENT`."""

    key: Path
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{format_path(self.key)}: {display(self.old)} there, {display(self.new)} now"


def compare(
    old: Mapping[Path, Any], new: Mapping[Path, Any], ignored: Sequence[Path] = ()
) -> list[Change]:
    """Returns what differs below the paths that both sides have, unless `ignored` covers it.

    From `{(): {"lr": 1}}` to `{(): {"lr": 2, "seed": 0}}`, `lr` changes from 1 to 2, and `seed`
    from `ABSENT` to 0.
    """
    changes: list[Change] = []
    for path in sorted(old.keys() & new.keys()):
        changes += _differences(path, old[path], new[path])
    return [change for change in changes if not any_covers(ignored, change.key)]


def are_equal(old: Any, new: Any) -> bool:
    """Compares two JSON values. NaN equals NaN, and a mask equals whatever it may hide."""
    return next(_differences((), old, new), None) is None


def _differences(key: Path, old: Any, new: Any) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from _differences_by_name(key, old, new)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        inner = list(_differences_by_name(key, _by_index(old), _by_index(new)))
        if any(isinstance(item, dict | list) for item in old):
            yield from inner  # So that a pattern can name a key inside an item.
        elif inner:
            yield Change(key, old, new)
    elif not (old == new or _are_both_nan(old, new) or may_be_equal(old, new)):
        yield Change(key, old, new)


def _differences_by_name(key: Path, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    """Yields the differences between two dicts. An added or removed secret does not count."""
    for name in old | new:
        path = (*key, name)
        if name in old and name in new:
            yield from _differences(path, old[name], new[name])
        elif name in old:
            yield from (Change(at, x, ABSENT) for at, x in flatten(old[name], path) if x != MASK)
        else:
            yield from (Change(at, ABSENT, x) for at, x in flatten(new[name], path) if x != MASK)


def _by_index(items: list[Any]) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}


def _are_both_nan(old: Any, new: Any) -> bool:
    return bool(old != old and new != new)


def flatten(value: Any, key: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each value of nested dicts, with its key."""
    if not isinstance(value, dict) or (key and not value):
        yield key, value
        return
    for name, inner in value.items():
        yield from flatten(inner, (*key, name))


def display(value: Any) -> str:
    """Returns a JSON value as one short line, without characters that could control a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    if not text.isprintable():
        text = json.dumps(value)
    if len(text) > _SHOWN_CHARACTERS:
        return text[:_SHOWN_CHARACTERS] + "..."
    return text


def parse_keys(keys: Iterable[str] | None, argument: str) -> tuple[Path, ...]:
    """Parses the keys of `accept=` or `may_change=`, which often come straight from a flag."""
    if keys is None:
        return ()
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        keys = [keys]
    try:  # Skip "", as from an empty flag: parsed as a path, it would cover every key.
        return tuple(parse_pattern(key) for key in keys if key != "")
    except SchemaError as error:
        raise UsageError(f"`{argument}` is a list of the config's keys: {error}.") from None


def refusal(cause: str, lines: Mapping[Path, object], other_way: str) -> ConfigError:
    """Returns the error for changes that nobody has accepted. `lines` describes each by its key."""
    problems = [str(line) for line in lines.values()]
    keys = ", ".join(quote(format_path(key)) for key in list(lines)[:_ADVISED_KEYS])
    return ConfigError(
        f"{cause}:{listing(problems)}\n"
        f"If you mean this change, pass `accept=[{keys}]` to `restore_or_init`. {other_way}",
        problems,
    )
