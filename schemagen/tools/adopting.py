"""Derives a schema from an existing Orbax run, for `schemagen init --from`.

The schema restores that run, and writes new checkpoints with the same Orbax items (the named
trees of a checkpoint, such as `params`), so that the old code can still read them.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import jax

from schemagen import hosts
from schemagen.checkpoint import readers
from schemagen.checkpoint.readers.orbax_metadata import OrbaxCheckpoint
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.restore.tasks import read_source
from schemagen.errors import DamageError, MismatchError, UsageError, listing
from schemagen.plan.advice import widest
from schemagen.plan.dtypes import Shape
from schemagen.plan.edits import Add
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Leaf, UnroutedState
from schemagen.plan.paths import Path, any_covers, format_path
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import ARRAY, Collection, Role, Spec
from schemagen.schema.compiler import starter
from schemagen.state.containers import to_path
from schemagen.state.flat import Flat
from schemagen.state.skeletons.items import own_tree
from schemagen.state.survey import Rules
from schemagen.storage import names
from schemagen.storage.run import Run
from schemagen.tools.tracing_factories import unrouted_state_of
from schemagen.tools.verify import verify


class Adoption(NamedTuple):
    """A schema derived from another writer's run, and the checkpoint it was checked against."""

    spec: Spec
    origin: Origin


class _Match(NamedTuple):
    """The subtree of the state that one item of the old checkpoint holds."""

    inner: Path  # Where it lies within the item: `params`, if the item is `{"params": weights}`.
    root: Path
    numbers: frozenset[int]  # The indices of the state's leaves that the item holds.


def adopt(name: str, flat: Flat, run: str) -> Adoption:
    """Derives a schema called `name` for the state `flat` from the latest checkpoint of `run`.

    It raises unless that checkpoint is intact and restores under the schema.
    """
    origin = read_step(Run(run), None, lambda origin: origin, hosts.alone)
    assert origin.copy is not None
    checkpoint = readers.describe(origin.copy.place)
    if not origin.manifest.inventory.is_foreign:
        raise UsageError(f"schemagen wrote {origin.name}, so the run has a schema already.")
    # A tree that was saved by itself counts as one item, named "".
    if not isinstance(checkpoint, OrbaxCheckpoint) or "" in checkpoint.items:
        raise UsageError(
            f"{origin.name} is a bare tree, and has no items to keep. Leave `--from` out: any "
            "schema that fits the state restores it."
        )
    state = unrouted_state_of(flat)
    matches, pure_dicts = _match_items(checkpoint, flat, state.leaves, origin.name)
    held = frozenset().union(*(match.numbers for match in matches.values()))
    items = {format_path((item, *x.inner)): format_path(x.root) for item, x in matches.items()}
    spec = Spec(name, (), "items", items=items, pure_dicts=pure_dicts)
    spec = _with_collections(spec, flat, state, held)
    spec = replace(spec, step_name=names.format_of(origin.copy.place.name))
    plan = _plan_same_form(spec, flat, origin)
    damage = verify(origin.copy.place, checkpoint)
    if damage:
        raise DamageError(f"{origin.name} is damaged:{listing(damage)}", damage)
    if _counts_from_0(plan, origin, names.step_number(origin.copy.place.name) or 0):
        spec = replace(spec, counts_from=0)
    return Adoption(spec, origin)


def _counts_from_0(plan: Plan, origin: Origin, number: int) -> bool:
    """Returns whether the checkpoint's Step shows that its `number` is an index from 0."""
    for load in plan.loads:
        if load.wanted.role is Role.STEP:
            step = int(read_source(origin.name, origin.open(), load.source).max())
            # Keras names a checkpoint after its count of updates, or else after its epoch, from 0.
            is_epoch = starter.is_keras_counter(load.wanted.path) and step > number
            return is_epoch or step == number + 1
    return False


def _match_items(
    checkpoint: OrbaxCheckpoint, flat: Flat, leaves: Sequence[Leaf], where: str
) -> tuple[dict[str, _Match], bool]:
    """Finds the subtree of the state that each item of the checkpoint holds.

    It also returns whether the old code saved pure dicts in place of `nnx.State`s.
    """
    stored: dict[str, dict[Path, Shape]] = defaultdict(dict)
    for leaf in checkpoint.manifest.inventory.leaves:
        item, path = checkpoint.locate(leaf)
        stored[item][path] = leaf.shape
    unmatched: list[str] = []
    for pure_dicts in (False, True):
        tree = own_tree(flat, range(len(leaves)), pure_dicts=pure_dicts)
        places = {to_path(keys): number for keys, number in jax.tree.leaves_with_path(tree)}
        matches: dict[str, _Match] = {}
        for item, shapes in sorted(stored.items(), key=lambda pair: -len(pair[1])):
            found = _match(item, shapes, places, leaves, matches)
            if found is not None:
                matches[item] = found
        lacking = sorted(stored.keys() - matches.keys() - checkpoint.manifest.extras.keys())
        if not lacking:
            return _with_distinct_roots(dict(sorted(matches.items())), stored), pure_dicts
        unmatched = unmatched or [
            f"{item}, which has {format_path(min(stored[item]))}" for item in lacking
        ]
    raise MismatchError(
        f"No part of the state has the paths and shapes of these items of {where}. Make the "
        "factory (the `module:function` given to `init`) return all that the old code saves, in "
        f"the same structure:{listing(unmatched)}"
    )


def _wrapper_keys(paths: Iterable[Path]) -> Path:
    """Returns the keys that all of an item's paths begin with, short of a leaf's own name."""
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)
    return tuple(keys[0] for keys in shared)


def _with_distinct_roots(
    matches: Mapping[str, _Match], stored: Mapping[str, Mapping[Path, Shape]]
) -> dict[str, _Match]:
    """Narrows an item that shares its root with another, since a leaf lies in the narrowest.

    If `train_state` and `params = {"params": weights}` both fit the whole state, the second becomes
    `params/params`, at the root `params`.
    """
    distinct = dict(matches)
    for item in sorted(matches, key=lambda item: -len(_wrapper_keys(stored[item]))):
        inner, root, numbers = distinct[item]
        is_shared = sum(other.root == root for other in distinct.values()) > 1
        next_key = _wrapper_keys(stored[item])[len(inner) :][:1]
        if is_shared:
            distinct[item] = _Match(inner + next_key, root + next_key, numbers)
    return distinct


def _subtrees_like(
    shapes: Mapping[Path, Shape], inner: Path, places: Mapping[Path, int], leaves: Sequence[Leaf]
) -> Iterator[_Match]:
    """Yields each subtree of the state that has the paths and shapes of an item below `inner`."""
    wanted = {path[len(inner) :]: shape for path, shape in shapes.items()}
    sample = min(wanted)
    for place in places:
        if place[-len(sample) :] != sample:
            continue
        root = place[: -len(sample)]
        numbers = {path: places[root + path] for path in wanted if root + path in places}
        found = {path: leaves[number].shape for path, number in numbers.items()}
        if found == wanted:
            yield _Match(inner, root, frozenset(numbers.values()))


def _match(
    item: str,
    shapes: dict[Path, Shape],
    places: dict[Path, int],
    leaves: Sequence[Leaf],
    taken: dict[str, _Match],
) -> _Match | None:
    """Returns the best subtree that has an item's paths and shapes and is not `taken`, or None.

    An item `ema` with the one path `w` may fit at `params/w` and at `ema/w`. It takes `ema`.
    """
    held = frozenset().union(*(other.numbers for other in taken.values()))
    wrapper = _wrapper_keys(shapes)
    fitting: list[_Match] = []
    for depth in range(len(wrapper) + 1):  # The old code may have wrapped the subtree in dicts.
        subtrees = _subtrees_like(shapes, wrapper[:depth], places, leaves)
        fitting = [match for match in subtrees if held.isdisjoint(match.numbers)]
        if fitting:
            break
    # Several subtrees may fit. A model and its copy differ only by name, so the name counts first.
    # An optimizer's moments mirror the weights but lie deeper, so the shallowest wins a tie.
    ranks = [
        (each.root != (item,), _name_distance(item, each.root), len(each.root)) for each in fitting
    ]
    best = [each for each, rank in zip(fitting, ranks, strict=True) if rank == min(ranks)]
    if len(best) > 1:
        paths = " or ".join(format_path(each.root) for each in best)
        raise MismatchError(
            f"The item {item} could be {paths}. In the state, give the right one the item's name."
        )
    return best[0] if best else None


def _name_distance(item: str, root: Path) -> int:
    """Returns a score that is lower the more words `item` shares with the first key of `root`."""
    return -len(set(re.split(r"[\W_]+", item)) & set(re.split(r"[\W_]+", "/".join(root[:1]))))


def _with_collections(spec: Spec, flat: Flat, state: UnroutedState, held: Set[int]) -> Spec:
    """Adds collections to `spec` so that it saves every leaf that the old checkpoints hold.

    `held` has the indices of those leaves. Weights that the old checkpoints lack become Frozen, and
    a migration adds the other missing leaves. Random state, such as a PRNG key, needs no migration,
    since a restore allows another writer's checkpoint to lack it.
    """
    paths = {state.leaves[number].path for number in held}
    # `starter.fit` makes settings, such as dropout rates, Ephemeral. Those that the old code saved
    # must still be saved, so they lose the mark.
    leaves = [x._replace(setting=x.setting and x.path not in paths) for x in state.leaves]
    spec = replace(spec, collections=tuple(starter.fit(state._replace(leaves=leaves))))
    routed = Rules(spec, ancestry=state.ancestry).route(flat).leaves
    in_old_steps = [leaf for leaf in routed if leaf.path in paths]
    unsaved = {leaf.collection for leaf in in_old_steps if not (leaf.role and leaf.role.saved)}
    collections = [_saved(each) if each.name in unsaved else each for each in spec.collections]
    spec = replace(spec, collections=tuple(collections))

    routed = Rules(spec, ancestry=state.ancestry).route(flat).leaves
    everything = {leaf.path for leaf in routed}
    lacking = [leaf for leaf in routed if leaf.is_written and leaf.path not in paths]
    base = [leaf for leaf in lacking if leaf.role is Role.PARAMS]
    if base:
        spec = replace(spec, collections=(*spec.collections, _frozen(spec, base, everything)))
    others = [leaf for leaf in lacking if leaf.role is not Role.PARAMS]
    roots = list(spec.item_roots.values())
    # The old code expects no new leaves in its items. `beside` moves them to a separate item.
    beside = {leaf.path for leaf in others if any_covers(roots, leaf.path)}
    spec = replace(spec, beside=tuple(widest(beside, everything)))
    added = {leaf.path for leaf in others if not (leaf.is_random or leaf.is_raw_key)}
    if not added:
        return spec
    return replace(spec, version=2, migrations={2: tuple(map(Add, widest(added, everything)))})


def _saved(collection: Collection) -> Collection:
    """Returns a Frozen or Ephemeral collection with a role whose values are saved."""
    return replace(collection, role=Role.PARAMS if collection.role is Role.FROZEN else Role.AUX)


def _frozen(spec: Spec, base: Sequence[Leaf], everything: set[Path]) -> Collection:
    """Returns a Frozen collection for `base`, with selectors narrower than those of the Params."""
    types = sorted({leaf.type for leaf in base} - {ARRAY})
    paths = {leaf.path for leaf in base}
    params = spec.prefixes_of(Role.PARAMS)
    # A dummy path below each Params prefix keeps `widest` from choosing that prefix or a wider one.
    under = widest(paths, everything | {(*prefix, "") for prefix in params})
    name = "frozen" if any(each.name == "base" for each in spec.collections) else "base"
    return Collection(name, Role.FROZEN, tuple(types), tuple(under))


def _plan_same_form(spec: Spec, flat: Flat, origin: Origin) -> Plan:
    """Plans the old checkpoint's restore, and raises unless new ones would have the same leaves."""
    wanted = Rules(spec, ancestry=unrouted_state_of(flat).ancestry).survey(flat).inventory
    plan = resolve(Request(spec, origin.manifest.leaves_for(spec, wanted), wanted))
    if plan.problems:
        raise mismatch_error(plan, origin.name)
    loaded = {load.wanted.path for load in plan.loads}
    in_items = [leaf for leaf in wanted.leaves if leaf.disk and leaf.disk[0] in spec.item_names]
    more = [format_path(leaf.path) for leaf in in_items if leaf.path not in loaded]
    if more or plan.ignored:
        differing = more + list(map(format_path, plan.ignored))
        raise MismatchError(
            f"New checkpoints would not have the form of {origin.name}:{listing(differing)}"
        )
    return plan
