"""Checks a state before it is saved, and seals the manifest once the hosts have their sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from schemagen.core.documents import Manifest, Notes
from schemagen.core.errors import MismatchError, StateError, UsageError, listing
from schemagen.core.explain import group_problems
from schemagen.core.inventory import Inventory
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Request
from schemagen.core.resolve import resolve
from schemagen.core.spec import Role
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums, encodings, placement
from schemagen.runtime.arrays.checksums import checksum_in_place
from schemagen.runtime.state import extras, metrics, trees
from schemagen.runtime.state.flat import Flat, Value
from schemagen.runtime.state.steps import as_step, counted_steps
from schemagen.runtime.state.survey import Rules, Survey


class Share(NamedTuple):
    """One host's part of the manifest."""

    sums: Mapping[int, checksums.Sums]
    extras: extras.Captured
    with_nan: set[int]  # The numbers of slots.


@dataclass
class Pending:
    """A save that is checked and ready to be written."""

    step: int
    survey: Survey
    values: list[Value]
    frozen: Mapping[int, checksums.Sums]
    iterators: extras.GrainItems
    extras: extras.Captured
    notes: Notes

    def seal(self, shares: Sequence[Share]) -> Manifest:
        inventory = self.survey.inventory
        totals = [
            checksums.total(share.sums.get(number, {}) for share in shares)
            for number in range(len(inventory.leaves))
        ]
        leaves = tuple(
            x._replace(checksum=c) for x, c in zip(inventory.leaves, totals, strict=True)
        )
        if diverged := [spell(leaf.path) for leaf in leaves if leaf.checksum is None]:
            raise StateError(
                f"Step {self.step} was not saved: these leaves are replicated, yet differ between "
                "hosts, and only one host's value would be kept. Shard them, or pass them in "
                f"`extras`.{listing(diverged)}",
                diverged,
            )
        sealed = replace(inventory, leaves=leaves).persistent()
        notes = replace(self.notes, has_nan=any(share.with_nan for share in shares))
        return Manifest(sealed, extras.combine([share.extras for share in shares]), notes)


class Saver:
    """Prepares saves. Given `target`, it refuses a state that the target could not restore."""

    def __init__(self, rules: Rules, target: Inventory | None = None) -> None:
        self._rules, self._target = rules, target
        self._accepted = None if target is None else _outline(target)
        self._frozen: dict[Path, checksums.Sums] = {}
        self._warned_of: set[Path] = set()

    def read_step(self, state: object) -> int:
        flat = Flat(state)
        for slot, leaf in zip(flat.slots, self._rules.survey(flat).inventory.leaves, strict=True):
            if leaf.role is Role.STEP:
                trees.require_concrete([slot], [leaf])
                return as_step(counted_steps(leaf, slot.value))
        raise UsageError(
            f"This state has no Step in schema {self._rules.spec.name!r}; pass `step=`."
        )

    def forget_frozen(self) -> None:
        self._frozen = {}

    def prepare(
        self,
        state: object,
        step: int,
        given_extras: extras.Extras | None,
        notes: Notes,
        shardings: Mapping[Path, Any] | None = None,
    ) -> Pending:
        """With `shardings`, arrays move there first."""
        survey, arrays = hosts.main.each(lambda: self._check(state))
        leaves = survey.inventory.leaves
        hosts.main.agree(
            lambda: (step, hosts.fingerprint(_outline(survey.inventory))), _require_same
        )

        def take() -> Pending:
            placed = [
                placement.place(value, shardings.get(leaf.path))
                if shardings and leaf.disk
                else value
                for leaf, value in zip(leaves, arrays, strict=True)
            ]
            frozen = {n: leaf.path for n, leaf in enumerate(leaves) if leaf.role is Role.FROZEN}
            if new := {n: arrays[n] for n, path in frozen.items() if path not in self._frozen}:
                self._frozen |= {frozen[n]: sums for n, sums in checksum_in_place(new).items()}
            sums = {n: self._frozen[path] for n, path in frozen.items()}
            return Pending(
                step,
                survey,
                placed,
                sums,
                extras.grain_items(given_extras),
                extras.capture(given_extras),
                replace(notes, metrics=metrics.capture(notes.metrics)),
            )

        return hosts.main.each(take)

    def _check(self, state: object) -> tuple[Survey, list[Any]]:
        flat = Flat(state)
        survey = self._rules.survey(flat)
        trees.require_writable(survey)
        trees.require_distinct_names(survey.inventory.leaves)
        trees.require_concrete(flat.slots, survey.inventory.leaves)
        if not any(leaf.disk for leaf in survey.inventory.leaves):
            raise StateError("This state has no array to save.")
        if self._target is not None and (outline := _outline(survey.inventory)) != self._accepted:
            plan = resolve(Request(self._rules.spec, survey.inventory.persistent(), self._target))
            if plan.problems:
                raise MismatchError(
                    "The manager's target could not restore a checkpoint of this state, so it was "
                    f"not saved. Build both in the same way.{group_problems(plan)}",
                    map(str, plan.problems),
                )
            self._accepted = outline
        leaves = survey.inventory.leaves
        for slot, leaf in zip(flat.slots, leaves, strict=True):
            if leaf.role is Role.STEP and leaf.shape:
                counted_steps(leaf, slot.value)
        if not self._warned_of >= (dropped := {x.path for x in leaves if x.is_dropped}):
            self._rules.warn_of_dropped(flat, leaves)
            self._warned_of |= dropped
        arrays = [slot.value for slot in flat.slots]
        self._check_python_integers(survey, arrays)
        return survey, arrays

    def _check_python_integers(self, survey: Survey, arrays: Sequence[Any]) -> None:
        """One may have outgrown the width that the target gives it."""
        pairs = zip(survey.inventory.leaves, arrays, strict=True)
        numbers = {x.path: value for x, value in pairs if x.dtype == "int" and x.disk}
        for leaf in self._target.leaves if numbers and self._target else ():
            if leaf.path in numbers:
                try:
                    encodings.convert(
                        np.array(numbers[leaf.path]), encodings.numpy_dtype(leaf.dtype), False
                    )
                except OverflowError as error:
                    raise MismatchError(
                        f"The manager's target could not restore {spell(leaf.path)}: {error}."
                    ) from None


def _outline(inventory: Inventory) -> list[tuple[Any, ...]]:
    return [(x.path, x.shape, x.dtype, x.collection) for x in inventory.persistent().leaves]


def _require_same(saves: list[tuple[int, str]]) -> None:
    if len({step for step, _ in saves}) > 1:
        raise UsageError(f"The hosts are saving different steps: {[step for step, _ in saves]}.")
    if len(set(saves)) > 1:
        raise StateError("The hosts are saving states of different structure.")
