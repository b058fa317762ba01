"""The functions that change a history."""

from dataclasses import replace

from schemagen import Add
from schemagen.history import changes, frozen
from schemagen.history.changes import ConfigChange, History
from schemagen.history.configs import Config
from schemagen.history.frozen import BaseRecord, FrozenLocations, Holder
from schemagen.history.retention import Policy
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.masking import Secrets
from schemagen.plan.spec import Role

W = ("w",)
TRAINED = Leaf(W, (2,), "float32")._replace(role=Role.PARAMS, disk=("params", "w"), checksum=7)
FROZEN = TRAINED._replace(role=Role.FROZEN, disk=None)


def inventory(*leaves):
    return Inventory(leaves, "job")


def at(step, history=None, extras=None, infinities=None):
    return changes.after_save(
        history or History(), step, inventory(TRAINED), extras or {}, infinities or {}
    )


def configured(history, values):
    return changes.under_config(
        history, Config(values, {}, (("log",),), Secrets()), is_accepted=True
    )


def test_a_new_state_counts_as_edited():
    assert changes.after_start([Add("w")], FrozenLocations()).applied == (repr(Add("w")),)


def test_a_guarded_change_of_the_config_is_recorded_with_its_step():
    before = at(5, configured(History(), {"lr": 1, "log": 1}))
    after = configured(before, {"lr": 2, "log": 2})
    assert after.config_changes == (ConfigChange(5, ("lr",), 1, 2),)
    assert configured(after, None) == configured(after, after.config) == after


def test_the_record_of_changes_is_bounded():
    history = History()
    for step in range(150):
        history = at(step, configured(history, {"files": [str(step)] * 1000}))
    assert history.config_changes[-1].step == 148
    assert len(repr(history.config_changes)) < 20_000


def test_what_a_new_policy_leaves_out_still_keeps_the_steps_so_far():
    milestones, few = Policy.of(1, 10, None), Policy.of(1, None, None)
    relaxed = changes.under_policy(at(30, changes.under_policy(History(), milestones)), few)
    assert [former.last_step for former in relaxed.former_policies] == [30]
    assert changes.under_policy(relaxed, milestones).former_policies == ()


def test_the_retention_is_the_runs_whichever_step_is_resumed():
    run = at(9, changes.under_policy(History(), Policy.of(1, 10, None)))
    assert changes.with_run_ids_and_policy(at(3), run).policy == run.policy
    assert changes.with_run_ids_and_policy(at(12), run).policy is None


def test_an_infinity_is_new_until_the_run_is_rid_of_it():
    masked = at(1, infinities={W: 3})
    assert not changes.has_new_infinity(masked, {W: 3})
    assert changes.has_new_infinity(at(2, masked, infinities={W: 4}), {W: 4})


def test_a_resume_replaces_the_extras_that_are_inherited():
    history = at(1, extras={"data": None, "epoch": {}})
    assert changes.with_extras(history, {"epoch": {}}).parent.extras == {"epoch": {}}


def test_a_leaf_that_is_frozen_lies_in_the_step_before_even_under_another_name():
    renamed = FROZEN._replace(path=("v",))
    found = frozen.for_next_step(FrozenLocations(), inventory(TRAINED), "4", [renamed])
    assert (found.holders, found.unstored) == ({("v",): Holder("4", TRAINED.disk)}, set())
    assert frozen.for_next_step(found, inventory(renamed), "5", [renamed]) == found
    assert frozen.without_holder(found, "4").unstored == {("v",)}


def test_values_that_lie_nowhere_must_be_stored():
    in_base = FrozenLocations(base=BaseRecord("base", 1))
    cases = [
        (in_base, FROZEN, set()),
        (in_base, FROZEN._replace(checksum=8), {W}),
        (replace(in_base, unstored=frozenset({W})), FROZEN, {W}),
        (FrozenLocations(), FROZEN, {W}),
    ]
    for before, leaf, unstored in cases:
        assert frozen.for_next_step(before, inventory(FROZEN), "1", [leaf]).unstored == unstored


def test_only_a_migration_may_change_frozen_values():
    changed = inventory(FROZEN._replace(checksum=8))
    assert frozen.changed_leaves(inventory(FROZEN), changed) == [W]
    assert frozen.changed_leaves(inventory(FROZEN), replace(changed, version=2)) == []
