"""Deletes and thins checkpoints as retention decides, if they provably belong to this run."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from schemagen.checkpoint import step_metrics, thinning
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.step_info import READERS, read_info
from schemagen.errors import DamageError, SchemagenError, VersionError, listing, log, warn
from schemagen.history.retention import FormerPolicy, Policy, RetentionFacts, retain, thinnable
from schemagen.plan.comparison import are_equal
from schemagen.plan.inventory import Inventory
from schemagen.plan.spec import Role
from schemagen.storage import leftovers, names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.commits import remove_claim_last
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run
from schemagen.threads import map_ahead

_THINNING_SECONDS = 5  # After this long, a save leaves the rest of the thinning to the next ones.


class _Record(NamedTuple):
    """What the pruner remembers of one checkpoint's manifest."""

    facts: RetentionFacts
    form_digest: str  # A digest of its schema and of its leaves' paths, shapes and dtypes.
    nbytes: int  # Of its arrays, as it was saved.
    optimizer_bytes: int  # Those among them that thinning frees.
    is_being_thinned: bool = False

    @classmethod
    def of(cls, step: int, manifest: Manifest) -> "_Record":
        inventory = manifest.unthinned()
        optimizer_bytes = sum(leaf.byte_size for leaf in inventory.with_role(Role.OPT_STATE))
        digest = inventory.form_digest()
        return cls(manifest.facts(step), digest, inventory.saved_bytes, optimizer_bytes)

    def is_like(self, other: "_Record") -> bool:
        same_leaves = self.form_digest == other.form_digest and self.nbytes == other.nbytes
        return same_leaves and self.facts.frozen == other.facts.frozen


def _number(name: str) -> int:
    return names.step_number(name) or 0


class Pruner:
    """The deleter of a run's old checkpoints, by its retention policy.

    It reads each checkpoint once, so that a save costs the same however long the run is.
    """

    def __init__(
        self,
        run: Run,
        policy: Policy,
        can_restore: Callable[[Inventory], bool] = lambda inventory: True,
        *,
        is_local: bool = False,
    ) -> None:
        """Creates a pruner that has read no checkpoint yet.

        `is_local` means a host's own disk. There the run's history protects no checkpoint, since
        those that it refers to lie in the run's directory.
        """
        self._run = run
        self._policy = policy
        self._can_restore = can_restore
        self._is_local = is_local
        self._records: dict[str, _Record | None] = {}  # None for what must not be deleted.
        self._fits: dict[str, bool] = {}  # By form digest: whether this run can restore that.
        self._half_deleted: set[str] = set()
        self._non_milestones: set[str] = set()  # Their steps are no multiple of `keep_every`.
        self._has_warned = False

    def learn(self, entries: Entries, threads: int = READERS) -> None:
        """Reads the checkpoints in `entries` that are new, and forgets those that are gone."""
        if self._policy.keeps_all:
            return
        for name in self._records.keys() - entries.keys():
            self.forget(name)
        unknown = entries.keys() - self._records.keys()
        new = [name for name in unknown if self._run.number_of(name) is not None and entries[name]]
        self._records |= zip(new, map_ahead(self._read, new, threads), strict=True)
        for name in new:
            self._note_milestone(name)

    def _note_milestone(self, name: str) -> None:
        every = self._policy.keep_every
        if not every or _number(name) % every:
            self._non_milestones.add(name)

    def forget(self, name: str) -> None:
        """Drops what is known of a checkpoint, so that it is read again if it still exists."""
        self._records.pop(name, None)
        self._half_deleted.discard(name)
        self._non_milestones.discard(name)

    def make_room(self) -> None:
        """Finishes the deletions that were cut short, to free space before a save."""
        for name in sorted(self._half_deleted):
            self.forget(name)
            # Somebody may have put something else there since.
            if leftovers.is_half_deleted(self._run, self._run.place / name):
                with retries.best_effort():
                    remove_claim_last(self._run.place / name)

    def tidy(self, step: int, manifest: Manifest, entries: Entries) -> None:
        """Deletes the checkpoints that are no longer kept, once `step` is committed.

        `entries` is the run's listing from just before the commit. A failure only warns.
        """
        if self._policy.keeps_all:
            return
        try:
            self.follow(step, manifest, entries, threads=0)
            self.make_room()
            former = () if self._is_local else manifest.history.former_policies
            doomed = self._doomed(step, former) if self._may_delete(step) else []
            for name in doomed:
                self.delete(name)
            if self._policy.thin and not manifest.notes.is_final:
                deadline = time.monotonic() + _THINNING_SECONDS
                for name in self.to_thin(step, former):
                    if time.monotonic() < deadline:
                        self.thin(name, deadline=deadline)
        except SchemagenError as error:  # The new checkpoint is safe, so the save succeeded.
            warn(f"Could not remove old checkpoints from {self._run.place}. {error}")

    def follow(self, step: int, manifest: Manifest, entries: Entries, threads: int) -> None:
        """Records the checkpoint of `step` as the latest, and reads the other new ones."""
        name = self._run.name_of(step)
        self.forget(name)
        record = self._records[name] = _Record.of(step, manifest)
        self._note_milestone(name)
        # A checkpoint with the form of this one, or of an ancestor, belongs to this run.
        self._fits |= dict.fromkeys([record.form_digest, *manifest.history.earlier_forms], True)
        self.learn(entries | {name: True}, threads)

    def steps(self, latest: int) -> dict[str, RetentionFacts]:
        """Returns the retention facts of the known checkpoints by name, newest first.

        Deleting in that order never leaves a checkpoint without the one that holds its Frozen
        leaves, even if the deletions are cut short.
        """
        steps = {}
        for name in sorted(self._records, key=_number, reverse=True):
            record = self._records[name]
            if record is not None:
                steps[name] = self._facts(record, latest)
        return steps

    def _may_delete(self, latest: int) -> bool:
        """Returns whether any checkpoint is old and no milestone, as a cheap first test."""
        if len(self._records) <= (self._policy.keep or 1):
            return False
        return bool(self._non_milestones - {self._run.name_of(latest)})

    def _retain(self, latest: int, former: Sequence[FormerPolicy]) -> dict[int, list[str]]:
        """Returns why each kept step stays, using the metrics that evaluators have added since.

        Say that an evaluator has scored step 100 since it was read, and that it is about to go. Its
        metrics are read again and all is decided anew, so it stays if it is now the best.
        """
        fresh = {self._run.name_of(latest)}
        without_bests = Policy(self._policy.keep or 1, self._policy.keep_every)
        while True:
            steps = self.steps(latest)
            kept = retain(list(steps.values()), self._policy, former)
            if not (self._policy.keep_best or former):
                return kept
            # New metrics matter only for checkpoints that would go, or that stay for their scores.
            unranked = retain(list(steps.values()), without_bests)
            stale = set()
            for name, facts in steps.items():
                if facts.step not in kept or kept[facts.step] != unranked.get(facts.step):
                    stale.add(name)
            changed = [name for name in stale - fresh if self._read_metrics_again(name)]
            if not changed:
                return kept
            fresh |= stale

    def _read_metrics_again(self, name: str) -> bool:
        """Rereads a checkpoint's added metrics, and returns whether they have changed."""
        record, place = self._records[name], self._run.place / name
        assert record is not None
        try:
            metrics = {**record.facts.metrics, **step_metrics.added(place, place.list() or {})}
        except DamageError:  # Its score is unknown, so it is not to be touched.
            self._records[name] = None
            return True
        self._records[name] = record._replace(facts=record.facts._replace(metrics=metrics))
        return not are_equal(metrics, dict(record.facts.metrics))

    def _doomed(self, latest: int, former: Sequence[FormerPolicy]) -> list[str]:
        """Returns the names of the checkpoints to delete, newest first."""
        kept = self._retain(latest, former)
        by_name = self.steps(latest)
        steps = list(by_name.values())
        if former and not self._has_warned:
            self._warn_of_spared(kept, retain(steps, self._policy))
        doomed = [name for name, facts in by_name.items() if facts.step not in kept]
        typo = self._policy.misspelling([facts for facts in steps if facts.is_ours])
        if typo and len(steps) > (self._policy.keep or 1):
            warn(f"{typo} No checkpoint of {self._run.place} is deleted until one has that metric.")
            return []
        return doomed

    def _facts(self, record: _Record, latest: int) -> RetentionFacts:
        facts = record.facts
        if self._is_local:
            facts = facts._replace(needs=frozenset(), base=frozenset())
        is_ours = facts.is_ours and self._fits[record.form_digest] and facts.step <= latest
        return facts._replace(is_ours=is_ours)

    def _warn_of_spared(self, kept: dict[int, list[str]], wanted: dict[int, list[str]]) -> None:
        spared = [f"{step}: {', '.join(kept[step])}" for step in sorted(kept.keys() - wanted)]
        if spared:
            self._has_warned = True
            warn(
                f"These checkpoints of {self._run.place} stay, since an earlier manager kept them "
                "by a `keep_best` or `keep_every` that this one lacks. Pass that option again, or "
                f"delete them:{listing(spared, 8)}"
            )

    def delete(self, name: str, is_wanted: Callable[[], bool] = lambda: False) -> bool:
        """Deletes a checkpoint, and returns whether it did.

        It does not if the checkpoint is gone, has changed since it was read, or `is_wanted` after
        all.
        """
        start, step = time.perf_counter(), self._run.place / name
        record = self._take_unchanged(name)
        if record is None or not self._run.commits.delete(step, is_wanted):
            return False
        log("Deleted", _number(name), step, record.nbytes, start)
        return True

    def to_thin(self, latest: int, former: Sequence[FormerPolicy]) -> dict[str, int]:
        """Returns the checkpoints whose thinning is due or unfinished, with the bytes it frees."""
        steps = self.steps(latest)
        due = thinnable(list(steps.values()), self._policy, former)
        chosen = {}
        for name, facts in steps.items():
            record = self._records[name]
            assert record is not None
            is_due = record.is_being_thinned if facts.is_thinned else facts.step in due
            if is_due and record.optimizer_bytes:
                chosen[name] = record.optimizer_bytes
        return chosen

    def thin(
        self, name: str, is_wanted: Callable[[], bool] = lambda: False, deadline: float = math.inf
    ) -> bool:
        """Deletes a checkpoint's OptState, and returns whether it did. See also `delete`."""
        start, step = time.perf_counter(), self._run.place / name
        record = self._take_unchanged(name)
        if record is None or step.is_link():  # What a link leads to may be another run's too.
            return False
        if not thinning.thin(step, is_wanted, deadline):
            return False
        log("Thinned", _number(name), step, record.optimizer_bytes, start)
        return True

    def _take_unchanged(self, name: str) -> _Record | None:
        """Forgets a checkpoint, and returns its record if the checkpoint is still the same."""
        record = self._records[name]
        self.forget(name)  # The next save looks at it anew, whatever happens to it now.
        now = self._read(name)  # Somebody may have put something else there since.
        return now if record and now and now.is_like(record) else None

    def _read(self, name: str) -> _Record | None:
        """Reads a checkpoint's record, or returns None if it must not be deleted."""
        step = self._run.place / name
        status = self._run.commits.status(step)
        if status is not Status.COMMITTED:
            if status is Status.UNFINISHED and leftovers.is_half_deleted(self._run, step):
                self._half_deleted.add(name)
            return None
        try:
            described = read_info(StepFolder(_number(name), step, status))
        except VersionError:
            return None
        if described is None:
            return None
        _, manifest = described
        if manifest is None:
            return None
        record = _Record.of(_number(name), manifest)
        if manifest.thinned:
            record = record._replace(is_being_thinned=thinning.is_cut_short(step.list() or {}))
        if record.form_digest not in self._fits:
            self._fits[record.form_digest] = self._can_restore(manifest.unthinned())
        return record
