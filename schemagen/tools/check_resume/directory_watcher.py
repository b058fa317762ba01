"""`check-resume` for a trainer without schemagen, which keeps no journal.

Each checkpoint is kept as it is committed. The second attempt starts from a copy of a middle one.
"""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from schemagen.errors import SchemagenError, count, listing
from schemagen.tools.check_resume.attempts import PLACEHOLDER, Attempt, NoVerdictError, Trainer
from schemagen.tools.check_resume.divergence import (
    Divergence,
    StepKey,
    describe,
    diverge,
    leaf_differences,
    name_of,
    runs_in,
    summarize_step,
)


class DirectoryWatcher:
    """Watches the runs in `folder`, and hard-links each committed checkpoint into `kept`."""

    def __init__(self, folder: Path, kept: Path) -> None:
        self._folder, self._kept = folder, kept
        self.steps: dict[StepKey, Path] = {}  # In the order in which they were seen.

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
        if files == sorted(step.rglob("*")):
            self.steps[key] = copy

    def put_back(self, sources: Mapping[StepKey, StepKey]) -> None:
        """Recreates each checkpoint in `sources` from the files of the one that it maps to."""
        for key, source in sources.items():
            place = self._folder / self.steps[key].relative_to(self._kept)
            shutil.copytree(self.steps[source], place)


def watch(trainer: Trainer, name: str) -> tuple[Attempt, DirectoryWatcher]:
    """Runs one attempt under a watcher, and then moves its runs to the folder `name`."""
    watcher = DirectoryWatcher(trainer.folder, trainer.folder.with_name(f"{name}-steps"))
    attempt = trainer.run_attempt(name, look=watcher.look)
    trainer.move_folder(name)
    return attempt, watcher


def judge(
    trainer: Trainer,
    first: DirectoryWatcher,
    at: int | None,
    ignored: Collection[str],
    say: Callable[[str], None],
) -> tuple[bool, str]:
    """Restarts the trainer from a middle checkpoint, and returns whether it ends alike and why."""
    middle = _choose_middle(list(first.steps), at)
    newest = {key.run: key for key in sorted(first.steps) if key.step <= middle.step}
    start = {key: key for key in newest.values()}
    after = f"after a start from {name_of(middle.run, middle.step)}"
    say(f"2/3 It has no schemagen in it. Starting it from {name_of(middle.run, middle.step)}.")
    first.put_back(start)
    second = _watch_success(trainer, "resumed")

    divergence = _first_divergence(first, second, ignored)
    if divergence is not None:
        say("3/3 The runs differ. Running it from the start again, to rule out chance.")
        by_chance = _first_divergence(first, _watch_success(trainer, "repeated"), ignored)
        if by_chance is not None:
            raise NoVerdictError(f"The trainer is not deterministic.\n{describe(by_chance)}")
        return False, f"The run differs from the uninterrupted one {after}.\n{describe(divergence)}"
    ends = [{key.run: key.step for key in sorted(attempt.steps)} for attempt in (first, second)]
    if ends[0] != ends[1]:
        return False, f"The run ends at other steps {after}: {ends[1]}, and not {ends[0]}."
    later = [
        {key for key in attempt.steps if key.step > middle.step} for attempt in (first, second)
    ]
    if later[0] != later[1]:
        missed = [name_of(key.run, key.step) for key in sorted(later[0] ^ later[1])]
        raise NoVerdictError(
            f"These steps were seen in only one run. Keep more steps:{listing(missed, 8)}"
        )
    last = max(key for key in first.steps if key.run == middle.run)
    if _have_other_leaves(first.steps[middle], first.steps[last]):
        say("3/3 Starting it from other values, to see that it reads them.")
        first.put_back(start | {middle: last})
        _, misled = watch(trainer, "misled")  # It may well fail, on a step that is not its own.
        if last in misled.steps and not _have_other_leaves(first.steps[last], misled.steps[last]):
            return False, f"The trainer did not resume {after}. It trains every step again."
    agree = f"the two runs agree in {count(len(later[0]), 'later step')}, bit for bit"
    return True, f"The trainer resumes exactly {after}: {agree}."


def _have_other_leaves(step: Path, other: Path) -> bool:
    return bool(leaf_differences(summarize_step(step), summarize_step(other)))


def _watch_success(trainer: Trainer, name: str) -> DirectoryWatcher:
    attempt, watcher = watch(trainer, name)
    attempt.require_success()
    return watcher


def _choose_middle(keys: list[StepKey], at: int | None) -> StepKey:
    last = {key.run: key.step for key in sorted(keys)}
    before_last = [key for key in sorted(keys) if key.step < last[key.run]]
    if at is None:
        candidates = [key for key in before_last if key.step > 0]
    else:
        candidates = [key for key in before_last if key.step == at]
    if not candidates:
        wanted = "a trained step" if at is None else f"step {at}"
        seen = ", ".join(str(key.step) for key in sorted(keys)[:20])
        raise NoVerdictError(
            f"The check needs {wanted} in {PLACEHOLDER}, and a later one. It saw steps {seen}."
        )
    return candidates[len(candidates) // 2]


def _first_divergence(
    first: DirectoryWatcher, second: DirectoryWatcher, ignored: Collection[str]
) -> Divergence | None:
    for key in sorted(first.steps.keys() & second.steps.keys(), key=lambda key: key.step):
        ours, theirs = summarize_step(first.steps[key]), summarize_step(second.steps[key])
        divergence = diverge(key, ours, theirs, ignored, ())
        if divergence is not None:
            return divergence
    return None
