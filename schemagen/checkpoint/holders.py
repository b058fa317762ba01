"""Finds the steps of a run that hold the values of another step's Frozen leaves."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from schemagen.checkpoint import readers
from schemagen.checkpoint.manifest import Manifest
from schemagen.errors import DamageError
from schemagen.history import changes as history
from schemagen.history.changes import History, Holder
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.storage.files import Place
from schemagen.storage.listing import Status
from schemagen.storage.run import Run


def find_holders(run: Place, manifest: Manifest, frozen: Mapping[Path, Leaf]) -> dict[Path, Holder]:
    """`frozen` has leaves of the manifest, under any paths. Those without a holder are left out."""

    @functools.cache
    def history_of(step: str) -> History | None:
        found = manifest_of(run, step)
        return None if found is None else found.history_after(step)

    def trace(holder: Holder | None, leaf: Leaf) -> Holder | None:
        """An older step names one holder for all, which may have had this leaf Frozen too."""
        visited = set()
        while holder is not None and holder.disk is None and holder.step not in visited:
            visited.add(holder.step)
            earlier = history_of(holder.step)
            if earlier is None or earlier.parent is None:
                break
            if earlier.parent.counterpart(leaf) is None:
                break
            holder = history.holder_of(earlier, leaf)
        return holder

    if not manifest.history.holders:
        return {}
    own = manifest.history_after("")
    holders = {}
    for path, leaf in frozen.items():
        holder = trace(history.holder_of(own, leaf), leaf)
        if holder is not None and holder.step:  # Else the step has the values itself.
            holders[path] = holder
    return holders


def manifest_of(run: Place, step: str) -> Manifest | None:
    """None if it is gone, or if its manifest is damaged. Another writer's has no checksums."""
    place = run / step
    is_folder = place.list() is not None
    if Run(run.url).commits.status(place, is_folder) is not Status.COMMITTED:
        return None
    try:
        return readers.describe(place).manifest
    except DamageError:
        return None


class Group(NamedTuple):
    step: str
    held: dict[Path, Holder]


def by_step(holders: Mapping[Path, Holder]) -> list[Group]:
    """The leaves of a step that only the migrations can find are a group of their own."""
    groups: dict[tuple[str, bool], Group] = {}
    for path, holder in holders.items():
        key = (holder.step, holder.disk is None)
        groups.setdefault(key, Group(holder.step, {})).held[path] = holder
    return list(groups.values())
