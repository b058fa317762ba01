"""Warns when a restore overrides a setting of its target."""

from schemagen import hosts
from schemagen.errors import listing, warn
from schemagen.plan import layouts
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import spell
from schemagen.plan.saved_settings import mend
from schemagen.state import settings
from schemagen.state.flat import Values
from schemagen.state.target import Target


def warn_of_overrides(target: Target, wanted: Inventory, loaded: Values, where: str) -> None:
    """All hosts call it, before the target is touched."""
    numbers = sorted(number for number in loaded if wanted.leaves[number].setting)
    if not numbers:
        return
    own_values = hosts.main.each(lambda: _own_values(target, numbers))
    paths = []
    lines = []
    for number, value in own_values.items():
        own, stored = settings.read(value), settings.read(loaded[number])
        if settings.differ(own, stored):
            path = wanted.leaves[number].path
            paths.append(path)
            values = f"stored {settings.show(stored)}, the target has {settings.show(own)}"
            lines.append(f"{spell(path)}: {values}")
    if lines:
        advice = mend(paths, layouts.named(wanted.layout))
        warn(
            f"{where} overrides these settings of the target:{listing(lines, 8)}\n"
            f"To keep the target's values, {advice}."
        )


def _own_values(target: Target, numbers: list[int]) -> Values:
    """An abstract target has no value to override, and neither has one that was donated."""
    if target.traced is None:
        slots = target.flat.slots
        numbers = [number for number in numbers if settings.has_value(slots[number].value)]
    return target.initial(numbers)
