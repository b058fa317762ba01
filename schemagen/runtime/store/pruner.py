"""Deletes the steps that retention lets go, and only those that are provably this run's."""

import time
from collections.abc import Callable
from typing import NamedTuple

from schemagen.core.documents import Manifest
from schemagen.core.errors import SchemagenError, VersionError, log, warn
from schemagen.core.inventory import Inventory
from schemagen.core.paths import is_index
from schemagen.core.retention import Facts, Policy, retain
from schemagen.core.spec import Role
from schemagen.runtime.arrays.threads import map_ahead
from schemagen.runtime.store import retries
from schemagen.runtime.store.backends.base import Entries
from schemagen.runtime.store.claims import read_claim
from schemagen.runtime.store.commits import remove_claim_last
from schemagen.runtime.store.listing import Found, Status
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.steps import READERS, read_info


class _Record(NamedTuple):
    facts: Facts
    outline: int  # Equal for steps of the same leaves.
    nbytes: int
    frozen: frozenset[int | None]  # The checksums of its base.


class Pruner:
    """It reads each step once, so that a save costs the same however long the run is."""

    def __init__(self, run: Run, policy: Policy, can_restore: Callable[[Inventory], bool]) -> None:
        self._run, self._policy, self._can_restore = run, policy, can_restore
        self._records: dict[str, _Record | None] = {}  # None for what is not to be touched.
        self._fits: dict[int, bool] = {}
        self._half_deleted: set[str] = set()

    def learn(self, entries: Entries, threads: int = READERS) -> None:
        if self._policy.keeps_all:
            return
        for name in self._records.keys() - entries.keys():
            self.forget(name)
        new = [x for x in entries.keys() - self._records.keys() if is_index(x) and entries[x]]
        self._records |= zip(new, map_ahead(self._read, new, threads), strict=True)

    def adopt(self, inventory: Inventory) -> None:
        """Steps like one that the manager wrote, or restored with edits, are this run's."""
        self._fits[_outline(inventory)] = True

    def forget(self, name: str) -> None:
        self._records.pop(name, None)
        self._half_deleted.discard(name)

    def make_room(self) -> None:
        for name in sorted(self._half_deleted):
            self.forget(name)
            self._read(name)  # Somebody may have put something else there since.
            if name in self._half_deleted:
                with retries.at_once():
                    remove_claim_last(self._run.place / name)
                self.forget(name)

    def tidy(self, step: int, manifest: Manifest, entries: Entries) -> None:
        """After a commit, given the run's `entries` from just before it."""
        try:
            if not self._policy.keeps_all:
                self.forget(str(step))
                self._records[str(step)] = record = _record(step, manifest)
                self._fits[record.outline] = True
                self.learn(entries | {str(step): True}, threads=0)
                self._delete_old(step, record.frozen)
        except SchemagenError as error:  # The new step is safe, so this is no failed save.
            warn(f"Could not remove old checkpoints from {self._run.place}. {error}")

    def _delete_old(self, latest: int, frozen: frozenset[int | None]) -> None:
        # A step with other Frozen leaves has another base, or holds the values of this one.
        ours = {
            name: record
            for name, record in self._records.items()
            if record and self._fits[record.outline] and record.facts.step <= latest
            if record.frozen == frozen
        }
        kept = retain([record.facts for record in ours.values()], self._policy)
        doomed = {name for name, record in ours.items() if record.facts.step not in kept}
        if doomed and (typo := self._policy.misspelling([x.facts for x in ours.values()])):
            warn(f"{typo} No step of {self._run.place} is deleted until one has it.")
            doomed = set()
        for name in sorted(doomed | {x for x in self._half_deleted if int(x) < latest}, key=int):
            start, step = time.perf_counter(), self._run.place / name
            self.forget(name)  # If this fails, the next save looks at it anew.
            now = self._read(name)  # Somebody may have put something else there since.
            if not (
                name in self._half_deleted or (now and name in ours and now[1:] == ours[name][1:])
            ):
                continue
            self.forget(name)
            self._run.commits.delete(step)
            log("Deleted", int(name), step, ours[name].nbytes if name in ours else 0, start)

    def _read(self, name: str) -> _Record | None:
        step = self._run.place / name
        if (status := self._run.commits.status(step)) is not Status.COMMITTED:
            if status is Status.UNFINISHED and (claim := read_claim(step)) and claim.is_deleting:
                self._half_deleted.add(name)
            return None
        try:
            _, manifest = read_info(Found(int(name), step, status)) or (None, None)
        except VersionError:
            return None
        if manifest is None:
            return None
        if (record := _record(int(name), manifest)).outline not in self._fits:
            self._fits[record.outline] = self._can_restore(manifest.inventory)
        return record


def _record(step: int, manifest: Manifest) -> _Record:
    facts = Facts(step, manifest.notes.metrics, manifest.notes.has_nan)
    frozen = frozenset(x.checksum for x in manifest.inventory.leaves if x.role is Role.FROZEN)
    return _Record(facts, _outline(manifest.inventory), manifest.inventory.saved_bytes, frozen)


def _outline(inventory: Inventory) -> int:
    leaves = frozenset((x.path, x.shape, x.dtype) for x in inventory.leaves)
    return hash((inventory.schema, inventory.version, leaves))
