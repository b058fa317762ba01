"""Copies a value as JSON will give it back, and notices where that is not the value itself."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from schemagen.errors import UsageError
from schemagen.fields import MAX_DEPTH, MAX_INTEGER_BITS


class JsonCopy:
    """Refuses what JSON cannot hold, such as a tuple or an array.

    Attributes:
        value: the copy, made of plain dicts, lists, strings, numbers and None.
        lost_types: a line for each part that has lost its class, as a Counter does.
    """

    def __init__(self, value: Any, where: str) -> None:
        self.lost_types: list[str] = []
        self.value = self._copy(value, where, depth=0)

    def _copy(self, value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"{where[:60]}... is nested more than {MAX_DEPTH} deep.")
        copy: Any
        if value is None or isinstance(value, str | int | float):
            copy = plain_scalar(value, where)
        elif isinstance(value, list):
            copy = []
            for index, item in enumerate(value):
                copy.append(self._copy(item, f"{where}[{index}]", depth + 1))
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            copy = {}
            for key, item in value.items():
                copy[key] = self._copy(item, f"{where}[{key!r}]", depth + 1)
        else:
            raise _refusal(value, where)
        # NumPy's float64 and str_ behave as the plain values do.
        if type(copy) is not type(value) and not isinstance(value, np.generic):
            self.lost_types.append(
                f"{where} is a {type(value).__name__}, and will come back as a plain "
                f"{type(copy).__name__}"
            )
        return copy


def plain_scalar(value: str | float | None, where: str) -> Any:
    """Without its class, as JSON gives it back."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise UsageError(f"{where} is an integer of more than {MAX_INTEGER_BITS:,} bits.")
    return json.loads(json.dumps(value))


def _refusal(value: Any, where: str) -> UsageError:
    if isinstance(value, jax.Array):
        kind = "JAX array"
    elif isinstance(value, dict):
        kind = "dict with keys that are not strings"
    else:
        kind = type(value).__name__
    mend = ""
    if hasattr(value, "tolist"):
        mend = "Pass its `.tolist()`, or put it in the state. "
    elif isinstance(value, Iterator):
        mend = "Pass the loader that it came from, or skip `restored.number` batches at a resume. "
    return UsageError(
        f"{where} is a {kind}, which would not come back from JSON as it is. {mend}An extra is "
        "made of dicts, lists, strings, numbers and None, or has `get_state` and `set_state`, "
        "or `state_dict` and `load_state_dict`."
    )
