"""Suggests the edits that would mend a failed plan. They are printed, never applied."""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from schemagen.plan import dtypes, metadata
from schemagen.plan.dtypes import Shape
from schemagen.plan.edits import Accept, Add, Cast, Drop, Edit, Rename, Resize, Stack, Unstack
from schemagen.plan.inventory import Leaf
from schemagen.plan.migrate import leaves_in
from schemagen.plan.moments import moment_names, moment_trees
from schemagen.plan.paths import (
    CONFIG,
    EXTRAS,
    Path,
    PathTree,
    format_in_section,
    format_path,
    is_index,
    section_of,
    sort_key,
    starts_with,
)
from schemagen.plan.planner import Fault, Plan, plan
from schemagen.plan.recount import find_recount
from schemagen.plan.spec import Role

# Keeps the search linear where thousands of leaves look alike.
_MAX_PARTNERS = 8
_MAX_PAIRS = 250_000  # The most pairs of one shape that are all weighed against each other.

_OPTIMIZER = frozenset({Role.OPT_STATE})
_REST = frozenset({None, *Role}) - _OPTIMIZER  # Another writer's leaves may have no role.
_ALL = _OPTIMIZER | _REST
_WEIGHTS = frozenset({Role.PARAMS, Role.FROZEN})

_Roles = Set[Role | None]


class _Difference:
    """The leaves that a plan could not pair: wanted ones of `roles`, and stored ones.

    The stored ones are those of `stored_roles`, which are the same roles by default.
    """

    def __init__(self, failed: Plan, roles: _Roles, stored_roles: _Roles | None = None) -> None:
        self.plan = failed
        self.wanted = {leaf.path: leaf for leaf in failed.request.wanted.persistent().leaves}
        self.roles = roles

        self.added: dict[Path, Leaf] = {}
        for path in sorted(failed.paths_with(Fault.ADDED) + failed.allowed_absent, key=sort_key):
            if self.concerns(self.wanted[path]):
                self.added[path] = self.wanted[path]
        self.removed: dict[Path, Leaf] = {}
        for path in sorted(failed.paths_with(Fault.REMOVED) + failed.allowed_unread, key=sort_key):
            leaf = self.stored(path)
            if leaf.role in (stored_roles or roles):
                self.removed[path] = leaf

    def concerns(self, leaf: Leaf) -> bool:
        return leaf.role in self.roles

    def stored(self, path: Path) -> Leaf:
        """Returns the stored leaf that the edits so far have brought to `path`."""
        source = self.plan.sources[path]
        return source.leaf._replace(path=path, shape=source.shape)


class _SectionDifference(_Difference):
    """The config keys or the extras that a plan could not pair."""

    def __init__(self, failed: Plan, section: Path) -> None:
        self.plan = failed
        self.roles = {None}
        self.wanted = {leaf.path: leaf for leaf in leaves_in(section, failed.request.wanted) or ()}
        self.added = {path: x for path, x in self.wanted.items() if path not in failed.sources}
        gone = failed.paths_with(Fault.KEY_REMOVED, Fault.EXTRA_REMOVED)
        self.removed = {path: self.stored(path) for path in gone if section_of(path) == section}


class Suggestion(NamedTuple):
    """The suggested edits, and the plans that result from them."""

    edits: list[Edit]
    plans: list[Plan]  # As they are after the edits.


def suggest(plans: Sequence[Plan]) -> Suggestion:
    """Returns one list of edits for all the plans, after which each still loads what it did.

    Parameters come first in each phase, since their edits carry the moments along.
    """
    # The state with the most leaves says the most about a move.
    largest_first = sorted(plans, key=lambda each: -len(each.sources))
    found = Suggestion([], largest_first)
    if plans:
        found = _for_metadata(_for_leaves(_for_orders(found)))
    return found


def _for_orders(found: Suggestion) -> Suggestion:
    """Adds the renames that take each child of a reordered pytree to its new position.

    The outermost pytree comes first, and its edits may settle others, such as its moments.
    """
    for number, each in enumerate(found.plans):
        roles = {x.path[:n]: x.role for x in each.request.wanted.leaves for n in range(len(x.path))}
        paths = each.paths_with(Fault.REORDERED)
        for path in sorted(paths, key=lambda path: (roles.get(path) is Role.OPT_STATE, len(path))):
            if path in found.plans[number].paths_with(Fault.REORDERED):
                found = _with_edits(found, _reordering(found.plans[number], path))
    return found


def _reordering(failed: Plan, container: Path) -> list[Edit]:
    """Returns renames by way of free names: `0` to `to_1` and `1` to `to_0`, and then onwards."""
    stored, wanted = failed.request.stored.metadata, failed.request.wanted.metadata
    occupied = {path[: len(container) + 1] for path in failed.sources}
    there: list[Edit] = []
    back: list[Edit] = []
    for path, old, new in metadata.moved_children(stored, wanted):
        if path == container and (*path, str(old)) in occupied:
            start, free, end = (format_path((*path, f"{x}")) for x in (old, f"to_{new}", new))
            there.append(Rename(start, free))
            back.append(Rename(free, end))
    # A child that is gone makes room for one that takes its position.
    kept = set(wanted.orders[container])
    ends = {edit.patterns().new for edit in back} & occupied
    for position, name in enumerate(stored.orders[container]):
        if name not in kept and (*container, str(position)) in ends:
            there.append(Drop(format_path((*container, str(position)))))
    return there + back


def _for_metadata(found: Suggestion) -> Suggestion:
    """Adds the edits for the config, the extras, the optimizer's classes and initial values."""
    for section in (CONFIG, EXTRAS):  # All variants have the same, so one plan tells.
        renames = _possible_renames(_SectionDifference(found.plans[0], section))
        found = _with_edits(found, list(renames))
    remedies = {
        Drop: (Fault.KEY_REMOVED, Fault.EXTRA_REMOVED, Fault.EXTRA_RETYPED),
        Add: (Fault.EXTRA_ADDED,),
        Accept: (Fault.KEY_CHANGED, Fault.CLASS_CHANGED, Fault.INITIAL_CHANGED),
    }
    for edit, faults in remedies.items():
        paths = {path for each in found.plans for path in each.paths_with(*faults)}
        texts = [format_in_section(path) for path in sorted(paths, key=sort_key)]
        found = _with_edits(found, [edit(text) for text in texts])
    return found


def _for_leaves(found: Suggestion) -> Suggestion:
    """Adds the edits for the leaves of the state."""
    searches = [
        (_restacks, _REST, _REST),
        (_likely_renames, _REST, _REST),
        (_restacks, _OPTIMIZER, _OPTIMIZER),
        (_likely_renames, _OPTIMIZER, _OPTIMIZER),
        # These are the last resort, before a leaf is dropped and another one is added.
        (_possible_renames, _WEIGHTS, _ALL),
        (_possible_renames, _ALL, _ALL),
    ]
    for find_moves, roles, stored_roles in searches:
        for number in range(len(found.plans)):
            if found.plans[number].problems:
                moves = find_moves(_Difference(found.plans[number], roles, stored_roles))
                found = _with_harmless(found, list(moves), number)

    for phase in ([_resizes, _casts], [_drops], [_adds]):
        for roles, find_edits in itertools.product((_REST, _OPTIMIZER), phase):
            if not any(each.problems for each in found.plans):
                return found
            differences = [_Difference(each, roles) for each in found.plans]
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
    """Returns each layering that turns some of `layers` into `stacks`, with its axis.

    Three leaves `layers/*/kernel` of shape (4, 8) make one `layers/kernel` of shape (4, 3, 8) on
    axis 1.
    """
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


_Pairs = Iterator[tuple[Path, Path]]  # A removed leaf, and an added one that it may have become.


def _likely_renames(difference: _Difference) -> Iterator[Edit]:
    search = _RenameSearch(difference)
    return search.renames(search.likely_pairs())


def _possible_renames(difference: _Difference) -> Iterator[Edit]:
    search = _RenameSearch(difference)
    return search.renames(search.possible_pairs())


class _RenameSearch:
    """Turns pairs of look-alike leaves into renames of the shortest prefixes that fit."""

    def __init__(self, difference: _Difference) -> None:
        self._difference = difference
        self._removed = dict(difference.removed)
        self._added = dict(difference.added)
        self._stored = PathTree((path, None) for path in difference.plan.sources)
        self._refused: set[_Move] = set()
        self._removed_of_kind = _by_kind(self._removed)
        self._added_of_kind = _by_kind(self._added)

    @functools.cached_property
    def _stored_moments(self) -> dict[Path, str]:
        stored = [self._difference.stored(path) for path in self._difference.plan.sources]
        return moment_names(stored, self._difference.plan.request.spec)

    @functools.cached_property
    def _wanted_moments(self) -> dict[Path, str]:
        wanted = list(self._difference.wanted.values())
        return moment_names(wanted, self._difference.plan.request.spec)

    @functools.cached_property
    def _moment_names(self) -> set[str]:
        return set(self._wanted_moments.values())

    def renames(self, pairs: _Pairs) -> Iterator[Edit]:
        """Yields a rename for each pair whose leaves no earlier rename has taken along."""
        for old, new in pairs:
            if old not in self._removed or new not in self._added:
                continue
            for move in _moves(old, new):
                if move not in self._refused and self._pairs_up(move):
                    self._apply(move)
                    yield Rename(format_in_section(move.old), format_in_section(move.new))
                    break
                self._refused.add(move)

    def likely_pairs(self) -> _Pairs:
        """Yields the pairs whose paths differ in one place or end alike, in linear time."""
        # Each list ends with its first path, since those that are paired are popped off.
        index: dict[object, list[Path]] = defaultdict(list)
        for path, leaf in reversed(self._added.items()):
            for key in _similarities(path, leaf):
                index[key].append(path)
        for path, leaf in list(self._removed.items()):
            for key in _similarities(path, leaf):
                if path not in self._removed:
                    break
                alike = index.get(key, [])
                while alike and alike[-1] not in self._added:
                    alike.pop()
                yield from ((path, partner) for partner in reversed(alike[-_MAX_PARTNERS:]))
            # The only matrix of its shape on either side pairs up, even if no name agrees.
            removed, added = self._removed_of_kind[_kind(leaf)], self._added_of_kind[_kind(leaf)]
            if len(removed) == len(added) == 1 and len(leaf.shape) > 1:
                yield path, added[0]

    def possible_pairs(self) -> _Pairs:
        """Yields all pairs of one shape, the most alike first, in quadratic time.

        Leaves with no name in common are a pair only if neither has another choice.
        """
        pairs: list[tuple[Path, Path]] = []
        for kind, added in self._added_of_kind.items():
            removed = self._removed_of_kind[kind]
            if len(removed) * len(added) <= _MAX_PAIRS:
                pairs += (x for x in itertools.product(removed, added) if self._may_become(*x))
        choices = Counter(itertools.chain.from_iterable(pairs))
        scores = {pair: _similarity(*pair) for pair in pairs}
        for old, new in sorted(pairs, key=lambda pair: -scores[pair]):
            if scores[old, new] >= 1 or choices[old] == choices[new] == 1:
                yield old, new

    def _pairs_up(self, move: _Move) -> bool:
        """Returns whether every leaf that would move is unpaired, and lands on one like it."""
        for path, _ in self._stored.below(move.old):
            destination = move.destination(path)
            if path not in self._removed or destination not in self._added:
                return False
            if not self._may_become(path, destination):
                return False
        return True

    def _may_become(self, old: Path, new: Path) -> bool:
        """Returns whether a leaf would keep its shape, and stay a weight or the same moment."""
        stored, wanted = self._removed[old], self._added[new]
        is_moment = wanted.role is Role.OPT_STATE
        has_grown = is_moment and _fits_inside(stored.shape, wanted.shape)  # With its weight.
        if stored.shape != wanted.shape and not has_grown:
            return False
        if stored.role is not None and (stored.role is Role.OPT_STATE) != is_moment:
            return False
        if is_moment:  # Adam's `mu` is never Adafactor's `v`, whatever their shapes.
            name = self._wanted_moments.get(new, new[-1])
            stored_name = self._stored_moments.get(old)
            return name in old if stored_name is None else name == stored_name
        # A leaf without a role is a moment if its path has a moment's name, such as `mu`.
        return stored.role is not None or self._moment_names.isdisjoint(set(old) - set(new))

    def _apply(self, move: _Move) -> None:
        for found in self._stored.take(move.old):
            destination = move.destination(found.path)
            self._stored.put(destination, None)
            del self._removed[found.path]
            del self._added[destination]


def _by_kind(leaves: Mapping[Path, Leaf]) -> dict[_Kind, list[Path]]:
    groups = defaultdict(list)
    for path, leaf in leaves.items():
        groups[_kind(leaf)].append(path)
    return groups


def _kind(leaf: Leaf) -> _Kind:
    if section_of(leaf.path):  # A renamed key keeps its value, and a renamed extra its type.
        return _Kind((), f"{leaf.type} {leaf.value}")
    if dtypes.is_floating(leaf.dtype):
        return _Kind(leaf.shape, "float")
    if dtypes.is_integer(leaf.dtype):
        return _Kind(leaf.shape, "int")
    return _Kind(leaf.shape, leaf.dtype)


def _similarity(old: Path, new: Path) -> float:
    """Scores two paths by the names that they share, then their indices, then their shortness."""
    shared = Counter(old) & Counter(new)
    names = sum(count for key, count in shared.items() if not is_index(key))
    names -= len(section_of(old))  # All the keys of a config share that much.
    old_numbers = filter(is_index, reversed(old))
    new_numbers = filter(is_index, reversed(new))
    in_order = sum(a == b for a, b in zip(old_numbers, new_numbers, strict=False))
    return names + in_order / 100 + 1 / (1000 * (len(old) + len(new)))


def _similarities(path: Path, leaf: Leaf) -> Iterator[object]:
    """Keys that a renamed leaf shares with its old self, the most telling first."""
    kind = _kind(leaf)
    for position in range(len(path) - 1):
        yield kind, path[:position], path[position + 1 :]  # One segment differs.
    for position in range(len(path)):
        yield kind, path[position:]  # They end alike.
    yield kind, "sibling", path[:-1]


def _moves(old: Path, new: Path) -> Iterator[_Move]:
    """Yields the renames that take `old` to `new`, the widest first.

    For `enc/fc/bias` and `body/fc/bias`, they rename `enc`, then `enc/fc`, then the leaf alone.
    """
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
    needed: set[Path] = set()
    for difference in differences:
        paths = difference.plan.paths_with(Fault.REMOVED, Fault.UNSAVED)
        unwanted = {path for path in paths if difference.concerns(difference.stored(path))}
        chosen |= unwanted
        needed |= difference.plan.sources.keys() - unwanted
    return map(Drop, widest(chosen - needed, needed))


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
