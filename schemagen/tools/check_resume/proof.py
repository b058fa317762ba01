"""Checks that a trainer which is killed and restarted makes the same run as one that is not."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from schemagen.checkpoint.journal import EventKind, Stop
from schemagen.errors import UsageError, count, did_you_mean, listing
from schemagen.tools.check_resume.attempts import PLACEHOLDER, Attempt, NoVerdictError, Trainer
from schemagen.tools.check_resume.directory_watcher import judge, watch
from schemagen.tools.check_resume.divergence import (
    Commits,
    Divergence,
    Ends,
    StepKey,
    by_key,
    describe,
    diverge,
    ends_of,
    first_divergence,
    name_of,
    recounted_loaders,
    steps_by_run,
)

_CAUSES = """\
The usual causes:
  The data starts again. Pass its iterator in `extras` to `restore_or_init`.
  A loader's state leaves out what it has read ahead, such as a shuffle buffer.
  Random numbers come from a global generator. Keep a key or a generator in the state.
  A schedule or a counter counts from the restart. Compute it from the step.
  A value that lasts from step to step is Ephemeral, or lies outside the state."""

_CAUSES_OF_CHANCE = """\
The usual causes:
  A generator has no seed, or the order of a set depends on PYTHONHASHSEED.
  The workers of a loader deliver batches in any order.
  A GPU adds in any order. Set XLA_FLAGS=--xla_gpu_deterministic_ops=true."""

_IGNORE = "If a metric or an extra is a time or a random id, leave it out with `--ignore NAME`."
_RESUME = "Train the state that `restore_or_init` returns, and loop with `manager.until(n)`."


class Verdict(NamedTuple):
    """Whether the trainer resumes exactly, and the text that says how the check knows."""

    is_exact: bool
    text: str


def check_resume(
    trainer: Trainer, at: int | None, ignored: Collection[str], say: Callable[[str], None]
) -> Verdict:
    """Runs the trainer whole, then with a kill and a restart, and compares the two runs.

    It raises NoVerdictError if it cannot tell, and UsageError if `at` or `ignored` does not fit.
    """
    say("1/3 Running the command to its end.")
    uninterrupted, watcher = watch(trainer, "uninterrupted")
    first_folder = trainer.folder.with_name("uninterrupted")
    uninterrupted.require_success()
    if watcher.steps and not uninterrupted.commits:
        return Verdict(*judge(trainer, watcher, at, ignored, say))
    expected = by_key(uninterrupted.commits)
    for run in uninterrupted.other_runs:
        say(f"  {run} lies outside {PLACEHOLDER}, so it cannot be compared.")
    stop = _choose_stop(expected, at)
    _require_known(ignored, expected)

    say(f"2/3 Running it in an empty folder, to kill it after {name_of(stop.run, stop.step)}.")
    killed = trainer.run_attempt("killed", stop)
    killed.require_success()
    _require_deterministic(expected, by_key(killed.commits), ignored)
    kill = _kill_of(killed, stop, expected)

    say("3/3 Starting it again.")
    resumed = trainer.run_attempt("resumed")
    ends = ends_of(first_folder), ends_of(trainer.move_folder("resumed"))
    verdict = _Trial(expected, killed, resumed, kill).verdict(ignored, *ends)
    if verdict.is_exact and uninterrupted.other_runs:
        raise NoVerdictError(
            f"These runs lie outside {PLACEHOLDER}, so they could not be compared. The others "
            f"agree:{listing(uninterrupted.other_runs)}"
        )
    return verdict


def _choose_stop(expected: Commits, at: int | None) -> Stop:
    """Returns where to kill the trainer: at `at`, or in the middle of its longest run."""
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
            f"`--at {at}` must name a saved step other than the last. {_describe_saves(expected)}"
        )
    raise NoVerdictError(
        f"The check needs a trained step to kill at, and a later one. {_describe_saves(expected)} "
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
            f"a later one. {_describe_saves(found)} A run must have the same folder at each start."
        )
    kill = [key for key in found if key.run == stop.run][-1]
    if kill.step >= steps_by_run(expected)[kill.run][-1]:
        raise NoVerdictError(
            f"The second time, the command saved nothing from step {stop.step} until its last "
            "step, so nothing is left to resume. Save more often, or choose an earlier `--at`."
        )
    return kill


class _Trial:
    """Compares the killed attempt and the resumed one with the uninterrupted one's commits."""

    def __init__(self, expected: Commits, killed: Attempt, resumed: Attempt, kill: StepKey) -> None:
        self._expected = expected
        self._killed = killed
        self._resumed = resumed
        self._kill = kill
        self._before = by_key(killed.commits)
        self._found = by_key(killed.commits + resumed.commits)
        self._after_kill = f"after a kill at {name_of(kill.run, kill.step)}"

    def verdict(self, ignored: Collection[str], expected: Ends, found: Ends) -> Verdict:
        restart = self._restart()
        if restart is not None:
            return Verdict(False, f"The trainer did not resume {self._after_kill}. {restart}")
        heading = f"The run differs from the uninterrupted one {self._after_kill}."
        recounted = recounted_loaders(self._expected, self._found).difference(ignored)
        divergence = first_divergence(self._expected, self._found, ignored, recounted)
        if divergence is not None:
            self._require_evidence_of_determinism(divergence)
            return Verdict(False, f"{heading}\n{describe(divergence)}\n{_CAUSES}")
        self._resumed.require_success()
        other_end = self._other_end()
        if other_end is not None:
            self._require_same_cadence(other_end)
            advice = "Usually the loop counts from the restart, or does not save its last step."
            return Verdict(False, f"{heading}\n{other_end}\n{advice} {_RESUME}")
        other_end = self._other_rollback() or _other_latest(expected, found, ignored, recounted)
        if other_end is not None:
            return Verdict(False, f"{heading}\n{other_end}")
        return Verdict(True, self._describe_success(ignored, recounted))

    def _restart(self) -> str | None:
        """Describes how the resumed attempt shows that it has started over, if it does."""
        for run, steps in steps_by_run(self._before).items():
            attempts = _steps_begun(self._resumed, run)
            if not attempts or attempts[0] > steps[-1]:
                continue
            if StepKey(run, attempts[0], steps.count(attempts[0])) in self._expected:
                continue  # The uninterrupted run rolls back there too.
            return f"It went back, and tried to save {name_of(run, attempts[0])}.\n{_RESUME}"
        has_read = any(event.kind == EventKind.READ for event in self._resumed.events)
        if not has_read and self._resumed.failure is None:
            return f"It restored no checkpoint from {PLACEHOLDER}.\n{_RESUME}"
        return None

    def _other_end(self) -> str | None:
        """Describes how the runs end at different steps, if they do.

        Only the ends must agree, since a trainer may save by the clock.
        """
        expected, found = steps_by_run(self._expected), steps_by_run(self._found)
        for run in {**expected, **found}:
            wanted, saved = expected.get(run, []), found.get(run, [])
            wanted_end, saved_end = max(wanted, default=-1), max(saved, default=-1)
            if saved_end > wanted_end:
                extra = min(step for step in saved if step > wanted_end)
                return (
                    f"It has {name_of(run, extra)}, which is extra, and ends at step {saved_end}."
                )
            # The kill may fall between another run's commit and its entry in the journal.
            is_unrecorded = self._killed.last_on_disk.get(run) == wanted_end
            if saved_end < wanted_end and not is_unrecorded:
                missing = min(step for step in wanted if step > saved_end)
                return (
                    f"It ends early: {name_of(run, missing)} is missing, up to step {wanted_end}."
                )
        return None

    def _other_rollback(self) -> str | None:
        for key in self._expected.keys() ^ self._found.keys():
            if key.repeat:
                which = "uninterrupted" if key in self._expected else "resumed"
                step = name_of(key.run, key.step)
                return f"Only the {which} run saved {step} a second time."
        return None

    def _require_evidence_of_determinism(self, divergence: Divergence) -> None:
        if self._expected.keys().isdisjoint(self._before):
            raise NoVerdictError(
                "The runs differ, but they have no step in common before the kill, so the trainer "
                f"may not be deterministic. Save with `every=`.\n{describe(divergence)}"
            )

    def _require_same_cadence(self, other_end: str) -> None:
        run = self._kill.run
        before = steps_by_run(self._before)[run]
        if before != steps_by_run(self._expected)[run][: len(before)]:
            raise NoVerdictError(
                f"The trainer saves other steps each time, and the resumed run has another end. "
                f"{other_end} Save the last step, as `manager.until(n)` does."
            )

    def _describe_success(self, ignored: Collection[str], recounted: Collection[str]) -> str:
        common = self._expected.keys() & self._found.keys()
        unmatched = self._expected.keys() ^ self._found.keys()
        lines = [
            f"The trainer resumes exactly {self._after_kill}: the two runs agree in "
            f"{count(len(common), 'saved step')}, bit for bit."
        ]
        for name in sorted(recounted):
            lines.append(
                f"The one exception is the state of the loader {name!r}. No leaf or metric shows "
                "another batch, and some loaders count differently after a resume. If it has a "
                "shuffle buffer, also try a later `--at`."
            )
        if unmatched:
            lines.append(f"Not compared: {count(len(unmatched), 'step')} that only one run saved.")
        if ignored:
            lines.append(f"Ignored: {', '.join(sorted(ignored))}.")
        return "\n".join(lines)


def _other_latest(
    expected: Ends, found: Ends, ignored: Collection[str], recounted: Collection[str]
) -> str | None:
    """Describes how the latest checkpoints on disk differ, if they do.

    The journal cannot show that. It lacks what a rollback set aside, and what `copy` made.
    """
    for run in sorted(expected.keys() | found.keys()):
        if run not in expected or run not in found:
            return f"Only one of them has a step in {run}."
        (step, first), (other_step, second) = expected[run], found[run]
        if step != other_step:
            return f"It ends at {name_of(run, other_step)}, and not at step {step}."
        divergence = diverge(StepKey(run, step, 0), first, second, ignored, recounted)
        if divergence is not None:
            return describe(divergence)
    return None


def _steps_begun(attempt: Attempt, run: str) -> list[int]:
    return [
        event.step
        for event in attempt.events
        if event.kind == EventKind.ATTEMPT and event.run == run
    ]


def _describe_saves(commits: Commits) -> str:
    runs = steps_by_run(commits)
    if not runs:
        return "The command saved no step."
    parts = [f"{_abridge(steps)} in {run}" for run, steps in runs.items()]
    return f"The command saved {'; '.join(parts)}."


def _abridge(steps: Sequence[int]) -> str:
    words = [str(step) for step in steps]
    if len(words) == 1:
        return f"step {words[0]}"
    if len(words) > 20:
        words[10:-10] = ["..."]
    return f"steps {', '.join(words)}"
