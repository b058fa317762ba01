"""The manager's transitions, without a manager."""

import pytest

import schemagen
from schemagen.history.changes import History
from schemagen.history.lineage import Lineage
from schemagen.run import state as machine
from schemagen.run.state import Actions, Due, Phase, ResumePoint, RunState, SaveEvent, Schedule

PERSISTENT, LOCAL, BOTH = Due(persistent=True), Due(local=True), Due(True, True)
SCHEDULE = Schedule(every=10, keep_every=25)
TIERS = Schedule(every=10, local_every=2)


def history(step):
    return History(Lineage(step=str(step)))


def at(step, is_persistent=True, **fields):
    return machine.on_resume(
        RunState(**fields), history(step), step, ResumePoint(step, is_persistent)
    )


def save(state, step, schedule=SCHEDULE, **facts):
    state, actions = machine.on_save(state, schedule, SaveEvent(step, **facts))
    if actions.due.anywhere:
        state = machine.on_started(state, step, actions.due, history(step))
    return state, actions


@pytest.mark.parametrize(
    ("step", "facts", "expected"),
    [
        (11, {}, Actions(holds=True)),
        (20, {}, Actions(PERSISTENT)),
        (25, {}, Actions(PERSISTENT)),
        (11, {"is_forced": True}, Actions(PERSISTENT)),
        (11, {"is_time": True}, Actions(PERSISTENT)),
        (11, {"is_signalled": True}, Actions(PERSISTENT, answers_signal=True)),
        (10, {"is_forced": True}, Actions(adds_metrics=True)),
        (10, {"is_signalled": True}, Actions(adds_metrics=True, answers_signal=True)),
    ],
)
def test_what_a_save_does(step, facts, expected):
    state, actions = save(at(10), step, **facts)
    assert (actions, state.position) == (expected, step)
    assert state.unsaved == (step if actions.holds else None)


def test_each_tier_has_its_own_last_save():
    state, actions = save(at(10), 12, TIERS)
    assert (actions, state.persistent, state.local) == (Actions(LOCAL, holds=True), 10, 12)
    assert save(state, 12, TIERS)[0].unsaved == 12
    assert save(state, 12, TIERS, is_forced=True)[1].due == PERSISTENT
    assert save(at(10), 10, TIERS)[1].due == Due()
    assert save(at(10, is_persistent=False), 10, TIERS)[1].due == PERSISTENT


@pytest.mark.parametrize("tier", [PERSISTENT, LOCAL])
def test_a_failed_save_is_repeated_for_its_tier_alone(tier):
    state, actions = save(at(10), 20, TIERS)
    assert actions.due == BOTH
    assert save(machine.on_failed(state, tier, has_local=True), 20, TIERS)[1].due == tier


def test_an_overdue_save_is_made_once():
    state, actions = save(at(10)._replace(is_overdue=True), 11)
    assert (actions.due, save(state, 12)[1].due) == (PERSISTENT, Due())


def test_only_the_newest_commit_gives_the_history():
    state, _ = save(save(at(10), 20)[0], 30)
    assert machine.on_committed(state, history(20)) == state
    committed = History(Lineage(step="30"), applied=("Drop",))
    assert machine.on_committed(state, committed).history == committed


def test_the_last_step_of_a_loop_is_due_and_a_step_without_a_save_is_unsaved():
    state = machine.on_yield(machine.on_until(at(10), 12, None), 12)
    assert (state.position, state.is_in_doubt) == (11, True)
    state = machine.on_body_end(state)
    assert (state.unsaved, state.is_in_doubt) == (11, False)
    state, actions = save(machine.on_yield(state, 12), 12)
    assert (actions.due, state.is_finished, state.unsaved) == (PERSISTENT, True, None)


@pytest.mark.parametrize(("start", "position", "is_in_doubt"), [(None, 11, True), (0, 11, True), (10, 10, False), (11, 11, False)])  # fmt: skip
def test_only_a_start_settles_an_abandoned_step(start, position, is_in_doubt):
    state = machine.on_until(machine.on_loop_end(machine.on_yield(at(10), 20)), 20, start)
    assert (state.position, state.is_in_doubt) == (position, is_in_doubt)


def test_a_miscount_needs_a_start():
    with pytest.raises(schemagen.UsageError, match="start=7"):
        machine.on_until(at(0)._replace(conflicting_count=7), 9, None)
    assert machine.on_until(at(0)._replace(conflicting_count=7), 9, 7).position == 7


def test_a_resume_forgets_all_but_the_loop_and_a_preemption():
    state = machine.on_answered(save(machine.on_yield(at(10), 20), 11)[0])
    back = machine.on_resume(state, history(5), 5, ResumePoint(5, True))
    assert back == RunState(Phase.PREEMPTED, history(5), 5, 5, 5, last=20, is_counting=True)


@pytest.mark.parametrize("last", [None, 11, 20])
def test_a_preempted_run_exits_unless_it_is_finished(last):
    state = machine.on_answered(save(at(10, last=last), 11, is_signalled=True)[0])
    assert machine.exits_at_close(state) == save(state, 11)[1].exits == (last != 11)
    assert save(state, 12) == (state, Actions(exits=True))
    assert not machine.exits_at_close(machine.on_exit(state))


def test_a_metric_is_an_evaluations_if_the_step_before_lacked_it():
    state = at(10, scored_at={"val": 0})
    assert machine.evaluated(state, 11, ["val", "loss"]) == ["val"]
    state, _ = save(state, 11, metrics=["val"])
    assert (machine.evaluated(state, 12, ["val"]), machine.evaluated(state, 13, ["val"])) == ([], ["val"])  # fmt: skip
