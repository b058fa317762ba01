"""Chooses a leaf for each tensor: shapes say which can fit, and names say which is likeliest.

It works on families: groups of arrays whose names differ only in their layer numbers. To tie is
to give one leaf two tensors, or one tensor two leaves.
"""

import enum
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.paths import quote
from schemagen.weights.draft import names
from schemagen.weights.draft.families import Family

_AXES = {2: "oi", 3: "oik", 4: "oihw", 5: "oidhw"}


class Order(enum.Enum):
    """A way to reorder a tensor's axes into a leaf's."""

    TORCH = enum.auto()  # From (out, in, *window) to Flax's (*window, in, out).
    UNCHANGED = enum.auto()
    MATRICES = enum.auto()  # Each matrix of a stack, as of experts, is transposed.
    TRANSPOSED_CONVOLUTION = enum.auto()  # From (in, out, *window).


class AxisLayout(NamedTuple):
    """A pattern that turns a tensor into a leaf, and the order of axes that it implies."""

    pattern: str | None  # None if the tensor needs no rearranging.
    order: Order


def layouts(tensor: Shape, leaf: Shape, stacked: Mapping[str, int]) -> list[AxisLayout]:
    """Returns the layouts that turn a tensor's shape into a leaf's.

    `stacked` has the length of each axis along which the leaf stacks tensors. A tensor (12, 8) and
    a leaf (2, 8, 3, 4) that stacks `{"l": 2}` give the pattern "(o o1) i -> l i o o1".
    """
    found = list(_layouts(tensor, leaf, stacked, squeeze=False))
    return found or list(_layouts(tensor, leaf, stacked, squeeze=True))


def _layouts(
    tensor: Shape, leaf: Shape, stacked: Mapping[str, int], squeeze: bool
) -> Iterator[AxisLayout]:
    """Yields the layouts that fit. With `squeeze`, it ignores axes of size 1 on either side."""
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
            yield AxisLayout(_pattern_of(len(tensor), len(leaf), names, groups, places), order)


def _axis_names(rank: int) -> Sequence[str]:
    if rank == 1:
        return "d"
    return _AXES.get(rank) or [f"d{axis}_" for axis in range(rank)]


def _places_of_stack(leaf: Shape, stacked: Mapping[str, int]) -> Iterator[dict[int, str]]:
    """Yields the leaf's axes that could be the stacked ones. A scan stacks on axis 0 or 1."""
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
    """Returns the neighbouring leaf axes that make up each tensor axis, or None if none do."""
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


def _pattern_of(
    tensor_rank: int,
    leaf_rank: int,
    names: Mapping[int, str],
    groups: Mapping[int, Sequence[int]],
    places: Mapping[int, str],
) -> str | None:
    """Returns the pattern for these groups of axes, or None if it would change nothing."""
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


_MAX_PIECES = 8  # A longer family spans layers, not the modules of one layer, so it is not split.
_TORCH_BONUS = 0.3  # If names cannot tell an MLP's two kernels apart, assume PyTorch's layout.


class Fit(NamedTuple):
    """A tensor and a leaf whose shapes fit, with the meanings of their names."""

    tensor: Family
    leaf: Family
    tensor_meaning: names.Meaning
    leaf_meaning: names.Meaning
    layouts: Sequence[AxisLayout]

    @property
    def is_kernel(self) -> bool:
        return len(self.tensor.shape) == 2 and not self.is_table

    @property
    def is_table(self) -> bool:
        """Whether the leaf is an embedding table, which PyTorch and Flax store alike."""
        if "head" in self.leaf_meaning.words or self.leaf.text.endswith("kernel"):
            return False
        return bool(self.leaf_meaning.subject & {"embed", "token", "position", "relative"})

    @property
    def names_disagree(self) -> bool:
        return names.disagree(self.tensor_meaning, self.leaf_meaning)

    @property
    def names_are_alike(self) -> bool:
        return self.tensor_meaning.words == self.leaf_meaning.words

    def score(self) -> float:
        score = names.similarity(self.tensor_meaning, self.leaf_meaning)
        if self.is_kernel and self.layouts[0].order is Order.TORCH:
            score += _TORCH_BONUS
        return score


class Guess(NamedTuple):
    """A proposed entry of the mapping, with the reasons to doubt it."""

    tensor: Family
    leaf: Family
    pattern: str | None
    doubts: Sequence[str]


class Guesses(NamedTuple):
    """The proposed entries, and the tensors and leaves that are left without one."""

    paired: list[Guess]
    spare_tensors: list[Family]
    spare_leaves: list[Family]


def guess_pairs(tensors: Sequence[Family], leaves: Sequence[Family]) -> Guesses:
    """Pairs tensors with leaves: first whole families, then the pieces of short ones left over."""
    fits = _find_fits(tensors, leaves)
    chosen = _choose(fits)

    tensor_pieces = _pieces(_unpaired(tensors, {fit.tensor for fit in chosen}))
    leaf_pieces = _pieces(_unpaired(leaves, {fit.leaf for fit in chosen}))
    piece_fits = _find_fits(tensor_pieces, leaf_pieces)
    chosen += _choose([fit for fit in piece_fits if not fit.names_disagree])

    rivals = defaultdict(list)
    for fit in [*fits, *piece_fits]:
        rivals[fit.tensor].append(fit)
        rivals[fit.leaf].append(fit)
    kernel_order = _order_of_kernels(chosen)
    paired = []
    for fit in chosen:
        guess = settle(fit, kernel_order)
        doubts = _doubts_of_names(fit, [*rivals[fit.tensor], *rivals[fit.leaf]])
        paired.append(guess._replace(doubts=[*guess.doubts, *doubts]))
    spare_tensors = _spare(tensors, {fit.tensor for fit in chosen})
    spare_leaves = _spare(leaves, {fit.leaf for fit in chosen})
    return Guesses(paired, spare_tensors, spare_leaves)


def _find_fits(tensors: Sequence[Family], leaves: Sequence[Family]) -> list[Fit]:
    """Returns every tensor and leaf that could go together, the likeliest pair first."""
    tensor_meanings = names.interpret(tensors)
    leaf_meanings = names.interpret(leaves)
    leaves_by_size = defaultdict(list)
    for leaf in leaves:
        leaves_by_size[leaf.size].append(leaf)

    fits = []
    for tensor in tensors:
        tensor_meaning = tensor_meanings[tensor]
        for leaf in leaves_by_size[tensor.size]:
            leaf_meaning = leaf_meanings[leaf]
            if names.contradict(tensor_meaning.traits, leaf_meaning.traits, len(tensor.shape)):
                continue
            found = _layouts_of(tensor, leaf)
            if found:
                fits.append(Fit(tensor, leaf, tensor_meaning, leaf_meaning, found))
    return sorted(fits, key=Fit.score, reverse=True)


def _layouts_of(tensor: Family, leaf: Family) -> list[AxisLayout]:
    # Never pair integers with floats: that would load a quantised weight without its scale.
    if dtypes.is_floating(tensor.dtype) != dtypes.is_floating(leaf.dtype):
        return []
    lengths = [len(numbers) for numbers in tensor.numbers]
    carried = len(leaf.numbers)
    if lengths[:carried] != [len(numbers) for numbers in leaf.numbers]:
        return []
    stacked = dict(zip(tensor.variables[carried:], lengths[carried:], strict=True))
    return layouts(tensor.shape, leaf.shape, stacked)


def _choose(fits: Sequence[Fit]) -> list[Fit]:
    """Gives each tensor the first leaf that fits it and is still free."""
    chosen = []
    tensors = set()
    leaves = set()
    for fit in fits:
        if fit.tensor not in tensors and fit.leaf not in leaves:
            chosen.append(fit)
            tensors.add(fit.tensor)
            leaves.add(fit.leaf)
    return chosen


def _unpaired(families: Sequence[Family], paired: set[Family]) -> list[Family]:
    return [family for family in families if family not in paired]


def _pieces(families: Sequence[Family]) -> list[Family]:
    """Splits each short family, since "mlp.0" on one side may be "fc1" on the other."""
    pieces = []
    for family in families:
        if family.numbers and len(family.numbers[-1]) <= _MAX_PIECES:
            pieces += family.pieces()
        else:
            pieces.append(family)
    return pieces


def _spare(families: Sequence[Family], paired: set[Family]) -> list[Family]:
    """Returns the families, or the pieces of them, that were not paired."""
    spare = []
    for family in _unpaired(families, paired):
        pieces = _pieces([family])
        if paired.isdisjoint(pieces):
            spare.append(family)
        else:
            spare += _unpaired(pieces, paired)
    return spare


def _order_of_kernels(chosen: Sequence[Fit]) -> Order:
    """Returns the order to assume for square kernels: that of those which fit only one way."""
    votes: Counter[Order] = Counter()
    for fit in chosen:
        if fit.is_kernel and len(fit.layouts) == 1:
            votes[fit.layouts[0].order] += 1
    if votes[Order.UNCHANGED] > votes[Order.TORCH]:
        return Order.UNCHANGED
    return Order.TORCH


def settle(fit: Fit, kernel_order: Order = Order.TORCH) -> Guess:
    """Returns a guess with the fit's likeliest layout, and the doubts that the shapes leave."""
    expected = Order.TORCH
    if fit.is_kernel:
        expected = kernel_order
    elif fit.is_table:
        expected = Order.UNCHANGED
    layout, *others = sorted(fit.layouts, key=lambda layout: layout.order is not expected)

    doubts = []
    long_axes = [size for size in fit.tensor.shape if size > 1]
    if others:
        doubts.append(f"the shapes also fit {quote(others[0].pattern or '... -> ...')}")
    elif layout.order is not Order.TORCH and len(set(long_axes)) < len(long_axes):
        doubts.append("axes of equal size may need to be swapped")
    if layout.pattern and "(" in layout.pattern:
        doubts.append("the order within ( ) is assumed")
    for in_name, in_path in zip(fit.tensor.numbers, fit.leaf.numbers, strict=False):
        if in_name != in_path:
            doubts.append("the layers have other numbers, and are paired in order")
            break
    return Guess(fit.tensor, fit.leaf, layout.pattern, doubts)


def _doubts_of_names(chosen: Fit, fits: Sequence[Fit]) -> list[str]:
    if chosen.names_disagree:
        return ["the shapes fit, but the names do not agree"]
    for rival in fits:
        if chosen.names_are_alike and not rival.names_are_alike:
            continue
        if rival.leaf != chosen.leaf:
            return [f"paired by name, as {quote(rival.leaf.text)} fits too"]
        if rival.tensor != chosen.tensor:
            return [f"paired by name, as {quote(rival.tensor.text)} fits too"]
    return []


def tie_tensor(
    tensor: Family, paired: Sequence[Guess], are_copies: Callable[[str, str], bool]
) -> Guess | None:
    """Returns a guess that ties a spare tensor to the leaf of an equal tensor, or None."""
    for guess in paired:
        other = guess.tensor
        if other._replace(text=tensor.text) != tensor:
            continue
        if all(map(are_copies, tensor.names(), other.names())):
            doubt = f"tied, as it equals {quote(other.text)} in the source"
            return guess._replace(tensor=tensor, doubts=[doubt])
    return None


def tie_leaf(leaf: Family, paired: Sequence[Guess]) -> Guess | None:
    """Returns a guess that ties a spare leaf to a vocabulary table, or None.

    Files omit a head that is tied to the embedding, although a model may have a leaf for it.
    """
    tables = []
    for guess in paired:
        if len(guess.tensor.shape) == 2 and not guess.tensor.numbers:
            tables.append(guess.tensor)
    for fit in _find_fits(tables, [leaf]):
        if fit.tensor_meaning.is_vocabulary and fit.leaf_meaning.is_vocabulary:
            guess = settle(fit)
            doubt = "tied, as it has no tensor of its own; an export needs both leaves to be equal"
            return guess._replace(doubts=[doubt, *guess.doubts])
    return None
