"""Runs a chain of edits over an inventory, with moments following their parameters."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from schemagen.core.edits import Add, Drop, Edit, Patterns, Rename
from schemagen.core.inventory import Leaf
from schemagen.core.moments import MomentTree, moment_trees
from schemagen.core.paths import Path, capture, fill, overlap, spell, starts_with
from schemagen.core.pathtree import PathTree
from schemagen.core.sources import Source, Sources, apply_edit
from schemagen.core.spec import Spec

_MAX_NEAREST_CANDIDATES = 5000


@dataclass
class Migrated:
    sources: dict[Path, Source]
    added: Mapping[Path, int] = field(default_factory=dict)  # Wanted leaves that an Add covers.
    idle: list[Edit] = field(default_factory=list)  # Edits that matched nothing.
    errors: list[str] = field(default_factory=list)


class _Link(NamedTuple):
    """Where a tree of moments and the module that it mirrors lie, as the edits move them."""

    prefix: Path
    root: Path

    def follow(self, edit: Edit, patterns: Patterns) -> tuple["_Link", Patterns | None]:
        """The link after `edit`, and the same edit for the moments, if they need one."""
        old, new = patterns
        if overlap(old, self.prefix):  # The edit names the moments itself.
            return _Link(_moved(self.prefix, edit), _moved(self.root, edit)), None
        depth = len(self.root)
        captured = capture(old[:depth], self.root)
        if captured is None:
            return self, None
        if new is None:
            return self, Patterns(self.prefix + old[depth:])
        new = fill(new, captured)
        if len(old) >= depth and starts_with(new, self.root):
            return self, Patterns(self.prefix + old[depth:], self.prefix + new[depth:])
        return _Link(self.prefix, _moved(self.root, edit)), None


def _moved(path: Path, edit: Edit) -> Path:
    old, new = edit.patterns()
    if isinstance(edit, Rename) and (captured := capture(old, path)) is not None:
        return fill(new or (), captured) + path[len(old) :]
    return path


def migrate(
    stored: Sequence[Leaf], wanted: Sequence[Leaf], edits: Sequence[Edit], spec: Spec
) -> Migrated:
    if not edits:
        return Migrated({leaf.path: Source(leaf, leaf.shape) for leaf in stored})
    result = Migrated({}, _covered_by_add(wanted, edits, spec))
    links = [
        _Link(tree.prefix, _choose_root(tree, wanted, edits, result))
        for tree in moment_trees(stored, spec)
    ]
    sources, _, matched = _run(stored, edits, links, result.errors)
    for path, source in sources.items():
        if (first := result.sources.setdefault(path, source)) is not source:
            both = f"{spell(first.leaf.path)} and {spell(source.leaf.path)}"
            result.errors.append(f"{both} both end up at {spell(path)}; Drop one first")
    matched |= {number for path, number in result.added.items() if path not in result.sources}
    if len(matched) < len(edits):
        matched |= _edits_of_added_leaves(edits)
    result.idle = [edit for number, edit in enumerate(edits) if number not in matched]
    return result


def _run(
    leaves: Iterable[Leaf], edits: Sequence[Edit], links: list[_Link], errors: list[str]
) -> tuple[Sources, list[_Link], set[int]]:
    sources = PathTree((leaf.path, Source(leaf, leaf.shape)) for leaf in leaves)
    matched = set()
    for number, edit in enumerate(edits):
        if isinstance(edit, Add):
            continue
        patterns = edit.patterns()
        if apply_edit(sources, edit, patterns, errors):
            matched.add(number)
        followed = [link.follow(edit, patterns) for link in links]
        links = [link for link, _ in followed]
        for _, carried in followed:
            if carried is not None:
                apply_edit(sources, edit, carried, errors)
    return sources, links, matched


def _choose_root(
    tree: MomentTree, wanted: Sequence[Leaf], edits: Sequence[Edit], result: Migrated
) -> Path:
    """Of modules that are alike, picks the one whose edits lead to the target's moments."""
    if len(tree.roots) == 1:
        return tree.roots[0]
    shapes = {leaf.path: leaf.shape for leaf in wanted}
    outcomes = []
    for root in tree.roots:
        sources, (link,), _ = _run(tree.moments, edits, [_Link(tree.prefix, root)], [])
        found = dict(sources.items())
        needed = [path for path in shapes if starts_with(path, link.prefix)]
        misses = sum(
            path not in shapes or (shapes[path] != source.shape and not source.resizable)
            for path, source in found.items()
        )
        misses += sum(path not in found and path not in result.added for path in needed)
        loaded = {path: found[path].leaf.path for path in needed if path in found}
        outcomes.append((misses, loaded, root))
    fewest, chosen, root = min(outcomes, key=lambda outcome: outcome[0])
    if rivals := [
        r for misses, loaded, r in outcomes if misses == fewest == 0 and loaded != chosen
    ]:
        result.errors.append(
            f"the moments under {spell(tree.prefix)} could belong to {spell(root)} or to "
            f'{spell(rivals[0])}; say which in the schema, with OptState(..., of="{spell(root)}")'
        )
    return root


def _covered_by_add(wanted: Sequence[Leaf], edits: Sequence[Edit], spec: Spec) -> dict[Path, int]:
    """Walks the wanted leaves back through the edits, to the number of the Add that made them."""
    covered: dict[Path, int] = {}
    if not any(isinstance(edit, Add) for edit in edits):
        return covered
    earlier = PathTree((leaf.path, leaf.path) for leaf in wanted)
    for number, edit in reversed(list(enumerate(edits))):
        old, new = edit.patterns()
        if isinstance(edit, Add):
            for found in earlier.take(old):
                covered.setdefault(found.item, number)
        elif new is not None:
            for path, captured, item in earlier.take(new):
                earlier.put(fill(old, (*captured, "0")) + path[len(new) :], item)
                if len(new) < len(old) and overlap(old, new):  # It may have been there before.
                    earlier.put(path, item)
    for tree in moment_trees(wanted, spec):
        for moment in tree.moments:
            for owner in tree.owners(moment):
                if owner in covered:
                    covered.setdefault(moment.path, covered[owner])
    return covered


def _edits_of_added_leaves(edits: Sequence[Edit]) -> set[int]:
    """An old checkpoint lacks what one version adds, so later edits of it match nothing there."""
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
    """Says that `edit` matched nothing, and what it may have meant."""
    old = edit.patterns().old
    paths = list(wanted if isinstance(edit, Add) else stored)
    if isinstance(edit, Add) and any(capture(old, path) is not None for path in paths):
        return f"{edit} adds nothing: all of it is stored. To reset it, Drop it first"
    prefixes = list(dict.fromkeys(path[: len(old)] for path in paths))[:_MAX_NEAREST_CANDIDATES]
    nearest = difflib.get_close_matches(spell(old), [*map(spell, prefixes)], n=1, cutoff=0)
    side = "path of the target" if isinstance(edit, Add) else "stored path"
    hint = f"; the nearest {side} is {nearest[0]}" if nearest else ""
    return f"{edit} matches nothing{hint}. If no leaf lies there, as for plain SGD, leave it out"
