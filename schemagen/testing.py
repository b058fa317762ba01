"""A test for your own trainer: does a resumed run equal an uninterrupted one?"""

import inspect
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from jax.sharding import Mesh

from schemagen.core.errors import UsageError, count, listing
from schemagen.core.paths import spell
from schemagen.core.spec import Role
from schemagen.runtime import Compiled
from schemagen.runtime.arrays.encodings import plain
from schemagen.runtime.state.flat import Flat, is_state
from schemagen.runtime.state.target import Target

__all__ = ["assert_resumes"]


def assert_resumes(
    module: ModuleType,
    make_state: Callable[[], Any],
    train_step: Callable[..., Any],
    *,
    steps: int = 3,
    mesh: Mesh | None = None,
) -> None:
    """Trains, saves, restores and trains on; compares every leaf with an uninterrupted run's.

    Ephemeral leaves are not compared. Loss alone would miss lost batch statistics.

    Args:
        module: a generated module.
        make_state: builds the same initial state on every call.
        train_step: `train_step(state, step)` or `train_step(state)`. It updates the state in
            place, or returns the new one.
        steps: how many steps come before the save, and how many after.
        mesh: the mesh of a sharded state.

    Raises:
        AssertionError: naming the leaves that differ, or that are not saved.

    >>> assert_resumes(job, make_state, train_step)
    """
    compiled = next((x for x in vars(module).values() if isinstance(x, Compiled)), None)
    if compiled is None or steps < 1:
        raise UsageError("assert_resumes needs a generated module, and at least one step.")
    takes_step = _takes_two_arguments(train_step)
    opened = Target(make_state, mesh, traceable=False)

    def train(state: Any, start: int) -> Any:
        for step in range(start, start + steps):
            with opened.scope():
                result = train_step(state, step) if takes_step else train_step(state)
            returned = (result, *result) if type(result) is tuple else (result,)
            state = next((x for x in returned if _is_successor(x, state)), state)
        return state

    def bits(state: Any) -> dict[str, tuple[str, bytes]]:
        flat = Flat(state)
        leaves = compiled.rules.survey(flat).inventory.leaves
        if lost := compiled.rules.explain_dropped(flat, leaves, newly_saved=True):
            raise AssertionError(f"A resume would reset these leaves:{listing(lost)}")
        pairs = zip(leaves, flat.slots, strict=True)
        return {
            spell(leaf.path): (leaf.form, _to_bytes(slot.value))
            for leaf, slot in pairs
            if leaf.role is not Role.EPHEMERAL
        }

    first = opened.finish(opened.initial(range(len(opened.flat.slots))))
    initial = bits(first)
    uninterrupted = train(first, 0)
    if bits(uninterrupted) == initial:
        raise AssertionError("train_step changed no saved leaf, so a resume would prove nothing.")
    with tempfile.TemporaryDirectory() as directory:
        module.save(directory, uninterrupted, step=steps)
        resumed = module.restore(directory, make_state, mesh=mesh).state
    _require_equal(bits(uninterrupted), bits(resumed), "right after the restore")
    expected, actual = bits(train(uninterrupted, steps)), bits(train(resumed, steps))
    _require_equal(expected, actual, f"{count(steps, 'step')} after the restore")


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, 0)
    except TypeError:
        return False
    return True


def _is_successor(candidate: Any, state: Any) -> bool:
    """Tells a returned state from a returned dict of metrics."""
    if type(candidate) is not type(state) or not is_state(candidate):
        return False
    old, new = ({slot.path[:2] for slot in Flat(x).slots} for x in (state, candidate))
    return old <= new


def _to_bytes(value: Any) -> bytes:
    return np.asarray(plain(value)).tobytes()


def _require_equal(expected: dict[str, Any], actual: dict[str, Any], when: str) -> None:
    if differing := [p for p in expected | actual if expected.get(p) != actual.get(p)]:
        raise AssertionError(
            f"The resumed and the uninterrupted run differ in {count(len(differing), 'leaf')}, "
            f"{when}. Training depends on something that is not saved: an Ephemeral leaf, or a "
            f"value outside the state.{listing(differing)}"
        )
