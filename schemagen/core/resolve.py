"""Chooses the reading and the migrations that apply to a checkpoint, and plans with them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from schemagen.core import layouts
from schemagen.core.edits import Edit, Rename
from schemagen.core.errors import SchemaError, VersionError
from schemagen.core.inventory import Inventory
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Fault, Plan, Problem, Request, plan
from schemagen.core.recognise import Reading, as_nnx_twin, as_own_tree, readings


def resolve(request: Request) -> Plan:
    """Plans a restore. The schema's migrations run before the request's own edits."""
    histories, failed = list(_histories(request)), []
    for attempt in _attempts(request, histories):
        if not attempt.problems:
            return attempt
        failed.append(attempt)
    return failed[0]


def _attempts(request: Request, histories: list[tuple[Edit, ...]]) -> Iterator[Plan]:
    """A TrainState's leaves have two spellings: their own, and that of its NNX twin."""
    stored, wanted = request.stored, request.wanted
    theirs, ours = layouts.named(stored.layout), layouts.named(wanted.layout)

    def twin(inventory: Inventory) -> Inventory:
        if layouts.named(inventory.layout) is not layouts.TRAIN_STATE:
            return inventory
        pairs = zip(inventory.leaves, as_nnx_twin(inventory.leaves, request.spec), strict=True)
        return replace(inventory, leaves=tuple(x._replace(path=y.path) for x, y in pairs))

    if stored.schema is None or (theirs.passes_through and not ours.own_tree):
        yield _best_reading(request, histories)
    elif ours.passes_through:
        yield _best_plan(replace(request, stored=twin(stored)), histories)
    else:
        if theirs.passes_through:
            leaves = tuple(as_own_tree(stored.leaves, wanted.leaves))
            yield _best_plan(replace(request, stored=replace(stored, leaves=leaves)), histories)
        else:
            yield _best_plan(request, histories)
        if ours.own_tree and (any(histories) or request.edits or not theirs.own_tree):
            yield _best_plan(replace(request, stored=twin(stored), wanted=twin(wanted)), histories)
        elif theirs.own_tree and not ours.own_tree:
            yield _best_reading(request, histories)


def _best_reading(request: Request, histories: list[tuple[Edit, ...]]) -> Plan:
    stored = request.stored
    tree = [leaf._replace(path=leaf.disk, role=None) for leaf in stored.leaves if leaf.disk]
    fitting: list[tuple[Reading, Plan]] = []
    failing = []
    for reading in readings(tree, request.wanted, request.spec):
        attempt = _best_plan(replace(request, stored=reading.inventory), histories)
        attempt = _with_contests(attempt, reading)
        if attempt.problems:
            failing.append(attempt)
        else:
            fitting.append((reading, attempt))
    if not fitting:
        return min(failing, key=_cost)

    fitting.sort(key=lambda pair: _cost(pair[1]))
    (reading, best), *others = fitting
    for rival_reading, rival in others:
        if difference := _unsettled_difference(best, rival):
            path, mine, theirs = difference
            detail = (
                f"it is {spell(mine)} as {reading.form}, and {spell(theirs)} as "
                f"{rival_reading.form}. {_settle(mine, theirs, path)}"
            )
            return replace(best, problems=[Problem(Fault.AMBIGUOUS, path, detail)])
    return best


def _histories(request: Request) -> Iterator[tuple[Edit, ...]]:
    """The chains of migrations that may lead from the checkpoint to today, likeliest first."""
    spec, stored = request.spec, request.stored
    if stored.schema == spec.name:
        if stored.version > spec.version:
            raise VersionError(
                f"The checkpoint was written by version {stored.version} of schema {spec.name!r}, "
                f"which is later than this code's version {spec.version}. Run the newer code."
            )
        if gaps := spec.migration_gaps(stored.version):
            raise SchemaError(
                f"The checkpoint has version {stored.version} of schema {spec.name!r}, which has "
                f"no migration to version {gaps[0]}. Add `{gaps[0]}: [...]` to its migrations."
            )
        yield spec.edits_since(stored.version)
    elif stored.schema is not None:  # It shares our history only if one schema extends the other.
        yield from dict.fromkeys([spec.edits_since(stored.version), ()])
    else:  # Another writer records no version.
        versions = sorted({spec.version, *(v - 1 for v in spec.migrations)}, reverse=True)
        yield from dict.fromkeys(map(spec.edits_since, versions))


def _best_plan(request: Request, histories: list[tuple[Edit, ...]]) -> Plan:
    attempts = (plan(replace(request, edits=history + request.edits)) for history in histories)
    best, *others = sorted(attempts, key=_cost)
    for rival in others:
        if difference := _unsettled_difference(best, rival):
            path, mine, theirs = map(spell, difference)
            doubt = (
                f"has no version of this schema, and fits more than one. {path} was loaded from "
                f"{mine}; under other migrations it would be {theirs}. If so, pass those edits."
            )
            return replace(best, doubt=doubt)
    return best


def _cost(attempt: Plan) -> tuple[int, int, int]:
    """Of plans that can be carried out, the one that loads the most costs the least."""
    astray = attempt.paths_with(Fault.ADDED, Fault.REMOVED)
    unloaded = len(attempt.initialized) + len(attempt.forgiven_spare)
    unloaded += sum(source is None for source in attempt.frozen.values())
    # A leaf that was found but differs says more about the reading than one that was not.
    return bool(attempt.problems), len(attempt.problems) + 2 * len(astray), unloaded


def _with_contests(attempt: Plan, reading: Reading) -> Plan:
    """Where two stored leaves claim one path, says so instead of listing three strays."""
    rivals = defaultdict(list)
    for disk, path in reading.contested.items():
        rivals[path].append(disk)
    unsettled = {
        p: disks for p, disks in rivals.items() if any(d in attempt.sources for d in disks)
    }
    strays = {*unsettled, *(disk for disks in unsettled.values() for disk in disks)}
    problems = [problem for problem in attempt.problems if problem.path not in strays]
    for path, (first, second, *_) in unsettled.items():
        detail = (
            f"both {spell(first)} and {spell(second)} could be it. {_settle(first, second, path)}"
        )
        problems.append(Problem(Fault.AMBIGUOUS, path, detail))
    return replace(attempt, problems=problems)


def _settle(chosen: Path, other: Path, path: Path) -> str:
    while chosen[1:] and other[1:] and path[1:] and chosen[-1] == other[-1] == path[-1]:
        if chosen[:-1] == other[: len(chosen) - 1] or other[:-1] == chosen[: len(other) - 1]:
            break
        chosen, other, path = chosen[:-1], other[:-1], path[:-1]
    rename = Rename(spell(chosen), spell(path))
    return f'For the first, pass edits=[Drop("{spell(other)}"), {rename}]'


def _unsettled_difference(first: Plan, second: Plan) -> tuple[Path, Path, Path] | None:
    """For plans of equal cost: a wanted path, and the two places that they would load it from."""
    if _cost(first) != _cost(second):
        return None
    theirs = {load.wanted.path: load.source.leaf.disk for load in second.loads}
    for wanted, source, *_ in first.loads:
        mine, other = source.leaf.disk, theirs.get(wanted.path)
        if mine and other and mine != other:
            return wanted.path, mine, other
    return None
