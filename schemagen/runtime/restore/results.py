"""What a restore tells its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from etils import epath
from typing_extensions import TypeVar

from schemagen.core.errors import count, listing, warn
from schemagen.core.paths import spell
from schemagen.core.plan import Plan

S = TypeVar("S", default=Any)  # The type of the state.


@dataclass(frozen=True)
class Report:
    """Every leaf that was not simply loaded, by its path.

    Attributes:
        initialized: wanted, but given its initial value. Ephemeral leaves are not listed.
        ignored: stored, but not read.
        migrated: loaded from another path, restacked or resized.
        cast: converted to another dtype.
    """

    initialized: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    migrated: tuple[str, ...] = ()
    cast: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> "Report":
        return cls(
            initialized=tuple(map(spell, plan.initialized)),
            ignored=tuple(map(spell, plan.ignored)),
            migrated=tuple(map(spell, plan.migrated)),
            cast=tuple(map(spell, plan.cast)),
        )


@dataclass(frozen=True)
class Restored(Generic[S]):
    """The result of a restore.

    Attributes:
        state: the state, of the target's kind.
        step: the loaded Step leaf's value, else the directory's number, else 0.
        path: the checkpoint that was read; None if the state was initialised from nothing.
        extras: the stored JSON values, and the iterators that were passed in.
        report: what was initialised, ignored, migrated or cast.
    """

    state: S = field(repr=False)
    step: int
    path: epath.Path | None
    extras: dict[str, Any]
    report: Report


def warn_of_gaps(plan: Plan, where: str, unclaimed: Sequence[str] = ()) -> None:
    """One warning for all that a restore passed over without being told to."""
    notes = [f"{where} {plan.doubt}"] if plan.doubt else []
    if plan.forgiven_absent:
        absent = [spell(path) for path in plan.forgiven_absent]
        lacking = set(plan.forgiven_absent)
        names = {leaf.collection for leaf in plan.request.wanted.leaves if leaf.path in lacking}
        lacks = f"{count(len(absent), 'leaf')} of {', '.join(sorted(names))}"
        notes.append(f"{where} lacks {lacks}, left at the initial value:{listing(absent, 8)}")
    if plan.forgiven_spare:
        spare = [spell(path) for path in plan.forgiven_spare]
        holds = count(len(spare), "leaf")
        notes.append(f"{where} holds {holds} that the target does not load:{listing(spare, 8)}")
    if unclaimed:
        notes.append(
            f"{where} holds extras that were not restored: {', '.join(unclaimed)}. "
            "Pass each iterator in `extras=`, on as many hosts as saved it."
        )
    if notes:
        warn("\n".join(notes))
