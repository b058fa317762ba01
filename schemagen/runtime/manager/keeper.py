"""Deletes old steps, and only those that are provably this run's."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from schemagen.core.errors import DamageError, SchemagenError, VersionError, warn
from schemagen.core.inventory import Inventory
from schemagen.core.paths import is_index
from schemagen.runtime.arrays.threads import map_ahead
from schemagen.runtime.store import answers, names
from schemagen.runtime.store.backends.base import Folder
from schemagen.runtime.store.claims import read_claim
from schemagen.runtime.store.listing import Status
from schemagen.runtime.store.readers.orbax import read_manifest
from schemagen.runtime.store.run import Run

_READERS = 16


class _Record(NamedTuple):
    outline: Hashable  # Equal for steps of the same leaves.


class Keeper:
    """It reads each step once, so that a save costs the same however long the run is."""

    def __init__(
        self, run: Run, keep: int | None, can_restore: Callable[[Inventory], bool]
    ) -> None:
        self._run, self._keep, self._can_restore = run, keep, can_restore
        self._records: dict[str, _Record | None] = {}  # None for what is not to be touched.
        self._fits: dict[Hashable, bool] = {}
        self._leftovers: set[str] = set()

    def learn(self, entries: Folder, threads: int = _READERS) -> None:
        if self._keep is None:
            return
        self._records = {name: x for name, x in self._records.items() if name in entries}
        new = [
            name
            for name in entries.keys() - self._records.keys()
            if is_index(name) and entries[name]
        ]
        self._records |= zip(new, map_ahead(self._read, new, threads), strict=True)

    def adopt(self, inventory: Inventory) -> None:
        """Steps like one that the manager wrote, or restored with edits, are this run's."""
        self._fits[_outline(inventory)] = True

    def forget(self, name: str) -> None:
        self._records.pop(name, None)

    def tidy(self, step: int, inventory: Inventory, entries: Folder) -> None:
        """After a commit, given the run's `entries` from just before it."""
        try:
            if self._keep is not None:
                self.adopt(inventory)
                self._records[str(step)] = _Record(_outline(inventory))
                self.learn(entries | {str(step): True}, threads=0)
                self._delete_old(step, self._keep)
            remove_leftovers(self._run, step, entries)
        except SchemagenError as error:  # The new step is safe, so this is no failed save.
            warn(f"Could not remove old checkpoints from {self._run.place}. {error}")

    def _delete_old(self, latest: int, keep: int) -> None:
        ours = [x for x, record in self._records.items() if record and self._fits[record.outline]]
        older = sorted((name for name in ours if int(name) <= latest), key=int)
        self._leftovers |= set(older[:-keep])
        for name in sorted((x for x in self._leftovers if int(x) < latest), key=int):
            self._run.commits.delete(self._run.place / name)
            self._leftovers.remove(name)
            self.forget(name)

    def _read(self, name: str) -> _Record | None:
        step = self._run.place / name
        if (status := self._run.commits.status(step)) is not Status.COMMITTED:
            claim = read_claim(step) if status is Status.UNFINISHED else None
            if claim and claim.is_deleting:
                self._leftovers.add(name)
            return None
        try:
            manifest = read_manifest(step, step.list() or {})
        except (DamageError, VersionError):
            return None
        if manifest is None:
            return None
        if (outline := _outline(manifest.inventory)) not in self._fits:
            self._fits[outline] = self._can_restore(manifest.inventory)
        return _Record(outline)


def remove_leftovers(run: Run, step: int, entries: Folder) -> None:
    """What writers of this step or an earlier one left when they were killed."""
    for name in (name for name in entries if names.STAGING_SUFFIX in name):
        if (match := names.STAGING.fullmatch(name)) and int(match[1]) <= step:
            with answers.at_once():  # Its writer may be at it too. A later save tries again.
                (run.place / name).remove()


def _outline(inventory: Inventory) -> Hashable:
    leaves = frozenset((x.path, x.shape, x.dtype) for x in inventory.persistent().leaves)
    return hash((inventory.schema, inventory.version, leaves))
