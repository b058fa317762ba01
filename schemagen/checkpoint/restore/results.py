"""What a restore tells its caller."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic

from etils import epath
from typing_extensions import TypeVar

from schemagen.errors import count, listing, warn
from schemagen.plan.paths import spell
from schemagen.plan.planner import Load, Plan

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
        step: the loaded Step leaf's value, else `number`. An optimizer that updates several
            times in a step counts differently from the loop, so go on from `number`.
        path: the checkpoint that was read; None if the state was initialised from nothing.
        extras: the stored JSON values, and the iterators that were passed in.
        report: what was initialised, ignored, migrated or cast.
        number: the number that the step was saved under; 0 after an initialisation or a warm start.
        config: the config that the step stores, as nested dicts; None if there is none.
    """

    state: S = field(repr=False)
    step: int = field(repr=False)
    path: epath.Path | None
    extras: dict[str, Any]
    report: Report
    number: int = -1  # Stands for `step`, in one that a program has made itself.
    config: dict[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.number < 0:
            vars(self)["number"] = vars(self)["step"]

    def updated(self, **changes: Any) -> "Restored[S]":
        """A copy with other fields. Unlike `dataclasses.replace`, it does not read `step`."""
        names = [each.name for each in fields(self)]
        return Restored(**{name: vars(self)[name] for name in names} | changes)

    if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name == "step" and value not in (self.number, self.number + 1):
                _warn_of_other_count(self, value)
            return value


def _warn_of_other_count(restored: Restored[Any], step: int) -> None:
    if vars(restored).get("_has_warned"):
        return
    vars(restored)["_has_warned"] = True
    warn(
        f"`restored.step` is {step}, the value of the state's Step, but the run stands at step "
        f"{restored.number}. A loop that goes on from it would skip or repeat steps. Use "
        "`manager.until(...)` or `restored.number`."
    )


def warn_of_gaps(plan: Plan, where: str, unclaimed: Sequence[str] = ()) -> None:
    """One warning for all that a restore passed over or cut off."""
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
    truncated = [_both_shapes(load) for load in plan.loads if load.is_truncated]
    if truncated:
        notes.append(
            f"A Resize discarded trained values of {count(len(truncated), 'leaf')} of {where}. To "
            f"keep them, restore into a target that is at least as large:{listing(truncated, 8)}"
        )
    if unclaimed:
        notes.append(
            f"{where} holds extras that were not restored: {', '.join(unclaimed)}. "
            "Pass each iterator in `extras=`, on as many hosts as saved it."
        )
    if notes:
        warn("\n".join(notes))


def _both_shapes(load: Load) -> str:
    return f"{spell(load.wanted.path)}: stored {load.source.shape}, wanted {load.wanted.shape}"
