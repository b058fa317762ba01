"""Recognises a failed plan whose state is a stack of copies that has changed in number."""

from collections import Counter
from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.plan.planner import Fault, Plan
from schemagen.plan.spec import Role

# The share of leaves whose leading axis must change alike for a `Recount`. It is below 1, since a
# key or a count may be kept once for all the copies.
_MIN_SHARE_OF_LEAVES = 0.75


class Copies(NamedTuple):
    """The size of the leading axis in the checkpoint and in the target."""

    stored: int
    wanted: int


class Recount(NamedTuple):
    """A change in the number of stacked copies of a state, as under `pmap` or `vmap`."""

    copies: Copies
    exceptions: list[Path]  # The leaves that did not change in this way.


def find_recount(failed: Plan) -> Recount | None:
    """Finds a change of the leading axis that a counter and nearly all other leaves share.

    A `pmap` state that moves from 8 devices to 4 has one: its Step goes from shape (8,) to (4,),
    and a bias from (8, 16) to (4, 16).
    """
    reshaped = set(failed.paths_with(Fault.RESHAPED))
    if not reshaped:
        return None
    paired = [leaf for leaf in failed.request.wanted.leaves if leaf.path in failed.sources]
    changes = {}
    for leaf in paired:
        change = _leading_change(failed.sources[leaf.path].shape, leaf.shape)
        if change and leaf.path in reshaped:
            changes[leaf.path] = change
    if not changes:
        return None

    copies, number = Counter(changes.values()).most_common(1)[0]
    asked = [leaf for leaf in paired if failed.request.asks_for(leaf)]
    if number < _MIN_SHARE_OF_LEAVES * len(asked):
        return None
    # With `only=`, the counter may lie outside what was asked for.
    counters = [leaf for leaf in paired if _is_stack_of_counters(leaf)]
    counted = {_leading_change(failed.sources[leaf.path].shape, leaf.shape) for leaf in counters}
    if copies not in counted:
        return None
    return Recount(copies, [leaf.path for leaf in asked if changes.get(leaf.path) != copies])


def _leading_change(stored: Shape, wanted: Shape) -> Copies | None:
    if not stored or not wanted or stored == wanted or stored[1:] != wanted[1:]:
        return None
    return Copies(stored[0], wanted[0])


def _is_stack_of_counters(leaf: Leaf) -> bool:
    if leaf.role is Role.STEP:
        return True
    # RNG counts are left out: scanned layers stack them too, and more layers do call for a Resize.
    return len(leaf.shape) == 1 and dtypes.is_integer(leaf.dtype) and leaf.type != "nnx.RngCount"
