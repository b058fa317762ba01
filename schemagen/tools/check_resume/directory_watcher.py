"""`check-resume` for a trainer without schemagen, which keeps no journal of its saves.

Each checkpoint is hard-linked into another folder as it is committed, so that it outlives the
trainer's deletions. The second attempt starts from a copy of a middle one.
"""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from schemagen.checkpoint.journal import Stop
from schemagen.checkpoint.manifest import Manifest
from schemagen.errors import SchemagenError, listing
from schemagen.tools.check_resume.attempts import Attempt, NoVerdictError, Trainer
from schemagen.tools.check_resume.divergence import (
    Commits,
    Divergence,
    StepKey,
    describe,
    first_divergence,
    leaf_differences,
    name_of,
    runs_in,
    summarize_step,
)
from schemagen.tools.check_resume.verdict import Trial


class _KeptCheckpoint:
    """A commit of another writer, whose checksums are computed when they are first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest: Manifest | None = None

    def manifest(self) -> Manifest:
        if self._manifest is None:
            self._manifest = summarize_step(self.folder)
        return self._manifest


class DirectoryWatcher:
    """Watches the runs in `folder`, and hard-links each committed checkpoint into `kept`."""

    def __init__(self, folder: Path, kept: Path) -> None:
        self._folder, self._kept = folder, kept
        self.steps: dict[StepKey, _KeptCheckpoint] = {}

    @property
    def commits(self) -> Commits:
        """The checkpoints that were seen, in the order of their steps."""
        return {key: self.steps[key] for key in sorted(self.steps, key=lambda key: key.step)}

    def look(self) -> None:
        """Keeps the checkpoints that are new. One that is deleted meanwhile is missed."""
        try:
            for name, run in runs_in(self._folder):
                for found in reversed(list(run.scan(run.entries()))):
                    key = StepKey(name, found.number, 0)
                    if found.is_committed and key not in self.steps:
                        self._keep(key, Path(found.place.url))
        except (OSError, SchemagenError):
            return

    def _keep(self, key: StepKey, step: Path) -> None:
        copy = self._kept / step.relative_to(self._folder)
        shutil.rmtree(copy, ignore_errors=True)
        files = sorted(step.rglob("*"))
        shutil.copytree(step, copy, copy_function=os.link)
        # If the files changed during the copy, it may be incomplete, and is not counted.
        if files == sorted(step.rglob("*")):
            self.steps[key] = _KeptCheckpoint(copy)

    def put_back(self, sources: Mapping[StepKey, StepKey]) -> None:
        """Recreates each checkpoint in `sources` from the files of the one that it maps to."""
        for key, source in sources.items():
            place = self._folder / self.steps[key].folder.relative_to(self._kept)
            shutil.copytree(self.steps[source].folder, place)


def watch(trainer: Trainer, name: str) -> tuple[Attempt, DirectoryWatcher]:
    """Runs one attempt under a watcher, and then moves its runs to the folder `name`."""
    watcher = DirectoryWatcher(trainer.folder, trainer.folder.with_name(f"{name}-steps"))
    attempt = trainer.run_attempt(name, look=watcher.look)
    trainer.move_folder(name)
    return attempt, watcher


class CopyTrial(Trial):
    """Starts the trainer from a copy of a middle checkpoint, as if it had been killed there.

    Without a journal, nothing can hold the trainer at a commit for a real kill.
    """

    def __init__(
        self,
        trainer: Trainer,
        first: DirectoryWatcher,
        stop: Stop,
        ignored: Collection[str],
        say: Callable[[str], None],
    ) -> None:
        self._trainer, self._first, self._ignored, self._say = trainer, first, ignored, say
        self._middle = StepKey(stop.run, stop.step, 0)
        newest = {key.run: key for key in first.commits if key.step <= stop.step}
        # Each run starts from its newest checkpoint up to that step, with its own files.
        self._start = {key: key for key in newest.values()}

        say(f"2/3 It has no schemagen in it. Starting it from {name_of(stop.run, stop.step)}.")
        first.put_back(self._start)
        self.resumed, second = watch(trainer, "resumed")
        self.resumed.require_success()
        self.expected, self.found = self._later(first), self._later(second)
        self.when = f"after a start from {name_of(stop.run, stop.step)}"

    def require_deterministic(self, divergence: Divergence) -> None:
        self._say("3/3 The runs differ. Running it from the start again, to rule out chance.")
        attempt, repeated = watch(self._trainer, "repeated")
        attempt.require_success()
        by_chance = first_divergence(self._first.commits, repeated.commits, self._ignored)
        if by_chance is not None:
            raise NoVerdictError(f"The trainer is not deterministic.\n{describe(by_chance)}")

    def hidden_restart(self) -> str | None:
        """Restarts the trainer with the last checkpoint's values swapped into the middle one.

        A deterministic trainer that ignores its checkpoints also makes two runs that agree. So
        the folder of step 20, say, gets the files of step 40. If the trainer still ends with the
        same leaves at step 40, it cannot have restored that checkpoint.
        """
        missed = [name_of(x.run, x.step) for x in sorted(self.expected.keys() ^ self.found.keys())]
        if missed:
            raise NoVerdictError(
                f"These checkpoints were seen in only one run. Keep more:{listing(missed, 8)}"
            )
        kept = self._first.steps
        last = max(key for key in kept if key.run == self._middle.run)
        if _have_same_leaves(kept[self._middle], kept[last]):
            return None
        self._say("3/3 Starting it from other values, to see that it reads them.")
        self._first.put_back(self._start | {self._middle: last})
        _, misled = watch(self._trainer, "misled")  # It may well fail on the swapped checkpoint.
        if last in misled.steps and _have_same_leaves(kept[last], misled.steps[last]):
            return "It trains every step again."
        return None

    def _later(self, watcher: DirectoryWatcher) -> Commits:
        commits = watcher.commits
        return {key: commits[key] for key in commits if key.step > self._middle.step}


def _have_same_leaves(first: _KeptCheckpoint, second: _KeptCheckpoint) -> bool:
    return not leaf_differences(first.manifest(), second.manifest())
