"""What a manager remembers of `save`: the extras, and the last step if it was not due."""

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from schemagen import hosts
from schemagen.checkpoint.save.saver import Offer
from schemagen.state import iterators
from schemagen.state.extras import Extras, has_state, validate
from schemagen.state.marks import Mark, Marker
from schemagen.state.metrics import Metrics
from schemagen.state.tagged import TaggedCopy

_MAX_POSITION_BYTES = 1 << 16  # A larger one would be too slow to copy at every step.


class _Unsaved(NamedTuple):
    step: int
    mark: Mark
    metrics: Metrics | None
    positions: dict[str, Any]  # Of the iterators.


class Offers:
    def __init__(self) -> None:
        self.extras: dict[str, Any] = {}
        self._marker = Marker()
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

    def remember(self, offer: Offer) -> None:
        self._unsaved = None
        mark, positions = self._marker.mark(offer.state), self._positions()
        if mark is not None and positions is not None:
            self._unsaved = _Unsaved(offer.step, mark, offer.metrics, positions)

    def forget(self) -> None:
        self._unsaved = None

    @contextlib.contextmanager
    def as_it_was(self, step: int) -> Iterator[Offer | None]:
        """That step as it was offered, or None unless every host is sure. All call it together."""
        unsaved, self._unsaved = self._unsaved, None
        state = unsaved.mark.state() if unsaved and unsaved.step == step else None
        self._marker.forget()
        if not hosts.main.agree(lambda: state is not None, all):
            yield None
            return
        assert unsaved is not None
        with contextlib.ExitStack() as moved:
            for name, position in unsaved.positions.items():
                iterator = self.extras[name]
                present = copy.deepcopy(iterators.get_state(iterator))
                if _text(present) != _text(position):  # The loop has drawn another batch.
                    moved.callback(iterators.set_state, iterator, present)
                    iterators.set_state(iterator, position)
            yield Offer(state, step, self.extras, unsaved.metrics)

    def _positions(self) -> dict[str, Any] | None:
        positions = {}
        try:
            for name, iterator in self.iterators.items():
                if name not in self._is_small:
                    size = len(_text(iterators.get_state(iterator)))
                    self._is_small[name] = size <= _MAX_POSITION_BYTES
                if not self._is_small[name]:
                    return None
                positions[name] = copy.deepcopy(iterators.get_state(iterator))
        except Exception:  # A step that is not due is no reason to end the job.
            return None
        return positions


def _text(position: Any) -> str:
    return json.dumps(TaggedCopy(position, "An iterator's state").value)
