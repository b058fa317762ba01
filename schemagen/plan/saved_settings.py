"""What to do about a setting that is saved, such as a dropout rate."""

from collections.abc import Sequence

from schemagen.plan.edits import Drop
from schemagen.plan.layouts import Layout
from schemagen.plan.paths import Path, spell
from schemagen.plan.spec import Collection, Role

_MAX_NAMED = 8


def mend(paths: Sequence[Path], layout: Layout) -> str:
    if layout.passes_through:  # No selector applies to such a state.
        return "give this TrainState a schema of its own, with `schemagen init module:function`"
    named = tuple(map(spell, paths[:_MAX_NAMED]))
    declaration = Collection("settings", Role.EPHEMERAL, (), named)
    drops = ", ".join(repr(Drop(path)) for path in named)
    return (
        f"declare `{declaration}`, and give existing runs the migration `[{drops}]`. If training "
        "changes a setting, give its whole path to an `Aux(under=...)` instead"
    )
