"""The number of steps that a state has counted."""

from schemagen.arrays.placement import local_shards, to_host
from schemagen.errors import StateError
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import spell
from schemagen.state.flat import Value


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
