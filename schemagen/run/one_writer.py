"""Sees to it that a run has one writer, and tidies the run after each commit."""

from schemagen.checkpoint.manifest import Manifest
from schemagen.errors import StepError
from schemagen.history.lineage import Lineage, descends_from
from schemagen.run.pruner import Pruner
from schemagen.run.record import link_to, read_record
from schemagen.storage import leftovers, names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.listing import Found
from schemagen.storage.run import Run


class LocalKeeper:
    """Of one save to a host's own disk, where nobody else writes."""

    def __init__(self, pruner: Pruner | None) -> None:
        self._pruner = pruner

    def before_claim(self, entries: Entries, latest: Found | None) -> None:
        if self._pruner is not None:
            self._pruner.make_room()

    def before_commit(self, entries: Entries, latest: Found | None) -> None:
        pass

    def after_commit(self, step: int, manifest: Manifest, entries: Entries) -> None:
        if self._pruner is not None and not manifest.notes.drifted:
            self._pruner.tidy(step, manifest, entries)


class RunKeeper(LocalKeeper):
    """Of one save to the run's own directory.

    Two writers that both descend from the latest step may save other numbers at once. Each claims
    before it lists the run for its commit, so at least one of them sees the other, and yields.
    """

    def __init__(self, run: Run, lineage: Lineage, pruner: Pruner | None = None) -> None:
        super().__init__(pruner)
        self._run = run
        self._lineage = lineage
        self._earlier_claims: set[str] = set()

    def before_claim(self, entries: Entries, latest: Found | None) -> None:
        self._require_parent(entries, latest)
        rivals = leftovers.live_claims(self._run, entries, latest, but=self._lineage.number)
        # A job mostly restarts on another machine, so a claim from there may well be a dead one's.
        self._yield_to([name for name, claim in rivals.items() if claim.is_from_here])
        self._earlier_claims = set(rivals)
        super().before_claim(entries, latest)

    def before_commit(self, entries: Entries, latest: Found | None) -> None:
        self._require_parent(entries, latest)
        rivals = leftovers.live_claims(self._run, entries, latest, but=self._lineage.number)
        self._yield_to(sorted(rivals.keys() - self._earlier_claims))

    def after_commit(self, step: int, manifest: Manifest, entries: Entries) -> None:
        with retries.at_once():  # The step now stores what these said.
            for name in entries:
                if name.startswith((names.RECORD, names.GOING_BACK)):
                    (self._run.place / name).remove()
        super().after_commit(step, manifest, entries)

    def _require_parent(self, entries: Entries, latest: Found | None) -> None:
        link = link_to(latest)
        if link is not None and not descends_from(self._lineage, link):
            raise self._refusal(f"Another job has saved step {link.number}")
        decided = read_record(self._run, entries)
        if decided is None or len(decided.lineage.forks) <= len(self._lineage.forks):
            return
        if link is None or descends_from(decided.lineage, link):
            raise self._refusal(f"The run was rolled back to step {decided.number}")

    def _yield_to(self, rivals: list[str]) -> None:
        if rivals:
            raise self._refusal(f"Another job is writing {rivals[0]}")

    def _refusal(self, cause: str) -> StepError:
        return StepError(
            f"{cause} in {self._run.place}, and this job's step {self._lineage.number} does not "
            "descend from that, so it was not saved. A run has one writer. Stop one of the two, or "
            "give each its own directory. To go on from the run's latest step, call "
            "`restore_or_init`."
        )
