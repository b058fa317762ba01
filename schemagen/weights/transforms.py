"""Turns tensors into leaves and back, by rearranging axes and by calling `Convert` functions.

A `Convert` function is only ever named by a schema, never by a file of weights.
"""

import importlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import einops
import jax.numpy as jnp
import numpy as np

from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.errors import MismatchError, SchemaError, summarize
from schemagen.plan import dtypes
from schemagen.plan.mappings import Convert, axes_of
from schemagen.plan.paths import Path, format_path
from schemagen.weights.mapping.pairing import Pairing


class Block:
    """A part of a leaf that can be lined up with the matching parts of its tensors.

    It is the smallest part that holds `region` and is a range along each named axis of the
    pairing's einops pattern. If a leaf's axis is `(heads d)` with d = 4, the range 5:7 widens to
    4:8, the whole of head 1.
    """

    def __init__(self, pairing: Pairing, region: Region) -> None:
        self._pairing = pairing
        sizes = pairing.sizes
        self._ranges = {axis: range(size) for axis, size in sizes.items()}
        bounds = []
        for group, (start, stop) in zip(pairing.pattern.right, region, strict=True):
            inner = math.prod(sizes[axis] for axis in group[1:]) or 1
            outer = range(start // inner, -(-stop // inner))
            if group:
                self._ranges[group[0]] = outer
            bounds.append((outer.start * inner, outer.stop * inner))
        self.region: Region = tuple(bounds)
        self.shape = tuple(stop - start for start, stop in bounds)
        self._unstacked = [axis for axis in axes_of(pairing.pattern.left) if axis in sizes]

    @classmethod
    def of_tensor(cls, pairing: Pairing, index: tuple[int, ...]) -> "Block":
        """Returns the block that the tensor at `index` fills, in a leaf that may stack several."""
        positions = dict(zip(pairing.entry.stacked, index, strict=True))
        region = list(regions.whole(pairing.leaf.shape))
        for number, group in enumerate(pairing.pattern.right):
            if group and group[0] in positions:
                inner = math.prod(pairing.sizes[axis] for axis in group[1:])
                start = positions[group[0]] * inner
                region[number] = (start, start + inner)
        return cls(pairing, tuple(region))

    def in_leaf(self, piece: Array) -> Iterator[tuple[str, Array]]:
        """Yields each tensor's name with its share of `piece`, this block of the leaf."""
        stacked = self._pairing.entry.stacked
        view = self._split_axes(piece)
        tensor_indices = itertools.product(*(self._ranges[axis] for axis in stacked))
        view_indices = np.ndindex(view.shape[: len(stacked)])
        for tensor_index, view_index in zip(tensor_indices, view_indices, strict=True):
            yield self._pairing.tensors[tensor_index], view[(*view_index, ...)]

    def _split_axes(self, piece: Array) -> Array:
        """Returns a view of `piece` with one axis for each named axis, the stacked ones first."""
        if not self._ranges:
            return piece.reshape(())
        # The axes get aliases, since einops does not accept every name that a mapping may use.
        aliases = {axis: f"a{number}" for number, axis in enumerate(self._ranges)}

        def spell(axes: Iterable[str]) -> str:
            return " ".join(aliases[axis] for axis in axes)

        joined = " ".join(f"({spell(group)})" for group in self._pairing.pattern.right)
        split = spell([*self._pairing.entry.stacked, *self._unstacked])
        sizes = {aliases[axis]: len(span) for axis, span in self._ranges.items()}
        return einops.rearrange(piece, f"{joined} -> {split}", **sizes)

    def in_tensor(self, tensor: Array) -> Array:
        """Returns the part of a whole tensor that lies in this block."""
        pairing = self._pairing
        part: Array = tensor.reshape(pairing.view)[regions.to_index(pairing.window)]
        part = part.reshape([pairing.sizes[axis] for axis in self._unstacked])
        spans = (self._ranges[axis] for axis in self._unstacked)
        region = tuple((span.start, span.stop) for span in spans)
        return np.asarray(part[regions.to_index(region)])


def bits(array: Array) -> Array:
    """Returns a view of an array as unsigned integers of the same width.

    NumPy copies and compares those far faster than bfloat16, and a NaN then equals itself.
    """
    return array.view(f"u{array.itemsize}")


_ROUNDINGS = 4  # How many epsilons of its dtype a converted value may be off by.
_ARITHMETIC_ROUNDINGS = 64  # The same for sums over a leaf, relative to its largest value.


class Conversion:
    """The two functions of a `Convert` entry, imported and checked for one leaf."""

    def __init__(self, entry: Convert, path: Path) -> None:
        self._entry = entry
        self._path = path
        self._functions = {name: _load(entry, name) for name in (entry.to_leaf, entry.to_tensor)}

    def to_leaf(self, tensor: Array, dtype: np.dtype[Any]) -> Array:
        """Converts a tensor's values to the leaf's, and checks that an export would undo that."""
        leaf = self._call(self._entry.to_leaf, tensor)
        self._require_undone(tensor, leaf)
        try:
            converted = encodings.convert(leaf, dtype, lossy=True)
        except OverflowError as error:
            raise self._error(str(error)) from None
        if not _is_inexact(converted) and not np.array_equal(converted, leaf):
            raise self._error(f"{self._entry.to_leaf} returns values that {dtype} cannot hold")
        return converted

    def to_tensor(self, leaf: Array) -> Array:
        """Converts a leaf's values to the tensor's, with floats widened to at least 32 bits."""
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
        """Raises unless converting `leaf` back gives `tensor`, up to rounding."""
        back = self._call(self._entry.to_tensor, leaf)
        is_wrong = ~_is_close(back, tensor, _arithmetic_noise(tensor))
        if is_wrong.any() and _is_inexact(leaf):
            # `1 + w` rounds a small `w` away, so allow the error that rounding the leaf causes.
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
        problem = f"{format_path(self._path)}: {cause}"
        return MismatchError(f"{self._entry} fails for {problem}.", [problem])


def _load(entry: Convert, name: str) -> Callable[[Array], object]:
    """Imports the function that `name` gives as "module:attribute"."""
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
    """Returns the machine epsilon of the array's dtype, which may be complex or not NumPy's."""
    return float(np.spacing(np.ones((), array.dtype).real))


def _arithmetic_noise(tensor: Array) -> float:
    """Returns the error to allow a function that sums over the tensor's values."""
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
