"""Holds a state as it is now, at the cost of one flatten, so that it can still be saved later.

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
from schemagen.state.containers import Finder
from schemagen.state.flat import Flat
from schemagen.state.generators import is_generator
from schemagen.state.nnx_types import is_module, is_nnx

_MAX_COPIED_BYTES = 1 << 20  # Of NumPy arrays. More would slow every step, and raise its memory.
_SAMPLED_ELEMENTS = 1024


def mutable_attributes(flat: Flat) -> list[Path]:
    """Returns the paths of the lists and generators that flattening passes over as static."""
    leaves = set(map(id, jax.tree.leaves(flat.root)))
    generators = [
        x.path[:-1] for x in flat.slots if is_generator(x.leaf) and id(x.leaf) not in leaves
    ]
    finder = Finder(flat.root)
    found = [path for path in statics.find(flat) if isinstance(finder.at(path), list | dict | set)]
    return generators + found


class HeldState:
    """A state's leaves and static values at one instant."""

    def __init__(self, state: Any, mutable: Sequence[Path]) -> None:
        self._live = state
        if (
            isinstance(state, Mapping)
            and not is_module(state)
            and jax.tree_util.all_leaves([state])
        ):
            state = dict(state)
        self.leaves, self._treedef = jax.tree.flatten(state)
        finder = Finder(state)
        self._attributes = {path: _copy(finder.at(path)) for path in mutable}
        self._samples: list[tuple[np.ndarray[Any, Any], bytes]] = []
        if not all(map(_is_immutable, set(map(type, self.leaves)))):
            self._copy_mutable_leaves()

    @property
    def is_exact(self) -> bool:
        """Whether it has its own copy of all that the loop may change in place."""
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
        if not held.kind.objects:
            return untied
        live = Flat(self._live)
        values = {slot.path: slot.value for slot in held.slots}
        if values.keys() <= {slot.path for slot in live.slots}:
            return untied
        copied = live.nodes_with([_copy(slot.leaf) for slot in live.slots])
        flat = Flat(live.kind.rebuild(copied, in_place=False))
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
    if is_nnx(value):  # It is no pytree.
        from flax import nnx

        return nnx.clone(value)
    return copy.copy(value) if isinstance(value, np.ndarray | list | dict | set) else value


def _sample(array: np.ndarray[Any, Any]) -> bytes:
    return bytes(array.flat[:: max(array.size // _SAMPLED_ELEMENTS, 1)].tobytes())
