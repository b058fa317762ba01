"""What a leaf is: state, structure, or something that cannot be saved."""

import collections
import dataclasses
import functools
import inspect
import itertools
import types
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from schemagen.runtime.state.generators import is_generator

ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
NUMBERS = (bool, int, float, complex)

_STRUCTURE = (
    *(types.NoneType, str, type, types.ModuleType, functools.partial, np.dtype, nnx.GraphDef),
    *(jax.sharding.Mesh, jax.sharding.Sharding, jax.sharding.PartitionSpec, jax.Device),
)
_MAX_SEARCHED = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """Stands for a leaf that no array can hold. A restore leaves the target's own in place."""

    leaf: object


def is_numeric(leaf: object) -> bool:
    """A subclass such as a masked array or an IntEnum would not come back as it is."""
    plain_array = isinstance(leaf, ARRAYS) and not isinstance(leaf, np.ma.MaskedArray)
    return plain_array or type(leaf) in NUMBERS


def is_function(leaf: object) -> bool:
    wraps = callable(leaf) and hasattr(leaf, "__wrapped__")
    return wraps or inspect.isroutine(leaf) or isinstance(leaf, functools.partial)


def is_structure(leaf: object) -> bool:
    if isinstance(leaf, _STRUCTURE) or is_function(leaf):
        return True
    transforms = hasattr(leaf, "init") and hasattr(leaf, "update")  # Such as optax.MultiSteps.
    if not (callable(leaf) or transforms) or holds_state(leaf):
        return False
    # A scheduler of the user's own may count or decay in a plain number.
    is_fixed = dataclasses.is_dataclass(leaf) and getattr(leaf, "__hash__", None) is not None
    is_library = type(leaf).__module__.partition(".")[0] in ("equinox", "flax", "jax", "optax")
    attributes = getattr(leaf, "__dict__", {}).values()
    return is_fixed or is_library or not any(isinstance(x, NUMBERS) for x in attributes)


def holds_state(value: object) -> bool:
    """Whether an object that is no pytree is a buffer, or has an array or a generator in it."""
    pending, seen = collections.deque([value]), set[int]()
    while pending and len(seen) < _MAX_SEARCHED:
        item = pending.popleft()
        if id(item) in seen or isinstance(item, NUMBERS + _STRUCTURE) or is_function(item):
            continue
        seen.add(id(item))
        if isinstance(item, jax.Array | np.ndarray | nnx.Variable | collections.deque):
            return True
        if is_generator(item):
            return True
        if isinstance(item, Mapping | list | tuple | set):
            inner = item.values() if isinstance(item, Mapping) else item
            pending += itertools.islice(inner, _MAX_SEARCHED)
        else:
            pending += getattr(item, "__dict__", {}).values()
            pending += (getattr(item, name, None) for name in getattr(item, "__slots__", ()))
    return False
