"""Keeps the training loop close to the device, so that a signal is answered in time.

JAX queues up to 32 steps, and a save has to wait for them all. So every few steps the loop
leaves a marker in the queue, and waits for the marker before. The steps between the two keep
the device busy meanwhile.
"""

import time
from collections.abc import Sequence
from typing import Any

import jax

from schemagen.arrays.placement import HOST_MEMORY

_SECONDS_BETWEEN_MARKERS = 0.25
_MAX_STEPS_BETWEEN_MARKERS = 32


@jax.jit
def _first_element(array: jax.Array) -> jax.Array:
    return array[(0,) * array.ndim + (None,)]


class Pacer:
    """Lets the loop run ahead by two steps or about half a second, whichever is longer."""

    def __init__(self) -> None:
        self._marker: jax.Array | None = None
        self._wants_marker = False
        self._was_idle = False  # Whether the device had done all its work at the last look.
        self._interval = 1  # In steps.
        self._steps_left = 1
        self._marked_at = time.monotonic()

    def wait(self) -> None:
        """Counts a step, and waits for the last marker if the next one is due."""
        self._steps_left -= 1
        if self._steps_left > 0 and time.monotonic() - self._marked_at < _SECONDS_BETWEEN_MARKERS:
            return
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.block_until_ready()
        now = time.monotonic()
        steps = self._interval - self._steps_left
        fitting = int(steps * _SECONDS_BETWEEN_MARKERS / max(now - self._marked_at, 1e-6))
        # The interval grows slowly, since the loop is also quick while the queue is still filling.
        is_measured = marker is not None or self._was_idle
        most = min(2 * self._interval, _MAX_STEPS_BETWEEN_MARKERS) if is_measured else 1
        self._interval = self._steps_left = max(1, min(fitting, most))
        self._marked_at = now
        self._wants_marker, self._was_idle = True, False

    def mark(self, leaves: Sequence[Any]) -> None:
        """Leaves a marker behind the step that computes these leaves, if one is due."""
        if not self._wants_marker:
            return
        self._wants_marker = False
        # A donated array cannot be waited for later, but a copy of one element can.
        for leaf in leaves:
            if isinstance(leaf, jax.Array) and _is_awaited(leaf):
                with jax.set_mesh(None):
                    self._marker = _first_element(leaf.addressable_data(0))
                return
        self._was_idle = True


def _is_awaited(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer) or not hasattr(array, "is_ready"):  # As a key lacks it.
        return False
    if array.is_deleted() or array.is_ready():
        return False
    has_data = array.size > 0 and bool(array.sharding.addressable_devices)
    return has_data and array.sharding.memory_kind not in HOST_MEMORY
