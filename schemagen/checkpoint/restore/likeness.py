"""Refuses a step whose leaves fit the target, and yet mean something else."""

from collections.abc import Sequence

from schemagen.checkpoint.notes import Notes
from schemagen.errors import MismatchError, listing
from schemagen.history import traits
from schemagen.history.configs import Change, accept_advice, describe_changes
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, any_covers
from schemagen.plan.planner import Plan
from schemagen.state import structure
from schemagen.state.flat import Flat


def require_same_structure(
    notes: Notes, flat: Flat, wanted: Inventory, plan: Plan, accept: Sequence[Path], where: str
) -> None:
    """An edit that moves or drops the leaves says what they mean, and so settles it."""
    changes = []
    if notes.classes:
        changes += traits.compare(notes.classes, structure.optimizer_classes(flat, wanted.leaves))
    for path, names in structure.orders(flat).items() if notes.orders else ():
        if _is_reordered(notes.orders.get(path, []), names):
            changes.append(Change(path, notes.orders[path], names))
    if not changes:
        return
    unmoved = {load.wanted.path for load in plan.loads if not load.is_migrated}
    holding: set[Path] = set()
    for slot, leaf in zip(flat.slots, plan.request.wanted.leaves, strict=True):
        if leaf.path in unmoved:
            holding.update(slot.path[:length] for length in range(len(slot.path)))
    changes = [each for each in changes if each.key in holding and not any_covers(accept, each.key)]
    if changes:
        problems = describe_changes(changes)
        raise MismatchError(
            f"{where} has leaves of the same shapes, but in an optimizer state of another class or "
            f"in another order:{listing(problems)}\nPass edits that `Rename` them, or that `Drop` "
            f"and `Add` them. {accept_advice([each.key for each in changes])}",
            problems,
        )


def _is_reordered(stored: Sequence[str | None], wanted: Sequence[str | None]) -> bool:
    """An attribute that was only renamed stays in its place."""
    shared = set(stored) & set(wanted) - {None}
    return any(stored.index(name) != wanted.index(name) for name in shared)
