"""Writes the lines of a drafted mapping.

An entry that would leave out a tensor or a leaf is only ever written as a comment. Each line
covers one `Family`: the arrays whose names differ only in their layer numbers.
"""

import re
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.edits import Add
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import Skip, Template, Tensor
from schemagen.plan.paths import format_path, quote
from schemagen.plan.spec import Role
from schemagen.weights.draft.families import Family, Member, can_be_written, gather
from schemagen.weights.draft.fits import Guess, guess_pairs, tie_leaf, tie_tensor
from schemagen.weights.draft.names import words_of
from schemagen.weights.mapping.resolution import WEIGHTS

# PyTorch stores these, but a Flax model computes them or does without, so a Skip loses nothing.
_BUFFERS = {"num_batches_tracked", "position_ids", "inv_freq", "masked_bias", "causal_mask"}


class TensorSource(NamedTuple):
    """The published tensors to draft a mapping for, and what is known about their values."""

    tensors: Sequence[Member]
    quantized: Set[str]  # Quantised tensors and their scales, where an import cannot dequantise.
    are_copies: Callable[[str, str], bool]  # Whether one tensor repeats another's weights.


def draft(source: TensorSource, leaves: Sequence[Leaf]) -> list[str]:
    """Returns the lines of a guessed mapping. Comments mark what names and shapes leave open."""
    members = []
    for leaf in leaves:
        if leaf.role in (*WEIGHTS, Role.AUX) and not dtypes.is_key(leaf.dtype):
            members.append(Member(format_path(leaf.path), leaf.shape, leaf.dtype))
    paths = [member.name for member in members]
    weights = {format_path(leaf.path) for leaf in leaves if leaf.role in WEIGHTS}

    tensor_families = gather(_writable(source.tensors), ".")
    leaf_families = gather(_writable(members), "/")
    adapters = [family for family in leaf_families if _is_adapter(family)]
    others = [family for family in leaf_families if not _is_adapter(family)]
    guesses = guess_pairs(tensor_families, others)

    paired = sorted(guesses.paired, key=lambda guess: guess.tensor.text)
    comments = []
    for tensor in guesses.spare_tensors:
        tie = tie_tensor(tensor, guesses.paired, source.are_copies)
        if tie:
            paired.append(tie)
        else:
            comments.append(_spare_tensor(tensor, source))
    for family in guesses.spare_leaves:
        # An Aux leaf needs no tensor, so it gets no line.
        if weights.isdisjoint(family.names()):
            continue
        tie = tie_leaf(family, guesses.paired)
        if tie:
            paired.append(tie)
        else:
            doubt = "no tensor fits, so it would keep its initial value"
            comments.append(f"# {Add(family.text)},  # GUESS: {doubt}")
    for family in adapters:
        comments.append(f"# {quote(family.text)} is an adapter's factor: declare it in a Lora.")
    for member in [*source.tensors, *members]:
        if not can_be_written(member.name):
            comments.append(f"# {quote(member.name)} cannot be written in an entry.")
    return [_line(guess, paths) for guess in paired] + comments


def _writable(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if can_be_written(member.name)]


def _last_segment(family: Family) -> str:
    return re.split("[./]", family.text)[-1]


def _is_adapter(leaf: Family) -> bool:
    """Returns whether a leaf is named like a LoRA factor.

    No Add is suggested for such a leaf, as that would keep its training out of every export.
    """
    return "lora" in words_of(_last_segment(leaf))


def _spare_tensor(tensor: Family, source: TensorSource) -> str:
    """Returns the comment for a tensor that has no leaf."""
    if not source.quantized.isdisjoint(tensor.names()):
        return f"# {quote(tensor.text)} is part of a quantised weight: it needs a leaf of its own."
    if _last_segment(tensor) in _BUFFERS:
        doubt = "by its name, it is a buffer that holds nothing learned"
    else:
        form = dtypes.describe(tensor.shape, tensor.dtype)
        doubt = f"no leaf is left for this {form}; it may be fused, and a Skip loses what it holds"
    return f"# {Skip(tensor.text)},  # GUESS: {doubt}"


def _line(guess: Guess, paths: Sequence[str]) -> str:
    entry = Tensor(guess.tensor.text, guess.leaf.text, guess.pattern, **_values(guess, paths))
    if not guess.doubts:
        return f"{entry},"
    return f"{entry},  # GUESS: {'; '.join(guess.doubts)}"


def _values(guess: Guess, paths: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns a map from numbers in the name to those in the path, for variables that need one.

    If the tensors' layers are 1 and 2 and the leaves' are 0 and 1, `l` gets {"1": "0", "2": "1"}.
    """
    tensor, leaf = guess.tensor, guess.leaf
    matches_others = _matches_others(leaf, paths)
    values = {}
    for place, variable in enumerate(tensor.variables):
        in_name = tensor.numbers[place]
        if place < len(leaf.numbers):
            in_path = leaf.numbers[place]
            if matches_others or in_name != in_path:
                values[variable] = dict(zip(in_name, in_path, strict=True))
        elif list(in_name) != [str(number) for number in range(len(in_name))]:
            values[variable] = dict(zip(in_name, in_name, strict=True))
    return values


def _matches_others(leaf: Family, paths: Sequence[str]) -> bool:
    """Returns whether a family's template also matches paths outside the family.

    A variable matches words too, so "net/{l}/bias" would also claim "net/head/bias".
    """
    if not leaf.numbers:
        return False
    template = Template(leaf.text)
    matching = [path for path in paths if template.match(path) is not None]
    return len(matching) > len(leaf.names())
