"""Chooses the reading, the migrations and the edits that apply to a checkpoint, and plans.

A checkpoint without this schema's version may have several *readings*, which are ways to map its
tree to the state's paths, and may need any of the migrations. Each possibility is planned, and the
plan that fits best wins. An edit that matches nothing is called *idle*.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from schemagen.errors import SchemaError, VersionError
from schemagen.plan import layouts
from schemagen.plan.edits import Add, Edit, Rename
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.layouts import AUX_KEY
from schemagen.plan.paths import Path, format_path, section_of, starts_with
from schemagen.plan.planner import METADATA_FAULTS, Fault, Plan, Problem, Request, plan
from schemagen.plan.recognise import Reading, as_nnx_twin, as_own_tree, readings
from schemagen.plan.spec import Spec

_Chain = tuple[Edit, ...]  # The edits of all migrations since some version.

_SETTLE = (
    "Pass the edits that it needs as `edits=`. If it needs none, restore it once with a schema "
    "that has no migrations, and save it with this one"
)


class _Fit(NamedTuple):
    """A plan without problems, and the form of tree that it takes the checkpoint for."""

    form: str
    plan: Plan


class _Cost(NamedTuple):
    """A measure of how badly a plan fits, compared field by field.

    Among plans that work, the one that loads the most leaves costs the least.
    """

    fails: bool
    faults: int
    unloaded: int


class _Disagreement(NamedTuple):
    """A wanted path, and the two places on disk that it could be loaded from."""

    path: Path
    chosen: Path
    other: Path


def resolve(request: Request) -> Plan:
    """Plans a restore. The schema's migrations run before the request's own edits."""
    request = replace(request, is_guess=request.stored.schema != request.spec.name)
    fits = []
    failed = []
    for attempt in _attempts(request, _migration_chains(request)):
        if attempt.problems:
            failed.append(attempt)
        elif attempt.idle:  # Try on: the idle edits may be meant for the next attempt's paths.
            fits.append(attempt)
        else:
            return attempt
    if not fits:
        return failed[0]
    return min(fits, key=lambda attempt: len(attempt.idle))


def _attempts(request: Request, chains: list[_Chain]) -> Iterator[Plan]:
    """Yields the best plan for each way to name the leaves, the likeliest way first.

    A TrainState's leaves have two sets of paths: their own, and those that NNX would give them.
    """
    stored, wanted = request.stored, request.wanted
    stored_layout = layouts.named(stored.layout)
    wanted_layout = layouts.named(wanted.layout)

    is_other_kind = stored_layout.passes_through and not wanted_layout.own_tree
    if is_other_kind or not stored.guarantees.state_paths:
        yield _best_reading(request, chains)
        return
    if wanted_layout.passes_through:
        yield _best_plan(replace(request, stored=_with_nnx_paths(stored, request.spec)), chains)
        return

    if stored_layout.passes_through:
        leaves = tuple(as_own_tree(stored.leaves, wanted.leaves))
        yield _best_plan(replace(request, stored=replace(stored, leaves=leaves)), chains)
    else:
        yield _best_plan(request, chains)

    # The paths did not fit as they are. If either side is a TrainState, its other paths may.
    has_edits = any(chains) or bool(request.edits)
    if wanted_layout.own_tree and (has_edits or not stored_layout.own_tree):
        stored = _with_nnx_paths(stored, request.spec)
        wanted = _with_nnx_paths(wanted, request.spec)
        yield _best_plan(replace(request, stored=stored, wanted=wanted), chains)
    elif stored_layout.own_tree and not wanted_layout.own_tree:
        yield _best_reading(request, chains)


def _with_nnx_paths(inventory: Inventory, spec: Spec) -> Inventory:
    if layouts.named(inventory.layout) is not layouts.TRAIN_STATE:
        return inventory
    pairs = zip(inventory.leaves, as_nnx_twin(inventory.leaves, spec), strict=True)
    leaves = tuple(leaf._replace(path=twin.path) for leaf, twin in pairs)
    return replace(inventory, leaves=leaves)


def _best_reading(request: Request, chains: list[_Chain]) -> Plan:
    """Plans with each way to read the stored tree, and takes the cheapest."""
    on_disk = [
        leaf._replace(path=leaf.disk, role=None)
        for leaf in request.stored.leaves
        if leaf.disk and leaf.disk_in_tree
    ]
    is_maxtexts = "maxtext" in (request.stored.layout, request.spec.layout)
    has_aux = any(leaf.path[0] in (AUX_KEY, "batch_stats") for leaf in on_disk)
    request = replace(request, lacks_aux=is_maxtexts and not has_aux)
    fits = []
    failed = []
    for reading in readings(on_disk, request.wanted, request.spec):
        stored = replace(reading.inventory, metadata=request.stored.metadata)
        attempt = _best_plan(replace(request, stored=stored), chains)
        attempt = _with_contests(attempt, reading)
        if attempt.problems:
            failed.append(attempt)
        else:
            fits.append(_Fit(reading.form, attempt))
    if not fits:
        return min(failed, key=_rank)

    best, *rivals = sorted(fits, key=lambda fit: _rank(fit.plan))
    for rival in rivals:
        if _rank(rival.plan) != _rank(best.plan):
            break
        found = _disagreement(best.plan, rival.plan)
        if found:
            chosen, other = format_path(found.chosen), format_path(found.other)
            detail = f"it is {chosen} as {best.form}, and {other} as {rival.form}. {_advice(found)}"
            return replace(best.plan, problems=[Problem(Fault.AMBIGUOUS, found.path, detail)])
    return best.plan


def _migration_chains(request: Request) -> list[_Chain]:
    """Returns the chains of migrations that the checkpoint may need, the likeliest first."""
    spec, stored = request.spec, request.stored
    if stored.schema == spec.name:
        _require_migrations(spec, stored.version)
        return [spec.edits_since(stored.version)]
    if not stored.guarantees.version:  # It may then have any.
        versions = {spec.version} | {version - 1 for version in spec.migrations}
        chains = [spec.edits_since(version) for version in sorted(versions, reverse=True)]
    else:  # Another schema shares our migrations only if one extends the other.
        chains = [spec.edits_since(stored.version), ()]
    return list(dict.fromkeys(chains))


def _require_migrations(spec: Spec, stored_version: int) -> None:
    if stored_version > spec.version:
        raise VersionError(
            f"The checkpoint was written by version {stored_version} of schema {spec.name!r}, "
            f"which is later than this code's version {spec.version}. Run the newer code."
        )
    gaps = spec.migration_gaps(stored_version)
    if gaps:
        raise SchemaError(
            f"The checkpoint has version {stored_version} of schema {spec.name!r}, which has "
            f"no migration to version {gaps[0]}. Add `{gaps[0]}: [...]` to its migrations."
        )


def _best_plan(request: Request, chains: list[_Chain]) -> Plan:
    """Plans with each chain of migrations, and takes the cheapest."""
    attempts = [plan(replace(request, migrations=chain)) for chain in chains]
    for chain, attempt in zip(chains, attempts, strict=True):
        if request.edits and not chain and not attempt.problems:  # The caller has said how it fits.
            return attempt
    best, *rivals = sorted(attempts, key=_rank)
    for rival in () if best.problems else rivals:
        found = _disagreement(best, rival)
        if found:
            detail = (
                f"it is {format_path(found.chosen)} or {format_path(found.other)}, since the "
                f"checkpoint has no version of this schema. {_SETTLE}"
            )
            return replace(best, problems=[Problem(Fault.AMBIGUOUS, found.path, detail)])
    return _without_doubtful_adds(best)


def _without_doubtful_adds(attempt: Plan) -> Plan:
    """Fails a plan whose guessed migrations fit only in part, if their Add initialises a leaf.

    Such a guess is too weak a reason to leave a leaf at its initial value.
    """
    request = attempt.request
    idle = [edit for edit in attempt.idle.values() if not section_of(edit.patterns().old)]
    has_evidence_against = any(not isinstance(edit, Add) for edit in idle)
    if attempt.problems or not (request.is_guess and has_evidence_against):
        return attempt
    adds = []
    for number, edit in enumerate(request.migrations):
        if isinstance(edit, Add) and number not in attempt.idle:
            adds.append(edit)
    asked = {leaf.path for leaf in request.wanted.leaves if request.asks_for(leaf)}
    if not adds or asked.isdisjoint(attempt.initialized):
        return attempt
    detail = (
        "The checkpoint has no version of this schema. It fits only after migrations of which some "
        f"edits match nothing, and {adds[0]} would leave leaves at their initial value. {_SETTLE}"
    )
    return replace(attempt, problems=[Problem(Fault.AMBIGUOUS, None, detail)])


def _rank(attempt: Plan) -> tuple[_Cost, int]:
    """Returns a sort key for plans: their cost, and then how many edits matched nothing."""
    return _cost(attempt), len(attempt.idle)


def _cost(attempt: Plan) -> _Cost:
    # An unpaired leaf counts three times, since a leaf that is found but differs still suggests
    # that the reading is right.
    unpaired = attempt.paths_with(Fault.ADDED, Fault.REMOVED)
    faults = len(attempt.problems) + 2 * len(unpaired)
    unloaded = len(attempt.initialized) + len(attempt.allowed_unread)
    unloaded += sum(source is None for source in attempt.frozen.values())
    return _Cost(bool(attempt.problems), faults, unloaded)


def _with_contests(attempt: Plan, reading: Reading) -> Plan:
    """Reports two stored leaves that claim one path as one problem.

    The planner would report three: the path as missing, and each of the leaves as left over.
    """
    claimants = defaultdict(list)
    for disk, path in reading.contested.items():
        claimants[path].append(disk)

    strays = set()
    contests = []
    for path, disks in claimants.items():
        if not any(disk in attempt.sources for disk in disks):  # Edits have settled it.
            continue
        strays.update([path, *disks])
        found = _Disagreement(path, disks[0], disks[1])
        chosen, other = format_path(found.chosen), format_path(found.other)
        detail = f"both {chosen} and {other} could be it. {_advice(found)}"
        contests.append(Problem(Fault.AMBIGUOUS, path, detail))
    problems = [problem for problem in attempt.problems if problem.path not in strays]
    return replace(attempt, problems=problems + contests)


def _advice(found: _Disagreement) -> str:
    """Returns advice with the edits that settle a disagreement, for the widest safe prefix.

    If `model/fc/bias` could be `a/fc/bias` or `b/fc/bias`, they drop `b` and rename `a` to `model`.
    """
    while _holds_for_parents(found):
        found = _Disagreement(found.path[:-1], found.chosen[:-1], found.other[:-1])
    rename = Rename(format_path(found.chosen), format_path(found.path))
    return f'For the first, pass edits=[Drop("{format_path(found.other)}"), {rename}]'


def _holds_for_parents(found: _Disagreement) -> bool:
    path, chosen, other = found
    if min(len(path), len(chosen), len(other)) < 2:
        return False
    if not path[-1] == chosen[-1] == other[-1]:
        return False
    # An edit of a parent that holds both would take both.
    return not starts_with(other, chosen[:-1]) and not starts_with(chosen, other[:-1])


def _disagreement(best: Plan, rival: Plan) -> _Disagreement | None:
    """Returns the first leaf that two plans of equal cost would load from different places."""
    if _cost(best) != _cost(rival):
        return None
    rival_places = {load.wanted.path: load.source.leaf.disk for load in rival.loads}
    for load in best.loads:
        chosen = load.source.leaf.disk
        other = rival_places.get(load.wanted.path)
        if chosen and other and chosen != other:
            return _Disagreement(load.wanted.path, chosen, other)
    return None


def resolve_skipping(request: Request, applied: Iterable[str]) -> Plan:
    """Plans a restore like `resolve`, but skips the edits that the run has applied already.

    `applied` has the text of each of those. Such an edit applies again only to leaves that do not
    fit without it, as a Resize does when the vocabulary grows a second time.
    """
    new = _not_yet_applied(request.edits, applied)
    without = resolve(replace(request, edits=new))
    faults = {problem.fault for problem in without.problems}
    is_beyond_mending = not faults.isdisjoint([Fault.EDIT, *METADATA_FAULTS])
    if not faults or new == request.edits or is_beyond_mending:
        return without
    again = resolve(replace(request, repeated=frozenset(request.edits).difference(new)))
    return _mend(without, again) or without


def _not_yet_applied(edits: Iterable[Edit], applied: Iterable[str]) -> tuple[Edit, ...]:
    done = Counter(applied)
    remaining = []
    for edit in edits:
        if done[repr(edit)] > 0:
            done[repr(edit)] -= 1
        else:
            remaining.append(edit)
    return tuple(remaining)


def _mend(without: Plan, again: Plan) -> Plan | None:
    """Takes the leaves that did not fit from the plan with all edits, if that disturbs no other.

    Say that an embedding has grown again. `without` skips the old Resize, so that leaf does not
    fit, and it alone is loaded as in `again`. None means that the plan cannot be mended so.
    """
    misfits = {problem.path for problem in without.problems}
    if any(problem.path is None or problem.path in misfits for problem in again.problems):
        return None
    left_over: set[Leaf] = set()
    for path, source in without.sources.items():
        if path in misfits:
            left_over.update(source.stored())
    taken = again.frozen | {load.wanted.path: load.source for load in again.loads}
    for path, taken_from in taken.items():
        if taken_from is not None and (path in misfits) != (taken_from.leaf in left_over):
            return None
    loads = [load for load in again.loads if load.wanted.path in misfits]
    frozen = {path: source for path, source in again.frozen.items() if path in misfits}
    initialized = [path for path in again.initialized if path in misfits]
    return replace(
        without,
        request=again.request,
        loads=without.loads + loads,
        frozen=without.frozen | frozen,
        initialized=without.initialized + initialized,
        problems=[],
    )
