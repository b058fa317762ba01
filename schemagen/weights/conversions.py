"""Runs the two functions of a `Convert`. Only a schema names them, and never a file."""

import importlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from schemagen.arrays import encodings
from schemagen.arrays.regions import Array
from schemagen.errors import MismatchError, SchemaError, summarize
from schemagen.plan import dtypes
from schemagen.plan.mapping.entries import Convert
from schemagen.plan.paths import Path, spell

_ROUNDINGS = 4  # How many steps of its type a converted value may be off.
_ARITHMETIC_ROUNDINGS = 64  # The same for sums over a leaf, in steps of its largest value.


class Conversion:
    """Creating one imports both functions."""

    def __init__(self, entry: Convert, path: Path) -> None:
        self._entry = entry
        self._path = path
        self._functions = {name: _load(entry, name) for name in (entry.to_leaf, entry.to_tensor)}

    def to_leaf(self, tensor: Array, dtype: np.dtype[Any]) -> Array:
        """Also checks that an export would give `tensor` back."""
        leaf = self._call(self._entry.to_leaf, tensor)
        self._require_undone(tensor, leaf)
        try:
            converted = encodings.convert(leaf, dtype, lossy=True)
        except OverflowError as error:
            raise self._error(str(error)) from None
        if not _is_inexact(converted) and not np.array_equal(converted, leaf):
            raise self._error(f"{self._entry.to_leaf} returns values that are no {dtype}")
        return converted

    def to_tensor(self, leaf: Array) -> Array:
        if dtypes.is_floating(leaf.dtype.name) and leaf.dtype != np.float64:
            leaf = leaf.astype(np.float32, copy=False)
        tensor = self._call(self._entry.to_tensor, leaf)
        if np.any(np.isnan(tensor)) and not np.any(np.isnan(leaf)):
            raise self._error(f"{self._entry.to_tensor} returns NaN")
        return tensor

    def _call(self, name: str, array: Array) -> Array:
        try:
            result = np.asarray(self._functions[name](array.copy()))  # It may work in place.
        except Exception as error:
            raise self._error(f"{name} raised {summarize(error)}") from error
        if result.dtype.name not in dtypes.BITS:
            raise self._error(f"{name} returns no array of numbers")
        if result.shape != array.shape:
            raise self._error(
                f"{name} returns the shape {list(result.shape)} for {list(array.shape)}. "
                "Only a pattern or a Pad may change a shape"
            )
        return result

    def _require_undone(self, tensor: Array, leaf: Array) -> None:
        back = self._call(self._entry.to_tensor, leaf)
        is_wrong = ~_is_close(back, tensor, _arithmetic_noise(tensor))
        if is_wrong.any() and _is_inexact(leaf):
            # `1 + w` rounds a small `w` away. So see how far a rounding of the leaf carries.
            nudge = 1 + _ROUNDINGS * _epsilon(leaf)
            with np.errstate(all="ignore"):
                nudged = self._call(self._entry.to_tensor, (leaf * nudge).astype(leaf.dtype))
                carried = np.nan_to_num(np.abs(nudged - back), nan=0, posinf=0)
            is_wrong &= ~_is_close(back, tensor, carried + _arithmetic_noise(tensor))
        if is_wrong.any():
            before, after = tensor[is_wrong].flat[0], back[is_wrong].flat[0]
            raise self._error(
                f"{self._entry.to_tensor} does not undo {self._entry.to_leaf}, "
                f"as {before!s} comes back as {after!s}"
            )

    def _error(self, cause: str) -> MismatchError:
        problem = f"{spell(self._path)}: {cause}"
        return MismatchError(f"{self._entry} fails for {problem}.", [problem])


def _load(entry: Convert, name: str) -> Callable[[Array], object]:
    module, _, attribute = name.partition(":")
    try:
        function: Callable[[Array], object] = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise SchemaError(f"{entry} cannot import {name}: {summarize(error)}") from error
    if not callable(function):
        raise SchemaError(f"{entry} names {name}, which is no function.")
    return function


def _is_inexact(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _epsilon(array: Array) -> float:
    """The step from 1 to the next value of its type, which may be complex or unknown to NumPy."""
    return float(np.spacing(np.ones((), array.dtype).real))


def _arithmetic_noise(tensor: Array) -> float:
    if not _is_inexact(tensor):
        return 0
    largest = float(np.abs(tensor).max(initial=0, where=np.isfinite(tensor)))
    return _ARITHMETIC_ROUNDINGS * _epsilon(tensor) * largest


def _is_close(back: Array, tensor: Array, tolerance: Array | float) -> Array:
    is_same = (back == tensor) | (np.isnan(back) & np.isnan(tensor))
    if not _is_inexact(back):
        return np.asarray(is_same)
    with np.errstate(invalid="ignore"):  # An infinity minus itself would warn.
        return np.asarray(is_same | (np.abs(back - tensor) <= tolerance))
