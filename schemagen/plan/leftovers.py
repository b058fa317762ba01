"""The advice's last resort: pairs the leaves that it would drop with those that it would add."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set

from schemagen.plan import dtypes
from schemagen.plan.edits import Edit, Rename
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import moment_names
from schemagen.plan.paths import Path, is_index, sort_key, spell
from schemagen.plan.pathtree import PathTree
from schemagen.plan.planner import Fault, Plan
from schemagen.plan.spec import Role

_MAX_PAIRS = 250_000  # Of one shape, that are weighed against each other.


def leftover_renames(failed: Plan, roles: Set[Role]) -> list[Edit]:
    """For the wanted leaves of those roles."""
    wanted = {leaf.path: leaf for leaf in failed.request.wanted.persistent().leaves}
    moments = moment_names(list(wanted.values()), failed.request.spec)
    added, removed = defaultdict(list), defaultdict(list)
    for path in sorted(failed.paths_with(Fault.ADDED) + failed.forgiven_absent, key=sort_key):
        if wanted[path].role in roles:
            added[_kind(wanted[path])].append(wanted[path])
    for path in sorted(failed.paths_with(Fault.REMOVED) + failed.forgiven_spare, key=sort_key):
        source = failed.sources[path]
        stored = source.leaf._replace(path=path, shape=source.shape)
        removed[_kind(stored)].append(stored)
    pairs: dict[Path, Path] = {}
    for kind, leaves in added.items():
        if len(leaves) * len(removed[kind]) <= _MAX_PAIRS:
            pairs |= _pair(removed[kind], leaves, moments)
    return _widest_renames(pairs, PathTree((path, None) for path in failed.sources))


def _kind(leaf: Leaf) -> object:
    if dtypes.is_integer(leaf.dtype):
        return leaf.shape, "int"
    return leaf.shape, "float" if dtypes.is_floating(leaf.dtype) else leaf.dtype


def _pair(removed: list[Leaf], added: list[Leaf], moments: Mapping[Path, str]) -> dict[Path, Path]:
    """The most alike first. Leaves with no name in common pair up only if there is no choice."""
    ranked = []
    for old in removed:
        for new in added:
            if _may_become(old, new, moments):
                ranked.append((_likeness(old.path, new.path), old.path, new.path))
    ranked.sort(key=lambda each: -each[0])
    choices = Counter(path for _, old, new in ranked for path in (old, new))
    pairs: dict[Path, Path] = {}
    taken = set()
    for likeness, old_path, new_path in ranked:
        is_plausible = likeness >= 1 or choices[old_path] == choices[new_path] == 1
        if is_plausible and old_path not in pairs and new_path not in taken:
            pairs[old_path] = new_path
            taken.add(new_path)
    return pairs


def _may_become(old: Leaf, new: Leaf, moments: Mapping[Path, str]) -> bool:
    """Adam's `mu` is not Adafactor's `v`, whatever their shapes, and no weight is a moment."""
    if old.role is not None and (old.role is Role.OPT_STATE) != (new.role is Role.OPT_STATE):
        return False
    if new.role is Role.OPT_STATE:
        return (moments.get(new.path) or new.path[-1]) in old.path
    return set(moments.values()).isdisjoint(set(old.path) - set(new.path))


def _likeness(old: Path, new: Path) -> float:
    """How many segments they share. The fewer others they have, the more."""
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
        renames.append(Rename(spell(old), spell(new)))
        for path, _ in stored.below(old):
            left.pop(path, None)
    return renames


def _moves_whole(old: Path, new: Path, pairs: Mapping[Path, Path], stored: PathTree[None]) -> bool:
    return all(pairs.get(path) == new + path[len(old) :] for path, _ in stored.below(old))
