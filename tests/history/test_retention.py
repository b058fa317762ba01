"""Retention, as a property."""

import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from schemagen import Best
from schemagen.history.retention import Policy, RetentionFacts, retain

COUNTS = st.none() | st.integers(1, 4)
BESTS = st.builds(Best, st.just("loss"), st.integers(1, 3), st.sampled_from(["min", "max"]))
POLICIES = st.builds(Policy, COUNTS, COUNTS, st.lists(BESTS, max_size=1).map(tuple))
METRICS = st.dictionaries(st.just("loss"), st.sampled_from([0, 1, 2.5, math.inf, math.nan]))
RUNS = st.dictionaries(st.integers(0, 20), st.tuples(METRICS, st.booleans()), min_size=1).map(
    lambda steps: [RetentionFacts(step, *steps[step]) for step in sorted(steps)]
)


@given(RUNS, POLICIES)
def test_exactly_the_promised_steps_stay(steps, policy):
    numbers = [x.step for x in steps]
    expected = set(numbers if policy == Policy() else numbers[-(policy.keep or 1) :])
    expected |= {n for n in numbers if policy.keep_every and n % policy.keep_every == 0}
    expected |= set([x.step for x in steps if not x.has_nan][-1:])
    for best in policy.keep_best:
        scored = [x for x in steps if not math.isnan(x.metrics.get("loss", math.nan))]
        scored.sort(key=lambda x: x.metrics["loss"], reverse=best.mode == "max")
        expected |= {x.step for x in scored[: best.n]}
        unscored = itertools.takewhile(lambda x: "loss" not in x.metrics, reversed(steps))
        expected |= {x.step for x in itertools.islice(unscored, 10)}
    kept = retain(steps[::-1], policy)
    assert kept.keys() == expected and all(kept.values())


@given(RUNS, POLICIES)
def test_deleting_as_the_run_goes_loses_nothing_that_the_end_would_keep(steps, policy):
    left = []
    for step in steps:
        kept = retain([*left, step], policy)
        left = [x for x in (*left, step) if x.step in kept]
    assert {x.step for x in left} == retain(steps, policy).keys()


def test_steps_that_nobody_checked_may_be_the_way_back():
    steps = [
        RetentionFacts(0, {}, False),
        RetentionFacts(1, {}, False),
        RetentionFacts(2, {}, None),
        RetentionFacts(3, {}, True),
        RetentionFacts(4, {}, True),
    ]
    assert sorted(retain(steps, Policy(keep=1))) == [1, 2, 4]
