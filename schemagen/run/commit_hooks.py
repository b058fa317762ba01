"""The hooks around a save, which refuse a second writer, make room, and prune after a commit.

A *final* save is one that answers a preemption signal.
"""

from schemagen.checkpoint import journal
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.record import link_to, manifest_of, read_record
from schemagen.checkpoint.save.staging import CommitHooks
from schemagen.errors import StepError, warn
from schemagen.history import lineage
from schemagen.history.lineage import Lineage, Link, descends_from
from schemagen.run.pruner import Pruner
from schemagen.storage import leftovers, names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.claims import read_claim
from schemagen.storage.files import StoragePath, keep_permissions
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run, first_committed


class LocalHooks(CommitHooks):
    """The hooks of one save to a host's own disk, where nobody else writes."""

    _is_local = True

    def __init__(
        self, run: Run, step: int, pruner: Pruner | None, *, is_final: bool = False
    ) -> None:
        self.is_final = is_final
        self._run = run
        self._step = step
        self._pruner = pruner
        self._entries: Entries = {}  # From the last listing.
        self._latest: StepFolder | None = None  # None if that listing has no checkpoint.

    def before_claim(self, nbytes: int) -> bool:
        self._look()
        self._yield_to_rivals(is_committing=False)
        if self._pruner is not None:
            self._pruner.make_room()
        # A save that answers a preemption leaves other claims alone: one may be the next job's.
        leftovers.clear_before_save(
            self._run,
            self._entries,
            self._latest_number,
            nbytes,
            is_local=self._is_local,
            takes_over=not self.is_final,
        )
        return self._is_first()

    def after_claim(self, folder: StoragePath) -> None:
        if self._latest is not None:
            keep_permissions(folder, like=self._latest.place)

    def before_commit(self) -> None:
        self._look()
        self._yield_to_rivals(is_committing=True)

    def after_commit(self, manifest: Manifest) -> None:
        if self._latest is None:  # The run's folder may be new too, so sync its parent.
            with retries.best_effort():
                self._run.place.parent.sync()
        # If the replicas differed, the run may have to go back, so nothing is deleted.
        if self._pruner is not None and not manifest.notes.drifted:
            self._pruner.tidy(self._step, manifest, self._run.listed)
        leftovers.clear_after_commit(self._run, self._entries, self._latest_number, self._step)

    @property
    def _latest_number(self) -> int:
        return self._latest.number if self._latest else -1

    def _is_first(self) -> bool:
        return self._latest is None

    def _look(self) -> None:
        """Lists the run, and raises unless the new step lies above the latest."""
        self._entries, self._latest = self._run.newest_entries()
        self._run.require_above(self._step, self._latest)

    def _yield_to_rivals(self, *, is_committing: bool) -> None:
        """Raises if another job is writing to the run, which cannot happen on a local disk."""


class RunHooks(LocalHooks):
    """The hooks of one save to the run's own directory.

    Two writers that both descend from the latest checkpoint may save other numbers at once. Each
    claims before it lists the run for its commit, so at least one sees the other, and yields.

    A requeued job may resume while its *predecessor* is still answering a preemption. The
    predecessor does not count as a second writer: the new job goes on, and renames any checkpoint
    of the predecessor's that is in its way.
    """

    _is_local = False

    def __init__(
        self,
        run: Run,
        own: Lineage,
        pruner: Pruner | None = None,
        *,
        resumed: Lineage | None = None,
        is_final: bool = False,
    ) -> None:
        """Takes the new checkpoint's lineage as `own`, and the job's starting one as `resumed`.

        `resumed` is None for a writer that has not resumed, which then has no predecessor.
        """
        super().__init__(run, own.number, pruner, is_final=is_final)
        self._own = own
        self._resumed = resumed
        self._earlier_claims: set[str] = set()
        self._superseded: list[StepFolder] = []  # The predecessor's checkpoints above the new one.

    def after_commit(self, manifest: Manifest) -> None:
        with retries.best_effort():  # The new manifest supersedes these records.
            for name in self._entries:
                if name.startswith((names.RECORD, names.GOING_BACK)):
                    (self._run.place / name).remove()
        for found in reversed(self._superseded):
            self._set_aside(found)
        super().after_commit(manifest)

    def _is_first(self) -> bool:
        return self._latest is None and not self._superseded

    def _look(self) -> None:
        """Lists the run, and raises unless the new checkpoint continues its present branch."""
        self._entries, self._latest = self._run.newest_entries()
        self._superseded = []
        link = link_to(self._latest)
        if link is not None and not self._is_ancestor(link):
            if not self._is_predecessors():
                self._run.require_above(self._step, self._latest)
                raise self._refusal(f"Another job has saved step {link.number}")
            self._look_below_predecessor()
        self._run.require_above(self._step, self._latest)
        decided = read_record(self._run, self._entries)
        if decided is None or len(decided.lineage.forks) <= len(self._own.forks):
            return
        # The record has a rollback that this job does not know of, so another job has made it.
        # It still counts, unless a checkpoint was committed after it.
        if link is None or descends_from(decided.lineage, link):
            raise self._refusal(f"The run was rolled back to step {decided.number}")

    def _is_ancestor(self, latest: Link) -> bool:
        """Returns whether the new checkpoint descends from `latest`, even across deleted ones."""
        if descends_from(self._own, latest):
            return True
        earlier = self._own.links[:-1]  # The last link is the new checkpoint itself.
        if not earlier or latest.number >= earlier[0].number:
            return False
        manifest = manifest_of(self._latest)
        if manifest is None:  # It is another writer's, from before the run was adopted.
            return True
        return lineage.may_precede(manifest.history.lineage, latest.number, self._own)

    def _is_predecessors(self) -> bool:
        """Returns whether the latest checkpoint is the predecessor's answer to a preemption."""
        manifest = manifest_of(self._latest)
        if manifest is None or not manifest.notes.is_final or self._resumed is None:
            return False
        return lineage.parts_at(manifest.history.lineage, self._own, self._resumed)

    def _look_below_predecessor(self) -> None:
        """Finds the latest checkpoint below the new step, skipping the predecessor's later ones.

        Those stay until the new one is committed. One with the same step is set aside at once.
        """
        entries = dict(self._run.listed)
        for found in list(self._run.scan(entries, self._step)):
            if not found.is_committed:
                continue
            del entries[found.place.name]
            if found.number == self._step:
                self._set_aside(found)
            else:
                self._superseded.append(found)
        self._entries, self._latest = entries, first_committed(self._run.scan(entries))

    def _set_aside(self, found: StepFolder) -> None:
        name = self._run.commits.set_aside(found.place, names.ROLLED_BACK)
        warn(
            f"The job before this one saved step {found.number} after this one had resumed. This "
            f"job goes on, and has set that checkpoint aside as {name}."
        )

    def _yield_to_rivals(self, *, is_committing: bool) -> None:
        claims = leftovers.live_claims(self._run, self._entries, self._latest, but=self._step)
        if self._resumed is not None:  # A final claim is then the predecessor's.
            claims = {name: claim for name, claim in claims.items() if not claim.is_final}
        if is_committing:
            rivals = sorted(claims.keys() - self._earlier_claims)
        else:
            # An earlier claim from another machine may be a dead job's, so it never blocks this
            # save. Only a claim that appears while we write does.
            rivals = [name for name, claim in claims.items() if claim.is_from_here]
            self._earlier_claims = set(claims)
        if rivals:
            raise self._refusal(f"Another job is writing {rivals[0]}")
        if not is_committing:
            self._take_own_number_over()

    def _take_own_number_over(self) -> None:
        """Sets aside a predecessor's unfinished save if it occupies the new checkpoint's folder."""
        place = self._run.place / self._run.name_of(self._step)
        if self._resumed is None or place.name not in self._entries:
            return
        claim = read_claim(place)
        if claim and claim.is_final and self._run.commits.status(place) is Status.UNFINISHED:
            self._entries[self._run.commits.set_aside(place, names.UNFINISHED)] = True
            del self._entries[place.name]

    def _refusal(self, cause: str) -> StepError:
        return StepError(
            f"{cause} in {self._run.place}, and this job's step {self._step} does not "
            "descend from that, so it was not saved. A run has one writer. Stop one of the two, or "
            "give each its own directory. To go on from the run's latest checkpoint, call "
            "`restore_or_init`."
        )


class JournalHooks(CommitHooks):
    """A wrapper of a save's hooks, by which `schemagen check-resume` can observe and kill it."""

    def __init__(self, hooks: CommitHooks, run: Run, step: int) -> None:
        self.is_final = hooks.is_final
        self._hooks, self._run, self._step = hooks, run, step

    def before_claim(self, nbytes: int) -> bool:
        journal.note_attempt(self._run.place, self._step)
        return self._hooks.before_claim(nbytes)

    def after_claim(self, folder: StoragePath) -> None:
        self._hooks.after_claim(folder)

    def before_commit(self) -> None:
        self._hooks.before_commit()

    def after_commit(self, manifest: Manifest) -> None:
        journal.note_commit(self._run.place, self._step, manifest)
        self._hooks.after_commit(manifest)


def watched(hooks: CommitHooks, run: Run, step: int) -> CommitHooks:
    """Returns the hooks of a trainer's save, which are wrapped only under `check-resume`."""
    return JournalHooks(hooks, run, step) if journal.is_under_check_resume() else hooks
