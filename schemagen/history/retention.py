"""Decides which checkpoints of a run stay, and why. Every deletion asks `retain`."""

import difflib
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from schemagen.errors import UsageError, did_you_mean
from schemagen.plan.paths import Path

KEEP_UNSCORED = 10

Checksums = frozenset[tuple[Path, int | None]]


def require_positive(**numbers: Any) -> None:
    """Raises UsageError, with the keyword's name, unless each value is an integer from 1 up."""
    for name, number in numbers.items():
        is_integer = hasattr(number, "__index__") and not isinstance(number, bool)
        if not (is_integer and number.__index__() >= 1):
            raise UsageError(f"`{name}` must be an integer from 1 up, not {number!r}.")


class RetentionFacts(NamedTuple):
    """The facts about one checkpoint that decide whether it is kept."""

    step: int
    metrics: Mapping[str, float]
    has_nan: bool | None  # None if the writer did not check.
    has_new_infinity: bool = False
    needs: frozenset[int] = frozenset()  # The steps whose checkpoints hold its Frozen values.
    frozen: Checksums = frozenset()  # The checksums of its Frozen leaves.
    base: Checksums = frozenset()  # Those among them that no checkpoint is known to hold.
    is_ours: bool = True  # False for another writer's or another model's, which is never deleted.
    has_drifted: bool = False  # Whether the copies of a replicated leaf differed.
    lacks_extras: bool = False
    is_thinned: bool = False
    counted_steps: int | None = None  # The value of its Step, or None if that is not known.
    passed: frozenset[str] = frozenset()  # The metrics that the trainer itself has passed.

    @property
    def has_diverged(self) -> bool:
        """Whether the checkpoint holds NaN or a new infinite value."""
        return bool(self.has_nan) or self.has_new_infinity

    @property
    def is_sound(self) -> bool:
        """Whether the checkpoint has no known divergence, unequal replicas or missing extras."""
        return not (self.has_diverged or self.has_drifted or self.lacks_extras)


class Reason(NamedTuple):
    """One reason to keep the checkpoint at `step`."""

    step: int
    text: str


@dataclass(frozen=True)
class Best:
    """Chooses checkpoints by a metric that `save` recorded: for `keep_best=`, or as a `step=`.

    A checkpoint that lacks the metric, or has NaN for it, is never best. The earliest wins a tie.

    Args:
        metric: its name in `metrics=`.
        n: how many checkpoints `keep_best` keeps.
        mode: "min" if less is better, or "max". The default is the mode of the run's `keep_best`
            for this metric. Failing that, it is "min" for a name that ends in "loss" or "error".

    Raises:
        UsageError: an argument is invalid.

    >>> for step, loss in enumerate([3.0, 1.0, 2.0]):
    ...     job.save("runs/best", make_state(), step=step, metrics={"loss": loss})
    >>> job.restore("runs/best", make_state, step=Best("loss")).path.name
    '1'
    """

    metric: str
    n: int = 1
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        require_positive(n=self.n)
        object.__setattr__(self, "n", int(self.n))
        if not isinstance(self.metric, str):
            raise UsageError(f"Best takes the name of a metric, not {self.metric!r}.")
        if self.mode not in ("min", "max", None):
            raise UsageError(f'The mode of Best is "min" or "max", not {self.mode!r}.')

    def with_mode(self, recorded: Iterable["Best"]) -> "Best":
        """Returns this rule with its mode filled in, from `recorded` or from the metric's name.

        `recorded` has the run's `keep_best` rules, the latest first.
        """
        if self.mode is not None:
            return self
        for best in recorded:
            if best.metric == self.metric:
                return replace(self, mode=best.mode)
        if not self.metric.lower().endswith(("loss", "error")):
            raise UsageError(
                f"Is more or less {self.metric!r} better? Say so, as in "
                f'`Best({self.metric!r}, mode="max")`, or `"min"`. In a command, write '
                f"`{self.metric}:max` or `{self.metric}:min`."
            )
        return replace(self, mode="min")

    def rank(self, steps: Iterable[RetentionFacts]) -> list[int]:
        """Returns the steps of the checkpoints that have the metric, best first."""
        sign = -1 if self.mode == "max" else 1
        scored = []
        for facts in steps:
            value = facts.metrics.get(self.metric, math.nan)
            if not math.isnan(value):
                scored.append((sign * value, facts.step))
        return [step for _, step in sorted(scored)]

    def choose(self, steps: Sequence[RetentionFacts], where: object) -> int:
        """Returns the step of the best checkpoint. Raises UsageError if none has the metric."""
        ranked = self.rank(steps)
        if ranked:
            return ranked[0]
        others = sorted(_metric_names(steps) - {self.metric})
        hint = "."
        if others:
            hint = (
                did_you_mean(self.metric, others) or f"; they have {', '.join(map(repr, others))}"
            )
        raise UsageError(f"No checkpoint of {where} has a value for {self.metric!r}{hint}")


@dataclass(frozen=True)
class Policy:
    """A manager's options for which checkpoints to keep."""

    keep: int | None = None  # None keeps all, or only the latest if another rule is given.
    keep_every: int | None = None
    keep_best: tuple[Best, ...] = ()
    keep_unscored: int = KEEP_UNSCORED
    thin: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.thin, bool):
            raise UsageError(f"`thin` is True or False, not {self.thin!r}.")
        if self.keep_unscored != 0:
            require_positive(keep_unscored=self.keep_unscored)
        object.__setattr__(self, "keep_unscored", int(self.keep_unscored))
        for name in ("keep", "keep_every"):
            number = getattr(self, name)
            if number is not None:
                require_positive(**{name: number})
                object.__setattr__(self, name, int(number))  # JSON takes no NumPy integer.
        for best in self.keep_best:
            if not isinstance(best, Best):
                raise UsageError(f'`keep_best` takes a Best("loss"), not {best!r}.')

    @classmethod
    def of(cls, keep: int | None, keep_every: int | None, keep_best: Any) -> "Policy":
        """Returns the policy for a user's arguments. `keep_best` is None, a Best or a list."""
        if keep_best is None:
            return cls(keep, keep_every)
        if isinstance(keep_best, list | tuple):
            return cls(keep, keep_every, tuple(keep_best))
        return cls(keep, keep_every, (keep_best,))

    def with_modes(self, recorded: Sequence[Best]) -> "Policy":
        """Returns the policy with the mode of each `keep_best` rule filled in."""
        return replace(self, keep_best=tuple(best.with_mode(recorded) for best in self.keep_best))

    @property
    def keeps_all(self) -> bool:
        """Whether no option limits the checkpoints, so that none is deleted."""
        return not (self.keep or self.keep_every or self.keep_best)

    def misspelling(self, steps: Sequence[RetentionFacts]) -> str | None:
        """Returns a message if a `keep_best` metric looks like a typo of a recorded one.

        A metric that no checkpoint has, and that resembles none, may simply be yet to come.
        """
        known = _metric_names(steps)
        for metric in sorted({best.metric for best in self.keep_best} - known):
            alike = difflib.get_close_matches(metric, known, n=1, cutoff=0.85)
            if alike:
                return f"`keep_best` names {metric!r}; did you mean {alike[0]!r}?"
        return None

    def left_out_of(self, later: "Policy") -> "Policy | None":
        """Returns the `keep_every` and `keep_best` rules that `later` omits, or None.

        A rule that `later` repeats with another number was changed on purpose, and is not omitted.
        """
        still_ranked = {(best.metric, best.mode) for best in later.keep_best}
        bests = [best for best in self.keep_best if (best.metric, best.mode) not in still_ranked]
        keep_every = None if later.keep_every else self.keep_every
        if not bests and keep_every is None:
            return None
        return Policy(keep_every=keep_every, keep_best=tuple(bests))


class FormerPolicy(NamedTuple):
    """The rules that a later manager left out, which still keep checkpoints up to `last_step`."""

    policy: Policy
    last_step: int


def retain(
    steps: Sequence[RetentionFacts], policy: Policy, former: Sequence[FormerPolicy] = ()
) -> dict[int, list[str]]:
    """Returns the steps of the checkpoints to keep, each with its reasons."""
    newest_first = sorted(steps, key=lambda facts: -facts.step)
    ours = [facts for facts in newest_first if facts.is_ours]
    reasons = [
        *_recent(ours, policy),
        *_milestones_and_bests(ours, policy),
        *_kept_formerly(ours, former),
        *_unscored(ours, policy),
        *_last_sound(ours),
        *_most_trained(ours),
        *_of_other_bases(ours),
    ]
    kept: dict[int, list[str]] = defaultdict(list)
    for reason in reasons:
        kept[reason.step].append(reason.text)
    for facts in newest_first:
        if not facts.is_ours:
            kept[facts.step].append("not schemagen's to delete")
    _keep_what_is_needed(newest_first, kept)
    return dict(kept)


def thinnable(
    steps: Sequence[RetentionFacts], policy: Policy, former: Sequence[FormerPolicy] = ()
) -> set[int]:
    """Returns the steps of the checkpoints that stay only as milestones or as best ones."""
    ours = [facts for facts in steps if facts.is_ours]
    for_weights = {*_milestones_and_bests(ours, policy), *_kept_formerly(ours, former)}
    kept = retain(steps, policy, former)
    return {step for step in kept if all(Reason(step, text) in for_weights for text in kept[step])}


def _metric_names(steps: Iterable[RetentionFacts]) -> set[str]:
    names: set[str] = set()
    for facts in steps:
        names.update(facts.metrics)
    return names


def _recent(newest_first: Sequence[RetentionFacts], policy: Policy) -> Iterator[Reason]:
    for age, facts in enumerate(newest_first):
        if age == 0:
            yield Reason(facts.step, "latest")
        elif policy.keeps_all:
            yield Reason(facts.step, "all are kept")
        elif age < (policy.keep or 1):
            yield Reason(facts.step, f"among the latest {policy.keep}")


def _milestones_and_bests(steps: Sequence[RetentionFacts], policy: Policy) -> Iterator[Reason]:
    for facts in steps:
        if policy.keep_every and facts.step % policy.keep_every == 0:
            yield Reason(facts.step, f"multiple of {policy.keep_every}")
    for best in policy.keep_best:
        for place, step in enumerate(best.rank(steps)[: best.n], 1):
            ranking = f" ({place} of {best.n})" if best.n > 1 else ""
            yield Reason(step, f"best {best.metric}{ranking}")


def _kept_formerly(
    steps: Sequence[RetentionFacts], former: Sequence[FormerPolicy]
) -> Iterator[Reason]:
    for policy, last_step in former:
        of_its_time = [facts for facts in steps if facts.step <= last_step]
        for reason in _milestones_and_bests(of_its_time, policy):
            yield Reason(reason.step, f"{reason.text} under earlier options")


def _unscored(newest_first: Sequence[RetentionFacts], policy: Policy) -> Iterator[Reason]:
    """Keeps the checkpoints that an evaluator in another process has yet to reach."""
    for best in policy.keep_best:
        if any(best.metric in facts.passed for facts in newest_first):
            continue
        for facts in newest_first[: policy.keep_unscored]:
            if best.metric in facts.metrics:
                break
            yield Reason(facts.step, f"has no {best.metric} yet")


def _last_sound(newest_first: Sequence[RetentionFacts]) -> Iterator[Reason]:
    """Keeps the last sound checkpoint to roll back to, if the latest one is unsound.

    A checkpoint that was never checked for NaN is kept too, but does not end the search.
    """
    if not newest_first or newest_first[0].is_sound:
        return
    text = "last with all its extras"
    if newest_first[0].has_diverged:
        text = "last without NaN or a new infinity"
    elif newest_first[0].has_drifted:
        text = "last whose copies were equal"
    for facts in newest_first:
        if facts.is_thinned:
            continue
        if facts.is_sound and facts.has_nan is None:
            yield Reason(facts.step, "may be the last without NaN")
        elif facts.is_sound:
            yield Reason(facts.step, text)
            return


def _most_trained(newest_first: Sequence[RetentionFacts]) -> Iterator[Reason]:
    """Keeps the checkpoint with the highest Step, in case the state was rebuilt by mistake.

    If checkpoint 900 has the Step 900, and checkpoint 1000 has the Step 100, then 900 stays.
    """
    counted = [facts for facts in newest_first if facts.counted_steps is not None]
    highest = max(counted, key=lambda facts: facts.counted_steps or 0, default=None)
    if highest is not None and highest is not counted[0]:
        yield Reason(highest.step, "has the highest Step")


def _of_other_bases(newest_first: Sequence[RetentionFacts]) -> Iterator[Reason]:
    """Keeps the checkpoints of any other fine-tune that shares the folder.

    Such a checkpoint takes a Frozen leaf from a base, and the latest checkpoint has another
    checksum at that leaf's path.
    """
    if not newest_first:
        return
    latest = newest_first[0]
    paths = {path for path, _ in latest.frozen}
    for facts in newest_first:
        if facts.base is latest.base:  # A shortcut, since equal sets are mostly one object.
            continue
        if any(path in paths for path, _ in facts.base - latest.frozen):
            yield Reason(facts.step, "has another base")


def _keep_what_is_needed(
    newest_first: Sequence[RetentionFacts], kept: dict[int, list[str]]
) -> None:
    """Adds to `kept` the checkpoints that hold Frozen values for the kept ones.

    A checkpoint needs only earlier ones, so one pass also finds those that are needed indirectly.
    """
    needed_by: dict[int, int] = {}
    bases: dict[Checksums, int] = {}  # Each base, with the newest kept step that uses it.
    for facts in newest_first:
        if facts.step in needed_by:
            kept[facts.step].append(f"holds Frozen values of step {needed_by[facts.step]}")
        elif facts.step not in kept:
            # `base=` may name an earlier checkpoint of this very run, so keep any that could be it.
            users = [step for base, step in bases.items() if _could_be_base(facts, base)]
            if not users:
                continue
            kept[facts.step].append(f"may hold Frozen values of step {users[0]}")
        for step in facts.needs:
            needed_by.setdefault(step, facts.step)
        if facts.base:
            bases.setdefault(facts.base, facts.step)


def _could_be_base(facts: RetentionFacts, base: Checksums) -> bool:
    """Returns whether a checkpoint could be the source of the values with these checksums.

    One that lists them all as Frozen has taken them from elsewhere too. Only checksums are
    compared, since a migration may have moved the leaves.
    """
    frozen = {checksum for _, checksum in facts.frozen}
    return any(checksum not in frozen for _, checksum in base)


_MAX_STEP = 10**18


def as_step(step: Any) -> int:
    """Returns a user's step as an `int`. Raises UsageError unless it is an integer from 0 up."""
    try:
        number = operator.index(step)
    except TypeError:
        number = -1  # Refused below.
    if isinstance(step, bool) or not 0 <= number < _MAX_STEP:
        raise UsageError(f"A step is an integer from 0 up, not {step!r}.")
    return number


def as_choice(step: Any) -> int | Best | None:
    """Checks a `step=` argument, which may also be a `Best`, or None for the latest checkpoint."""
    if step is None or isinstance(step, Best):
        return step
    return as_step(step)
