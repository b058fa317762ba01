"""Checks that a trainer which is killed and restarted makes the same run as one that is not."""

from collections.abc import Callable, Collection

from schemagen.checkpoint.journal import EventKind, Stop
from schemagen.errors import UsageError, did_you_mean, listing
from schemagen.tools.check_resume.attempts import PLACEHOLDER, Attempt, NoVerdictError, Trainer
from schemagen.tools.check_resume.directory_watcher import CopyTrial, watch
from schemagen.tools.check_resume.divergence import (
    Commits,
    Divergence,
    StepKey,
    by_key,
    describe,
    first_divergence,
    name_of,
    steps_by_run,
)
from schemagen.tools.check_resume.verdict import Trial, Verdict, describe_saves

_CAUSES_OF_CHANCE = """\
The usual causes:
  A generator has no seed, or the order of a set depends on PYTHONHASHSEED.
  The workers of a loader deliver batches in any order.
  A GPU adds in any order. Set XLA_FLAGS=--xla_gpu_deterministic_ops=true."""

_IGNORE = "If a metric or an extra is a time or a random id, leave it out with `--ignore NAME`."

_RESUME = "Train the state that `restore_or_init` returns, and loop with `manager.until(n)`."


def check_resume(
    trainer: Trainer, at: int | None, ignored: Collection[str], say: Callable[[str], None]
) -> Verdict:
    """Runs the trainer whole, then with a kill and a restart, and compares the two runs.

    It raises NoVerdictError if it cannot tell, and UsageError if `at` or `ignored` does not fit.
    """
    say("1/3 Running the command to its end.")
    uninterrupted, watcher = watch(trainer, "uninterrupted")
    uninterrupted.require_success()
    # Only schemagen keeps a journal. Another writer's checkpoints are known from its folder.
    expected = by_key(uninterrupted.commits) or watcher.commits
    for run in uninterrupted.other_runs:
        say(f"  {run} lies outside {PLACEHOLDER}, so it cannot be compared.")
    stop = _choose_stop(expected, at)
    _require_known(ignored, expected)

    trial: Trial
    if uninterrupted.commits:
        trial = _KillTrial(trainer, expected, stop, ignored, say)
    else:
        trial = CopyTrial(trainer, watcher, stop, ignored, say)
    verdict = trial.verdict(trainer, ignored)
    if verdict.is_exact and uninterrupted.other_runs:
        raise NoVerdictError(
            f"These runs lie outside {PLACEHOLDER}, so they could not be compared. The others "
            f"agree:{listing(uninterrupted.other_runs)}"
        )
    return verdict


def _choose_stop(expected: Commits, at: int | None) -> Stop:
    """Returns where to kill the trainer: at `at`, or if that is None, midway in its longest run.

    The middle is never step 0 or the last step. Of the steps 0, 10, 20, 30 and 40, it is 20.
    """
    runs = steps_by_run(expected)
    longest_first = sorted(runs, key=lambda run: (-len(runs[run]), run))
    for run in longest_first:
        before_last = [step for step in runs[run] if step < runs[run][-1]]
        trained = [step for step in before_last if step > 0]
        if at is None and trained:
            return Stop(run, trained[len(trained) // 2])
        if at is not None and at in before_last:
            return Stop(run, at)
    if at is not None and any(len(steps) > 1 for steps in runs.values()):
        raise UsageError(
            f"`--at {at}` must name a checkpoint other than the last. {describe_saves(expected)}"
        )
    raise NoVerdictError(
        "The check needs a checkpoint of a trained step to kill at, and a later one. "
        f"{describe_saves(expected)} "
        f"Save more often, with Orbax or schemagen, in {PLACEHOLDER} or a folder below it."
    )


def _require_known(ignored: Collection[str], expected: Commits) -> None:
    known: set[str] = set()
    for commit in expected.values():
        if known.issuperset(ignored):
            return
        manifest = commit.manifest()
        known.update(manifest.extras, manifest.notes.metrics)
    unknown = sorted(set(ignored) - known)
    if unknown:
        hint = did_you_mean(unknown[0], known) or "."
        raise UsageError(f"`--ignore` names {unknown[0]!r}, which is no metric or extra{hint}")


class _KillTrial(Trial):
    """Kills the trainer just after a commit and starts it again, following its journal."""

    how_to_resume = _RESUME

    def __init__(
        self,
        trainer: Trainer,
        expected: Commits,
        stop: Stop,
        ignored: Collection[str],
        say: Callable[[str], None],
    ) -> None:
        say(f"2/3 Running it in an empty folder, to kill it after {name_of(stop.run, stop.step)}.")
        killed = trainer.run_attempt("killed", stop)
        killed.require_success()
        self._before = by_key(killed.commits)
        _require_deterministic(expected, self._before, ignored)
        self._kill = _kill_of(killed, stop, expected)

        say("3/3 Starting it again.")
        self.resumed = trainer.run_attempt("resumed")
        trainer.move_folder("resumed")
        self.expected = expected
        self.found = by_key(killed.commits + self.resumed.commits)
        self.unrecorded = killed.last_on_disk
        self.when = f"after a kill at {name_of(self._kill.run, self._kill.step)}"

    def seen_restart(self) -> str | None:
        for run, steps in steps_by_run(self._before).items():
            begun = _steps_begun(self.resumed, run)
            if not begun or begun[0] > steps[-1]:
                continue
            if StepKey(run, begun[0], steps.count(begun[0])) in self.expected:
                continue  # The uninterrupted run rolls back there too.
            return f"It went back, and tried to save {name_of(run, begun[0])}.\n{_RESUME}"
        has_read = any(event.kind == EventKind.READ for event in self.resumed.events)
        if not has_read and self.resumed.failure is None:
            return f"It restored no checkpoint from {PLACEHOLDER}.\n{_RESUME}"
        return None

    def require_deterministic(self, divergence: Divergence) -> None:
        if self.expected.keys().isdisjoint(self._before):
            raise NoVerdictError(
                "The runs differ, but they have no checkpoint in common before the kill, so the "
                f"trainer may not be deterministic. Save with `every=`.\n{describe(divergence)}"
            )

    def require_same_cadence(self, other_end: str) -> None:
        run = self._kill.run
        before = steps_by_run(self._before)[run]
        if before != steps_by_run(self.expected)[run][: len(before)]:
            raise NoVerdictError(
                f"The trainer saves at other steps each time, and the resumed run has another end. "
                f"{other_end} Save the last step, as `manager.until(n)` does."
            )


def _require_deterministic(expected: Commits, found: Commits, ignored: Collection[str]) -> None:
    divergence = first_divergence(expected, found, ignored)
    if divergence is None:
        return
    advice = _IGNORE
    if divergence.leaves:
        advice = _CAUSES_OF_CHANCE
    raise NoVerdictError(
        "The trainer is not deterministic: two runs differ before the kill.\n"
        f"{describe(divergence)}\n{advice}"
    )


def _kill_of(killed: Attempt, stop: Stop, expected: Commits) -> StepKey:
    """Returns the commit that the kill followed. A trainer that saves by the clock may be late."""
    found = by_key(killed.commits)
    if not killed.was_killed:
        raise NoVerdictError(
            f"The second time, the command ended without saving {name_of(stop.run, stop.step)} or "
            f"a later one. {describe_saves(found)} A run must have the same folder at each start."
        )
    kill = [key for key in found if key.run == stop.run][-1]
    if kill.step >= steps_by_run(expected)[kill.run][-1]:
        raise NoVerdictError(
            f"The second time, the command saved nothing from step {stop.step} until its last "
            "step, so nothing is left to resume. Save more often, or choose an earlier `--at`."
        )
    return kill


def _steps_begun(attempt: Attempt, run: str) -> list[int]:
    return [
        event.step
        for event in attempt.events
        if event.kind == EventKind.ATTEMPT and event.run == run
    ]
