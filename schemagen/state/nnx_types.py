"""Recognises the objects of Flax's NNX, without importing it for a state that has none.

Importing NNX is slow, and none of its objects can exist until the program has imported it. Each
test asks anew, since a factory may import NNX only when it is called.

Other modules import NNX inside a function, and only where they already hold one of its objects
or have been asked for one.
"""

import functools
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    from flax import nnx

_NNX = "flax.nnx"


@functools.cache
def _nnx() -> ModuleType:
    from flax import nnx

    return nnx


def is_variable(item: object) -> TypeGuard["nnx.Variable[Any]"]:
    return _NNX in sys.modules and isinstance(item, _nnx().Variable)


def is_variable_type(item: object) -> bool:
    return _NNX in sys.modules and isinstance(item, type) and issubclass(item, _nnx().Variable)


def is_module(item: object) -> TypeGuard["nnx.Pytree"]:
    """Whether this is an `nnx.Module`, or any other `nnx.Pytree`, such as an optimizer."""
    return _NNX in sys.modules and isinstance(item, _nnx().Pytree)


def is_nnx(item: object) -> bool:
    """Whether this is a module or a Variable."""
    return _NNX in sys.modules and isinstance(item, (_nnx().Pytree, _nnx().Variable))


def is_nnx_state(item: object) -> TypeGuard["nnx.State[Any, Any]"]:
    return _NNX in sys.modules and isinstance(item, _nnx().State)


def is_graphdef(item: object) -> bool:
    return _NNX in sys.modules and isinstance(item, _nnx().GraphDef)
