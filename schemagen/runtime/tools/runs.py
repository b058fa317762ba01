"""A run as a whole: an overview of its steps, and going back to one of them."""

from typing import NamedTuple

from schemagen.core.errors import DamageError, listing
from schemagen.core.retention import Policy, retain
from schemagen.runtime.store import names, readers
from schemagen.runtime.store.listing import Status
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.steps import StepInfo, list_steps
from schemagen.runtime.tools.verify import verify


class Overview(NamedTuple):
    steps: list[tuple[StepInfo, list[str]]]  # Each with the reasons why it is kept.
    unfinished: list[str]
    set_aside: list[str]


def overview(run: Run, policy: Policy) -> Overview:
    steps = list_steps(run)
    reasons = retain([info.facts for info in steps if info.is_ours], policy)
    other = {True: ["due for deletion, if it fits the model"], False: ["not schemagen's to delete"]}
    entries, committed = run.entries(), {info.path.name for info in steps}
    unlisted = {name: kind for name, kind in entries.items() if name not in committed}
    unfinished = [x.place.name for x in run.scan(unlisted) if not x.is_committed]
    return Overview(
        [
            (info, (info.is_ours and reasons.get(info.step)) or other[info.is_ours])
            for info in steps
        ],
        sorted(unfinished + [name for name in entries if names.STAGING.fullmatch(name)]),
        sorted(name for name in entries if names.ASIDE.fullmatch(name)),
    )


def roll_back(run: Run, step: int) -> list[str]:
    """Sets the later steps aside, once `step` has proved whole. Returns their new names."""
    entries, place = run.entries(), run.find(step)
    if damage := verify(place, readers.describe(place)):
        raise DamageError(f"{place} is damaged, so nothing was moved:{listing(damage)}", damage)
    later = [x for x in run.scan(entries, step + 1) if x.status is not Status.UNPROVEN]
    # Oldest first, so that a kill leaves the run at its old latest step or at the new one.
    return [run.commits.set_aside(found.place, names.ROLLED_BACK) for found in reversed(later)]
