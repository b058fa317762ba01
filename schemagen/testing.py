"""A test helper that checks that a resumed run of your trainer equals an uninterrupted one."""

import inspect
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from schemagen.arrays.encodings import plain
from schemagen.errors import UsageError, count, listing
from schemagen.plan.paths import Path, format_path
from schemagen.plan.spec import Role
from schemagen.runtime import Compiled
from schemagen.state.flat import Flat, is_state
from schemagen.state.survey import Rules
from schemagen.state.target import Target

__all__ = ["assert_resumes"]


class _LeafBits(NamedTuple):
    """A leaf's dtype, shape and raw bytes, for an exact comparison."""

    form: str
    data: bytes


_Snapshot = dict[str, _LeafBits]  # By path.


def assert_resumes(
    module: ModuleType,
    make_state: Callable[[], Any],
    train_step: Callable[..., Any],
    *,
    steps: int = 3,
    mesh: Mesh | None = None,
) -> None:
    """Asserts that a run which is saved and restored midway equals an uninterrupted run.

    It compares every leaf but the Ephemeral ones bit for bit, since comparing only the loss would
    miss state such as lost batch statistics.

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
    rules = _rules_of(module)
    if rules is None or steps < 1:
        raise UsageError("assert_resumes needs a generated module, and at least one step.")
    takes_step = _takes_two_arguments(train_step)
    target = Target(make_state, mesh, traceable=False)

    def train(state: Any, start: int) -> Any:
        for step in range(start, start + steps):
            with target.scope():
                result = train_step(state, step) if takes_step else train_step(state)
            state = _next_state(state, result)
        return state

    every_slot = range(len(target.flat.slots))
    uninterrupted = target.finish(target.initial(every_slot))
    at_start = _snapshot(rules, uninterrupted)
    uninterrupted = train(uninterrupted, 0)
    if _snapshot(rules, uninterrupted) == at_start:
        raise AssertionError("train_step changed no saved leaf, so a resume would prove nothing.")
    with tempfile.TemporaryDirectory() as directory:
        module.save(directory, uninterrupted, step=steps)
        resumed = module.restore(directory, make_state, mesh=mesh).state
    expected = _snapshot(rules, uninterrupted)
    _require_equal(expected, _snapshot(rules, resumed), "right after the restore")

    expected = _snapshot(rules, train(uninterrupted, steps))
    actual = _snapshot(rules, train(resumed, steps))
    _require_equal(expected, actual, f"{count(steps, 'step')} after the restore")


def _rules_of(module: ModuleType) -> Rules | None:
    for value in vars(module).values():
        if isinstance(value, Compiled):
            return value.rules
    return None


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, 0)
    except TypeError:
        return False
    return True


def _next_state(state: Any, result: Any) -> Any:
    """Returns the state in `train_step`'s result, or else `state`, which it updated in place."""
    candidates = [result]
    if type(result) is tuple:
        candidates += result
    for candidate in candidates:
        if _is_successor(candidate, state):
            return candidate
    return state


def _is_successor(candidate: Any, state: Any) -> bool:
    """Returns whether `candidate` is a new state, and not something like a dict of metrics."""
    if type(candidate) is not type(state) or not is_state(candidate):
        return False
    return _top_paths(state) <= _top_paths(candidate)


def _top_paths(state: Any) -> set[Path]:
    return {slot.path[:2] for slot in Flat(state).slots}


def _snapshot(rules: Rules, state: Any) -> _Snapshot:
    """Returns the bits of every leaf that is not Ephemeral."""
    flat = Flat(state)
    leaves = rules.survey(flat).inventory.leaves
    snapshot = {}
    for leaf, slot in zip(leaves, flat.slots, strict=True):
        if leaf.role is not Role.EPHEMERAL:
            data = np.asarray(plain(slot.value)).tobytes()
            snapshot[format_path(leaf.path)] = _LeafBits(leaf.form, data)
    return snapshot


def _require_equal(expected: _Snapshot, actual: _Snapshot, when: str) -> None:
    differing = [path for path in expected | actual if expected.get(path) != actual.get(path)]
    if differing:
        raise AssertionError(
            f"The resumed and the uninterrupted run differ in {count(len(differing), 'leaf')}, "
            f"{when}. Training depends on something that is not saved: an Ephemeral leaf, or a "
            f"value outside the state.{listing(differing)}"
        )
