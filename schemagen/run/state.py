"""The manager's state machine: where a run stands, and how each event changes that.

Each function here is pure. It takes a `RunState` and an event, and returns the next state and
the actions that the manager then takes. Every host reaches the same state.

A *tier* is a place for checkpoints: the run's directory (persistent) or the hosts' disks (local).
"""

import enum
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from schemagen.errors import UsageError
from schemagen.history.changes import History


class Phase(enum.Enum):
    """The stage that a manager has reached, from opening to exiting."""

    OPENED = enum.auto()  # It has neither resumed nor been asked to save.
    TRAINING = enum.auto()
    PREEMPTED = enum.auto()  # A signal has been answered with a committed checkpoint.
    EXITING = enum.auto()  # `Preempted` has been raised.


class Schedule(NamedTuple):
    """The options that make a step due by its number. None turns one off."""

    every: int | None = 1
    keep_every: int | None = None
    local_every: int | None = None


class Due(NamedTuple):
    """The tiers that a step is saved to."""

    persistent: bool = False
    local: bool = False

    @property
    def anywhere(self) -> bool:
        """Whether the step is saved to at least one tier."""
        return self.persistent or self.local


class RunState(NamedTuple):
    """The immutable state of a manager: where its run stands, and what each tier has saved.

    Attributes:
        phase: how far the manager has come.
        history: what the next checkpoint descends from. Only host 0's is ever stored.
        position: the last step that was resumed from, yielded by `until` or passed to `save`.
        persistent: the last step that the run's directory has, or is being given. None if this
            manager has neither read nor saved one there, or if that save failed.
        local: the same for the hosts' own disks. A resume or a persistent save sets it too, even
            without that tier.
        unsaved: the last step that was trained, or None if the run's directory has it.
        last: the step at which the latest `until` ends, or None before the first `until`.
        is_counting: whether the program is inside an `until`.
        is_in_doubt: whether `until` has yielded `position`, and nothing shows yet that it was
            trained.
        is_overdue: whether the run's directory has missed a save, so that the next step is due.
        conflicting_count: the state's Step if it shows `position` to be wrong, or else None.
            That happens when another writer has saved without a number, or counts from 0.
        scored_at: for each metric of `keep_best`, the last step that it was passed at.
    """

    phase: Phase = Phase.OPENED
    history: History = History()
    position: int = 0
    persistent: int | None = None
    local: int | None = None
    unsaved: int | None = None
    last: int | None = None
    is_counting: bool = False
    is_in_doubt: bool = False
    is_overdue: bool = False
    conflicting_count: int | None = None
    scored_at: Mapping[str, int] = {}

    @property
    def is_preempted(self) -> bool:
        """Whether a signal has been answered with a committed checkpoint."""
        return self.phase in (Phase.PREEMPTED, Phase.EXITING)

    @property
    def is_finished(self) -> bool:
        """Whether the latest `until` has reached its last step."""
        return self.last is not None and self.position >= self.last

    @property
    def last_saved(self) -> int | None:
        """The latest step that any tier has, or is being given."""
        return max((x for x in (self.persistent, self.local) if x is not None), default=None)

    def has_passed(self, step: int) -> bool:
        """Returns whether some tier has a checkpoint of `step` or of a later step."""
        last_saved = self.last_saved
        return last_saved is not None and step <= last_saved


class SaveEvent(NamedTuple):
    """A call of `save`, with all that the manager has observed at that moment."""

    step: int
    metrics: Iterable[str] = ()
    is_forced: bool = False  # By the caller, or as a new best.
    is_time: bool = False  # Whether `every_seconds` or "idle" calls for a save.
    is_signalled: bool = False


class Actions(NamedTuple):
    """What the manager does in answer to a call of `save`."""

    due: Due = Due()
    holds: bool = False  # Hold the state, in case this is the last step.
    adds_metrics: bool = False  # Add the metrics to the checkpoint that exists.
    answers_signal: bool = False  # Wait for the commit.
    exits: bool = False  # Raise `Preempted`.


class ResumePoint(NamedTuple):
    """The checkpoint that a run goes on from."""

    number: int
    is_persistent: bool  # Whether the run's directory has it, or only the hosts' own disks.
    metrics: Set[str] = frozenset()


def on_resume(
    state: RunState, history: History, position: int, checkpoint: ResumePoint | None
) -> RunState:
    """Goes on from a checkpoint, or from a new state, whatever the manager did before."""
    scored_at = {}
    for name in state.scored_at:
        was_passed = checkpoint is None or name in checkpoint.metrics
        # One step back, so that `evaluated` counts the metric if the next step has it.
        scored_at[name] = position if was_passed else position - 1
    resumed = RunState(
        phase=state.phase if state.is_preempted else Phase.TRAINING,
        history=history,
        position=position,
        last=state.last,
        is_counting=state.is_counting,
        scored_at=scored_at,
    )
    if checkpoint is None:
        return resumed
    persistent = checkpoint.number if checkpoint.is_persistent else None
    return resumed._replace(persistent=persistent, local=checkpoint.number)


def on_first_save(state: RunState, history: History) -> RunState:
    """Goes on from the run's latest checkpoint, for a manager that has not resumed."""
    return state._replace(phase=Phase.TRAINING, history=history)


def on_until(state: RunState, last: int, start: int | None) -> RunState:
    """Begins a loop. It ignores a `start` that the run has passed, so a script can keep it."""
    count = state.conflicting_count
    if start is None and count is not None:
        advice = f"Say how many steps are trained, as in `until({last}, start={count})`."
        if count == state.position + 1:
            advice = f"If the old code counts from 0, set `Options(counts_from=0)`. {advice}"
        raise UsageError(
            f"The checkpoint is numbered {state.position}, but its Step is {count}, so `until` "
            f"cannot tell where the run stands. {advice}"
        )
    state = state._replace(last=last, is_counting=False, conflicting_count=None)
    if start is None:
        return state
    if state.is_in_doubt and start >= state.position - 1:
        return state._replace(position=start, is_in_doubt=False)
    return state._replace(position=max(state.position, start))


def on_yield(state: RunState, last: int) -> RunState:
    """Hands the next step to the body of the loop."""
    position = state.position + 1
    return state._replace(position=position, last=last, is_counting=True, is_in_doubt=True)


def on_body_end(state: RunState) -> RunState:
    """Notes that the body of the loop has run, so its step is trained even without a `save`."""
    if not state.is_in_doubt:
        return state
    return state._replace(unsaved=state.position, is_in_doubt=False)


def on_loop_end(state: RunState) -> RunState:
    """Notes that the program has left the `until` loop."""
    return state._replace(is_counting=False)


def evaluated(state: RunState, step: int, metrics: Iterable[str]) -> list[str]:
    """Returns the `keep_best` metrics that this step has, and the step before it lacked.

    A metric that is passed at every 100th step counts each time. One that is passed at every step
    does not, or it could force a save at every step.
    """
    return [name for name in metrics if state.scored_at.get(name, step) < step - 1]


def due_tiers(state: RunState, schedule: Schedule, step: int, *, is_forced: bool) -> Due:
    """Returns the tiers at which this step is due, and not saved yet."""
    is_multiple = _divides(schedule.every, step) or _divides(schedule.keep_every, step)
    persistent = is_forced or is_multiple or state.is_overdue
    # Save locally too: the next save needs this one's history, which that tier gives sooner.
    local = schedule.local_every is not None and (persistent or step % schedule.local_every == 0)
    return Due(persistent and step != state.persistent, local and step != state.local)


def _divides(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0


def on_save(state: RunState, schedule: Schedule, event: SaveEvent) -> tuple[RunState, Actions]:
    """Decides what a call of `save` does."""
    step, has_passed = event.step, state.has_passed(event.step)
    if state.is_preempted and not has_passed:
        return state, Actions(exits=True)
    answers_signal = event.is_signalled and not state.is_preempted
    is_last = state.is_counting and state.position == state.last
    is_forced = event.is_forced or event.is_time or answers_signal or is_last
    due = due_tiers(state, schedule, step, is_forced=is_forced)
    holds = not due.persistent and (due.local or not has_passed)
    actions = Actions(
        due,
        holds=holds,
        adds_metrics=has_passed and not due.anywhere,
        answers_signal=answers_signal,
        exits=state.is_preempted and not state.is_finished,
    )
    scored = {name: max(step, at) for name, at in state.scored_at.items() if name in event.metrics}
    is_unsaved = holds or (step == state.unsaved and not due.persistent)
    position = state.position if state.is_counting else step  # Inside `until`, the loop counts.
    state = state._replace(
        position=position,
        unsaved=step if is_unsaved else None,
        is_in_doubt=False,
        conflicting_count=None,
        scored_at={**state.scored_at, **scored},
    )
    return state, actions


def on_started(state: RunState, step: int, due: Due, history: History) -> RunState:
    """Notes a save that is under way. `history` is what to go on from if that fails."""
    state = state._replace(history=history)
    if due.persistent:
        return state._replace(persistent=step, local=step, unsaved=None, is_overdue=False)
    return state._replace(local=step)


def on_committed(state: RunState, history: History) -> RunState:
    """Takes over the history of a new checkpoint, unless a later save has begun."""
    if history.lineage.step != state.history.lineage.step:
        return state
    return state._replace(history=history)


def on_failed(state: RunState, tier: Due, *, has_local: bool) -> RunState:
    """Forgets a save that has failed, so that its step can be saved to that tier again."""
    if tier.local or not has_local:
        state = state._replace(local=None)
    return state._replace(persistent=None) if tier.persistent else state


def on_answered(state: RunState) -> RunState:
    """Notes that the checkpoint saved in answer to a signal is committed."""
    return state._replace(phase=Phase.PREEMPTED)


def on_exit(state: RunState) -> RunState:
    """Notes that `Preempted` is being raised."""
    return state._replace(phase=Phase.EXITING)


def exits_at_close(state: RunState) -> bool:
    """Returns whether closing the manager raises `Preempted`."""
    return state.phase is Phase.PREEMPTED and not state.is_finished
