"""What a manager remembers of `save`: the extras, and the last step if it was not due."""

import contextlib
import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from schemagen import hosts
from schemagen.checkpoint.save.saver import Offer
from schemagen.plan.paths import Path
from schemagen.state import iterators
from schemagen.state.extras import Extras, has_state, validate
from schemagen.state.held import HeldState
from schemagen.state.metrics import Metrics
from schemagen.state.tagged import TaggedCopy

_MAX_POSITION_BYTES = 1 << 16  # A larger one would be too slow to copy at every step.


class _Unsaved(NamedTuple):
    step: int
    state: HeldState
    metrics: Metrics | None
    positions: dict[str, Any]  # Of the iterators that can tell theirs quickly.


class Offers:
    def __init__(self, mutable: Sequence[Path]) -> None:
        self.extras: dict[str, Any] = {}
        self._mutable = mutable
        self._unsaved: _Unsaved | None = None
        self._is_small: dict[str, bool] = {}  # Of each iterator's position.

    def take(self, extras: Extras | None) -> None:
        """Keeps an iterator itself, and a plain value as it is now."""
        for name, value in validate(extras).items():
            self.extras[name] = value
            if not (isinstance(value, int | float | jax.Array) or has_state(value)):
                with contextlib.suppress(Exception):  # A save says why it cannot be stored.
                    self.extras[name] = copy.deepcopy(value)

    def go_on_from(self, extras: Extras) -> None:
        self.extras = dict(extras)
        self._unsaved = None

    @property
    def iterators(self) -> dict[str, Any]:
        """With the extras that have a folder. Those cannot tell a position."""
        return {name: x for name, x in self.extras.items() if has_state(x)}

    @property
    def step(self) -> int | None:
        return self._unsaved.step if self._unsaved else None

    def remember(self, offer: Offer) -> None:
        state = HeldState(offer.state, self._mutable)
        self._unsaved = _Unsaved(offer.step, state, offer.metrics, self._positions())

    def forget(self) -> None:
        self._unsaved = None

    @contextlib.contextmanager
    def as_it_was(self, *, has_gone_on: bool) -> Iterator[Offer | None]:
        """The held step as it was offered, or None unless every host has it. All call it together.

        If the loop `has_gone_on` to a later step, whatever was not copied may have changed.
        """
        unsaved, self._unsaved = self._unsaved, None
        assert unsaved is not None
        is_exact = unsaved.state.is_exact and unsaved.positions.keys() == self.iterators.keys()
        state = hosts.main.each(
            lambda: unsaved.state.state() if is_exact or not has_gone_on else None
        )
        if not hosts.main.agree(lambda: state is not None, all):
            yield None
            return
        with contextlib.ExitStack() as moved:
            for name, position in unsaved.positions.items():
                iterator = self.extras[name]
                present = copy.deepcopy(iterators.get_state(iterator))
                if _text(present) != _text(position):  # The loop has drawn another batch.
                    moved.callback(iterators.set_state, iterator, present)
                    iterators.set_state(iterator, position)
            yield Offer(state, unsaved.step, self.extras, unsaved.metrics)

    def _positions(self) -> dict[str, Any]:
        positions = {}
        for name, iterator in self.iterators.items():
            if not iterators.is_iterator(iterator) or not self._is_small.get(name, True):
                continue
            with contextlib.suppress(Exception):  # A step that is not due must not end the job.
                position = copy.deepcopy(iterators.get_state(iterator))
                if name not in self._is_small:
                    self._is_small[name] = len(_text(position)) <= _MAX_POSITION_BYTES
                positions[name] = position
        return positions


def _text(position: Any) -> str:
    return json.dumps(TaggedCopy(position, "An iterator's state").value)
