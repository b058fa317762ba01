"""Settings: leaves that the program chooses and training leaves alone, such as a dropout rate."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from schemagen.arrays import placement
from schemagen.arrays.regions import Array
from schemagen.plan.paths import Path
from schemagen.state.flat import Flat, Slot
from schemagen.state.kinds.base import children
from schemagen.state.nnx_types import is_module, is_variable

_FLOAT32_ROUNDING = 2.0**-23  # `jit` turns a Python float into a float32.


def find(flat: Flat) -> list[int]:
    """The numbers of the slots that hold a setting."""
    containers = _Containers(flat.root)
    numbers = []
    for number, slot in enumerate(flat.slots):
        if _is_layer_option(slot, containers) or _is_injected_constant(slot, containers):
            numbers.append(number)
    return numbers


class _Containers:
    """Looks up what lies at a path. It opens each container once, and only if it is asked to."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._opened: dict[Path, Mapping[str, Any]] = {}

    def at(self, path: Path) -> Any:
        item = self._root
        for depth, key in enumerate(path):
            parent = path[:depth]
            if parent not in self._opened:
                self._opened[parent] = contents(item)
            item = self._opened[parent].get(key)
            if is_variable(item):
                item = item.get_raw_value()
        return item


def contents(container: Any) -> Mapping[str, Any]:
    """What a container holds, by the segment that it adds to a path."""
    if is_module(container):
        return vars(container)
    if isinstance(container, Mapping) and jax.tree_util.all_leaves([container]):
        container = dict(container)
    return {str(key): item for key, item in children(container).items()}


def _is_layer_option(slot: Slot, containers: _Containers) -> bool:
    """Whether this is a Python float or bool in a field of an Equinox layer."""
    if type(slot.leaf) not in (float, bool) or "equinox" not in sys.modules:
        return False
    owner = containers.at(slot.path[:-1])
    if not isinstance(owner, sys.modules["equinox"].Module):
        return False
    # A module with an optimizer in it is a training state, whose numbers may be running averages.
    return not any(map(is_optax_state, jax.tree.leaves(owner, is_leaf=is_optax_state)))


def is_optax_state(node: object) -> bool:
    return type(node).__module__.partition(".")[0] == "optax"


def _is_injected_constant(slot: Slot, containers: _Containers) -> bool:
    """Whether this is a hyperparameter of `optax.inject_hyperparams` that has no schedule."""
    if slot.path[-2:-1] != ("hyperparams",) or "optax" not in sys.modules:
        return False
    owner = containers.at(slot.path[:-2])
    if not isinstance(owner, sys.modules["optax"].InjectStatefulHyperparamsState):
        return False
    return slot.path[-1] not in owner.hyperparams_states


def has_value(value: object) -> bool:
    if isinstance(value, jax.Array):
        return not value.is_deleted()
    return isinstance(value, int | float | np.generic | np.ndarray)


def read(value: Any) -> Array:
    """A copy of this host's part of a setting, as a vector. An ensemble's has several entries."""
    shards = placement.local_shards(value).values()
    return np.concatenate([placement.to_host(shard).ravel() for shard in shards])


def differ(first: Array, second: Array) -> bool:
    if first.shape != second.shape:  # This host holds other parts of them, so it cannot tell.
        return False
    first, second = first.astype(np.float64), second.astype(np.float64)
    return not np.allclose(first, second, rtol=_FLOAT32_ROUNDING, atol=0, equal_nan=True)


def show(setting: Array) -> str:
    if setting.size == 1:
        return str(setting[0])
    return np.array2string(setting, threshold=8, separator=", ", max_line_width=200)
