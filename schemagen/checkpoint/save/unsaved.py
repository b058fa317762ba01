"""Warns when training changes a number that no step stores."""

import math
from collections.abc import Sequence

from schemagen.arrays.regions import Array
from schemagen.errors import listing, warn
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, sort_key, spell
from schemagen.plan.spec import Role
from schemagen.state import settings, statics
from schemagen.state.flat import Flat, Slot


class UnsavedNumbers:
    """Compares the states that a manager saves with its target."""

    def __init__(self, target: Inventory) -> None:
        self._statics = target.statics
        self._watched = {leaf.path for leaf in target.with_role(Role.EPHEMERAL) if leaf.setting}
        self._first_values: dict[Path, Array] = {}

    def check(self, flat: Flat, step: int) -> None:
        if self._statics and step > 0:  # At step 0, nothing has been trained yet.
            self._check_statics(flat)
        if self._watched:
            self._check_settings(flat.slots)

    def _check_statics(self, flat: Flat) -> None:
        initial, self._statics = self._statics, {}  # The search is too slow for every save.
        current = statics.find(flat)
        lines = []
        for path in sorted(initial.keys() & current.keys(), key=sort_key):
            old, new = initial[path], current[path]
            if old != new and not (_is_nan(old) and _is_nan(new)):
                lines.append(f"{spell(path)} is {new}, and {old} in the target")
        if lines:
            warn(
                "These numbers are static, so they are not saved, and a resume will reset them. "
                "If training changes one, keep it in an `nnx.Variable`, or in a field that is "
                f"not static:{listing(lines, 8)}"
            )

    def _check_settings(self, slots: Sequence[Slot]) -> None:
        lines = []
        for slot in slots:
            if slot.path not in self._watched or not settings.has_value(slot.value):
                continue
            value = settings.read(slot.value)
            first = self._first_values.setdefault(slot.path, value)
            if value.dtype != bool and settings.differ(first, value):
                change = f"from {settings.show(first)} to {settings.show(value)}"
                lines.append(f"{spell(slot.path)} went {change}")
        if lines:
            self._watched = set()
            warn(
                "These settings changed between two saves, but they are Ephemeral, so a resume "
                "will reset them. To save one, give its whole path to an `Aux(under=...)`:"
                + listing(lines, 8)
            )


def _is_nan(number: float) -> bool:
    return isinstance(number, float) and math.isnan(number)
