"""Tracks where the values of Frozen leaves are stored.

A checkpoint has only their checksums, unless the values are stored nowhere else. They lie in an
earlier checkpoint of the run, their *holder*, or in a *base* outside the run.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path
from schemagen.plan.planner import Plan
from schemagen.plan.spec import Role

_NUMBER = re.compile(r"[^.]*?([0-9]{1,18})")  # The step in the name of a checkpoint's folder.


class Holder(NamedTuple):
    """The checkpoint that stores a Frozen leaf's values, and the array's path in it."""

    step: str  # The name of its folder.
    disk: Path  # Empty if an older release did not record it.


class BaseRecord(NamedTuple):
    """The location of a checkpoint or of published weights that a run builds on."""

    location: str
    step: int | None  # None for published weights, or a checkpoint without a number.

    def __str__(self) -> str:
        if self.step is None:
            return self.location
        return f"{self.location} (step {self.step})"


@dataclass(frozen=True)
class FrozenLocations:
    """The places that store the values of a state's Frozen leaves.

    A leaf that is in neither `holders` nor `unstored` lies in the base.
    """

    holders: Mapping[Path, Holder] = field(default_factory=dict)
    base: BaseRecord | None = None
    unstored: frozenset[Path] = frozenset()  # Leaves whose values have no durable copy yet.

    @property
    def needed_steps(self) -> frozenset[int]:
        """The steps of the checkpoints that hold Frozen values, and so must be kept."""
        names = {holder.step for holder in self.holders.values()}
        return frozenset(int(found[1]) for found in map(_NUMBER.fullmatch, names) if found)

    def hint(self) -> str:
        """Returns a sentence for an error message that names the base, if there is one."""
        return f" Its base was {self.base}." if self.base else ""


def after_restore(found: FrozenLocations, plan: Plan, step: str) -> FrozenLocations:
    """Returns where each Frozen value lies once the checkpoint named `step` has been restored.

    `found` locates the leaves for which that checkpoint has only checksums. The checkpoint itself
    becomes the holder of the other Frozen leaves, unless the restore changed or initialised them.
    """
    frozen = {leaf.path for leaf in plan.request.wanted.with_role(Role.FROZEN)}
    holders = {path: holder for path, holder in found.holders.items() if path in frozen}
    unstored = (found.unstored | set(plan.initialized)) & frozen
    for load in plan.loads:
        path, source = load.wanted.path, load.source
        if path not in frozen:
            continue
        if load.resized or source.parts or source.leaf.disk is None:
            unstored |= {path}
        else:
            holders[path] = Holder(step, source.leaf.disk)
    return FrozenLocations(holders, found.base, unstored)


def without_holder(locations: FrozenLocations, step: str) -> FrozenLocations:
    """Marks as unstored the values held by a checkpoint that will not last, such as a local one."""
    lost = {path for path, holder in locations.holders.items() if holder.step == step}
    holders = {path: holder for path, holder in locations.holders.items() if path not in lost}
    return replace(locations, holders=holders, unstored=locations.unstored | lost)


def for_next_step(
    before: FrozenLocations, parent: Inventory, parent_step: str, frozen: Sequence[Leaf]
) -> FrozenLocations:
    """Returns the locations for a new checkpoint, which must itself store the `unstored` leaves.

    `frozen` has the new checkpoint's Frozen leaves, with their checksums. If a weight is frozen
    right after step 100 has stored it, step 100 is its holder. If it was trained further first, no
    checkpoint has its values, and it is unstored.
    """
    holders, unstored = {}, set()
    counterparts = find_counterparts(parent.leaves, frozen)
    for leaf in frozen:
        old = counterparts.get(leaf.path)
        holder = None if old is None else before.holders.get(old.path)
        if old is not None and old.disk is not None:
            holder = Holder(parent_step, old.disk)
        is_in_base = old is not None and holder is None and before.base is not None
        if holder is not None and holder.disk:
            holders[leaf.path] = holder
        elif 0 not in leaf.shape and (old is None or old.path in before.unstored or not is_in_base):
            unstored.add(leaf.path)
    return FrozenLocations(holders, before.base, frozenset(unstored))


def find_counterparts(stored: Sequence[Leaf], leaves: Sequence[Leaf]) -> dict[Path, Leaf]:
    """Maps each of `leaves` to a stored leaf with the same values, even if a migration moved it."""
    by_path = {leaf.path: leaf for leaf in stored}
    # A Frozen leaf comes last, and so wins: equal values elsewhere are a coincidence.
    ordered = sorted(stored, key=lambda leaf: leaf.role is Role.FROZEN)
    by_values = {_values(leaf): leaf for leaf in ordered}
    found = {}
    for leaf in leaves:
        namesake = by_path.get(leaf.path)
        if namesake is not None and _values(namesake) == _values(leaf):
            found[leaf.path] = namesake
        elif _values(leaf) in by_values:
            found[leaf.path] = by_values[_values(leaf)]
    return found


def _values(leaf: Leaf) -> object:
    return leaf.shape, leaf.dtype, leaf.checksum


def changed_leaves(parent: Inventory, frozen: Inventory) -> list[Path]:
    """Returns the paths of the Frozen leaves whose values have changed since `parent` was saved."""
    if (parent.schema, parent.version) != (frozen.schema, frozen.version):
        return []  # A migration may have replaced them on purpose.
    earlier = {leaf.path: leaf for leaf in parent.with_role(Role.FROZEN)}
    changed = []
    for leaf in frozen.leaves:
        before = earlier.get(leaf.path)
        if before is not None and before.form == leaf.form and before.checksum != leaf.checksum:
            changed.append(leaf.path)
    return changed
