"""Suggests the edits that would mend a failed plan. They are printed, never applied."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.edits import Add, Cast, Drop, Edit, Rename, Resize, Stack, Unstack
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import moment_names, moment_trees
from schemagen.plan.paths import Path, PathTree, format_path, is_index, sort_key, starts_with
from schemagen.plan.planner import Fault, Plan, find_recount, plan
from schemagen.plan.spec import Role

# Keeps the search linear where thousands of leaves look alike.
_MAX_PARTNERS = 8
_WEIGHTS_FIRST = ({Role.PARAMS, Role.FROZEN}, set(Role))


class _Difference:
    """The leaves that a plan could not pair, for the optimizer or for the rest."""

    def __init__(self, failed: Plan, optimizer: bool) -> None:
        self.plan = failed
        self.wanted = {leaf.path: leaf for leaf in failed.request.wanted.persistent().leaves}
        self.optimizer = optimizer

        self.added: dict[Path, Leaf] = {}
        for path in sorted(failed.paths_with(Fault.ADDED) + failed.forgiven_absent, key=sort_key):
            if self.concerns(self.wanted[path]):
                self.added[path] = self.wanted[path]
        self.removed: dict[Path, Leaf] = {}
        for path in sorted(failed.paths_with(Fault.REMOVED) + failed.forgiven_spare, key=sort_key):
            leaf = self.stored(path)
            if self.concerns(leaf):
                self.removed[path] = leaf

    def concerns(self, leaf: Leaf) -> bool:
        """Returns whether `leaf` is of the part at hand: the optimizer, or the rest."""
        return (leaf.role is Role.OPT_STATE) == self.optimizer

    def stored(self, path: Path) -> Leaf:
        """The stored leaf that the edits so far have brought to `path`."""
        source = self.plan.sources[path]
        return source.leaf._replace(shape=source.shape)


class Suggestion(NamedTuple):
    """The suggested edits, and the plans that result from them."""

    edits: list[Edit]
    plans: list[Plan]  # As they are after the edits.


def suggest(plans: Sequence[Plan]) -> Suggestion:
    """Returns one list of edits for all the plans, which takes from none a leaf that it loads.

    Parameters come first in each phase, since their edits carry the moments along.
    """
    # The state with the most leaves says the most about a move.
    largest_first = sorted(plans, key=lambda each: -len(each.sources))
    found = Suggestion([], largest_first)
    for optimizer, find_moves in itertools.product((False, True), (_restacks, _renames)):
        for number in range(len(plans)):
            if found.plans[number].problems:
                moves = list(find_moves(_Difference(found.plans[number], optimizer)))
                found = _with_harmless(found, moves, number)

    for roles, number in itertools.product(_WEIGHTS_FIRST, range(len(plans))):
        if found.plans[number].problems:
            found = _with_harmless(found, _leftover_renames(found.plans[number], roles), number)

    for phase in ([_resizes, _casts], [_drops], [_adds]):
        for optimizer, find_edits in itertools.product((False, True), phase):
            if not any(each.problems for each in found.plans):
                return found
            differences = [_Difference(each, optimizer) for each in found.plans]
            found = _with_edits(found, list(find_edits(differences)))
    return found


def _with_edits(found: Suggestion, edits: list[Edit]) -> Suggestion:
    if not edits:
        return found
    plans = []
    for earlier in found.plans:
        request = earlier.request
        if request.edits:  # They run last, so what is new must follow them.
            request = replace(request, edits=(*request.edits, *edits))
        else:
            request = replace(request, migrations=(*request.migrations, *edits))
        plans.append(plan(request))
    return Suggestion(found.edits + edits, plans)


def _with_harmless(found: Suggestion, moves: list[Edit], origin: int) -> Suggestion:
    """Takes those moves, found for the plan numbered `origin`, that spoil no other plan."""
    extended = _with_edits(found, moves)
    others = [number for number in range(len(found.plans)) if number != origin]
    if all(_loaded(found.plans[each]) <= _loaded(extended.plans[each]) for each in others):
        return extended
    if len(moves) > 1:
        for move in moves:
            found = _with_harmless(found, [move], origin)
    return found


def _loaded(attempt: Plan) -> set[Path]:
    return {load.wanted.path for load in attempt.loads} | attempt.frozen.keys()


class _Layering(NamedTuple):
    """A set of numbered layers, and the path of the one leaf that would stack them."""

    layers: Path  # A pattern, whose `*` is the layer's number.
    stacked: Path


def _layerings(path: Path) -> Iterator[_Layering]:
    """Yields each way to read `path` as lying in a numbered layer: `layers/0`, or `layers_0`."""
    for position, key in enumerate(path):
        name, _, index = key.rpartition("_")
        if not is_index(index):
            continue
        parent = path[:position]
        if name:
            yield _Layering((*parent, f"{name}_*"), (*parent, name))
        else:
            yield _Layering((*parent, "*"), parent)


def _restacks(difference: _Difference) -> Iterator[Edit]:
    for layering, axis in _stackings(difference.removed, difference.added).items():
        yield Stack(format_path(layering.layers), format_path(layering.stacked), axis)
    for layering, axis in _stackings(difference.added, difference.removed).items():
        yield Unstack(format_path(layering.stacked), format_path(layering.layers), axis)


def _stackings(layers: Mapping[Path, Leaf], stacks: Mapping[Path, Leaf]) -> dict[_Layering, int]:
    """Returns each layering that turns some of `layers` into `stacks`, with its axis."""
    # For each layering, the shapes of the layers that would make up each stacked leaf.
    groups: dict[_Layering, dict[Path, list[Shape]]] = defaultdict(dict)
    for path, leaf in layers.items():
        for layering in _layerings(path):
            stacked = layering.stacked + path[len(layering.layers) :]
            if stacked in stacks:
                groups[layering].setdefault(stacked, []).append(leaf.shape)

    axes = {}
    for layering, members in groups.items():
        rank = max(len(stacks[path].shape) for path in members)
        for axis in range(rank):
            if all(_stacks_on(axis, members[path], stacks[path].shape) for path in members):
                axes[layering] = axis
                break
    return axes


def _stacks_on(axis: int, layers: list[Shape], stacked: Shape) -> bool:
    axis = min(axis, len(layers[0]))
    return stacked == (*layers[0][:axis], len(layers), *layers[0][axis:])


class _Move(NamedTuple):
    """A rename of the prefix `old` to `new`."""

    old: Path
    new: Path

    def destination(self, path: Path) -> Path:
        return self.new + path[len(self.old) :]


class _Kind(NamedTuple):
    """A leaf's shape and family of dtype, which a rename does not change."""

    shape: Shape
    dtype: str


def _renames(difference: _Difference) -> Iterator[Edit]:
    return _RenameSearch(difference).renames()


class _RenameSearch:
    """Pairs look-alike leaves, and renames the shortest prefix under which all pair up."""

    def __init__(self, difference: _Difference) -> None:
        self._optimizer = difference.optimizer
        self._removed = dict(difference.removed)
        self._added = dict(difference.added)
        self._stored = PathTree((path, None) for path in difference.plan.sources)
        self._refused: set[_Move] = set()

        self._removed_of_kind = Counter(map(_kind, self._removed.values()))
        self._added_of_kind: dict[_Kind, list[Path]] = defaultdict(list)
        # Each list ends with its first path, since those that are paired are popped off.
        self._added_by_similarity: dict[object, list[Path]] = defaultdict(list)
        for path, leaf in reversed(self._added.items()):
            self._added_of_kind[_kind(leaf)].append(path)
            for similarity in _similarities(path, leaf):
                self._added_by_similarity[similarity].append(path)

        self._stored_moments: dict[Path, str] = {}
        self._wanted_moments: dict[Path, str] = {}
        if difference.optimizer:
            spec = difference.plan.request.spec
            stored = [
                difference.stored(path)._replace(path=path) for path in difference.plan.sources
            ]
            self._stored_moments = moment_names(stored, spec)
            self._wanted_moments = moment_names(list(difference.wanted.values()), spec)

    def renames(self) -> Iterator[Edit]:
        for path in list(self._removed):
            if path not in self._removed:  # An earlier rename has taken it along.
                continue
            move = self._find_move(path)
            if move:
                self._apply(move)
                yield Rename(format_path(move.old), format_path(move.new))

    def _find_move(self, path: Path) -> _Move | None:
        for partner in self._partners(path):
            for move in _moves(path, partner):
                if move not in self._refused and self._pairs_up(move):
                    return move
                self._refused.add(move)
        return None

    def _partners(self, path: Path) -> Iterator[Path]:
        """The added leaves that a removed one may have become, the likeliest first."""
        leaf = self._removed[path]
        for similarity in _similarities(path, leaf):
            alike = self._added_by_similarity.get(similarity, [])
            while alike and alike[-1] not in self._added:
                alike.pop()
            yield from reversed(alike[-_MAX_PARTNERS:])
        # Nothing in the names agrees, but it may be the only matrix of its shape on either side.
        kind = _kind(leaf)
        is_alone = self._removed_of_kind[kind] == 1 and len(self._added_of_kind[kind]) == 1
        if is_alone and len(leaf.shape) > 1:
            yield self._added_of_kind[kind][0]

    def _pairs_up(self, move: _Move) -> bool:
        """Whether every leaf that would move is unpaired, and would land on one like it."""
        for path, _ in self._stored.below(move.old):
            destination = move.destination(path)
            if path not in self._removed or destination not in self._added:
                return False
            if self._removed[path].shape != self._added[destination].shape:
                return False
            if self._optimizer and not self._is_same_moment(path, destination):
                return False
        return True

    def _is_same_moment(self, stored: Path, wanted: Path) -> bool:
        """Returns whether both are the same moment: Adam's `mu` is never Adafactor's `v`."""
        stored_name = self._stored_moments.get(stored, stored[-1])
        wanted_name = self._wanted_moments.get(wanted, wanted[-1])
        return stored_name == wanted_name

    def _apply(self, move: _Move) -> None:
        for found in self._stored.take(move.old):
            destination = move.destination(found.path)
            self._stored.put(destination, None)
            del self._removed[found.path]
            del self._added[destination]


def _kind(leaf: Leaf) -> _Kind:
    if dtypes.is_floating(leaf.dtype):
        return _Kind(leaf.shape, "float")
    return _Kind(leaf.shape, leaf.dtype)


def _similarities(path: Path, leaf: Leaf) -> Iterator[object]:
    """Keys that a renamed leaf shares with its old self, the most telling first."""
    kind = _kind(leaf)
    for position in range(len(path) - 1):
        yield kind, path[:position], path[position + 1 :]  # One segment differs.
    for position in range(len(path)):
        yield kind, path[position:]  # They end alike.
    yield kind, "sibling", path[:-1]


def _moves(old: Path, new: Path) -> Iterator[_Move]:
    """Yields the renames that take `old` to `new`, the widest first."""
    shared = 0  # How many segments they end in alike.
    while shared < min(len(old), len(new)) and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    for cut in range(shared, 0, -1):
        move = _Move(old[:-cut], new[:-cut])
        is_nested = starts_with(move.old, move.new) or starts_with(move.new, move.old)
        # `opt_state/0` to `opt_state/1/0` says more than `opt_state` to `opt_state/1`.
        if is_nested and is_index(old[-cut]):
            continue
        yield move
    yield _Move(old, new)


def grown(failed: Plan) -> list[Path]:
    """Returns the reshaped weights and moments of which a Resize would keep every value.

    Other state, such as a replay buffer, is left out. It would take the initial values for data.
    """
    if find_recount(failed):  # The new copies would be untrained.
        return []
    wanted = {leaf.path: leaf.shape for leaf in failed.request.wanted.leaves}
    leaves = failed.request.wanted.leaves
    # Batch statistics grow with the weights of their layer.
    resizable = {x.path for x in leaves if x.role is Role.PARAMS or x.type == "nnx.BatchStat"}
    for tree in moment_trees(leaves, failed.request.spec):
        resizable.update(moment.path for moment in tree.moments)
    paths = []
    for path in failed.paths_with(Fault.RESHAPED):
        source = failed.sources[path]
        is_resizable = path in resizable and source.leaf.role is not Role.FROZEN
        if is_resizable and _fits_inside(source.shape, wanted[path]):
            paths.append(path)
    return paths


def _fits_inside(inner: Shape, outer: Shape) -> bool:
    return len(inner) == len(outer) and all(map(operator.le, inner, outer))


def _resizes(differences: Sequence[_Difference]) -> Iterator[Edit]:
    chosen: set[Path] = set()
    unfit = set()
    for difference in differences:
        growing = grown(difference.plan)
        chosen.update(path for path in growing if difference.concerns(difference.wanted[path]))
        unfit |= set(difference.plan.paths_with(Fault.RESHAPED)).difference(growing)
    return map(Resize, widest(chosen - unfit, _all_wanted(differences)))


def _casts(differences: Sequence[_Difference]) -> Iterator[Edit]:
    by_dtype = defaultdict(set)
    for difference in differences:
        for path in difference.plan.paths_with(Fault.RETYPED):
            leaf, stored = difference.wanted[path], difference.stored(path)
            convertible = leaf.dtype in dtypes.BITS and not dtypes.is_key(stored.dtype)
            if convertible and difference.concerns(leaf):
                by_dtype[leaf.dtype].add(path)
    for dtype, paths in sorted(by_dtype.items()):
        yield from (Cast(text, dtype) for text in widest(paths, _all_wanted(differences)))


def _drops(differences: Sequence[_Difference]) -> Iterator[Edit]:
    chosen: set[Path] = set()
    kept: set[Path] = set()
    for difference in differences:
        paths = difference.plan.paths_with(Fault.REMOVED, Fault.UNSAVED)
        unwanted = {path for path in paths if difference.concerns(difference.stored(path))}
        chosen |= unwanted
        kept |= difference.plan.sources.keys() - unwanted
    return map(Drop, widest(chosen - kept, kept))


def _adds(differences: Sequence[_Difference]) -> Iterator[Edit]:
    chosen: set[Path] = set()
    for difference in differences:
        chosen |= difference.added.keys() & difference.plan.paths_with(Fault.ADDED)
    return map(Add, widest(chosen, _all_wanted(differences)))


def _all_wanted(differences: Sequence[_Difference]) -> set[Path]:
    paths: set[Path] = set()
    for difference in differences:
        paths.update(difference.wanted)
    return paths


def widest(chosen: set[Path], everything: set[Path]) -> list[str]:
    """Returns the shortest prefixes that cover `chosen` and nothing else of `everything`."""
    if not chosen:
        return []
    too_wide = set()
    for path in everything - chosen:
        for length in range(1, len(path) + 1):
            too_wide.add(path[:length])
    prefixes = []
    for path in sorted(chosen, key=sort_key):
        length = 1
        while length < len(path) and path[:length] in too_wide:
            length += 1
        prefixes.append(path[:length])
    return [format_path(prefix) for prefix in dict.fromkeys(prefixes)]


_MAX_PAIRS = 250_000  # Of one shape, that are weighed against each other.


def _leftover_renames(failed: Plan, roles: Set[Role]) -> list[Edit]:
    """Returns renames for the leaves of `roles` that would otherwise be dropped and added.

    This is the last resort after `_RenameSearch`. It pairs single leaves by how alike their paths
    are, and takes quadratic time.
    """
    wanted = {leaf.path: leaf for leaf in failed.request.wanted.persistent().leaves}
    moments = moment_names(list(wanted.values()), failed.request.spec)
    added, removed = defaultdict(list), defaultdict(list)
    for path in sorted(failed.paths_with(Fault.ADDED) + failed.forgiven_absent, key=sort_key):
        if wanted[path].role in roles:
            added[_shape_and_family(wanted[path])].append(wanted[path])
    for path in sorted(failed.paths_with(Fault.REMOVED) + failed.forgiven_spare, key=sort_key):
        source = failed.sources[path]
        stored = source.leaf._replace(path=path, shape=source.shape)
        removed[_shape_and_family(stored)].append(stored)
    pairs: dict[Path, Path] = {}
    for kind, leaves in added.items():
        if len(leaves) * len(removed[kind]) <= _MAX_PAIRS:
            pairs |= _pair(removed[kind], leaves, moments)
    return _widest_renames(pairs, PathTree((path, None) for path in failed.sources))


def _shape_and_family(leaf: Leaf) -> object:
    if dtypes.is_integer(leaf.dtype):
        return leaf.shape, "int"
    return leaf.shape, "float" if dtypes.is_floating(leaf.dtype) else leaf.dtype


def _pair(removed: list[Leaf], added: list[Leaf], moments: Mapping[Path, str]) -> dict[Path, Path]:
    """Pairs removed leaves with added ones, the most alike first.

    Leaves with no name in common pair up only if neither has another choice.
    """
    ranked = []
    for old in removed:
        for new in added:
            if _may_become(old, new, moments):
                ranked.append((_similarity(old.path, new.path), old.path, new.path))
    ranked.sort(key=lambda each: -each[0])
    choices = Counter(path for _, old, new in ranked for path in (old, new))
    pairs: dict[Path, Path] = {}
    taken = set()
    for similarity, old_path, new_path in ranked:
        is_plausible = similarity >= 1 or choices[old_path] == choices[new_path] == 1
        if is_plausible and old_path not in pairs and new_path not in taken:
            pairs[old_path] = new_path
            taken.add(new_path)
    return pairs


def _may_become(old: Leaf, new: Leaf, moments: Mapping[Path, str]) -> bool:
    """Returns whether a rename makes sense: weights stay weights, and moments keep their name."""
    if old.role is not None and (old.role is Role.OPT_STATE) != (new.role is Role.OPT_STATE):
        return False
    if new.role is Role.OPT_STATE:
        return (moments.get(new.path) or new.path[-1]) in old.path
    return set(moments.values()).isdisjoint(set(old.path) - set(new.path))


def _similarity(old: Path, new: Path) -> float:
    """Scores two paths by the names that they share, then their indices, then their shortness."""
    shared = Counter(old) & Counter(new)
    names = sum(count for key, count in shared.items() if not is_index(key))
    old_numbers = filter(is_index, reversed(old))
    new_numbers = filter(is_index, reversed(new))
    in_order = sum(a == b for a, b in zip(old_numbers, new_numbers, strict=False))
    return names + in_order / 100 + 1 / (1000 * (len(old) + len(new)))


def _widest_renames(pairs: dict[Path, Path], stored: PathTree[None]) -> list[Edit]:
    renames: list[Edit] = []
    left = dict(pairs)
    for old, new in pairs.items():
        if old not in left:
            continue
        while min(len(old), len(new)) > 1 and _moves_whole(old[:-1], new[:-1], left, stored):
            old, new = old[:-1], new[:-1]
        renames.append(Rename(format_path(old), format_path(new)))
        for path, _ in stored.below(old):
            left.pop(path, None)
    return renames


def _moves_whole(old: Path, new: Path, pairs: Mapping[Path, Path], stored: PathTree[None]) -> bool:
    return all(pairs.get(path) == new + path[len(old) :] for path, _ in stored.below(old))
