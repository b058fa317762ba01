"""Checks by checksums that the values which a save does not write again are unchanged.

Those are the Frozen leaves, and the whole state if its step has a checkpoint already. Each host
sums its *share* of a checksum, and host 0 adds the shares up. All hosts make these calls together.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from schemagen import hosts
from schemagen.arrays import checksums, encodings, regions
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy
from schemagen.checkpoint.restore.tasks import read_source
from schemagen.checkpoint.save.fingerprints import FrozenSums, sum_up
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.errors import (
    StateError,
    StepError,
    listing,
)
from schemagen.history import frozen
from schemagen.history.changes import Parent
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.migrate import Source
from schemagen.plan.paths import Path, format_path
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role
from schemagen.state import trees
from schemagen.state.flat import Flat
from schemagen.state.survey import Rules
from schemagen.storage.run import Run

_Share = dict[Path, checksums.Sums]


class FrozenChecker:
    """Refuses Frozen leaves that have changed, and decides which of them a save must write."""

    def __init__(self, rules: Rules, *, saves_repeatedly: bool) -> None:
        self._rules = rules
        self._sum_up: Callable[[Mapping[Path, Any]], _Share] = sum_up
        if saves_repeatedly:  # Only then does it pay to cache the sums.
            self._sum_up = FrozenSums().of

    def frozen_inventory(self, state: object) -> Inventory:
        """Returns an inventory of only the state's Frozen leaves, with their checksums."""
        flat = Flat(state)
        inventory = self._rules.survey(flat).inventory
        values = [slot.value for slot in flat.slots]
        return hosts.main.agree(
            lambda: self._own_share(inventory, values),
            lambda shares: _frozen_with_checksums(inventory, shares),
        )

    def check_and_add(self, pending: PendingSave, values: Sequence[Any], run: Run | None) -> None:
        """Refuses changed Frozen leaves, and adds those that are stored nowhere to `pending`."""
        inventory = pending.survey.inventory
        history = pending.history
        if not inventory.with_role(Role.FROZEN):
            only_the_base = frozen.FrozenLocations(base=history.frozen.base)
            pending.history = replace(history, frozen=only_the_base)
            return

        def find_unstored(shares: list[_Share]) -> frozenset[Path]:
            present = _frozen_with_checksums(inventory, shares)
            parent = history.parent or Parent("", Inventory(()))
            _require_frozen_unchanged(parent.inventory, present)
            locations = _locate(history.frozen, parent, present, run)
            # Only host 0 gets here, and only it writes the manifest.
            pending.frozen = {leaf.path: leaf.checksum for leaf in present.leaves}
            pending.history = replace(history, frozen=replace(locations, unstored=frozenset()))
            return locations.unstored

        unstored = hosts.main.agree(lambda: self._own_share(inventory, values), find_unstored)
        pending.survey = replace(pending.survey, inventory=_with_disk_paths(inventory, unstored))
        pending.stores_frozen = bool(unstored)

    def _own_share(self, inventory: Inventory, values: Sequence[Any]) -> _Share:
        pairs = zip(inventory.leaves, values, strict=True)
        return self._sum_up({leaf.path: value for leaf, value in pairs if leaf.role is Role.FROZEN})


def _total_checksum(leaf: Leaf, shares: Sequence[_Share]) -> int:
    return checksums.total_of_first_copies(share[leaf.path] for share in shares)


def _frozen_with_checksums(inventory: Inventory, shares: Sequence[_Share]) -> Inventory:
    leaves = []
    for leaf in inventory.with_role(Role.FROZEN):
        leaves.append(leaf._replace(checksum=_total_checksum(leaf, shares)))
    return replace(inventory, leaves=tuple(leaves))


def _require_frozen_unchanged(parent: Inventory, present: Inventory) -> None:
    changed = [format_path(path) for path in frozen.changed_leaves(parent, present)]
    if changed:
        raise StateError(
            "The state was not saved: these Frozen leaves have changed. If they are trained or "
            "updated, make them Params or Aux. To swap the base, resume with a Drop and an Add of "
            f"their paths.{listing(changed)}",
            changed,
        )


def _locate(
    earlier: frozen.FrozenLocations, parent: Parent, present: Inventory, run: Run | None
) -> frozen.FrozenLocations:
    """Returns where the Frozen values lie, without the holders that `run` no longer has."""
    locations = frozen.for_next_step(earlier, parent.inventory, parent.step, present.leaves)
    if run is None:
        return locations
    for name in {holder.step for holder in locations.holders.values()}:
        if not run.has_committed(name):
            locations = frozen.without_holder(locations, name)
    return locations


def _with_disk_paths(inventory: Inventory, unstored: frozenset[Path]) -> Inventory:
    """Gives each unstored Frozen leaf a path on disk, so that the save writes it."""
    leaves = list(inventory.leaves)
    for number, leaf in enumerate(leaves):
        if leaf.path in unstored:
            leaves[number] = leaf._replace(disk=(FROZEN_ITEM, str(number)))
    return replace(inventory, leaves=tuple(leaves))


def require_same_values(rules: Rules, state: object, step: int, copy: StoredCopy) -> None:
    """Raises if a state differs from `copy`, which is the checkpoint that its step has already."""
    differing = read_copy(copy, functools.partial(_differing_leaves, rules, state))
    if differing:
        raise StepError(
            f"Step {step} is saved already, with other values, and a checkpoint is never "
            f"overwritten. Give this state a later step:{listing(differing)}",
            differing,
        )


def _differing_leaves(rules: Rules, state: object, origin: Origin) -> list[str]:
    """Returns a line for each leaf in which a state differs from a checkpoint."""
    flat = Flat(state)
    inventory = rules.survey(flat).inventory
    trees.require_concrete(flat.slots, inventory.leaves)
    stored = origin.manifest.leaves_for(rules.spec, inventory)
    plan = resolve(Request(rules.spec, stored, inventory))
    if plan.problems:
        return [str(problem) for problem in plan.problems]

    sources = {path: source for path, source in plan.frozen.items() if source is not None}
    sources |= {load.wanted.path: load.source for load in plan.loads}
    leaves, values = [], {}
    for leaf, slot in zip(plan.request.wanted.leaves, flat.slots, strict=True):
        if leaf.path in sources and leaf.byte_size:
            leaves.append(leaf)
            values[leaf.path] = slot.value

    def compare(shares: list[_Share]) -> list[str]:
        lines = []
        for leaf in leaves:
            if _total_checksum(leaf, shares) != _stored_checksum(origin, sources[leaf.path], leaf):
                lines.append(format_path(leaf.path))
        return lines

    return hosts.main.agree(lambda: sum_up(values), compare)


def _stored_checksum(origin: Origin, source: Source, wanted: Leaf) -> int | None:
    """Returns the checksum that a stored leaf has in the wanted form.

    It reads the array only if the checkpoint has no checksum of it in that form.
    """
    stored = source.leaf
    is_same_form = not source.parts and stored.dtype == wanted.dtype
    if stored.checksum is not None and (is_same_form or stored.is_checksum_only):
        return stored.checksum
    array = read_source(origin.name, origin.open(), source)
    array = encodings.convert(array, encodings.numpy_dtype(wanted.dtype), lossy=True)
    return checksums.partial_sum(array, regions.whole(wanted.shape), wanted.shape)
