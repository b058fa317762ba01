"""Compares a resumed run with the uninterrupted one, however it came to be interrupted."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from schemagen.errors import count
from schemagen.tools.check_resume.attempts import Attempt, Trainer
from schemagen.tools.check_resume.divergence import (
    Commits,
    Divergence,
    Ends,
    StepKey,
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
  A value that lasts from step to step is Ephemeral, or lies outside the state.
  A metric or an extra holds a time. Leave it out of the comparison with `--ignore NAME`."""


class Verdict(NamedTuple):
    """Whether the trainer resumes exactly, and the text that says how the check knows."""

    is_exact: bool
    text: str


class Trial(ABC):
    """A trainer that was interrupted and started again, and the evidence of what it did then.

    A subclass interrupts the trainer in its own way, and overrides the checks that depend on it.
    """

    expected: Commits  # What the uninterrupted run saved.
    found: Commits  # What the interrupted run saved, over the same steps.
    resumed: Attempt
    when: str  # For messages, such as "after a kill at step 3".
    how_to_resume = ""  # Advice for a trainer that ends at another step.
    unrecorded: Mapping[str, int] = {}  # By run, a step that is on disk but may not be in `found`.

    def verdict(self, trainer: Trainer, ignored: Collection[str]) -> Verdict:
        """Returns whether the runs agree, or raises NoVerdictError if that cannot be told."""
        restart = self.seen_restart()
        if restart is not None:
            return Verdict(False, f"The trainer did not resume {self.when}. {restart}")
        heading = f"The run differs from the uninterrupted one {self.when}."
        recounted = recounted_loaders(self.expected, self.found).difference(ignored)
        divergence = first_divergence(self.expected, self.found, ignored, recounted)
        if divergence is not None:
            self.require_deterministic(divergence)
            return Verdict(False, f"{heading}\n{describe(divergence)}\n{_CAUSES}")
        self.resumed.require_success()
        other_end = self._other_end()
        if other_end is not None:
            self.require_same_cadence(other_end)
            advice = "Usually the loop counts from the restart, or does not save its last step."
            return Verdict(False, f"{heading}\n{other_end}\n{advice} {self.how_to_resume}".strip())
        ends = ends_of(trainer.folder_of("uninterrupted")), ends_of(trainer.folder_of("resumed"))
        other_end = self._other_rollback() or _other_latest(*ends, ignored, recounted)
        if other_end is not None:
            return Verdict(False, f"{heading}\n{other_end}")
        restart = self.hidden_restart()
        if restart is not None:
            return Verdict(False, f"The trainer did not resume {self.when}. {restart}")
        return Verdict(True, self._describe_success(ignored, recounted))

    @abstractmethod
    def require_deterministic(self, divergence: Divergence) -> None:
        """Raises NoVerdictError if chance, and not the resume, may explain `divergence`."""

    def seen_restart(self) -> str | None:
        """Describes how the resumed attempt was seen to start over, if it was."""
        return None

    def hidden_restart(self) -> str | None:
        """Describes how a run that agrees has nonetheless trained every step again, if it has."""
        return None

    def require_same_cadence(self, other_end: str) -> None:
        """Raises NoVerdictError if the runs end differently because they save by the clock."""
        return

    def _other_end(self) -> str | None:
        """Describes how the runs end at different steps, if they do.

        Only the ends must agree, since a trainer may save by the clock.
        """
        expected, found = steps_by_run(self.expected), steps_by_run(self.found)
        for run in {**expected, **found}:
            wanted, saved = expected.get(run, []), found.get(run, [])
            wanted_end, saved_end = max(wanted, default=-1), max(saved, default=-1)
            if saved_end > wanted_end:
                extra = min(step for step in saved if step > wanted_end)
                return (
                    f"It has {name_of(run, extra)}, which is extra, and ends at step {saved_end}."
                )
            # A trainer may write two runs. If the kill falls after the second one's last commit
            # but before its entry in the journal, that step is on disk, and is not missing.
            is_unrecorded = self.unrecorded.get(run) == wanted_end
            if saved_end < wanted_end and not is_unrecorded:
                missing = min(step for step in wanted if step > saved_end)
                return (
                    f"It ends early: {name_of(run, missing)} is missing, up to step {wanted_end}."
                )
        return None

    def _other_rollback(self) -> str | None:
        # A step is saved a second time only after a rollback.
        for key in self.expected.keys() ^ self.found.keys():
            if key.repeat:
                which = "uninterrupted" if key in self.expected else "resumed"
                step = name_of(key.run, key.step)
                return f"Only the {which} run saved {step} a second time."
        return None

    def _describe_success(self, ignored: Collection[str], recounted: Collection[str]) -> str:
        common = self.expected.keys() & self.found.keys()
        unmatched = self.expected.keys() ^ self.found.keys()
        lines = [
            f"The trainer resumes exactly {self.when}: the two runs agree in "
            f"{count(len(common), 'checkpoint')}, bit for bit."
        ]
        for name in sorted(recounted):
            lines.append(
                f"The one exception is the state of the loader {name!r}. No leaf or metric shows "
                "another batch, and some loaders count differently after a resume. If it has a "
                "shuffle buffer, also try a later `--at`."
            )
        if unmatched:
            lines.append(
                f"Not compared: {count(len(unmatched), 'checkpoint')} that only one run saved."
            )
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
            return f"Only one of them has a checkpoint in {run}."
        (step, first), (other_step, second) = expected[run], found[run]
        if step != other_step:
            return f"It ends at {name_of(run, other_step)}, and not at step {step}."
        divergence = diverge(StepKey(run, step, 0), first, second, ignored, recounted)
        if divergence is not None:
            return describe(divergence)
    return None


def describe_saves(commits: Commits) -> str:
    """Returns a sentence that lists the steps which each run has saved."""
    runs = steps_by_run(commits)
    if not runs:
        return "The command saved no checkpoint."
    parts = [f"{_abridge(steps)} in {run}" for run, steps in runs.items()]
    return f"The command saved {'; '.join(parts)}."


def _abridge(steps: Sequence[int]) -> str:
    words = [str(step) for step in steps]
    if len(words) == 1:
        return f"step {words[0]}"
    if len(words) > 20:
        words[10:-10] = ["..."]
    return f"steps {', '.join(words)}"
