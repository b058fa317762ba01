"""Checks a state before it is saved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Sharding

from schemagen import hosts
from schemagen.arrays import checksums, encodings, placement
from schemagen.checkpoint.save.frozen_sums import FrozenSums, sum_up
from schemagen.checkpoint.save.pending import Pending
from schemagen.checkpoint.save.unsaved import UnsavedNumbers
from schemagen.errors import MismatchError, StateError, UsageError, listing, warn
from schemagen.history.changes import History, changed_frozen, frozen_without_values, lost_extras
from schemagen.history.step_numbers import as_step
from schemagen.plan.dtypes import Shape
from schemagen.plan.explain import group_problems
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, parse_patterns, spell
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role
from schemagen.state import trees
from schemagen.state.counts import counted_steps
from schemagen.state.extras import Extras, capture, grain_items
from schemagen.state.flat import Flat
from schemagen.state.metrics import Metrics
from schemagen.state.metrics import capture as capture_metrics
from schemagen.state.survey import Rules, Survey

_Outline = list[tuple[Path, Shape, str, str]]
_FrozenShare = dict[Path, checksums.Sums]


class Offer(NamedTuple):
    """What a call of `save` was given."""

    state: object
    step: int
    extras: Extras | None
    metrics: Metrics | None


class _Intent(NamedTuple):
    """What all hosts must have in common."""

    step: int
    structure: str


class Saver:
    """Prepares saves. Given `target`, it refuses a state that the target could not restore."""

    def __init__(self, rules: Rules, target: Inventory | None = None) -> None:
        self._rules = rules
        self._target = target
        self._accepted = None if target is None else _outline(target)
        self._warned_of: set[Path] = set()
        self._warned_extras: set[str] = set()
        self._lost_extras: set[str] = set()
        self._sum_frozen: Callable[[Mapping[Path, Any]], _FrozenShare] = sum_up
        self._unsaved: UnsavedNumbers | None = None
        if target is not None:  # A manager saves again, so remembering is worth its cost.
            self._sum_frozen = FrozenSums().of
            self._unsaved = UnsavedNumbers(target)

    def read_step(self, state: object) -> int:
        flat = Flat(state)
        for slot, leaf in zip(flat.slots, self._rules.survey(flat).inventory.leaves, strict=True):
            if leaf.role is Role.STEP:
                trees.require_concrete([slot], [leaf])
                return as_step(counted_steps(leaf, slot.value))
        raise UsageError(
            f"This state has no Step in schema {self._rules.spec.name!r}; pass `step=`."
        )

    def prepare(
        self, offer: Offer, history: History, shardings: Mapping[Path, Sharding] | None = None
    ) -> Pending:
        """With `shardings`, arrays move there first."""
        survey, values = hosts.main.each(lambda: self._check(offer))
        inventory = survey.inventory

        def intent() -> _Intent:
            return _Intent(offer.step, hosts.fingerprint(_outline(inventory)))

        def take() -> Pending:
            return Pending(
                step=offer.step,
                survey=survey,
                values=_placed(inventory, values, shardings) if shardings else values,
                iterators=grain_items(offer.extras),
                extras=capture(offer.extras, self._warned_extras),
                metrics=capture_metrics(offer.metrics),
                history=history,
                may_drift=parse_patterns(self._rules.spec.may_drift),
            )

        hosts.main.agree(intent, _require_same)
        pending = hosts.main.each(take)
        if inventory.with_role(Role.FROZEN):
            frozen = self._with_checksums(inventory, values, history)
            pending.frozen = {leaf.path: leaf.checksum for leaf in frozen.leaves}
        self._warn_of_lost_extras(pending)
        return pending

    def _warn_of_lost_extras(self, pending: Pending) -> None:
        lost = lost_extras(pending.history, pending.extras) - self._lost_extras
        if lost and hosts.main.service.host == 0:
            self._lost_extras |= lost
            warn(
                f"Step {pending.step} lacks extras that the step before had, so a resume from it "
                f"would lose them: {', '.join(map(repr, sorted(lost)))}. Pass them to every `save`."
            )

    def frozen_inventory(self, state: object) -> Inventory:
        """All hosts call it. On host 0, the state's Frozen leaves have their checksums."""
        flat = Flat(state)
        inventory = self._rules.survey(flat).inventory
        return self._with_checksums(inventory, [slot.value for slot in flat.slots], History())

    def _with_checksums(
        self, inventory: Inventory, values: Sequence[Any], history: History
    ) -> Inventory:
        """Only the Frozen leaves. Raises if they are not those of the step before."""
        frozen = {}
        for leaf, value in zip(inventory.leaves, values, strict=True):
            if leaf.role is Role.FROZEN:
                frozen[leaf.path] = value
        leaves = inventory.with_role(Role.FROZEN)

        def add_up(shares: list[_FrozenShare]) -> None:
            for index, leaf in enumerate(leaves):
                total = checksums.total_of_first_copies(share[leaf.path] for share in shares)
                leaves[index] = leaf._replace(checksum=total)
            _require_unchanged(history, replace(inventory, leaves=tuple(leaves)))

        hosts.main.agree(lambda: self._sum_frozen(frozen), add_up)
        return replace(inventory, leaves=tuple(leaves))

    def _check(self, offer: Offer) -> tuple[Survey, list[Any]]:
        flat = Flat(offer.state)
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
                counted_steps(leaf, slot.value)
        dropped = {leaf.path for leaf in leaves if leaf.is_dropped}
        if not dropped <= self._warned_of:
            self._rules.warn_of_dropped(flat, leaves)
            self._warned_of |= dropped
        values = [slot.value for slot in flat.slots]
        self._check_python_integers(survey.inventory, values)
        if self._unsaved is not None:
            self._unsaved.check(flat, offer.step)
        return survey, values

    def _require_restorable(self, inventory: Inventory) -> None:
        if self._target is None:
            return
        outline = _outline(inventory)
        if outline == self._accepted:
            return
        plan = resolve(Request(self._rules.spec, inventory.persistent(), self._target))
        if plan.problems:
            raise MismatchError(
                "The manager's target could not restore a checkpoint of this state, so it was "
                f"not saved. Build both in the same way.{group_problems(plan)}",
                map(str, plan.problems),
            )
        self._accepted = outline

    def _check_python_integers(self, inventory: Inventory, values: Sequence[Any]) -> None:
        """One may have outgrown the width that the target gives it."""
        integers = {}
        for leaf, value in zip(inventory.leaves, values, strict=True):
            if leaf.dtype == "int" and leaf.disk:
                integers[leaf.path] = np.array(value)
        if self._target is None or not integers:
            return
        for leaf in self._target.leaves:
            if leaf.path not in integers:
                continue
            try:
                encodings.convert(integers[leaf.path], encodings.numpy_dtype(leaf.dtype), False)
            except OverflowError as error:
                raise MismatchError(
                    f"The manager's target could not restore {spell(leaf.path)}: {error}."
                ) from None


def _outline(inventory: Inventory) -> _Outline:
    leaves = inventory.persistent().leaves
    return [(leaf.path, leaf.shape, leaf.dtype, leaf.collection) for leaf in leaves]


def _placed(
    inventory: Inventory, values: Sequence[Any], shardings: Mapping[Path, Sharding]
) -> list[Any]:
    pairs = zip(inventory.leaves, values, strict=True)
    return [placement.place(value, shardings.get(leaf.path)) for leaf, value in pairs]


def _require_same(intents: list[_Intent]) -> None:
    steps = [intent.step for intent in intents]
    if len(set(steps)) > 1:
        raise UsageError(f"The hosts are saving different steps: {steps}.")
    if len(set(intents)) > 1:
        raise StateError("The hosts are saving states of different structure.")


def _require_unchanged(history: History, frozen: Inventory) -> None:
    changed = [spell(path) for path in changed_frozen(history, frozen)]
    if changed:
        raise StateError(
            "The state was not saved: these Frozen leaves have changed, and a step holds no Frozen "
            "values. If they are trained or updated, make them Params or Aux. To swap the base, "
            f"resume with a Drop and an Add of their paths.{listing(changed)}",
            changed,
        )
    unheld = [spell(path) for path in frozen_without_values(history, frozen)]
    if unheld:
        warn(
            "These leaves were saved until now, and are Frozen with other values than the latest "
            "step has, so this step restores only with a `base=` that has them. To freeze trained "
            f"values, first save them under the old schema:{listing(unheld, 8)}"
        )
