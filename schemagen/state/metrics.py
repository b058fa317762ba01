"""The numbers that describe a checkpoint: its metrics, and the count of steps in its state."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from schemagen.arrays.placement import local_shards, to_host
from schemagen.errors import StateError, UsageError
from schemagen.fields import MAX_DEPTH
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import format_path
from schemagen.state.flat import Value

Metrics = Mapping[str, Any]

_METRICS_USAGE = '`metrics` maps names to numbers: {"loss": 1.5}.'


class _FlatMetrics(dict[str, Any]):
    """Metrics by their flat names. `nested` has the names that were joined from nested dicts."""

    nested: tuple[str, ...] = ()


def nested_names(metrics: Metrics | None) -> tuple[str, ...]:
    """Returns the flat names of the metrics that were passed in nested dicts."""
    return _flatten(metrics or {}).nested


def _flatten(metrics: Metrics) -> _FlatMetrics:
    """Joins the keys of nested metrics with slashes: `{"eval": {"loss": 1}}` has `eval/loss`."""
    if isinstance(metrics, _FlatMetrics):
        return metrics
    if not isinstance(metrics, Mapping):
        raise UsageError(_METRICS_USAGE)
    flat = _FlatMetrics()
    pending: list[tuple[tuple[str, ...], Any]] = [((), metrics)]
    while pending:
        keys, value = pending.pop()
        if isinstance(value, Mapping):
            if len(keys) > MAX_DEPTH or not all(isinstance(key, str) for key in value):
                raise UsageError(_METRICS_USAGE)
            pending += [((*keys, key), value[key]) for key in reversed(list(value))]
            continue
        name = "/".join(keys)
        if name in flat:
            raise UsageError(f"Two metrics are named {name!r}, once nested dicts are flattened.")
        flat[name] = value
        if len(keys) > 1 and name.split("/") == list(keys):
            flat.nested += (name,)
    return flat


def validate_metrics(metrics: Metrics | None) -> Metrics:
    """Checks that `metrics` maps names to real scalars, and returns them flattened.

    It reads nothing from a device, so that a call stays cheap when no save is due.
    """
    if metrics is None:
        return {}
    metrics = _flatten(metrics)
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


def capture_metrics(metrics: Metrics | None) -> dict[str, float]:
    """Validates the metrics and copies them to the host as Python numbers."""
    captured = {}
    for name, value in validate_metrics(metrics).items():
        number = np.asarray(value).item()
        if not isinstance(number, int):
            number = float(number)
        captured[name] = number
    return captured


def _is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer))


def counted_steps(leaf: Leaf, value: Value) -> int:
    """Returns the step that a `Step` leaf holds.

    The members of an ensemble have a count each, and these must agree.
    """
    distinct = set()
    for shard in local_shards(value).values():
        distinct.update(to_host(shard).ravel().tolist())
    counts = sorted(distinct)
    if len(counts) > 1:
        raise StateError(
            f"The Step {format_path(leaf.path)} holds different counts, such as {counts[0]} and "
            f"{counts[-1]}, so it names no one step. Make it Aux, and pass `step=`."
        )
    return int(counts[0])
