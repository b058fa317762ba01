"""The ways in which a tensor's axes can become a leaf's."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.plan.dtypes import Shape

_AXES = {2: "oi", 3: "oik", 4: "oihw", 5: "oidhw"}


class Order(enum.Enum):
    TORCH = enum.auto()  # From (out, in, *window) to Flax's (*window, in, out).
    UNCHANGED = enum.auto()
    MATRICES = enum.auto()  # Each matrix of a stack, as of experts, is transposed.
    TRANSPOSED_CONVOLUTION = enum.auto()  # From (in, out, *window).


class Layout(NamedTuple):
    pattern: str | None  # None changes nothing.
    order: Order


def layouts(tensor: Shape, leaf: Shape, stacked: Mapping[str, int]) -> list[Layout]:
    """Those that fit. `stacked` has the length of each axis along which the leaf holds tensors."""
    found = list(_layouts(tensor, leaf, stacked, squeeze=False))
    return found or list(_layouts(tensor, leaf, stacked, squeeze=True))


def _layouts(
    tensor: Shape, leaf: Shape, stacked: Mapping[str, int], squeeze: bool
) -> Iterator[Layout]:
    """With `squeeze`, the axes of size 1 on either side take no part."""
    tensor_axes = [axis for axis, size in enumerate(tensor) if size != 1 or not squeeze]
    names = dict(zip(tensor_axes, _axis_names(len(tensor_axes)), strict=True))
    for places in _places_of_stack(leaf, stacked):
        leaf_axes = [axis for axis, size in enumerate(leaf) if size != 1 or not squeeze]
        leaf_axes = [axis for axis in leaf_axes if axis not in places]
        seen = set()
        for order, axes in _orders(tensor_axes).items():
            groups = _group_axes(tensor, axes, leaf, leaf_axes)
            # Two orders that differ only in axes of size 1 give the same array.
            effect = tuple(axis for axis in axes if tensor[axis] != 1)
            if groups is None or effect in seen:
                continue
            seen.add(effect)
            yield Layout(_spell(len(tensor), len(leaf), names, groups, places), order)


def _axis_names(rank: int) -> Sequence[str]:
    if rank == 1:
        return "d"
    return _AXES.get(rank) or [f"d{axis}_" for axis in range(rank)]


def _places_of_stack(leaf: Shape, stacked: Mapping[str, int]) -> Iterator[dict[int, str]]:
    """A scan puts its axis first or second."""
    leading = range(min(len(leaf), len(stacked) + 1))
    for axes in itertools.permutations(leading, len(stacked)):
        if [leaf[axis] for axis in axes] == list(stacked.values()):
            yield dict(zip(axes, stacked, strict=True))


def _orders(axes: Sequence[int]) -> dict[Order, Sequence[int]]:
    if len(axes) < 2:
        return {Order.UNCHANGED: axes}
    first, second, *window = axes
    return {
        Order.TORCH: [*window, second, first],
        Order.UNCHANGED: axes,
        Order.MATRICES: [*axes[:-2], axes[-1], axes[-2]],
        Order.TRANSPOSED_CONVOLUTION: [*window, first, second],
    }


def _group_axes(
    tensor: Shape, tensor_axes: Sequence[int], leaf: Shape, leaf_axes: Sequence[int]
) -> dict[int, list[int]] | None:
    """For each axis of the tensor, the neighbouring axes of the leaf that make it up."""
    remaining = list(leaf_axes)
    groups = {}
    for axis in tensor_axes:
        if not remaining:
            return None
        group = [remaining.pop(0)]
        size = leaf[group[0]]
        while remaining and 1 < size < tensor[axis]:
            group.append(remaining.pop(0))
            size *= leaf[group[-1]]
        if size != tensor[axis]:
            return None
        groups[axis] = group
    if remaining:
        return None
    return groups


def _spell(
    tensor_rank: int,
    leaf_rank: int,
    names: Mapping[int, str],
    groups: Mapping[int, Sequence[int]],
    places: Mapping[int, str],
) -> str | None:
    left = ["1"] * tensor_rank
    right = [places.get(axis, "1") for axis in range(leaf_rank)]
    for axis, group in groups.items():
        parts = [names[axis]] + [f"{names[axis]}{number}" for number in range(1, len(group))]
        for leaf_axis, part in zip(group, parts, strict=True):
            right[leaf_axis] = part
        left[axis] = " ".join(parts)
        if len(parts) > 1:
            left[axis] = f"({left[axis]})"
    if left == right:
        return None
    return f"{' '.join(left)} -> {' '.join(right)}"
