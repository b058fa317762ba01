"""Suggests the edits that would mend a failed plan. They are printed, never applied."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from schemagen.core import dtypes
from schemagen.core.dtypes import Shape
from schemagen.core.edits import Add, Cast, Drop, Edit, Rename, Resize, Stack, Unstack
from schemagen.core.inventory import Leaf
from schemagen.core.moments import moment_trees
from schemagen.core.paths import Path, is_index, sort_key, spell, starts_with
from schemagen.core.pathtree import PathTree
from schemagen.core.plan import Fault, Plan, plan
from schemagen.core.spec import Role

# Keeps the search linear where thousands of leaves look alike.
_MAX_PARTNERS = 8


class _Difference:
    """The leaves that a plan could not pair, for the optimizer or for the rest."""

    def __init__(self, failed: Plan, optimizer: bool) -> None:
        self.plan = failed
        self.wanted = {leaf.path: leaf for leaf in failed.request.wanted.persistent().leaves}
        self.optimizer = optimizer
        self.added = self._select([*failed.paths_with(Fault.ADDED), *failed.forgiven_absent], True)
        self.removed = self._select([*failed.paths_with(Fault.REMOVED), *failed.forgiven_spare])

    def _select(self, paths: list[Path], wanted: bool = False) -> dict[Path, Leaf]:
        leaves = (
            (p, self.wanted[p] if wanted else self.stored(p)) for p in sorted(paths, key=sort_key)
        )
        return {path: leaf for path, leaf in leaves if self.concerns(leaf)}

    def concerns(self, leaf: Leaf) -> bool:
        return (leaf.role is Role.OPT_STATE) == self.optimizer

    def moment_kinds(self) -> list[dict[Path, str]]:
        """For each side, the name of each moment's tree: Adam's `mu` is not Adafactor's `v`."""
        stored = [self.stored(path)._replace(path=path) for path in self.plan.sources]
        return [
            {
                moment.path: next((key for key in reversed(tree.prefix) if not is_index(key)), "")
                for tree in moment_trees(leaves, self.plan.request.spec)
                for moment in tree.moments
            }
            for leaves in (stored, list(self.wanted.values()))
        ]

    def stored(self, path: Path) -> Leaf:
        source = self.plan.sources[path]
        return source.leaf._replace(shape=source.shape)


def suggest(failed: Plan) -> list[Edit]:
    """Parameters come first in each phase, since their edits carry the moments along."""
    edits: list[Edit] = []
    current = failed
    phases: tuple[Callable[[_Difference], Iterator[Edit]], ...]
    for phases in ((_restacks, _renames), (_resizes, _casts), (_drops,), (_adds,)):
        for optimizer in (False, True):
            for phase in phases:
                if current.problems and (found := list(phase(_Difference(current, optimizer)))):
                    edits += found
                    current = plan(replace(failed.request, edits=(*failed.request.edits, *edits)))
    return edits


def _layerings(path: Path) -> Iterator[tuple[Path, Path]]:
    """Each way to read `path` as one of numbered layers: (pattern of layers, stacked prefix)."""
    for i, key in enumerate(path):
        name, _, index = key.rpartition("_")
        if is_index(index):
            pattern = f"{name}_*" if name else "*"
            yield (*path[:i], pattern), (*path[:i], name) if name else path[:i]


def _restacks(difference: _Difference) -> Iterator[Edit]:
    for layers, stacks in (
        (difference.removed, difference.added),
        (difference.added, difference.removed),
    ):
        groups: dict[tuple[Path, Path], dict[Path, list[Shape]]] = defaultdict(dict)
        for path, leaf in layers.items():
            for many, one in _layerings(path):
                if (stacked := one + path[len(many) :]) in stacks:
                    groups[many, one].setdefault(stacked, []).append(leaf.shape)
        for (many, one), members in groups.items():
            pairs = [(shapes, stacks[path].shape) for path, shapes in members.items()]
            axes = range(max(len(stacked) for _, stacked in pairs))
            axis = next((a for a in axes if all(_stacks_on(a, *pair) for pair in pairs)), None)
            if axis is not None and layers is difference.removed:
                yield Stack(spell(many), spell(one), axis)
            elif axis is not None:
                yield Unstack(spell(one), spell(many), axis)


def _stacks_on(axis: int, layers: list[Shape], stacked: Shape) -> bool:
    axis = min(axis, len(layers[0]))
    return stacked == (*layers[0][:axis], len(layers), *layers[0][axis:])


def _renames(difference: _Difference) -> Iterator[Edit]:
    """Pairs look-alike leaves, and renames the shortest prefix under which all pair up."""
    removed, added = difference.removed, difference.added
    stored = PathTree((path, None) for path in difference.plan.sources)
    partners: dict[object, list[Path]] = defaultdict(list)
    kinds, by_kind = Counter(map(_kind, removed.values())), defaultdict(list)
    for path, leaf in reversed(added.items()):
        by_kind[_kind(leaf)].append(path)
        for likeness in _likenesses(path, leaf):
            partners[likeness].append(path)

    was, now = difference.moment_kinds() if difference.optimizer else ({}, {})

    def candidates(path: Path) -> Iterator[tuple[Path, Path]]:
        for likeness in _likenesses(path, removed[path]):
            alike = partners.get(likeness, [])
            while alike and alike[-1] not in added:
                alike.pop()
            for partner in reversed(alike[-_MAX_PARTNERS:]):
                yield from _prefix_pairs(path, partner)
        # Nothing in the names agrees, but it is the only matrix of its shape on either side.
        kind = _kind(removed[path])
        if len(removed[path].shape) > 1 and kinds[kind] == 1 == len(by_kind[kind]):
            yield from _prefix_pairs(path, by_kind[kind][0])

    def pairs_up(old: Path, new: Path) -> bool:
        return all(
            path in removed
            and (twin := added.get(new + path[len(old) :])) is not None
            and twin.shape == removed[path].shape
            and (
                not difference.optimizer
                or was.get(path, path[-1]) == now.get(twin.path, twin.path[-1])
            )
            for path, _ in stored.below(old)
        )

    refused: set[tuple[Path, Path]] = set()
    for path in list(removed):
        for old, new in candidates(path) if path in removed else ():
            if (old, new) not in refused and pairs_up(old, new):
                for moved, _, _ in stored.take(old):
                    destination = new + moved[len(old) :]
                    stored.put(destination, None)
                    del removed[moved], added[destination]
                yield Rename(spell(old), spell(new))
                break
            refused.add((old, new))


def _kind(leaf: Leaf) -> tuple[Shape, str]:
    return leaf.shape, "float" if dtypes.is_floating(leaf.dtype) else leaf.dtype


def _likenesses(path: Path, leaf: Leaf) -> Iterator[object]:
    """Keys that a renamed leaf shares with its old self, the most telling first."""
    kind = _kind(leaf)
    for i in range(len(path) - 1):
        yield kind, path[:i], path[i + 1 :]  # One segment differs.
    for i in range(len(path)):
        yield kind, path[i:]
    yield kind, "sibling", path[:-1]


def _prefix_pairs(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that take `old` to `new`, the widest first."""
    shared = 0
    while shared < min(len(old), len(new)) and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    for cut in range(shared, -1, -1):
        a, b = old[: len(old) - cut], new[: len(new) - cut]
        # `opt_state/0` to `opt_state/1/0` says more than `opt_state` to `opt_state/1`.
        if not (cut and (starts_with(a, b) or starts_with(b, a)) and is_index(old[len(a)])):
            yield a, b


def grown(failed: Plan) -> list[Path]:
    """The reshaped leaves of which a Resize would keep every value."""
    wanted = {leaf.path: leaf.shape for leaf in failed.request.wanted.leaves}
    return [
        path
        for path in failed.paths_with(Fault.RESHAPED)
        if (source := failed.sources[path]).leaf.role is not Role.FROZEN
        and len(source.shape) == len(wanted[path])
        and all(map(operator.le, source.shape, wanted[path]))
    ]


def _resizes(difference: _Difference) -> Iterator[Edit]:
    mine = [path for path in grown(difference.plan) if difference.concerns(difference.wanted[path])]
    return map(Resize, _widest(mine, list(difference.wanted)))


def _casts(difference: _Difference) -> Iterator[Edit]:
    by_dtype = defaultdict(list)
    for path in difference.plan.paths_with(Fault.RETYPED):
        leaf, stored = difference.wanted[path], difference.stored(path)
        convertible = leaf.dtype in dtypes.BITS and not dtypes.is_key(stored.dtype)
        if convertible and difference.concerns(leaf):
            by_dtype[leaf.dtype].append(path)
    for dtype, paths in sorted(by_dtype.items()):
        yield from (Cast(text, dtype) for text in _widest(paths, list(difference.wanted)))


def _drops(difference: _Difference) -> Iterator[Edit]:
    paths = difference.plan.paths_with(Fault.REMOVED, Fault.UNSAVED)
    mine = [path for path in paths if difference.concerns(difference.stored(path))]
    return map(Drop, _widest(mine, list(difference.plan.sources)))


def _adds(difference: _Difference) -> Iterator[Edit]:
    mine = [path for path in difference.plan.paths_with(Fault.ADDED) if path in difference.added]
    return map(Add, _widest(mine, list(difference.wanted)))


def _widest(chosen: list[Path], everything: list[Path]) -> list[str]:
    """The shortest prefixes that cover `chosen` and nothing else."""
    if not chosen:
        return []
    others = set(everything).difference(chosen)
    taken = {path[:i] for path in others for i in range(1, len(path) + 1)}
    prefixes = (
        next((path[:i] for i in range(1, len(path)) if path[:i] not in taken), path)
        for path in sorted(chosen, key=sort_key)
    )
    return [spell(prefix) for prefix in dict.fromkeys(prefixes)]
