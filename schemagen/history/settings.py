"""Small values that may be a setting or state, and are told apart by which side changed them."""

import enum
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from schemagen.history.configs import are_equal
from schemagen.plan.edits import Drop, Edit, Rename
from schemagen.plan.paths import Path, capture, fill

_FLOAT32_ROUNDING = 2.0**-23  # `jit` turns a Python float into a float32.


class Setting(NamedTuple):
    initial: Any  # As the factory gave it. None if it gave none.
    value: Any  # At the step. Of a saved leaf the array tells, and this repeats `initial`.

    @property
    def is_trained(self) -> bool:
        return not are_equal(self.initial, self.value)


Settings = Mapping[Path, Setting]


class Side(enum.Enum):
    """Whose value a resume takes."""

    STEP = enum.auto()
    CODE = enum.auto()
    NEITHER = enum.auto()


def choose(stored: Setting, code: Any, *, may_follow_code: bool) -> Side:
    """`code` is what the factory gives now."""
    if are_close(code, stored.initial) or are_close(code, stored.value):
        return Side.STEP
    if may_follow_code and are_close(stored.initial, stored.value):
        return Side.CODE
    return Side.NEITHER


def are_close(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(are_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_FLOAT32_ROUNDING) or are_equal(first, second)
    return are_equal(first, second)


def untrained(values: Mapping[Path, Any]) -> dict[Path, Setting]:
    return {path: Setting(value, value) for path, value in values.items()}


def with_values(settings: Settings, values: Mapping[Path, Any]) -> dict[Path, Setting]:
    """For the next step. `values` has None where the state no longer has what the factory gave."""
    updated = dict(settings)
    for path, value in values.items():
        initial = settings[path].initial if path in settings else None
        updated[path] = Setting(initial, value)
        if initial is None and value is None:
            del updated[path]
    return updated


def moved(settings: Settings, edits: Iterable[Edit]) -> Settings:
    """What is no leaf follows the edits of the module that it lies in."""
    for edit in edits:
        if isinstance(edit, Rename | Drop):
            paths = {path: _after(edit, path) for path in settings}
            settings = {new: settings[old] for old, new in paths.items() if new is not None}
    return settings


def _after(edit: Rename | Drop, path: Path) -> Path | None:
    old, new = edit.patterns()
    assert old is not None
    captured = capture(old, path)
    if captured is None:
        return path
    if new is None:
        return None
    return fill(new, captured) + path[len(old) :]
