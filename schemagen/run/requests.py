"""What a manager keeps of the calls of `save`: the extras, and the last step that was not due."""

import contextlib
import copy
import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen import hosts
from schemagen.checkpoint.save.saver import SaveRequest
from schemagen.plan.paths import Path
from schemagen.state import iterators
from schemagen.state.extras import Extras, has_state, validate
from schemagen.state.held import HeldState
from schemagen.state.metrics import Metrics
from schemagen.state.tagged import TaggedCopy

_MAX_POSITION_BYTES = 1 << 16  # A larger one would be too slow to copy at every step.


class HeldRequest(NamedTuple):
    """A call of `save` that may yet turn out to be the last."""

    step: int
    state: HeldState
    metrics: Metrics | None
    positions: dict[str, Any]  # Of the extras that change in place, and are quick to copy.


class Requests:
    """Keeps the extras from one call of `save` to the next, and holds the last unsaved step.

    Attributes:
        extras: what the next checkpoint stores beside the state.
        held: the last call of `save`, unless the run's directory has its step.
    """

    def __init__(self, mutable: Sequence[Path]) -> None:
        self.extras: dict[str, Any] = {}
        self.held: HeldRequest | None = None
        self._mutable = mutable
        self._followed: set[str] = set()  # The plain extras that the program may change in place.
        self._is_small: dict[str, bool] = {}

    @property
    def iterators(self) -> dict[str, Any]:
        """The extras that a restore sets, which includes those with files."""
        return {name: x for name, x in self.extras.items() if has_state(x)}

    def add_extras(self, extras: Extras | None) -> None:
        """Keeps an iterator itself, and a plain value as it is now."""
        for name, value in validate(extras).items():
            if name in self._followed and value is self.extras[name]:
                continue
            self._followed.discard(name)
            self.extras[name] = value
            if _may_change_in_place(value):
                with contextlib.suppress(Exception):  # A save says why it cannot be stored.
                    self.extras[name] = copy.deepcopy(value)

    def go_on_from(self, restored: dict[str, Any], given: Extras) -> None:
        """Follows the extras of a resume. A `given` list or the like gets the stored contents."""
        for name, default in given.items():
            restored[name] = _refilled(default, restored[name])
        self.extras = dict(restored)
        self._followed = {name for name, value in restored.items() if _may_change_in_place(value)}
        self.held = None

    def hold(self, request: SaveRequest) -> HeldState:
        state = HeldState(request.state, self._mutable)
        self.held = HeldRequest(request.step, state, request.metrics, self._positions())
        return state

    @contextlib.contextmanager
    def as_it_was(self, *, has_gone_on: bool) -> Iterator[SaveRequest | None]:
        """Gives the held call back, or None unless every host can. All hosts call it together.

        If the loop `has_gone_on` to a later step, whatever was not copied may have changed.
        """
        held, self.held = self.held, None
        assert held is not None
        is_exact = held.state.is_exact and held.positions.keys() == self._changing()
        is_usable = is_exact or not has_gone_on
        state = hosts.main.each(lambda: held.state.state() if is_usable else None)
        if not hosts.main.agree(lambda: state is not None, all):
            yield None
            return
        extras = dict(self.extras)
        with contextlib.ExitStack() as moved:
            for name, position in held.positions.items():
                if name in self._followed:
                    extras[name] = position
                    continue
                present = copy.deepcopy(iterators.get_state(extras[name]))
                if _text(present) != _text(position):  # The loop has drawn another batch.
                    moved.callback(iterators.set_state, extras[name], present)
                    iterators.set_state(extras[name], position)
            yield SaveRequest(state, held.step, extras, held.metrics)

    def _changing(self) -> set[str]:
        return self._followed | self.iterators.keys()

    def _positions(self) -> dict[str, Any]:
        positions = {}
        for name in self._changing() if self.extras else ():
            if not self._is_small.get(name, True):
                continue
            value = self.extras[name]
            with contextlib.suppress(Exception):  # It has files, or fails: a save will say so.
                position = value if name in self._followed else iterators.get_state(value)
                if name not in self._is_small:
                    self._is_small[name] = len(_text(position)) <= _MAX_POSITION_BYTES
                positions[name] = copy.deepcopy(position)
        return positions


def _may_change_in_place(value: Any) -> bool:
    return not (isinstance(value, int | float | str | jax.Array | None) or has_state(value))


def _refilled(default: Any, stored: Any) -> Any:
    """Returns the default with the stored contents if it can hold them, or else `stored`."""
    if default is stored or type(default) is not type(stored):
        return stored
    if isinstance(default, list | deque | bytearray):
        default.clear()
        default.extend(stored)
    elif isinstance(default, dict | set):
        default.clear()
        default.update(stored)
    elif isinstance(default, np.ndarray) and default.flags.writeable:
        if (default.shape, default.dtype) != (stored.shape, stored.dtype):
            return stored
        default[...] = stored
    else:
        return stored
    return default


def _text(position: Any) -> str:
    return json.dumps(TaggedCopy(position, "An iterator's state").value)
