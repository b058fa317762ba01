"""Classifies the objects in a state: arrays, NNX objects, structure, or none of these.

Importing NNX is slow, so it is not imported for a state that has none of its objects. None can
exist until the program has imported NNX, so each check first looks in `sys.modules`. It does so on
every call, since a factory may import NNX only when it runs.

Other modules import NNX inside a function, and only where they already hold one of its objects
or have been asked for one.
"""

import collections
import dataclasses
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import numpy as np

from schemagen.state.generators import is_generator

if TYPE_CHECKING:
    from flax import nnx


_NNX = "flax.nnx"


@functools.cache
def _nnx() -> ModuleType:
    from flax import nnx

    return nnx


def is_variable(item: object) -> TypeGuard["nnx.Variable[Any]"]:
    """Returns whether `item` is an `nnx.Variable`."""
    return _NNX in sys.modules and isinstance(item, _nnx().Variable)


def is_variable_type(item: object) -> bool:
    """Returns whether `item` is the class `nnx.Variable` or a subclass of it."""
    return _NNX in sys.modules and isinstance(item, type) and issubclass(item, _nnx().Variable)


def is_module(item: object) -> TypeGuard["nnx.Pytree"]:
    """Returns whether `item` is an `nnx.Module`, or another `nnx.Pytree` such as an optimizer."""
    return _NNX in sys.modules and isinstance(item, _nnx().Pytree)


def is_nnx(item: object) -> bool:
    """Returns whether `item` is an NNX module or Variable."""
    return _NNX in sys.modules and isinstance(item, (_nnx().Pytree, _nnx().Variable))


def is_nnx_state(item: object) -> TypeGuard["nnx.State[Any, Any]"]:
    """Returns whether `item` is an `nnx.State`."""
    return _NNX in sys.modules and isinstance(item, _nnx().State)


def is_graphdef(item: object) -> bool:
    """Returns whether `item` is an `nnx.GraphDef`."""
    return _NNX in sys.modules and isinstance(item, _nnx().GraphDef)


ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
NUMBERS = (bool, int, float, complex)

_STRUCTURE = (
    types.NoneType,
    str,
    type,
    types.ModuleType,
    functools.partial,
    np.dtype,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
    jax.sharding.PartitionSpec,
    jax.Device,
)
_LIBRARIES = ("equinox", "flax", "jax", "optax")
_MAX_SEARCHED = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """A wrapper for a leaf that no array can hold. A restore leaves the target's own in place."""

    leaf: object


def is_numeric(leaf: object) -> bool:
    """Returns whether a leaf is an array or a Python number that can be stored as an array.

    A masked array or an IntEnum is not, since it would come back as another type.
    """
    plain_array = isinstance(leaf, ARRAYS) and not isinstance(leaf, np.ma.MaskedArray)
    return plain_array or type(leaf) in NUMBERS


def is_function(leaf: object) -> bool:
    """Returns whether a leaf is a function, a method, a partial or a wrapper of a function."""
    wraps = callable(leaf) and hasattr(leaf, "__wrapped__")
    return wraps or inspect.isroutine(leaf) or isinstance(leaf, functools.partial)


def is_structure(leaf: object) -> bool:
    """Returns whether a leaf is part of the program, as a function or a string is, not state.

    A callable object counts too, unless it seems to hold state. An instance of a plain class with
    `__call__` is structure if it has only `self.name = "relu"`, but not with `self.count = 0`.
    """
    if _is_plainly_structure(leaf):
        return True
    is_transform = hasattr(leaf, "init") and hasattr(leaf, "update")  # Such as optax.MultiSteps.
    if not (callable(leaf) or is_transform):
        return False
    if holds_state(leaf):
        return False
    if dataclasses.is_dataclass(leaf) and getattr(leaf, "__hash__", None) is not None:
        return True
    if type(leaf).__module__.partition(".")[0] in _LIBRARIES:
        return True
    # A user's callable that holds a number or a list may be state, such as a scheduler that counts.
    return not any(isinstance(item, (*NUMBERS, list, dict, set)) for item in _contents(leaf))


def _is_plainly_structure(leaf: object) -> bool:
    return isinstance(leaf, _STRUCTURE) or is_graphdef(leaf) or is_function(leaf)


def holds_state(value: object) -> bool:
    """Returns whether an object is or contains an array, a deque, a Variable or a generator.

    It searches attributes, so it also sees into objects that are not pytrees.
    """
    pending = collections.deque([value])
    seen: set[int] = set()
    while pending and len(seen) < _MAX_SEARCHED:
        item = pending.popleft()
        if id(item) in seen or isinstance(item, NUMBERS) or _is_plainly_structure(item):
            continue
        seen.add(id(item))
        if isinstance(item, jax.Array | np.ndarray | collections.deque):
            return True
        if is_variable(item) or is_generator(item):
            return True
        pending.extend(_contents(item))
    return False


def _contents(item: object) -> Iterable[object]:
    if isinstance(item, Mapping):
        return itertools.islice(item.values(), _MAX_SEARCHED)
    if isinstance(item, list | tuple | set):
        return itertools.islice(item, _MAX_SEARCHED)
    attributes = list(getattr(item, "__dict__", {}).values())
    for name in getattr(item, "__slots__", ()):
        attributes.append(getattr(item, name, None))
    return attributes
