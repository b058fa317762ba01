"""Guesses a mapping from names and shapes, for a person to correct. It is never applied."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.core.dtypes import Shape
from schemagen.core.edits import Add
from schemagen.core.errors import SchemaError
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import Skip, Tensor
from schemagen.core.mappings.resolution import WEIGHTS, resolve_mapping
from schemagen.core.paths import is_index, spell
from schemagen.core.spec import Role

_NUMBERS = "lmn"
_AXES = {2: "oi", 3: "oik", 4: "oihw", 5: "oidhw"}
# What PyTorch and Flax call the same thing. It only ranks guesses.
_SAME = {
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


def generalize(text: str, separator: str) -> str:
    names = iter(_NUMBERS)
    return separator.join(
        f"{{{name}}}" if is_index(key) and (name := next(names, "")) else key
        for key in re.sub("[{}]", "_", text).split(separator)
    )


def draft(tensors: Mapping[str, Shape], leaves: Sequence[Leaf]) -> list[str]:
    """The lines of a mapping. A comment marks whatever shapes cannot settle."""
    leaves = [x for x in leaves if x.role in (*WEIGHTS, Role.AUX)]
    theirs = _kinds(tensors.items(), ".")
    ours = _kinds(((spell(x.path), x.shape) for x in leaves), "/")
    fits = {
        (tensor, leaf): patterns
        for tensor in theirs
        for leaf in ours
        if (patterns := list(_patterns(tensor, leaf)))
    }
    lines: dict[_Kind, str] = {}
    entries, free = [], set(ours)
    for tensor, leaf in sorted(fits, key=lambda pair: -_likeness(*pair)):
        if tensor in lines or leaf not in free:
            continue
        first, *others = fits[tensor, leaf]
        try:
            entries.append(Tensor(tensor.text, leaf.text, first))
        except SchemaError:  # Numbers that do not correspond.
            continue
        free.remove(leaf)
        doubts = [f'the shapes also fit "{others[0] or "... -> ..."}"'] if others else []
        if rivals := [x for x in ours if x != leaf and (tensor, x) in fits]:
            rival = max(rivals, key=lambda x: _likeness(tensor, x))
            doubts.append(f"paired by name, as {rival.text} fits too")
        if first and "(" in first:
            doubts.append("the order within ( ) is assumed")
        lines[tensor] = f"{entries[-1]}," + (f"  # GUESS: {'; '.join(doubts)}" if doubts else "")
    for tensor in theirs:
        unmatched = f"no leaf fits {list(tensor.shape)}; it may be fused, or have no leaf"
        lines.setdefault(tensor, f"# {Skip(tensor.text)},  # GUESS: {unmatched}")
    unmapped = (generalize(spell(x.path), "/") for x in resolve_mapping(entries, leaves).unmapped)
    return [
        *(lines[tensor] for tensor in theirs),
        *(f"# {Add(path)},  # GUESS: no tensor fits" for path in dict.fromkeys(unmapped)),
    ]


def _kinds(named: Iterable[tuple[str, Shape]], separator: str) -> list[_Kind]:
    groups = defaultdict(list)
    for text, shape in named:
        groups[generalize(text, separator)].append((text, shape))
    kinds = []
    for general, members in groups.items():
        if len({shape for _, shape in members}) == 1:
            kinds.append(_Kind(general, members[0][1], len(members)))
        else:
            kinds += [_Kind(re.sub("[{}]", "_", text), shape, 1) for text, shape in members]
    return kinds


def _patterns(tensor: _Kind, leaf: _Kind) -> Iterator[str | None]:
    """Those that fit, likeliest first: as PyTorch's layers differ from Flax's, then unchanged."""
    rank = len(tensor.shape)
    is_stacked = tensor.text.count("{") == 1 and "{" not in leaf.text
    if not is_stacked and tensor.members != leaf.members:
        return
    places: list[int | None] = [None]
    if is_stacked:
        places = [n for n, size in enumerate(leaf.shape[:2]) if size == tensor.members]
        places += [None] * (tensor.members == 1)
    orders = [(*range(2, rank), 1, 0)] * (rank > 1) + [tuple(range(rank))]
    if _words(leaf.text)[-1:] == ["embedding"]:
        orders.reverse()
    names = _AXES.get(rank) or [f"d{n}" if n else "d" for n in range(rank)]
    for place, order in itertools.product(places, orders):
        sizes = [size for n, size in enumerate(leaf.shape) if n != place]
        groups: dict[int, list[str]] = {}
        for axis in order:
            taken, product = 0, 1
            while sizes and (not taken or product < tensor.shape[axis]):
                taken, product = taken + 1, product * sizes.pop(0)
            if taken and product == tensor.shape[axis]:
                groups[axis] = [f"{names[axis]}{n or ''}" for n in range(taken)]
        if len(groups) == rank and not sizes:
            left = [x[0] if len(x) == 1 else f"({' '.join(x)})" for _, x in sorted(groups.items())]
            right = [name for group in groups.values() for name in group]
            if place is not None:
                right.insert(place, _NUMBERS[0])
            yield None if left == right else f"{' '.join(left)} -> {' '.join(right)}"


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"\{.\}", "", text.lower()))


def _likeness(tensor: _Kind, leaf: _Kind) -> float:
    first, second = ([_SAME.get(x, x) for x in _words(kind.text)] for kind in (tensor, leaf))
    shared = len({*first} & {*second}) / (len({*first, *second}) or 1)
    letters = difflib.SequenceMatcher(None, " ".join(first), " ".join(second)).ratio()
    return shared + letters + (first[-1:] == second[-1:])
