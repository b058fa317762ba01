"""What a manager keeps between calls of `save`: the extras, and the last call that was not due.

*Extras* are what a checkpoint stores in addition to the state, such as a data iterator. The
*contents* of an extra are what may change in place: an iterator's state, or the items of a list.
"""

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
from schemagen.run.held_state import HeldState
from schemagen.state.extras import Extras, has_state, validate
from schemagen.state.iterators import get_state, set_state
from schemagen.state.metrics import Metrics
from schemagen.state.tagged import TaggedCopy

_MAX_CONTENTS_BYTES = 1 << 16  # More is too slow to copy at every step.


class HeldRequest(NamedTuple):
    """A call of `save` that was not due, kept in case it turns out to be the last."""

    step: int
    state: HeldState
    metrics: Metrics | None
    contents: dict[str, Any]  # Of the extras that change in place, and are quick to copy.


class Requests:
    """The extras that carry over between calls of `save`, and the last unsaved call.

    Attributes:
        extras: what the next checkpoint stores beside the state.
        held: the last call of `save`, or None if that step was saved to the run's directory.
    """

    def __init__(self, mutable: Sequence[Path]) -> None:
        self.extras: dict[str, Any] = {}
        self.held: HeldRequest | None = None
        self._mutable = mutable
        # The lists and dicts that a resume has handed out. A save reads them by reference, so
        # that the program may change them in place.
        self._handed_out: set[str] = set()
        self._is_small: dict[str, bool] = {}

    @property
    def iterators(self) -> dict[str, Any]:
        """The extras that a restore sets in place, including those that save their own files."""
        return {name: value for name, value in self.extras.items() if has_state(value)}

    def add_extras(self, extras: Extras | None) -> None:
        """Adds extras for later saves: an iterator by reference, and a plain value as a copy."""
        for name, value in validate(extras).items():
            if name in self._handed_out and value is self.extras[name]:
                continue
            self._handed_out.discard(name)
            self.extras[name] = value
            if _is_mutable_value(value):
                with contextlib.suppress(Exception):  # A save says why it cannot be stored.
                    self.extras[name] = copy.deepcopy(value)

    def go_on_from(self, restored: dict[str, Any], given: Extras) -> None:
        """Replaces the extras with those that a resume has restored.

        A `given` default that is a mutable container is refilled with the stored contents, so that
        the program's own reference to it stays valid.
        """
        for name, default in given.items():
            if _refill(default, restored[name]):
                restored[name] = default
        self.extras = dict(restored)
        self._handed_out = {name for name, value in restored.items() if _is_mutable_value(value)}
        self.held = None

    def hold(self, request: SaveRequest) -> HeldState:
        """Keeps a call of `save` in case it is the last, and returns its held state."""
        state = HeldState(request.state, self._mutable)
        self.held = HeldRequest(request.step, state, request.metrics, self._copy_contents())
        return state

    @contextlib.contextmanager
    def take_held(self, *, has_gone_on: bool) -> Iterator[SaveRequest | None]:
        """Yields the held call, or None unless every host can rebuild it. All hosts must call it.

        If the loop `has_gone_on` to a later step, whatever was not copied may have changed. Say
        that it drew the batch of step 8, and broke off. Inside the block, the iterator is back
        where it stood at the `save` of step 7. Afterwards it is moved forward again.
        """
        held, self.held = self.held, None
        assert held is not None
        has_all_contents = held.contents.keys() == self._changing_extras()
        is_exact = held.state.is_exact and has_all_contents
        is_usable = is_exact or not has_gone_on
        state = hosts.main.each(lambda: held.state.rebuild() if is_usable else None)
        if not hosts.main.agree(lambda: state is not None, all):
            yield None
            return

        extras = dict(self.extras)
        with contextlib.ExitStack() as stack:
            for name, contents in held.contents.items():
                if name in self._handed_out:
                    extras[name] = contents
                else:
                    _rewind(extras[name], contents, stack)
            yield SaveRequest(state, held.step, extras, held.metrics)

    def _changing_extras(self) -> set[str]:
        """Returns the names of the extras that may change in place."""
        return self._handed_out | self.iterators.keys()

    def _copy_contents(self) -> dict[str, Any]:
        """Copies the contents of each changing extra that is small enough."""
        copies = {}
        for name in self._changing_extras():
            if not self._is_small.get(name, True):
                continue
            value = self.extras[name]
            # Skip an extra that saves its own files, or that fails, which a save will report.
            with contextlib.suppress(Exception):
                contents = value if name in self._handed_out else get_state(value)
                if name not in self._is_small:
                    self._is_small[name] = len(_to_json(contents)) <= _MAX_CONTENTS_BYTES
                copies[name] = copy.deepcopy(contents)
        return copies


def _is_mutable_value(extra: Any) -> bool:
    """Returns whether an extra is a plain value that may change in place, such as a list."""
    is_immutable = isinstance(extra, int | float | str | jax.Array | None)
    return not is_immutable and not has_state(extra)


def _rewind(iterator: Any, earlier: Any, until: contextlib.ExitStack) -> None:
    """Sets an iterator back to an earlier state, until the stack is closed."""
    present = copy.deepcopy(get_state(iterator))
    if _to_json(present) != _to_json(earlier):
        until.callback(set_state, iterator, present)
        set_state(iterator, earlier)


def _refill(default: Any, stored: Any) -> bool:
    """Puts the stored contents into the default, and returns whether it could hold them."""
    if default is stored or type(default) is not type(stored):
        return False
    if isinstance(default, list | deque | bytearray):
        default.clear()
        default.extend(stored)
        return True
    if isinstance(default, dict | set):
        default.clear()
        default.update(stored)
        return True
    if not isinstance(default, np.ndarray) or not default.flags.writeable:
        return False
    if default.shape != stored.shape or default.dtype != stored.dtype:
        return False
    default[...] = stored
    return True


def _to_json(contents: Any) -> str:
    return json.dumps(TaggedCopy(contents, "An iterator's state").value)
