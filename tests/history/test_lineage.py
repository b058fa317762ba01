"""Ids and branches, as values."""

from dataclasses import replace

import pytest

from schemagen.history import lineage
from schemagen.history.lineage import Fork, Lineage, Link


def saved(start, *numbers, is_durable=True):
    for number in numbers:
        name = f"{start.branch}{number}"
        start = lineage.with_next_step(start, number, name, is_durable=is_durable)
    return start


NEW = lineage.with_ids(Lineage(), "a")
AT_4 = saved(NEW, 2, 4)


def test_a_run_gets_its_ids_once():
    assert (NEW.run, NEW.branch) == ("a", "a")
    assert lineage.with_ids(AT_4, "b") == AT_4


def test_an_older_run_stays_on_the_branch_that_its_steps_have():
    older = lineage.with_ids(Lineage(number=7, set_aside=("9.rolled-back",)), "a")
    assert (older.run, older.branch, older.set_aside) == ("a", "", ())


def test_a_step_has_one_id_in_both_tiers():
    local = saved(AT_4, 5, is_durable=False)
    durable = lineage.with_next_step(local, 5, "another", is_durable=True)
    assert (durable.step, durable.parent) == (local.step, local.parent) == ("a5", "a4")
    assert (local.links[-1], durable.links[-1]) == (Link(4, "a4"), Link(5, "a5"))


def test_the_links_do_not_grow():
    assert len(saved(NEW, *range(1000)).links) == len(saved(NEW, *range(20)).links)


@pytest.mark.parametrize(
    ("step", "expected"),
    [(Link(4, "a4"), True), (Link(4, ""), True), (Link(4, "b4"), False), (Link(5, ""), False)],
)
def test_descent(step, expected):
    assert lineage.descends_from(AT_4, step) is expected


def test_a_local_step_continues_only_the_present_branch():
    local = saved(AT_4, 5, 6, is_durable=False)
    assert lineage.continues(local, AT_4)
    assert not lineage.continues(local, saved(lineage.with_ids(Lineage(), "b"), 2, 4))
    assert not lineage.continues(local, lineage.after_rollback(AT_4, "b"))
    assert not lineage.continues(replace(local, location=("a copy",)), AT_4, ("here",))
    # A job on other disks has gone on from step 4 too.
    assert not lineage.continues(
        local, lineage.with_next_step(AT_4, 5, "x", is_durable=True), "here"
    )


def test_a_rollback_cuts_every_earlier_branch():
    second = saved(lineage.after_rollback(AT_4, "b"), 6)
    back = lineage.after_rollback(lineage.with_run_ids(saved(NEW, 2), second), "c")
    assert back.forks == (Fork("a", 2), Fork("b", 2))
    assert lineage.lies_on_branch_of(AT_4, 4, second)
    assert not lineage.lies_on_branch_of(AT_4, 4, back)
    assert lineage.lies_on_branch_of(saved(NEW, 2), 2, back)
