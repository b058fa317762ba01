"""The router and the planner, on inventories alone."""

import dataclasses

import pytest

from schemagen import Add, Drop, Rename
from schemagen.plan import layouts
from schemagen.plan.advice import suggest
from schemagen.plan.inventory import Guarantees, Inventory, Leaf
from schemagen.plan.paths import parse
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.routing import Router
from schemagen.plan.spec import NNX_ANCESTRY, Collection, Role, Spec

SPEC = Spec(
    "job",
    (
        Collection("params", Role.PARAMS, under=("net",)),
        Collection("base", Role.FROZEN, under=("net/base",)),
        Collection("moments", Role.OPT_STATE, under=("opt",)),
        Collection("rest", Role.AUX, under=("norm",)),
    ),
)


def inventory(*paths, layout=layouts.NATIVE, **fields):
    leaves = [
        Leaf(parse(p), (2,), "int32" if p.endswith("count") else "float32", **fields) for p in paths
    ]
    return Inventory(tuple(Router(SPEC, NNX_ANCESTRY).assign(leaves, layout)), "job")


def test_the_narrowest_selector_wins_and_a_stray_leaf_has_no_role():
    routed = inventory("net/w", "net/base/w", "stray").leaves
    assert [(x.collection, x.role) for x in routed] == [
        ("params", Role.PARAMS),
        ("base", Role.FROZEN),
        ("", None),
    ]


def test_a_train_state_is_saved_whole():
    routed = inventory("step", "params/w", "opt_state/w", "key", layout=layouts.TRAIN_STATE).leaves
    assert [x.role for x in routed] == [Role.STEP, Role.PARAMS, Role.OPT_STATE, Role.AUX]


@pytest.mark.parametrize(
    ("now", "edits"),
    [
        (["opt/0/v/w"], [Drop("opt"), Add("opt")]),
        (["opt/1/0/mu/w"], [Rename("opt/0", "opt/1/0")]),
    ],
)
def test_a_moment_is_never_renamed_to_another_kind(now, edits):
    failed = resolve(Request(SPEC, inventory("net/w", "opt/0/mu/w"), inventory("net/w", *now)))
    assert suggest([failed]).edits == edits


def test_a_counter_is_no_moment():
    stored, wanted = (inventory("net/w", "opt/0/count", f"norm/{x}") for x in ("count", "n/count"))
    assert not resolve(
        Request(SPEC, stored, wanted, (Rename("norm/count", "norm/n/count"),))
    ).problems


def test_only_a_checkpoint_of_the_first_release_may_lack_an_overlooked_leaf():
    stored = inventory("net/w")
    (scale,) = inventory("net/scale").leaves
    wanted = Inventory((*stored.leaves, scale._replace(dtype="int")), "job")
    assert resolve(Request(SPEC, stored, wanted)).problems
    of_release_01 = dataclasses.replace(stored, guarantees=Guarantees(small_leaves=False))
    old = resolve(Request(SPEC, of_release_01, wanted))
    assert (old.problems, old.allowed_absent) == ([], [("net", "scale")])


def test_frozen_leaves_are_checked_under_only_too():
    both = inventory("net/w", "net/base/w")
    plan = resolve(Request(SPEC, both, both, only={"params"}))
    assert (plan.initialized, list(plan.frozen)) == ([], [("net", "base", "w")])
