"""Going back to a step, in every tier."""

import itertools
from collections.abc import Sequence

from schemagen.checkpoint.restore.origins import read_copy
from schemagen.errors import DamageError, warn
from schemagen.run.rollbacks import Rollbacks, to_set_aside
from schemagen.run.tiers import StoredStep, Tier, by_step
from schemagen.storage import names
from schemagen.storage.listing import Status


def roll_back(tiers: Sequence[Tier], step: int) -> list[str]:
    """Returns the new names of the later steps."""
    later = to_set_aside(itertools.chain.from_iterable(by_step(tiers)), step)
    return [stored.tier.set_aside(stored.copy, names.ROLLED_BACK) for stored in later]


def follow_rollbacks(local: Tier, rollbacks: Rollbacks) -> None:
    """`schemagen rollback` cannot reach the hosts' own disks, so they follow at the next start."""
    if not rollbacks.set_aside or _is_up_to_date(list(local.scan()), rollbacks):
        return
    moved = roll_back([local], rollbacks.latest)
    if moved:
        warn(f"The run was rolled back, so local copies are now {', '.join(moved)}.")


def _is_up_to_date(newest_first: Sequence[StoredStep], rollbacks: Rollbacks) -> bool:
    """Whether the newest readable local step lies before the rollback, or was saved after it."""
    for stored in newest_first:
        if stored.status is not Status.COMMITTED:
            continue
        try:
            known = read_copy(stored.copy, lambda origin: origin.manifest.history.rollbacks)
        except DamageError:
            continue
        return stored.number <= rollbacks.latest or set(rollbacks.set_aside) <= set(known)
    return False
