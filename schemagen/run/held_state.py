"""Holds a state as it was at one call of `save`, while training goes on.

A JAX array never changes, so a reference to it is enough. What does change in place is copied.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from schemagen.plan.paths import Path
from schemagen.state import statics
from schemagen.state.containers import ContainerFinder
from schemagen.state.flat import Flat
from schemagen.state.generators import is_generator
from schemagen.state.leaves import is_module, is_nnx

_MAX_COPIED_BYTES = 1 << 20  # Of NumPy arrays. More would slow every step, and raise its memory.
_SAMPLED_ELEMENTS = 1024


def mutable_attributes(flat: Flat) -> list[Path]:
    """Returns the paths of the lists and generators that flattening passes over as static."""
    leaf_ids = {id(leaf) for leaf in jax.tree.leaves(flat.root)}
    paths = []
    for slot in flat.slots:
        if is_generator(slot.leaf) and id(slot.leaf) not in leaf_ids:
            paths.append(slot.path[:-1])
    finder = ContainerFinder(flat.root)
    for path in statics.find(flat):
        if isinstance(finder.at(path), list | dict | set):
            paths.append(path)
    return paths


class HeldState:
    """A state's leaves and static values at one instant, kept in case they must be saved later."""

    def __init__(self, state: Any, mutable: Sequence[Path]) -> None:
        self._live = state
        if _is_opaque_mapping(state):
            state = dict(state)
        self.leaves, self._treedef = jax.tree.flatten(state)
        finder = ContainerFinder(state)
        self._attributes = {path: _copy(finder.at(path)) for path in mutable}
        # The NumPy arrays that were too large to copy, each with a sample of its elements.
        self._samples: list[tuple[np.ndarray[Any, Any], bytes]] = []
        leaf_types = set(map(type, self.leaves))
        if not all(map(_is_immutable, leaf_types)):
            self._copy_mutable_leaves()

    @property
    def is_exact(self) -> bool:
        """Whether it has a copy of everything that the loop may change in place."""
        return not self._samples

    def rebuild(self) -> Any:
        """Returns the state as it was, or None if an array has since been donated or changed."""
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in self.leaves):
            return None
        if any(_sample(array) != sample for array, sample in self._samples):
            return None
        state = jax.tree.unflatten(self._treedef, self.leaves)
        for path, value in self._attributes.items():
            state = statics.replace_at(state, path, value)
        return _with_ties(state, self._live)

    def _copy_mutable_leaves(self) -> None:
        room = _MAX_COPIED_BYTES
        for number, leaf in enumerate(self.leaves):
            if isinstance(leaf, np.ndarray):
                if leaf.nbytes > room:
                    self._samples.append((leaf, _sample(leaf)))
                    continue
                room -= leaf.nbytes
            self.leaves[number] = _copy(leaf)


def _with_ties(untied: Any, live_state: Any) -> Any:
    """Ties the Variables that the live state shares, which unflattening has doubled."""
    held = Flat(untied)
    if not held.tree.graph_positions:
        return untied
    live = Flat(live_state)
    held_values = {slot.path: slot.value for slot in held.slots}
    live_paths = {slot.path for slot in live.slots}
    if held_values.keys() <= live_paths:
        return untied  # A shared Variable would have given the held state a second path.

    # Copy the live state, which has the ties, and fill that copy with what was held.
    nodes = live.nodes_with([_copy(slot.leaf) for slot in live.slots])
    copied = Flat(live.tree.rebuild(nodes, in_place=False))
    values = [held_values.get(slot.path, slot.value) for slot in copied.slots]
    tied = copied.rebuild(values, in_place=True)
    live_statics = statics.find(copied)
    changed = {}
    for path, value in statics.find(held).items():
        if live_statics.get(path, value) != value:
            changed[path] = value
    return statics.assign_all(tied, changed)


def _is_opaque_mapping(state: Any) -> bool:
    """Returns whether the state is a mapping that JAX would take for a single leaf."""
    return isinstance(state, Mapping) and not is_module(state) and jax.tree_util.all_leaves([state])


@functools.cache
def _is_immutable(kind: type) -> bool:
    return issubclass(kind, jax.Array | np.generic | int | float | str)


def _copy(value: Any) -> Any:
    if is_generator(value):
        return copy.deepcopy(value)
    if is_nnx(value):  # This NNX object is not a pytree.
        from flax import nnx

        return nnx.clone(value)
    if isinstance(value, np.ndarray | list | dict | set):
        return copy.copy(value)
    return value


def _sample(array: np.ndarray[Any, Any]) -> bytes:
    """Returns evenly spaced elements, to notice a change in an array too large to copy."""
    stride = max(array.size // _SAMPLED_ELEMENTS, 1)
    return bytes(array.flat[::stride].tobytes())
