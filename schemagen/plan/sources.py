"""Sources: how an edit turns stored leaves into other leaves, before any array is read."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from schemagen.plan.dtypes import Shape
from schemagen.plan.edits import Cast, Drop, Edit, Patterns, Rename, Resize, Stack, Unstack
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, fill, is_index, spell
from schemagen.plan.pathtree import Match, PathTree

_MAX_LAYERS = 100_000


class Source(NamedTuple):
    """A stored `leaf`; or `parts` stacked on `axis`; or one `layer` of its single part."""

    leaf: Leaf
    shape: Shape
    parts: tuple["Source", ...] = ()
    axis: int = 0
    layer: int | None = None
    casts: frozenset[str] = frozenset()  # The dtypes that it may be converted to.
    resizable: bool = False

    def stored(self) -> Iterator[Leaf]:
        if not self.parts:
            yield self.leaf
        for part in self.parts:
            yield from part.stored()


Sources = PathTree[Source]


def apply_edit(sources: Sources, edit: Edit, patterns: Patterns, errors: list[str]) -> bool:
    """Edits `sources` in place, and returns whether anything matched."""
    matches = sources.take(patterns.old)
    depth, new = len(patterns.old), patterns.new or ()
    match edit:
        case Rename():
            for path, captured, source in matches:
                sources.put(fill(new, captured) + path[depth:], source)
        case Cast():
            for path, _, source in matches:
                sources.put(path, source._replace(casts=source.casts | {edit.dtype}))
        case Resize():
            for path, _, source in matches:
                sources.put(path, source._replace(resizable=True))
        case Stack():
            groups = defaultdict(list)
            for found in matches:
                if is_index(found.captured[-1]):
                    groups[fill(new, found.captured[:-1]) + found.path[depth:]].append(found)
                else:
                    sources.put(found.path, found.item)
            for path, layers in groups.items():
                sources.put(path, _stack(edit, layers, errors))
            return bool(groups)
        case Unstack():
            for path, captured, source in matches:
                for part in _unstack(edit, path, source, errors):
                    sources.put(fill(new, (*captured, str(part.layer))) + path[depth:], part)
        case Drop():
            pass
    return bool(matches)


def _axis(wanted: int, rank: int) -> int:
    """The axis nearest to `wanted` that an array of this rank has."""
    if wanted < 0:
        return max(wanted + rank, 0)
    return min(wanted, rank - 1)


def _layer_number(layer: Match[Source]) -> int:
    return int(layer.captured[-1])


def _stack(edit: Stack, layers: list[Match[Source]], errors: list[str]) -> Source:
    layers = sorted(layers, key=_layer_number)
    parts = tuple(layer.item for layer in layers)
    first = parts[0]
    where = spell(layers[0].path)
    if list(map(_layer_number, layers)) != list(range(len(layers))):
        errors.append(f"{edit}: the layers of {where} are not numbered 0 to {len(layers) - 1}")
    if any(part.shape != first.shape or part.leaf.dtype != first.leaf.dtype for part in parts):
        errors.append(f"{edit}: the layers of {where} differ in shape or dtype")
    axis = _axis(edit.axis, len(first.shape) + 1)
    return Source(
        leaf=first.leaf,
        shape=(*first.shape[:axis], len(parts), *first.shape[axis:]),
        parts=parts,
        axis=axis,
        casts=frozenset.intersection(*(part.casts for part in parts)),
        resizable=all(part.resizable for part in parts),
    )


def _unstack(edit: Unstack, path: Path, source: Source, errors: list[str]) -> list[Source]:
    axis = _axis(edit.axis, len(source.shape))
    if not source.shape or source.shape[axis] > _MAX_LAYERS:
        errors.append(f"{edit}: {spell(path)} of shape {source.shape} has no axis of layers")
        return []
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    any_layer = source._replace(shape=shape, parts=(source,), axis=axis)
    return [any_layer._replace(layer=number) for number in range(source.shape[axis])]
