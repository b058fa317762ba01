"""Which steps of a run stay, and why. The manager deletes by it, and `show` explains by it."""

import difflib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from schemagen.core.errors import UsageError, did_you_mean


def require_positive(**numbers: Any) -> None:
    for name, number in numbers.items():
        is_integer = hasattr(number, "__index__") and not isinstance(number, bool)
        if not (is_integer and number.__index__() >= 1):
            raise UsageError(f"`{name}` must be an integer from 1 up, not {number!r}.")


class Facts(NamedTuple):
    """What retention knows of a step."""

    step: int
    metrics: Mapping[str, float]
    has_nan: bool | None  # None for a step whose writer did not look.


@dataclass(frozen=True)
class Best:
    """Chooses steps by a metric that `save` recorded: for `keep_best=`, or as a `step=`.

    A step that lacks the metric, or has NaN for it, is never best. Of equal ones the earliest is.

    Args:
        metric: its name in `metrics=`.
        n: how many steps `keep_best` keeps.
        mode: "min" if less is better, or "max".

    Raises:
        UsageError: an argument is invalid.

    >>> for step, loss in enumerate([3.0, 1.0, 2.0]):
    ...     job.save("runs/best", make_state(), step=step, metrics={"loss": loss})
    >>> job.restore("runs/best", make_state, step=Best("loss")).path.name
    '1'
    """

    metric: str
    n: int = 1
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        require_positive(n=self.n)
        object.__setattr__(self, "n", int(self.n))
        if not isinstance(self.metric, str):
            raise UsageError(f"Best takes the name of a metric, not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise UsageError(f'The mode of Best is "min" or "max", not {self.mode!r}.')

    def rank(self, steps: Iterable[Facts]) -> list[int]:
        """The steps that have the metric, best first."""
        sign = 1 if self.mode == "min" else -1
        scored = ((sign * x.metrics.get(self.metric, math.nan), x.step) for x in steps)
        return [step for _, step in sorted(pair for pair in scored if pair[0] == pair[0])]

    def choose(self, steps: Sequence[Facts], where: object) -> int:
        """The best step, or an error that says why there is none."""
        if ranked := self.rank(steps):
            return ranked[0]
        known = sorted({name for step in steps for name in step.metrics} - {self.metric})
        hint = did_you_mean(self.metric, known) or (known and f"; they have {', '.join(known)}")
        raise UsageError(f"No step of {where} has a value for {self.metric!r}{hint or '.'}")


@dataclass(frozen=True)
class Policy:
    keep: int | None = None
    keep_every: int | None = None
    keep_best: tuple[Best, ...] = ()

    def __post_init__(self) -> None:
        counts = {"keep": self.keep, "keep_every": self.keep_every}
        require_positive(**{name: x for name, x in counts.items() if x is not None})
        vars(self).update({name: x and int(x) for name, x in counts.items()})  # For JSON.
        for best in self.keep_best:
            if not isinstance(best, Best):
                raise UsageError(f'`keep_best` takes a Best("loss"), not {best!r}.')

    def misspelling(self, steps: Sequence[Facts]) -> str | None:
        """A metric that no step has may be yet to come, unless they have one much like it."""
        known = {name for step in steps for name in step.metrics}
        for metric in sorted({best.metric for best in self.keep_best} - known):
            for alike in difflib.get_close_matches(metric, known, n=1, cutoff=0.85):
                return f"`keep_best` names {metric!r}; did you mean {alike!r}?"
        return None

    @property
    def keeps_all(self) -> bool:
        return not (self.keep or self.keep_every or self.keep_best)


def retain(steps: Sequence[Facts], policy: Policy) -> dict[int, list[str]]:
    """The steps that stay, each with its reasons."""
    newest_first = sorted(steps, key=lambda facts: -facts.step)
    reasons: dict[int, list[str]] = defaultdict(list)
    for age, (step, _, _) in enumerate(newest_first):
        if age == 0:
            reasons[step].append("latest")
        elif policy.keeps_all:
            reasons[step].append("all are kept")
        elif age < (policy.keep or 1):
            reasons[step].append(f"among the latest {policy.keep}")
        if policy.keep_every and step % policy.keep_every == 0:
            reasons[step].append(f"multiple of {policy.keep_every}")
    for best in policy.keep_best:
        for place, step in enumerate(best.rank(steps)[: best.n], 1):
            reasons[step].append(f"best {best.metric}" + (f" ({place} of {best.n})" * (best.n > 1)))
    # A run that diverged keeps its way back, and whatever unchecked step may be a shorter one.
    for step, _, has_nan in newest_first if newest_first and newest_first[0].has_nan else ():
        if has_nan is False:
            reasons[step].append("last without NaN")
            break
        if has_nan is None:
            reasons[step].append("may be the last without NaN")
    return dict(reasons)
