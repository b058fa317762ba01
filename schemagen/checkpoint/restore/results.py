"""The results of a restore, and its warning about leaves that were missing, unused or cut off."""

from dataclasses import dataclass, field
from typing import Any, Generic

from etils import epath
from typing_extensions import TypeVar

from schemagen.errors import UsageError, count, listing, warn
from schemagen.plan.paths import format_path
from schemagen.plan.planner import Load, Plan

S = TypeVar("S", default=Any)  # The type of the state.
E = TypeVar("E", default=Any)  # The type of the extras, if the schema declares them.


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
        """Returns the report of a restore that follows `plan`."""
        return cls(
            initialized=tuple(map(format_path, plan.initialized)),
            ignored=tuple(map(format_path, plan.ignored)),
            migrated=tuple(map(format_path, plan.migrated)),
            cast=tuple(map(format_path, plan.cast)),
        )


@dataclass(frozen=True)
class Restored(Generic[S, E]):
    """The result of a restore.

    Attributes:
        state: the state, of the target's kind.
        path: the checkpoint that was read; None if the state was initialised from nothing.
        extras: the stored JSON values, and the iterators that were passed in.
        report: what was initialised, ignored, migrated or cast.
        number: the step that the checkpoint was saved under; 0 after initialising or a warm start.
        config: the config that the checkpoint stores, as nested dicts; None if there is none.
    """

    state: S = field(repr=False)
    path: epath.Path | None
    extras: E
    report: Report
    number: int
    config: dict[str, Any] | None = field(default=None, repr=False)
    _counted: int | None = field(default=None, repr=False)  # The Step leaf's value, if read.

    @property
    def step(self) -> int:
        """The value of the state's Step, or `number` if it has none.

        Raises:
            UsageError: it is neither `number` nor one more, so the two count different things.
                One more is right for a trainer that numbers its checkpoints from 0.
        """
        if self._counted is None:
            return self.number
        if self._counted not in (self.number, self.number + 1):
            raise UsageError(
                f"The state's Step is {self._counted}, but the run stands at step {self.number}. A "
                "loop that goes on from `restored.step` would skip or repeat steps. Use "
                "`manager.until(...)` or `restored.number`."
            )
        return self._counted


def warn_of_gaps(plan: Plan, where: str) -> None:
    """Warns once about all the leaves that a restore found missing, left unread or truncated."""
    notes = []
    if plan.allowed_absent:
        absent = [format_path(path) for path in plan.allowed_absent]
        lacking = set(plan.allowed_absent)
        names = {leaf.collection for leaf in plan.request.wanted.leaves if leaf.path in lacking}
        lacks = f"{count(len(absent), 'leaf')} of {', '.join(sorted(names))}"
        notes.append(f"{where} lacks {lacks}, left at the initial value:{listing(absent, 8)}")
    if plan.allowed_unread:
        spare = [format_path(path) for path in plan.allowed_unread]
        holds = count(len(spare), "leaf")
        notes.append(f"{where} holds {holds} that the target does not load:{listing(spare, 8)}")
    truncated = [_both_shapes(load) for load in plan.loads if load.is_truncated]
    if truncated:
        notes.append(
            f"A Resize discarded trained values of {count(len(truncated), 'leaf')} of {where}. To "
            f"keep them, restore into a target that is at least as large:{listing(truncated, 8)}"
        )
    if notes:
        warn("\n".join(notes))


def _both_shapes(load: Load) -> str:
    return (
        f"{format_path(load.wanted.path)}: stored {load.source.shape}, wanted {load.wanted.shape}"
    )
