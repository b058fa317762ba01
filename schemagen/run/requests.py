"""What a manager keeps between calls of `save`: extras, metrics and the last unsaved state.

*Extras* are what a checkpoint stores in addition to the state, such as a data iterator.

A JAX array never changes, so a reference to it is enough. What does change in place is copied.
"""

import contextlib
import copy
import functools
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen import hosts
from schemagen.checkpoint.save.saver import SaveRequest
from schemagen.checkpoint.step_info import add_missing_metrics, list_steps
from schemagen.errors import UsageError
from schemagen.history.retention import Best, RetentionFacts
from schemagen.plan.paths import Path
from schemagen.run import savers
from schemagen.state import iterators, statics
from schemagen.state.containers import ContainerFinder
from schemagen.state.extras import Extras, has_state, validate
from schemagen.state.flat import Flat
from schemagen.state.generators import is_generator
from schemagen.state.leaves import is_module, is_nnx
from schemagen.state.metrics import Metrics, capture_metrics, validate_metrics
from schemagen.state.tagged import TaggedCopy
from schemagen.storage.run import Run

_MAX_COPIED_BYTES = 1 << 20  # Of NumPy arrays. More would slow every step, and raise its memory.
_SAMPLED_ELEMENTS = 1024


def mutable_attributes(flat: Flat) -> list[Path]:
    """Returns the paths of the lists and generators that flattening passes over as static."""
    leaves = set(map(id, jax.tree.leaves(flat.root)))
    generators = [
        x.path[:-1] for x in flat.slots if is_generator(x.leaf) and id(x.leaf) not in leaves
    ]
    finder = ContainerFinder(flat.root)
    found = [path for path in statics.find(flat) if isinstance(finder.at(path), list | dict | set)]
    return generators + found


class HeldState:
    """A state's leaves and static values at one instant, kept in case they must be saved later."""

    def __init__(self, state: Any, mutable: Sequence[Path]) -> None:
        self._live = state
        if (
            isinstance(state, Mapping)
            and not is_module(state)
            and jax.tree_util.all_leaves([state])
        ):
            state = dict(state)
        self.leaves, self._treedef = jax.tree.flatten(state)
        finder = ContainerFinder(state)
        self._attributes = {path: _copy(finder.at(path)) for path in mutable}
        # The NumPy arrays that were too large to copy, each with a sample of its elements.
        self._samples: list[tuple[np.ndarray[Any, Any], bytes]] = []
        if not all(map(_is_immutable, set(map(type, self.leaves)))):
            self._copy_mutable_leaves()

    @property
    def is_exact(self) -> bool:
        """Whether it has a copy of everything that the loop may change in place."""
        return not self._samples

    def state(self) -> Any:
        """Returns the state as it was, or None if an array has since been donated or changed."""
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in self.leaves):
            return None
        if any(_sample(array) != sample for array, sample in self._samples):
            return None
        state = jax.tree.unflatten(self._treedef, self.leaves)
        for path, value in self._attributes.items():
            state = statics.replace_at(state, path, value)
        return self._with_ties(state)

    def _copy_mutable_leaves(self) -> None:
        room = _MAX_COPIED_BYTES
        for number, leaf in enumerate(self.leaves):
            if isinstance(leaf, np.ndarray):
                if leaf.nbytes > room:
                    self._samples.append((leaf, _sample(leaf)))
                    continue
                room -= leaf.nbytes
            self.leaves[number] = _copy(leaf)

    def _with_ties(self, untied: Any) -> Any:
        """Ties the Variables that the live state shares, which unflattening has doubled."""
        held = Flat(untied)
        if not held.tree.graph_positions:
            return untied
        live = Flat(self._live)
        values = {slot.path: slot.value for slot in held.slots}
        if values.keys() <= {slot.path for slot in live.slots}:
            return untied  # A shared Variable would have given the copy a second path.
        # Copy the live state, which has the ties, and fill that copy with the held values.
        copied = live.nodes_with([_copy(slot.leaf) for slot in live.slots])
        flat = Flat(live.tree.rebuild(copied, in_place=False))
        tied = flat.rebuild([values.get(x.path, x.value) for x in flat.slots], in_place=True)
        present = statics.find(flat)
        changed = {path: x for path, x in statics.find(held).items() if present.get(path, x) != x}
        return statics.assign_all(tied, changed)


@functools.cache
def _is_immutable(kind: type) -> bool:
    return issubclass(kind, jax.Array | np.generic | int | float | str)


def _copy(value: Any) -> Any:
    if is_generator(value):
        return copy.deepcopy(value)
    if is_nnx(value):  # This NNX object is not a pytree.
        from flax import nnx

        return nnx.clone(value)
    return copy.copy(value) if isinstance(value, np.ndarray | list | dict | set) else value


def _sample(array: np.ndarray[Any, Any]) -> bytes:
    """Returns evenly spaced elements, to notice a change in an array too large to copy."""
    return bytes(array.flat[:: max(array.size // _SAMPLED_ELEMENTS, 1)].tobytes())


_MAX_POSITION_BYTES = 1 << 16  # A larger iterator state is too slow to copy at every step.


class HeldRequest(NamedTuple):
    """A call of `save` that was not due, kept in case it turns out to be the last."""

    step: int
    state: HeldState
    metrics: Metrics | None
    positions: dict[str, Any]  # Of the extras that change in place, and are quick to copy.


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
        self._followed: set[str] = set()
        self._is_small: dict[str, bool] = {}

    @property
    def iterators(self) -> dict[str, Any]:
        """The extras that a restore sets in place, including those that save their own files."""
        return {name: x for name, x in self.extras.items() if has_state(x)}

    def add_extras(self, extras: Extras | None) -> None:
        """Adds extras for later saves: an iterator by reference, and a plain value as a copy."""
        for name, value in validate(extras).items():
            if name in self._followed and value is self.extras[name]:
                continue
            self._followed.discard(name)
            self.extras[name] = value
            if _may_change_in_place(value):
                with contextlib.suppress(Exception):  # A save says why it cannot be stored.
                    self.extras[name] = copy.deepcopy(value)

    def go_on_from(self, restored: dict[str, Any], given: Extras) -> None:
        """Replaces the extras with those that a resume has restored.

        A `given` default that is a mutable container is refilled with the stored contents, so that
        the program's own reference to it stays valid.
        """
        for name, default in given.items():
            restored[name] = _refilled(default, restored[name])
        self.extras = dict(restored)
        self._followed = {name for name, value in restored.items() if _may_change_in_place(value)}
        self.held = None

    def hold(self, request: SaveRequest) -> HeldState:
        """Keeps a call of `save` in case it is the last, and returns its held state."""
        state = HeldState(request.state, self._mutable)
        self.held = HeldRequest(request.step, state, request.metrics, self._positions())
        return state

    @contextlib.contextmanager
    def as_it_was(self, *, has_gone_on: bool) -> Iterator[SaveRequest | None]:
        """Yields the held call, or None unless every host can rebuild it. All hosts must call it.

        If the loop `has_gone_on` to a later step, whatever was not copied may have changed. Say
        that it drew the batch of step 8, and broke off. Inside the block, the iterator is back
        where it stood at the `save` of step 7. Afterwards it is moved forward again.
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
        """Returns the names of the extras that may change in place."""
        return self._followed | self.iterators.keys()

    def _positions(self) -> dict[str, Any]:
        """Copies the present state of each changing extra that is small enough."""
        positions = {}
        for name in self._changing() if self.extras else ():
            if not self._is_small.get(name, True):
                continue
            value = self.extras[name]
            # Skip an extra that saves its own files, or that fails, which a save will report.
            with contextlib.suppress(Exception):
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


class Evaluations:
    """The metrics passed to `save`, which it checks and ranks against those of the run."""

    def __init__(self, run: Run, bests: Sequence[Best]) -> None:
        self._run = run
        self._bests = bests
        self._channel = hosts.main.fork()
        self._refusal: UsageError | None = None
        self._roll_call: hosts.RollCall | None = None
        if bests and hosts.main.service.hosts > 1:
            self._roll_call = hosts.RollCall(hosts.main.fork())
        self.passed: set[str] = set()  # The metrics of `keep_best` that the trainer has passed.
        self.forget()

    def forget(self) -> None:
        """Drops what it knows of the run's checkpoints, as after a rollback."""
        self._saved: dict[int, dict[str, float]] = {}
        self._has_listed = False

    def checked(self, metrics: Metrics | None) -> Metrics:
        """Validates and returns the metrics. Several hosts put an error off to `raise_refusal`."""
        try:
            metrics = validate_metrics(metrics)
        except UsageError as error:
            if hosts.main.service.hosts == 1:
                raise
            self._refusal = self._refusal or error
            return {}
        self.passed.update(best.metric for best in self._bests if best.metric in metrics)
        return metrics

    def raise_refusal(self) -> None:
        """Raises the error that `checked` put off. Other hosts get it at their next exchange."""
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            hosts.main.fail(refusal)

    def require_same_steps(self) -> None:
        """Raises if only some hosts have passed a metric. All hosts call it together."""
        roll_call = self._roll_call
        if roll_call is not None and hosts.main.agree(lambda: roll_call.differs, any):
            raise UsageError(
                "The hosts have passed the metrics of `keep_best` at different steps, so a new "
                "best step may be missed. Pass each on every host; only host 0's value counts."
            )

    def is_new_best(self, step: int, metrics: Metrics, evaluated: Sequence[str]) -> bool:
        """Returns whether `step` ranks among the best by one of the `evaluated` metrics.

        It must be called at every `save`, since the hosts count these calls.
        """
        if self._roll_call is not None and not self._roll_call.is_shared(sorted(evaluated)):
            return False
        if not evaluated:
            return False

        def rank() -> bool:
            if not self._has_listed:
                for info in list_steps(self._run):
                    self._saved[info.step] = info.metrics | self._saved.get(info.step, {})
                self._has_listed = True
            steps = self._saved | {step: capture_metrics(metrics)}
            facts = [RetentionFacts(number, values, None) for number, values in steps.items()]
            bests = [best for best in self._bests if best.metric in evaluated]
            return any(step in best.rank(facts)[: best.n] for best in bests)

        return self._channel.on_host_0(rank)

    def add(self, step: int, metrics: Metrics) -> bool:
        """Adds metrics to a checkpoint, on host 0. Returns whether it exists and lacked any."""
        if not metrics or hosts.main.service.host != 0:
            return False
        savers.join_all()
        added = add_missing_metrics(self._run, step, capture_metrics(metrics))
        self.record(step, added)
        return bool(added)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Remembers the metrics of a checkpoint in the run's directory."""
        ranked = {
            best.metric: metrics[best.metric] for best in self._bests if best.metric in metrics
        }
        if ranked:
            self._saved[step] = self._saved.get(step, {}) | ranked

    def close(self) -> None:
        """Stops comparing with the other hosts at which steps metrics are passed."""
        if self._roll_call is not None:
            self._roll_call.close()
