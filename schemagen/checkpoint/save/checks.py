"""The checks that a state and its extras must pass before a save. They need no other host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schemagen.arrays import encodings
from schemagen.errors import MismatchError, StateError, UsageError, summarize
from schemagen.fields import MAX_BYTES
from schemagen.plan.dtypes import Shape
from schemagen.plan.explain import group_problems
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.plan.planner import Fault, Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role
from schemagen.state import trees
from schemagen.state.extras import Captured, Extras, capture, require_within, validate
from schemagen.state.flat import Flat, Slot
from schemagen.state.metrics import counted_steps
from schemagen.state.survey import Rules, Survey

_Forms = list[tuple[Path, Shape, str, str]]

# What a manifest may need beside its extras.
_MANIFEST_BYTES = 1 << 20
_MANIFEST_BYTES_PER_LEAF = 200


class CheckedState(NamedTuple):
    """A state and its extras, once they have passed the checks of a save."""

    flat: Flat
    survey: Survey
    extras: Captured
    unstorable: dict[str, str]  # The extras that could not be captured, each with its error.


class StateChecker:
    """Refuses a state that cannot be saved, or that `target`, if given, could not restore."""

    def __init__(self, rules: Rules, target: Inventory | None) -> None:
        self._rules = rules
        self._target = target
        self._restorable = None if target is None else forms_of(target)  # The last known to fit.
        self.has_passed_once = False

    def check(self, state: object, extras: Extras | None) -> CheckedState:
        """Checks a state and captures its extras, and raises what a save of them would."""
        flat = Flat(state)
        survey = self._rules.survey(flat)
        leaves = survey.inventory.leaves
        trees.require_writable(survey)
        trees.require_distinct_names(leaves)
        trees.require_concrete(flat.slots, leaves)
        if not any(leaf.disk for leaf in leaves):
            raise StateError("This state has no array to save.")
        self._require_restorable(survey.inventory)
        for slot, leaf in zip(flat.slots, leaves, strict=True):
            if leaf.role is Role.STEP and leaf.shape:
                counted_steps(leaf, slot.value)  # Raises if an ensemble's counts differ.
        self._require_integers_fit(leaves, flat.slots)
        captured, unstorable = self._capture_extras(extras, len(leaves))
        self.has_passed_once = True
        return CheckedState(flat, survey, captured, unstorable)

    def _capture_extras(
        self, extras: Extras | None, leaf_count: int
    ) -> tuple[Captured, dict[str, str]]:
        """Returns the captured extras, and the error of each one that cannot be stored."""
        captured: Captured = {}
        unstorable = {}
        room = MAX_BYTES - _MANIFEST_BYTES - _MANIFEST_BYTES_PER_LEAF * leaf_count
        for name, value in validate(extras).items():
            try:
                captured |= capture({name: value})
                room -= require_within(name, captured[name], room)
                if captured[name].files and name in self._rules.spec.item_names:
                    raise UsageError(f"The extra {name!r} has the name of an item of the state.")
            except Exception as error:
                if not self.has_passed_once:  # Fail at once the first time, to show the bug early.
                    raise
                unstorable[name] = summarize(error)  # Save the rest, and raise after the commit.
        return captured, unstorable

    def _require_restorable(self, inventory: Inventory) -> None:
        if self._target is None:
            return
        forms = forms_of(inventory)
        if forms == self._restorable:
            return
        plan = resolve(Request(self._rules.spec, inventory.persistent(), self._target))
        if plan.problems:
            raise MismatchError(
                "The manager's target could not restore a checkpoint of this state, so it was "
                f"not saved. {_likely_cause(plan)}{group_problems(plan)}",
                map(str, plan.problems),
            )
        self._restorable = forms

    def _require_integers_fit(self, leaves: Sequence[Leaf], slots: Sequence[Slot]) -> None:
        """Refuses a Python int that has outgrown the dtype that the target gives it."""
        integers = {}
        for leaf, slot in zip(leaves, slots, strict=True):
            if leaf.dtype == "int" and leaf.disk:
                integers[leaf.path] = np.array(slot.value)
        if self._target is None or not integers:
            return
        for leaf in self._target.leaves:
            if leaf.path not in integers:
                continue
            dtype = encodings.numpy_dtype(leaf.dtype)
            try:
                encodings.convert(integers[leaf.path], dtype, lossy=False)
            except OverflowError as error:
                raise MismatchError(
                    f"The manager's target could not restore {format_path(leaf.path)}: {error}."
                ) from None


def _likely_cause(failed: Plan) -> str:
    retyped = set(failed.paths_with(Fault.RETYPED))
    roles = {leaf.role for leaf in failed.request.wanted.leaves if leaf.path in retyped}
    if Role.OPT_STATE in roles:
        return (
            "Training has changed the dtype of the optimizer's state. optax makes each moment in "
            "the dtype of its weight, and the first update widens it to that of the gradient. Make "
            "the moments in the dtype that they end up with: pass `mu_dtype=`, and cast the others "
            "after `init`. Or cast the gradients to the dtype of the weights."
        )
    if roles:
        return "Training has changed a dtype. Build the leaf in the dtype that it ends up with."
    return "Build both in the same way: the state and the manager's target."


def forms_of(inventory: Inventory) -> _Forms:
    """Returns the path, shape, dtype and collection of each leaf that a checkpoint has."""
    leaves = inventory.persistent().leaves
    return [(leaf.path, leaf.shape, leaf.dtype, leaf.collection) for leaf in leaves]
