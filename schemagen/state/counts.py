"""Step numbers: those that a caller passes, and those that a state counts."""

import operator
from typing import Any

from schemagen.arrays.placement import local_shards, to_host
from schemagen.errors import StateError, UsageError
from schemagen.history.retention import Best
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import spell
from schemagen.state.flat import Value

_MAX_STEP = 10**18


def as_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if isinstance(step, bool) or not 0 <= number < _MAX_STEP:
        raise UsageError(f"A step is an integer from 0 up, not {step!r}.")
    return number


def as_choice(step: Any) -> int | Best | None:
    if step is None or isinstance(step, Best):
        return step
    return as_step(step)


def counted_steps(leaf: Leaf, value: Value) -> int:
    """The members of an ensemble have a count each, and must agree."""
    distinct = set()
    for shard in local_shards(value).values():
        distinct.update(to_host(shard).ravel().tolist())
    counts = sorted(distinct)
    if len(counts) > 1:
        raise StateError(
            f"The Step {spell(leaf.path)} holds different counts, such as {counts[0]} and "
            f"{counts[-1]}, so it names no one step. Make it Aux, and pass `step=`."
        )
    return int(counts[0])
