"""What one `Tensor` makes of the leaves that it matches: tensors' names, shapes and windows."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.core.dtypes import Shape
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import MAX_VALUES, Tensor
from schemagen.core.mappings.patterns import MisfitError, Pattern
from schemagen.core.paths import is_index, spell


class Pairing(NamedTuple):
    """A leaf is `tensor.reshape(view)[window]` of each of `tensors`, rearranged by `pattern`."""

    entry: Tensor
    leaf: Leaf
    pattern: Pattern
    sizes: Mapping[str, int]  # Of the axes on the pattern's right.
    tensors: Mapping[tuple[int, ...], str]  # By their index along each stacked axis.
    shape: Shape  # Of each tensor.
    view: Shape
    window: tuple[tuple[int, int], ...]

    def leaf_shape_for(self, shape: Shape) -> Shape:
        """Of the leaf that tensors of another shape would make, as far as their shape tells."""
        sizes = dict(self.sizes)
        for group, size in zip(self.pattern.left, shape, strict=False):
            free = [axis for axis in group if axis not in self.entry.sizes]
            if len(free) == 1 and not self.entry.split:  # Else it cannot tell which one changed.
                sizes[free[0]] = size // math.prod(self.entry.sizes.get(x, 1) for x in group)
        return tuple(math.prod(sizes[axis] for axis in group) for group in self.pattern.right)


class Part(NamedTuple):
    leaf: Leaf
    values: Mapping[str, str]  # Of the variables in its path.


def pair(entry: Tensor, parts: Sequence[Part]) -> list[Pairing]:
    """`parts` are the leaves that one tensor is split into; without a split, there is one."""
    pattern = entry.pattern.for_rank(len(parts[0].leaf.shape))
    given = {x: len(entry.values[x]) for x in entry.stacked if x in entry.values} | entry.sizes
    if len({len(part.leaf.shape) for part in parts}) > 1:
        raise MisfitError("the parts of a split need the same number of axes")
    solved = [pattern.solve(part.leaf.shape, given) for part in parts]
    order = _split_order(entry, parts)

    shape, view = list[int](), list[int]()
    windows: list[list[tuple[int, int]]] = [[] for _ in parts]
    for group in pattern.left:
        first = len(view)
        for variable, axes in _segments(group, entry.split):
            # The parts lie end to end along a split axis. Any other axis is one for all.
            keys = [part.values[variable] if variable else "" for part in parts]
            lengths: dict[str, int] = {}
            for key, sizes in zip(keys, solved, strict=True):
                length = math.prod(sizes[axis] for axis in axes)
                if lengths.setdefault(key, length) != length:
                    raise MisfitError(f"the parts of the split differ in ({' '.join(axes)})")
            sequence = order[variable] if variable else [""]
            stops = dict(
                zip(sequence, itertools.accumulate(map(lengths.__getitem__, sequence)), strict=True)
            )
            for window, key in zip(windows, keys, strict=True):
                window.append((stops[key] - lengths[key], stops[key]))
            view.append(sum(lengths.values()))
        shape.append(math.prod(view[first:]))

    if len({tuple(sizes[x] for x in entry.stacked) for sizes in solved}) > 1:
        raise MisfitError(f"the parts of the split differ in ({' '.join(entry.stacked)})")
    tensors = _names(entry, parts[0].values, solved[0])
    return [
        Pairing(entry, part.leaf, pattern, sizes, tensors, tuple(shape), tuple(view), tuple(window))
        for part, sizes, window in zip(parts, solved, windows, strict=True)
    ]


def _segments(group: Sequence[str], split: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Cuts a group before each split axis."""
    variable, axes = "", list[str]()
    for axis in group:
        if axis in split:
            yield variable, axes
            variable, axes = axis, []
        else:
            axes.append(axis)
    yield variable, axes


def _split_order(entry: Tensor, parts: Sequence[Part]) -> dict[str, list[str]]:
    order = {}
    for variable in entry.split:
        seen = {part.values[variable] for part in parts}
        if variable in entry.values:
            order[variable] = list(entry.values[variable].values())
        elif all(map(is_index, seen)):
            count = entry.sizes.get(variable, len(seen))
            if count > MAX_VALUES:
                raise MisfitError(f"it would split a tensor into more than {MAX_VALUES:,} parts")
            order[variable] = [str(number) for number in range(count)]
        else:
            raise MisfitError(f"list the parts in their order, as in {variable}={sorted(seen)}")
    present = {tuple(part.values[x] for x in order) for part in parts}
    for values in itertools.product(*order.values()):
        if values not in present:
            path = entry.path.fill({**parts[0].values, **dict(zip(order, values, strict=True))})
            raise MisfitError(f"the split also needs a leaf {path}")
        present.remove(values)
    for part in parts:
        if tuple(part.values[x] for x in order) in present:
            raise MisfitError(f"the split has no part for {spell(part.leaf.path)}")
    return order


def _names(
    entry: Tensor, placed: Mapping[str, str], sizes: Mapping[str, int]
) -> dict[tuple[int, ...], str]:
    values = dict(placed)
    for variable in placed.keys() & entry.values.keys():
        values[variable] = next(
            k for k, v in entry.values[variable].items() if v == placed[variable]
        )
    if math.prod(sizes[x] for x in entry.stacked) > MAX_VALUES:
        raise MisfitError(f"it would stack more than {MAX_VALUES:,} tensors")
    labels = [list(entry.values.get(x) or map(str, range(sizes[x]))) for x in entry.stacked]
    return {
        index: entry.name.fill(
            values | {x: names[i] for x, names, i in zip(entry.stacked, labels, index, strict=True)}
        )
        for index in itertools.product(*(range(len(names)) for names in labels))
    }
