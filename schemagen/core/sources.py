"""Sources: how an edit turns stored leaves into other leaves, before any array is read."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from schemagen.core.dtypes import Shape
from schemagen.core.edits import Cast, Drop, Edit, Patterns, Rename, Resize, Stack, Unstack
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, fill, is_index, spell
from schemagen.core.pathtree import Match, PathTree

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
    return max(wanted + rank, 0) if wanted < 0 else min(wanted, rank - 1)


def _stack(edit: Stack, layers: list[Match[Source]], errors: list[str]) -> Source:
    layers.sort(key=lambda layer: int(layer.captured[-1]))
    parts = tuple(layer.item for layer in layers)
    first, where = parts[0], spell(layers[0].path)
    if [int(layer.captured[-1]) for layer in layers] != list(range(len(layers))):
        errors.append(f"{edit}: the layers of {where} are not numbered 0 to {len(layers) - 1}")
    if any((p.shape, p.leaf.dtype) != (first.shape, first.leaf.dtype) for p in parts):
        errors.append(f"{edit}: the layers of {where} differ in shape or dtype")
    axis = _axis(edit.axis, len(first.shape) + 1)
    shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
    casts = frozenset.intersection(*(part.casts for part in parts))
    return Source(
        first.leaf, shape, parts, axis, None, casts, all(part.resizable for part in parts)
    )


def _unstack(edit: Unstack, path: Path, source: Source, errors: list[str]) -> list[Source]:
    axis = _axis(edit.axis, len(source.shape))
    if not source.shape or source.shape[axis] > _MAX_LAYERS:
        errors.append(f"{edit}: {spell(path)} of shape {source.shape} has no axis of layers")
        return []
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    return [
        Source(source.leaf, shape, (source,), axis, index, source.casts, source.resizable)
        for index in range(source.shape[axis])
    ]
