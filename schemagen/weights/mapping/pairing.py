"""Works out the tensors that one `Tensor` entry gives its leaves: names, shapes and windows.

An entry may *stack* several tensors into one leaf, or *split* one tensor into several leaves, its
*parts*. A *group* is the named axes that make up one axis in a pattern, such as `(heads d)`.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import MAX_VALUES, Convert, MisfitError, Pattern, Tensor
from schemagen.plan.paths import format_path, is_index


class Pairing(NamedTuple):
    """The link between one leaf and the tensors that one entry makes it from.

    The leaf is `tensor.reshape(view)[window]` of each of `tensors`, rearranged by `pattern`.
    If "(p o) i -> i o" splits a (12, 8) tensor into three equal leaves, `view` is (1, 12, 8), and
    the second leaf's `window` is ((0, 1), (4, 8), (0, 8)).
    """

    entry: Tensor
    leaf: Leaf  # Without its padding.
    pattern: Pattern
    sizes: Mapping[str, int]  # Of the axes on the pattern's right.
    tensors: Mapping[tuple[int, ...], str]  # By their index along each stacked axis; () if none.
    shape: Shape  # Of each tensor.
    view: Shape  # Each tensor, reshaped so that this leaf's part of it is rectangular.
    window: tuple[tuple[int, int], ...]  # That part's start and stop along each axis of `view`.
    convert: Convert | None = None  # The entry that changes the rearranged values, if any.

    def leaf_shape_for(self, shape: Shape) -> Shape:
        """Returns the shape that the leaf would have if its tensors had `shape`.

        An axis keeps its size where `shape` does not determine it.
        """
        given = self.entry.sizes
        sizes = dict(self.sizes)
        for group, size in zip(self.pattern.left, shape, strict=False):
            free = [axis for axis in group if axis not in given]
            if len(free) == 1 and not self.entry.split:  # Else the changed axis is ambiguous.
                known = math.prod(given.get(axis, 1) for axis in group)
                sizes[free[0]] = size // known
        return tuple(_size_of(group, sizes) for group in self.pattern.right)


class Part(NamedTuple):
    """A leaf that an entry matches, with the values of the entry's variables."""

    leaf: Leaf
    values: Mapping[str, str]  # By variable, as they appear in the leaf's path.


class _Run(NamedTuple):
    """Neighbouring axes of a group, which become one axis of the tensor's view."""

    # The split axis that comes just before them; None at the start of a group.
    variable: str | None
    axes: list[str]


class _ViewAxis(NamedTuple):
    """One axis of a tensor's view, and the span that each part of a split takes along it."""

    size: int
    spans: list[tuple[int, int]]  # Where each part starts and stops.


def pair(entry: Tensor, parts: Sequence[Part]) -> list[Pairing]:
    """Returns a pairing for each of `parts`, or raises MisfitError.

    `parts` are the leaves that one tensor is split into. Without a split, there is just one.
    """
    pattern = entry.pattern.for_rank(len(parts[0].leaf.shape))
    if len({len(part.leaf.shape) for part in parts}) > 1:
        raise MisfitError("the parts of a split need the same number of axes")
    given = dict(entry.sizes)
    for variable in entry.stacked:
        if variable in entry.values:
            given[variable] = len(entry.values[variable])
    part_sizes = [pattern.solve(part.leaf.shape, given) for part in parts]
    order = {variable: _order_along(variable, entry, parts) for variable in entry.split}
    _require_whole_split(entry, parts, order)

    shape = []
    view_axes = []
    for group in pattern.left:
        size = 1
        for run in _runs(group, entry.split):
            axis = _lay_out(run, parts, part_sizes, order)
            view_axes.append(axis)
            size *= axis.size
        shape.append(size)
    view = tuple(axis.size for axis in view_axes)

    for sizes in part_sizes[1:]:
        if any(sizes[variable] != part_sizes[0][variable] for variable in entry.stacked):
            raise _parts_differ(entry.stacked)
    tensors = _tensor_names(entry, parts[0].values, part_sizes[0])

    pairings = []
    for number, part in enumerate(parts):
        sizes = part_sizes[number]
        window = tuple(axis.spans[number] for axis in view_axes)
        pairings.append(
            Pairing(entry, part.leaf, pattern, sizes, tensors, tuple(shape), view, window)
        )
    return pairings


def _size_of(axes: Sequence[str], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _parts_differ(axes: Sequence[str]) -> MisfitError:
    return MisfitError(f"the parts of the split differ in ({' '.join(axes)})")


def _runs(group: Sequence[str], split: Sequence[str]) -> list[_Run]:
    """Cuts a group before each split axis."""
    runs = [_Run(None, [])]
    for axis in group:
        if axis in split:
            runs.append(_Run(axis, []))
        else:
            runs[-1].axes.append(axis)
    return runs


def _lay_out(
    run: _Run,
    parts: Sequence[Part],
    part_sizes: Sequence[Mapping[str, int]],
    order: Mapping[str, Sequence[str]],
) -> _ViewAxis:
    """Returns the view axis of a run, with the span of each part.

    The parts lie end to end along a split axis, and each takes the whole of any other axis.
    """
    lengths = [_size_of(run.axes, sizes) for sizes in part_sizes]
    if run.variable is None:
        if len(set(lengths)) > 1:
            raise _parts_differ(run.axes)
        return _ViewAxis(lengths[0], [(0, lengths[0])] * len(parts))

    values = [part.values[run.variable] for part in parts]
    length_of: dict[str, int] = {}
    for value, length in zip(values, lengths, strict=True):
        if length_of.setdefault(value, length) != length:
            raise _parts_differ(run.axes)
    span_of = {}
    end = 0
    for value in order[run.variable]:
        span_of[value] = (end, end + length_of[value])
        end += length_of[value]
    return _ViewAxis(end, [span_of[value] for value in values])


def _order_along(variable: str, entry: Tensor, parts: Sequence[Part]) -> list[str]:
    """Returns the values of a split variable, in the order of their parts in the tensor."""
    if variable in entry.values:
        return list(entry.values[variable].values())
    seen = {part.values[variable] for part in parts}
    if not all(map(is_index, seen)):
        raise MisfitError(f"list the parts in their order, as in {variable}={sorted(seen)}")
    count = entry.sizes.get(variable, len(seen))
    if count > MAX_VALUES:
        raise MisfitError(f"it would split a tensor into more than {MAX_VALUES:,} parts")
    return [str(number) for number in range(count)]


def _require_whole_split(
    entry: Tensor, parts: Sequence[Part], order: Mapping[str, Sequence[str]]
) -> None:
    """Raises unless each part of the tensor has a leaf, and each leaf a part."""
    unplaced = {}
    for part in parts:
        place = tuple(part.values[variable] for variable in order)
        unplaced[place] = part.leaf
    for place in itertools.product(*order.values()):
        if place not in unplaced:
            values = dict(parts[0].values)
            values.update(zip(order, place, strict=True))
            raise MisfitError(f"the split also needs a leaf {entry.path.fill(values)}")
        del unplaced[place]
    left_over = list(unplaced.values())
    if left_over:
        raise MisfitError(f"the split has no part for {format_path(left_over[0].path)}")


def _tensor_names(
    entry: Tensor, path_values: Mapping[str, str], sizes: Mapping[str, int]
) -> dict[tuple[int, ...], str]:
    """Returns the names of a leaf's tensors, by their index along each stacked axis."""
    if _size_of(entry.stacked, sizes) > MAX_VALUES:
        raise MisfitError(f"it would stack more than {MAX_VALUES:,} tensors")
    values = {}
    for variable, in_path in path_values.items():
        values[variable] = _value_in_name(entry, variable, in_path)
    labels = {}
    for variable in entry.stacked:
        if variable in entry.values:
            labels[variable] = list(entry.values[variable])
        else:
            labels[variable] = [str(number) for number in range(sizes[variable])]

    names = {}
    ranges = [range(len(labels[variable])) for variable in entry.stacked]
    for index in itertools.product(*ranges):
        for variable, number in zip(entry.stacked, index, strict=True):
            values[variable] = labels[variable][number]
        names[index] = entry.name.fill(values)
    return names


def _value_in_name(entry: Tensor, variable: str, in_path: str) -> str:
    """Translates a variable's value in a leaf's path to its value in the tensor's name."""
    for in_name, translated in entry.values.get(variable, {}).items():
        if translated == in_path:
            return in_name
    return in_path
