"""The step numbers that a caller passes."""

import operator
from typing import Any

from schemagen.errors import UsageError
from schemagen.history.retention import Best

_MAX_STEP = 10**18


def as_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if isinstance(step, bool) or not 0 <= number < _MAX_STEP:
        raise UsageError(f"A step is an integer from 0 up, not {step!r}.")
    return number


def as_choice(step: Any) -> int | Best | None:
    """For a `step=` that may also ask for the best step or, with None, for the latest."""
    if step is None or isinstance(step, Best):
        return step
    return as_step(step)
