"""Patterns in einops' notation, solved from a leaf's shape alone, so that lint needs no file."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schemagen.core.dtypes import MAX_AXES, Shape
from schemagen.core.errors import SchemaError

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
        named = sum(group != (_REST,) for group in self.right)
        if rank < named or (rank > named and named == len(self.right)):
            raise MisfitError(f"the pattern gives {named} axes, and the leaf has {rank}")
        rest = [(f"...{number}",) for number in range(rank - named)]
        left, right = (
            tuple(x for group in side for x in (rest if group == (_REST,) else [group]))
            for side in self
        )
        return Pattern(left, right)

    def solve(self, shape: Shape, given: Mapping[str, int]) -> dict[str, int]:
        """The size of each axis on the right."""
        sizes: dict[str, int] = {}
        for group, size in zip(self.right, shape, strict=True):
            known = math.prod(given.get(axis, 1) for axis in group)
            unknown = [axis for axis in group if axis not in given]
            if len(unknown) > 1:
                raise MisfitError(
                    f"the shape cannot tell {' from '.join(unknown[:2])}; give one as a keyword, "
                    f"such as {unknown[0]}=2"
                )
            if size % known if unknown else size != known:
                kind = "a multiple of " if unknown else ""
                raise MisfitError(f"({' '.join(group)}) is {size} in the leaf, not {kind}{known}")
            sizes |= {axis: given.get(axis, size // known) for axis in group}
        return sizes


def axes_of(side: Side) -> list[str]:
    return [axis for group in side for axis in group]


def parse_axes(text: object, split: Sequence[str], stacked: Sequence[str]) -> Pattern:
    """`split` belongs on the left alone, and `stacked` on the right alone."""
    if not isinstance(text, str) or text.count("->") != 1:
        raise SchemaError(f'a pattern reads like "o i -> i o", not {text!r}')
    pattern = Pattern(*map(_parse_side, text.split("->")))
    left, right = map(axes_of, pattern)
    for name, axes, other, own in (("left", left, right, split), ("right", right, left, stacked)):
        for axis in axes:
            if axes.count(axis) > 1:
                raise SchemaError(f"the pattern has {axis} twice on its {name}")
            if axis not in other and axis not in own:
                raise SchemaError(f"the pattern has {axis} only on its {name}")
        for variable in own:
            if variable not in axes or variable in other:
                raise SchemaError(
                    f"{{{variable}}} is only in the {'path' if name == 'left' else 'name'}, so the "
                    f"pattern needs the axis {variable} on its {name} alone, as in "
                    + (f'"{variable} ... -> ..."' if name == "left" else f'"... -> {variable} ..."')
                )
    return pattern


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
