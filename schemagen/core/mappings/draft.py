"""Guesses a mapping from names and shapes, for a person to correct. It is never applied."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.core.dtypes import Shape
from schemagen.core.edits import Add
from schemagen.core.errors import SchemaError
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import Skip, Tensor
from schemagen.core.mappings.resolution import WEIGHTS, resolve_mapping
from schemagen.core.paths import is_index, spell
from schemagen.core.spec import Role

_VARIABLES = "lmn"
_AXES = {2: "oi", 3: "oik", 4: "oihw", 5: "oidhw"}
# What PyTorch and Flax call the same thing. It only ranks guesses.
_SYNONYMS = {
    **dict.fromkeys(("kernel", "scale", "embedding"), "weight"),
    "q": "query",
    "k": "key",
    "v": "value",
    "o": "out",
    "ln": "norm",
    "bn": "norm",
    "layernorm": "norm",
    "attention": "attn",
    "blocks": "layers",
    "h": "layers",
}


class _Kind(NamedTuple):
    """Tensors or leaves whose names differ only in numbers."""

    text: str
    shape: Shape
    members: int


class _Fit(NamedTuple):
    tensor: _Kind
    leaf: _Kind
    patterns: list[str | None]  # The likeliest first.


class _Guess(NamedTuple):
    entry: Tensor
    doubts: list[str]

    def line(self) -> str:
        if not self.doubts:
            return f"{self.entry},"
        return f"{self.entry},  # GUESS: {'; '.join(self.doubts)}"


def generalize(text: str, separator: str) -> str:
    """Puts variables in place of the first few numbers: "h.0.bias" becomes "h.{l}.bias"."""
    unused = list(_VARIABLES)
    keys = []
    for key in _without_braces(text).split(separator):
        if unused and is_index(key):
            key = "{" + unused.pop(0) + "}"
        keys.append(key)
    return separator.join(keys)


def _without_braces(text: str) -> str:
    return re.sub("[{}]", "_", text)


def draft(tensors: Mapping[str, Shape], leaves: Sequence[Leaf]) -> list[str]:
    """The lines of a mapping. A comment marks whatever shapes cannot settle."""
    leaves = [leaf for leaf in leaves if leaf.role in (*WEIGHTS, Role.AUX)]
    tensor_kinds = _kinds(tensors, ".")
    leaf_kinds = _kinds({spell(leaf.path): leaf.shape for leaf in leaves}, "/")
    guesses = _choose(_fits(tensor_kinds, leaf_kinds))

    lines = []
    for tensor in tensor_kinds:
        if tensor in guesses:
            lines.append(guesses[tensor].line())
        else:
            doubt = f"no leaf fits {list(tensor.shape)}; it may be fused, or have no leaf"
            lines.append(f"# {Skip(tensor.text)},  # GUESS: {doubt}")

    entries = [guess.entry for guess in guesses.values()]
    unmapped = resolve_mapping(entries, leaves).unmapped
    for path in dict.fromkeys(generalize(spell(leaf.path), "/") for leaf in unmapped):
        lines.append(f"# {Add(path)},  # GUESS: no tensor fits")
    return lines


def _kinds(shapes: Mapping[str, Shape], separator: str) -> list[_Kind]:
    groups = defaultdict(list)
    for name in shapes:
        groups[generalize(name, separator)].append(name)
    kinds = []
    for general, names in groups.items():
        if len({shapes[name] for name in names}) == 1:
            kinds.append(_Kind(general, shapes[names[0]], len(names)))
        else:
            kinds += [_Kind(_without_braces(name), shapes[name], 1) for name in names]
    return kinds


def _fits(tensors: Sequence[_Kind], leaves: Sequence[_Kind]) -> list[_Fit]:
    """Every tensor and leaf whose shapes fit, those with the most alike names first."""
    fits = []
    for tensor, leaf in itertools.product(tensors, leaves):
        patterns = list(_patterns(tensor, leaf))
        if patterns:
            fits.append(_Fit(tensor, leaf, patterns))
    return sorted(fits, key=_likeness, reverse=True)


def _choose(fits: Sequence[_Fit]) -> dict[_Kind, _Guess]:
    """Gives each tensor the first leaf that fits it and is still free."""
    guesses = {}
    taken = set()
    for fit in fits:
        if fit.tensor in guesses or fit.leaf in taken:
            continue
        try:
            entry = Tensor(fit.tensor.text, fit.leaf.text, fit.patterns[0])
        except SchemaError:  # Numbers that do not correspond.
            continue
        taken.add(fit.leaf)
        guesses[fit.tensor] = _Guess(entry, _doubts(fit, fits))
    return guesses


def _doubts(chosen: _Fit, fits: Sequence[_Fit]) -> list[str]:
    doubts = []
    pattern, *other_patterns = chosen.patterns
    if other_patterns:
        other = other_patterns[0] or "... -> ..."
        doubts.append(f'the shapes also fit "{other}"')
    for rival in fits:
        if rival.tensor == chosen.tensor and rival.leaf != chosen.leaf:
            doubts.append(f"paired by name, as {rival.leaf.text} fits too")
            break
    if pattern and "(" in pattern:
        doubts.append("the order within ( ) is assumed")
    return doubts


def _patterns(tensor: _Kind, leaf: _Kind) -> Iterator[str | None]:
    """Those that fit, likeliest first. None is the pattern that changes nothing."""
    for layer_axis in _layer_axes(tensor, leaf):
        layer_shape = list(leaf.shape)
        if layer_axis is not None:
            del layer_shape[layer_axis]
        for order in _axis_orders(len(tensor.shape), leaf):
            groups = _group_axes(tensor.shape, order, layer_shape)
            if groups is not None:
                yield _spell_pattern(groups, layer_axis)


def _layer_axes(tensor: _Kind, leaf: _Kind) -> Iterator[int | None]:
    """The axes of the leaf along which it may stack the tensors. None is for no stacking."""
    is_stacked = tensor.text.count("{") == 1 and "{" not in leaf.text
    if not is_stacked:
        if tensor.members == leaf.members:
            yield None
        return
    for axis, size in enumerate(leaf.shape[:2]):
        if size == tensor.members:
            yield axis
    if tensor.members == 1:
        yield None


def _axis_orders(rank: int, leaf: _Kind) -> list[Sequence[int]]:
    """Flax orders a layer's axes otherwise than PyTorch does, except for an embedding."""
    unchanged = range(rank)
    if rank < 2:
        return [unchanged]
    transposed = (*range(2, rank), 1, 0)
    if _words(leaf.text)[-1:] == ["embedding"]:
        return [unchanged, transposed]
    return [transposed, unchanged]


def _group_axes(
    tensor_shape: Shape, order: Sequence[int], leaf_shape: Sequence[int]
) -> dict[int, list[str]] | None:
    """For each axis of the tensor, taken in `order`, names for the leaf's axes that make it up."""
    rank = len(tensor_shape)
    names = _AXES.get(rank) or _numbered("d", rank)
    remaining = list(leaf_shape)
    groups = {}
    for axis in order:
        if not remaining:
            return None
        size = remaining.pop(0)
        taken = 1
        while remaining and size < tensor_shape[axis]:
            size *= remaining.pop(0)
            taken += 1
        if size != tensor_shape[axis]:
            return None
        groups[axis] = _numbered(names[axis], taken)
    if remaining:
        return None
    return groups


def _numbered(name: str, count: int) -> list[str]:
    """For example "d", "d1" and "d2"."""
    return [name] + [f"{name}{number}" for number in range(1, count)]


def _spell_pattern(groups: Mapping[int, Sequence[str]], layer_axis: int | None) -> str | None:
    left = []
    for axis in sorted(groups):
        text = " ".join(groups[axis])
        if len(groups[axis]) > 1:
            text = f"({text})"
        left.append(text)
    right = list(itertools.chain.from_iterable(groups.values()))
    if layer_axis is not None:
        right.insert(layer_axis, _VARIABLES[0])
    if left == right:
        return None
    return f"{' '.join(left)} -> {' '.join(right)}"


def _words(text: str) -> list[str]:
    without_variables = re.sub(r"\{.\}", "", text.lower())
    return re.findall(r"[a-z]+|\d+", without_variables)


def _likeness(fit: _Fit) -> float:
    """Up to a point each for shared words, for shared letters, and for the same last word."""
    tensor = [_SYNONYMS.get(word, word) for word in _words(fit.tensor.text)]
    leaf = [_SYNONYMS.get(word, word) for word in _words(fit.leaf.text)]
    all_words = set(tensor) | set(leaf)
    shared_words = len(set(tensor) & set(leaf)) / max(len(all_words), 1)
    shared_letters = difflib.SequenceMatcher(None, " ".join(tensor), " ".join(leaf)).ratio()
    same_ending = tensor[-1:] == leaf[-1:]
    return shared_words + shared_letters + same_ending
