"""Runs a chain of edits over an inventory, and records the source of each leaf that results.

An edit of a parameter is repeated for its *moments*: the optimizer's leaves that mirror it, such as
Adam's `mu` and `nu`. An edit that matches no leaf is called *idle*.
"""

import difflib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from schemagen.plan.dtypes import Shape
from schemagen.plan.edits import (
    Accept,
    Add,
    Cast,
    Drop,
    Edit,
    Patterns,
    Rename,
    Resize,
    Stack,
    Unstack,
)
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.moments import MomentTree, moment_trees
from schemagen.plan.paths import (
    CONFIG,
    EXTRAS,
    Match,
    Path,
    PathTree,
    capture,
    covers,
    fill,
    format_in_section,
    format_path,
    is_index,
    overlap,
    section_of,
    starts_with,
)
from schemagen.plan.spec import Spec

_MAX_LAYERS = 100_000


class Source(NamedTuple):
    """The way to build a value from stored leaves.

    It is the stored `leaf` itself, or `parts` stacked on `axis`, or one `layer` of its only part.
    """

    leaf: Leaf
    shape: Shape
    parts: tuple["Source", ...] = ()  # Empty unless a Stack or an Unstack made it.
    axis: int = 0
    layer: int | None = None  # None unless an Unstack made it.
    casts: frozenset[str] = frozenset()  # The dtypes that it may be converted to.
    resizable: bool = False

    def stored(self) -> Iterator[Leaf]:
        """Yields the stored leaves that the value is built from."""
        if not self.parts:
            yield self.leaf
        for part in self.parts:
            yield from part.stored()


Sources = PathTree[Source]


def _apply_edit(sources: Sources, edit: Edit, patterns: Patterns, errors: list[str]) -> bool:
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
        case Drop():  # `take` has removed the leaves already.
            pass
    return bool(matches)


def _axis(wanted: int, rank: int) -> int:
    """Returns the axis nearest to `wanted` that an array of this rank has."""
    if wanted < 0:
        return max(wanted + rank, 0)
    return min(wanted, rank - 1)


def _layer_number(layer: Match[Source]) -> int:
    return int(layer.captured[-1])


def _stack(edit: Stack, layers: list[Match[Source]], errors: list[str]) -> Source:
    layers = sorted(layers, key=_layer_number)
    parts = tuple(layer.item for layer in layers)
    first = parts[0]
    where = format_path(layers[0].path)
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
        errors.append(f"{edit}: {format_path(path)} of shape {source.shape} has no axis of layers")
        return []
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    any_layer = source._replace(shape=shape, parts=(source,), axis=axis)
    return [any_layer._replace(layer=number) for number in range(source.shape[axis])]


_MAX_NEAREST_CANDIDATES = 5000


@dataclass
class Migrated:
    """The result of a chain of edits: the source of each path, and what went wrong."""

    sources: dict[Path, Source]
    added: dict[Path, int] = field(default_factory=dict)  # Wanted leaves that an Add covers.
    idle: list[int] = field(default_factory=list)  # The numbers of edits that matched nothing.
    errors: list[str] = field(default_factory=list)


class _Link(NamedTuple):
    """The paths of a tree of moments and of the module that it mirrors."""

    prefix: Path  # Where the moments lie.
    root: Path  # Where the module lies.


class _Outcome(NamedTuple):
    """The result of the edits for a tree of moments, if it mirrors the module at `root`."""

    root: Path
    misses: int  # How many moments would be left over, misshapen or missing.
    loaded: dict[Path, Path]  # From each wanted moment to the stored one.


class _Editor:
    """An applier of edits to stored leaves, which repeats each edit for the leaves' moments."""

    def __init__(self, leaves: Iterable[Leaf], links: Iterable[_Link]) -> None:
        self.sources = PathTree((leaf.path, Source(leaf, leaf.shape)) for leaf in leaves)
        self.links = list(links)
        self.matched: set[int] = set()  # The numbers of the edits that matched a leaf.
        self.errors: list[str] = []

    def apply(self, edits: Sequence[Edit]) -> None:
        for number, edit in enumerate(edits):
            if isinstance(edit, Add):  # It concerns wanted leaves; see `_covered_by_add`.
                continue
            patterns = edit.patterns()
            if _apply_edit(self.sources, edit, patterns, self.errors):
                self.matched.add(number)
            self.links = [self._follow(link, edit, patterns) for link in self.links]

    def _follow(self, link: _Link, edit: Edit, patterns: Patterns) -> _Link:
        """Repeats `edit` for the moments, if they need it. Returns the link as it is afterwards.

        If `opt/mu` mirrors `model`, `Rename("model/a", "model/b")` also moves `opt/mu/a` to
        `opt/mu/b`. `Rename("model", "net")` moves no moment, and only changes the link's root.
        """
        old, new = patterns
        if overlap(old, link.prefix):  # The edit names the moments itself.
            return _Link(_renamed(link.prefix, edit), _renamed(link.root, edit))
        depth = len(link.root)
        captured = capture(old[:depth], link.root)
        if captured is None:  # It is about another module.
            return link
        if new is not None:
            new = fill(new, captured)
            stays_inside = len(old) >= depth and starts_with(new, link.root)
            if not stays_inside:
                return _Link(link.prefix, _renamed(link.root, edit))
            new = link.prefix + new[depth:]
        _apply_edit(self.sources, edit, Patterns(link.prefix + old[depth:], new), self.errors)
        return link


def moved(path: Path, edits: Iterable[Edit]) -> Path | None:
    """Returns where the Rename edits take a path, or None if a Drop covers it."""
    for edit in edits:
        old, _ = edit.patterns()
        if section_of(old) != section_of(path):
            continue
        if isinstance(edit, Drop) and covers(old, path):
            return None
        path = _renamed(path, edit)
    return path


def _renamed(path: Path, edit: Edit) -> Path:
    if not isinstance(edit, Rename):
        return path
    old, new = edit.patterns()
    captured = capture(old, path)
    if captured is None or new is None:
        return path
    return fill(new, captured) + path[len(old) :]


def migrate(stored: Inventory, wanted: Inventory, edits: Sequence[Edit], spec: Spec) -> Migrated:
    """Applies `edits` to the stored leaves, config and extras, and returns the source of each path.

    An edit of a section that either side does not know is skipped, and does not count as idle.
    """
    result = Migrated({})
    for section in ((), CONFIG, EXTRAS):
        stored_leaves, wanted_leaves = leaves_in(section, stored), leaves_in(section, wanted)
        if stored_leaves is None or wanted_leaves is None:
            continue
        numbers = [number for number, edit in enumerate(edits) if _edits_leaves_of(section, edit)]
        found = _migrate_section(stored_leaves, wanted_leaves, [edits[n] for n in numbers], spec)
        result.sources |= found.sources
        result.added |= {path: numbers[number] for path, number in found.added.items()}
        result.idle += [numbers[number] for number in found.idle]
        result.errors += found.errors
    result.idle.sort()
    return result


def leaves_in(section: Path, inventory: Inventory) -> Sequence[Leaf] | None:
    """Returns the leaves of one section, or None if the inventory does not know them."""
    if section == CONFIG:
        return inventory.metadata.config
    if section == EXTRAS:
        return inventory.metadata.extras
    return inventory.leaves


def _edits_leaves_of(section: Path, edit: Edit) -> bool:
    return section_of(edit.patterns().old) == section and not isinstance(edit, Accept)


def _migrate_section(
    stored: Sequence[Leaf], wanted: Sequence[Leaf], edits: Sequence[Edit], spec: Spec
) -> Migrated:
    if not edits:
        return Migrated({leaf.path: Source(leaf, leaf.shape) for leaf in stored})
    result = Migrated({}, _covered_by_add(wanted, edits, spec))
    links = []
    for tree in moment_trees(stored, spec):
        links.append(_Link(tree.prefix, _choose_root(tree, wanted, edits, result)))
    editor = _Editor(stored, links)
    editor.apply(edits)
    result.errors += editor.errors

    for path, source in editor.sources.items():
        first = result.sources.setdefault(path, source)
        if first is not source:
            one, other, end = map(format_in_section, (first.leaf.path, source.leaf.path, path))
            result.errors.append(f"{one} and {other} both end up at {end}; Drop one first")

    matched = editor.matched
    for path, number in result.added.items():
        if path not in result.sources:
            matched.add(number)
    if len(matched) < len(edits):
        matched |= _edits_of_added_leaves(edits)
    result.idle = [number for number in range(len(edits)) if number not in matched]
    return result


def _choose_root(
    tree: MomentTree, wanted: Sequence[Leaf], edits: Sequence[Edit], result: Migrated
) -> Path:
    """Returns the module that a tree of moments mirrors.

    Among modules that are alike, it picks the one whose edits lead to the target's moments.
    """
    if len(tree.roots) == 1:
        return tree.roots[0]
    shapes = {leaf.path: leaf.shape for leaf in wanted}
    outcomes = [_try_root(tree, root, edits, shapes, result.added) for root in tree.roots]
    best = min(outcomes, key=lambda outcome: outcome.misses)
    for rival in outcomes:
        if rival.misses == 0 and rival.loaded != best.loaded:
            root = format_path(best.root)
            result.errors.append(
                f"the moments under {format_path(tree.prefix)} could belong to {root} or to "
                f"{format_path(rival.root)}; say which in the schema, "
                f'with OptState(..., of="{root}")'
            )
            break
    return best.root


def _try_root(
    tree: MomentTree,
    root: Path,
    edits: Sequence[Edit],
    wanted: Mapping[Path, Shape],
    added: Container[Path],
) -> _Outcome:
    editor = _Editor(tree.moments, [_Link(tree.prefix, root)])
    editor.apply(edits)
    found = dict(editor.sources.items())
    prefix = editor.links[0].prefix

    misses = 0
    for path, source in found.items():
        fits = path in wanted and (source.resizable or source.shape == wanted[path])
        if not fits:
            misses += 1
    loaded = {}
    for path in wanted:
        if not starts_with(path, prefix):
            continue
        if path in found:
            loaded[path] = found[path].leaf.path
        elif path not in added:
            misses += 1
    return _Outcome(root, misses, loaded)


def _covered_by_add(wanted: Sequence[Leaf], edits: Sequence[Edit], spec: Spec) -> dict[Path, int]:
    """Maps each wanted leaf that an Add makes to that edit's number, by undoing later edits.

    After `Add("model/a")` and `Rename("model/a", "model/b")`, `model/b/kernel` and its moments map
    to 0.
    """
    covered: dict[Path, int] = {}
    if not any(isinstance(edit, Add) for edit in edits):
        return covered
    earlier = PathTree((leaf.path, leaf.path) for leaf in wanted)  # Holds each leaf's final path.
    for number, edit in reversed(list(enumerate(edits))):
        old, new = edit.patterns()
        if isinstance(edit, Add):
            for found in earlier.take(old):
                covered.setdefault(found.item, number)
        elif new is not None:
            _undo_move(earlier, old, new)
    for tree in moment_trees(wanted, spec):
        for moment in tree.moments:
            for owner in tree.owners(moment):
                if owner in covered:
                    covered.setdefault(moment.path, covered[owner])
    return covered


def _undo_move(paths: PathTree[Path], old: Path, new: Path) -> None:
    moved_up = len(new) < len(old) and overlap(old, new)
    for path, captured, final_path in paths.take(new):
        # Before a Stack, the path had one more `*`. The first layer stands for them all.
        paths.put(fill(old, (*captured, "0")) + path[len(new) :], final_path)
        if moved_up:  # `new` contains `old`, so the leaf may also have lain at `path` all along.
            paths.put(path, final_path)


def _edits_of_added_leaves(edits: Sequence[Edit]) -> set[int]:
    """Returns the numbers of the edits that concern leaves which an earlier Add makes.

    An old checkpoint lacks those leaves, so these edits may match nothing in it. An Add is included
    if a later Drop undoes it.
    """
    excused = set()
    added: list[tuple[Path, int]] = []
    for number, edit in enumerate(edits):
        old, new = edit.patterns()
        if isinstance(edit, Add):
            added.append((old, number))
            continue
        for origin in {origin for pattern, origin in added if overlap(pattern, old)}:
            excused.add(number)
            if isinstance(edit, Drop):
                excused.add(origin)
            elif new is not None:
                added.append((new, origin))
    return excused


def explain_idle(edit: Edit, stored: Iterable[Path], wanted: Iterable[Path]) -> str:
    """Returns a message that `edit` matched nothing, with the path that it may have meant."""
    old = edit.patterns().old
    if isinstance(edit, Add):
        side = "path of the target"
        paths = list(wanted)
        if any(covers(old, path) for path in paths):
            return f"{edit} adds nothing: all of it is stored. To reset it, Drop it first"
    else:
        side = "stored path"
        paths = list(stored)

    prefixes = list(dict.fromkeys(path[: len(old)] for path in paths))
    candidates = [format_in_section(prefix) for prefix in prefixes[:_MAX_NEAREST_CANDIDATES]]
    nearest = difflib.get_close_matches(format_in_section(old), candidates, n=1, cutoff=0)
    message = f"{edit} matches nothing"
    if nearest:
        message += f"; the nearest {side} is {nearest[0]}"
    if section_of(old):
        return message
    return f"{message}. If no leaf lies there, as for plain SGD, leave it out"
