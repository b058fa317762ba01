"""Metrics: the numbers that are committed with a step."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from schemagen.errors import UsageError

Metrics = Mapping[str, Any]


def validate(metrics: Metrics | None) -> Metrics:
    """Reads no device, so that a call which is not due stays cheap."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise UsageError('`metrics` maps names to numbers: {"loss": 1.5}.')
    for name, value in metrics.items():
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            kind = f"an array of {value.dtype} and shape {value.shape}"
            is_number = value.shape == () and _is_real(value.dtype)
        else:
            kind = f"a {type(value).__name__}"
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number:
            raise UsageError(f"The metric {name!r} is {kind}, and no real number or scalar array.")
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise UsageError(f"The metric {name!r} is too large for a float.")
    return metrics


def capture(metrics: Metrics | None) -> dict[str, float]:
    captured = {}
    for name, value in validate(metrics).items():
        number = np.asarray(value).item()
        if not isinstance(number, int):
            number = float(number)
        captured[name] = number
    return captured


def _is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer))
