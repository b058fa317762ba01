"""Patterns in einops' notation, solved from a leaf's shape alone, so that lint needs no file."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schemagen.errors import SchemaError
from schemagen.plan.dtypes import MAX_AXES, Shape

Side = tuple[tuple[str, ...], ...]  # For each axis of an array, the named axes that make it up.

_REST = "..."
_TOKEN = re.compile(r"\(([^()]*)\)|([^\s()]+)")


class MisfitError(Exception):
    """Says why a pattern does not fit a shape."""


class Pattern(NamedTuple):
    left: Side  # The tensor.
    right: Side  # The leaf.

    def for_rank(self, rank: int) -> "Pattern":
        """Without `...`, for a leaf of so many axes."""
        has_rest = (_REST,) in self.right
        named = len(self.right) - self.right.count((_REST,))
        if rank < named or (rank > named and not has_rest):
            raise MisfitError(f"the pattern gives {named} axes, and the leaf has {rank}")
        rest = tuple((f"...{number}",) for number in range(rank - named))
        return Pattern(_replace_rest(self.left, rest), _replace_rest(self.right, rest))

    def solve(self, shape: Shape, given: Mapping[str, int]) -> dict[str, int]:
        """The size of each axis on the right."""
        sizes: dict[str, int] = {}
        for group, size in zip(self.right, shape, strict=True):
            known = math.prod(given.get(axis, 1) for axis in group)
            unknown = [axis for axis in group if axis not in given]
            if len(unknown) > 1:
                raise MisfitError(
                    f"the shape cannot tell {unknown[0]} from {unknown[1]}; give one as a keyword, "
                    f"such as {unknown[0]}=2"
                )
            if unknown and size % known != 0:
                raise MisfitError(
                    f"({' '.join(group)}) is {size} in the leaf, not a multiple of {known}"
                )
            if not unknown and size != known:
                raise MisfitError(f"({' '.join(group)}) is {size} in the leaf, not {known}")
            for axis in group:
                sizes[axis] = given.get(axis, size // known)
        return sizes


def _replace_rest(side: Side, rest: Side) -> Side:
    if (_REST,) not in side:
        return side
    position = side.index((_REST,))
    return side[:position] + rest + side[position + 1 :]


def axes_of(side: Side) -> list[str]:
    return list(itertools.chain.from_iterable(side))


def parse_axes(text: object, split: Sequence[str], stacked: Sequence[str]) -> Pattern:
    """`split` belongs on the left alone, and `stacked` on the right alone."""
    if not isinstance(text, str) or text.count("->") != 1:
        raise SchemaError(f'a pattern reads like "o i -> i o", not {text!r}')
    left_text, right_text = text.split("->")
    pattern = Pattern(_parse_side(left_text), _parse_side(right_text))
    left = axes_of(pattern.left)
    right = axes_of(pattern.right)

    _check_axes("left", left, allowed=[*right, *split])
    for variable in split:
        if variable not in left or variable in right:
            raise SchemaError(
                f"{{{variable}}} is only in the path, so the pattern needs the axis {variable} "
                f'on its left alone, as in "{variable} ... -> ..."'
            )
    _check_axes("right", right, allowed=[*left, *stacked])
    for variable in stacked:
        if variable not in right or variable in left:
            raise SchemaError(
                f"{{{variable}}} is only in the name, so the pattern needs the axis {variable} "
                f'on its right alone, as in "... -> {variable} ..."'
            )
    return pattern


def _check_axes(side: str, axes: Sequence[str], allowed: Sequence[str]) -> None:
    for axis in axes:
        if axes.count(axis) > 1:
            raise SchemaError(f"the pattern has {axis} twice on its {side}")
        if axis not in allowed:
            raise SchemaError(f"the pattern has {axis} only on its {side}")


def _parse_side(text: str) -> Side:
    if _TOKEN.sub("", text).strip():
        raise SchemaError("the pattern's parentheses are nested, or not closed")
    groups = []
    for inner, single in _TOKEN.findall(text):
        group = tuple(axis for axis in (inner or single).split() if axis != "1")
        for axis in group:
            if not axis.isidentifier() and single != _REST:
                raise SchemaError(
                    f"{axis!r} cannot be an axis here; name it, and give its size as a keyword"
                )
        groups.append(group)
    side = tuple(groups)
    if len(side) > MAX_AXES or len(axes_of(side)) > MAX_AXES:
        raise SchemaError(f"the pattern has more than the limit of {MAX_AXES} axes on one side")
    return side
