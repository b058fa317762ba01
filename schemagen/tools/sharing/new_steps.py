"""`copy` and `average`: which leaves the new step has, and where their values come from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from schemagen import hosts
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.notes import Notes
from schemagen.checkpoint.restore.origins import MAX_MOVES, Origin, read_step
from schemagen.checkpoint.step_info import READERS, StepInfo
from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    StorageError,
    UsageError,
    count,
    did_you_mean,
    listing,
    warn,
)
from schemagen.history.lineage import lies_on_branch_of
from schemagen.history.retention import Best, require_positive
from schemagen.history.step_numbers import as_choice, as_step
from schemagen.plan import dtypes, layouts
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.layouts.base import AUX_KEY, collisions
from schemagen.plan.paths import Path, spell
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role, Spec
from schemagen.state import folders
from schemagen.storage import names
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.tools.sharing.bases import find_frozen
from schemagen.tools.sharing.leaf_values import LeafValues, Mean, StoredLeaf
from schemagen.tools.sharing.streaming import NewStep, write_step


def copy(
    source: Directory,
    out: Directory,
    *,
    step: int | Best | None = None,
    only: Iterable[str] | None = None,
    base: Directory | None = None,
    compress: bool = False,
    commit_file: bool = False,
) -> StepInfo:
    """Copies one step to another run, and checks every checksum on the way.

    The values of its Frozen leaves are written in, so the copy stands alone. Another writer's
    checkpoint becomes a step with checksums.

    Args:
        source: a run, a step or a bare Orbax tree.
        out: the run that gets the step, under the same number.
        step: a number or a `Best`. The default is the latest.
        only: the collections to copy, each by its name or by its role, such as "aux".
        base: the checkpoint or published weights with the Frozen values that the run lacks.
        compress: compress the new step's arrays with Zstd.
        commit_file: commit by a marker file, on a mount that cannot rename.

    Returns:
        The new step.

    Raises:
        DamageError: a file is missing, or does not match its checksum. Nothing was written.
        MismatchError: `base` has other values than the step was trained on.
        StepError: `out` has that step already, or a later one.

    >>> job.save("runs/whole", make_state(), step=7)
    >>> copy("runs/whole", "runs/slim", only=["params"]).step
    7
    """
    run, wanted = Run(out, commit_file), _parse_only(only)

    def write(origin: Origin) -> StepInfo:
        leaves = _select(origin, wanted)
        frozen = _frozen_values(origin, leaves, base)
        lacking = [leaf for leaf in _valueless(leaves) if leaf.path not in frozen]
        _require_values(origin, [leaf for leaf in lacking if _is_named(leaf, wanted)])
        new = _new_step(origin, leaves, _stored_values(origin, leaves) | frozen)
        return write_step(new, run, compress=compress)

    return read_step(Run(source), as_choice(step), write, hosts.alone)


def average(
    run: Directory,
    out: Directory,
    *,
    last: int | None = None,
    steps: Iterable[int] | None = None,
    compress: bool = False,
    commit_file: bool = False,
) -> StepInfo:
    """Writes the mean of several steps' Params and floating Aux as a step of another run.

    It has the latest of their numbers, and takes all else from that step. It has no OptState and
    no metrics, since neither would be true of the mean.

    Args:
        run: the run whose steps are averaged.
        out: the run that gets the new step.
        last: how many of the latest steps to average.
        steps: their numbers, instead of `last`.
        compress: compress the new step's arrays with Zstd.
        commit_file: commit by a marker file, on a mount that cannot rename.

    Returns:
        The new step.

    Raises:
        CheckpointNotFoundError: one of the steps is not there.
        DamageError: a file is missing, or does not match its checksum. Nothing was written.
        MismatchError: the steps have different leaves, an edit or a migration lies between
            them, or one has diverged.

    >>> for step in (1, 2):
    ...     job.save("runs/noisy", make_state(), step=step)
    >>> average("runs/noisy", "runs/mean", last=2).step
    2
    """
    steps = None if steps is None else list(steps)
    return write_mean(Run(run), Run(out, commit_file), last, steps, compress=compress)


def write_mean(
    source: Run,
    destination: Run,
    last: int | None,
    steps: list[int] | None,
    *,
    compress: bool,
    label: Callable[[Origin], Origin] = lambda origin: origin,
) -> StepInfo:
    """`label` says what the leaves of each step are."""
    for _ in range(MAX_MOVES):
        numbers = _choose_steps(source, last, steps)
        try:
            return write_step(_mean_of(source, numbers, label), destination, compress=compress)
        except (CheckpointNotFoundError, DamageError, StorageError):
            committed = {
                found.number for found in source.scan(source.entries()) if found.is_committed
            }
            gone = sorted(set(numbers) - committed)
            if not gone:
                raise
            if steps is not None:
                raise source.not_found(gone[0]) from None
    raise CheckpointNotFoundError(
        f"The steps of {source.place} are deleted faster than they can be read. Raise its `keep`."
    )


def labelled(spec: Spec, locked: Inventory, origin: Origin) -> Origin:
    """Another writer's step, with the paths and roles that a schema gives its leaves."""
    if origin.manifest.inventory.schema is not None:
        return origin
    plan = resolve(Request(spec, origin.inventory_for(spec, locked), locked))
    if plan.problems:
        raise mismatch_error(plan, origin.name)
    sources = {load.wanted.path: load for load in plan.loads}
    leaves = []
    for leaf, planned in zip(locked.leaves, plan.request.wanted.leaves, strict=True):
        load = sources.get(planned.path)
        if load is None or leaf.role is Role.EPHEMERAL:
            continue
        if load.source.parts or load.resized or load.cast:
            raise MismatchError(
                f"{origin.name} cannot be averaged: a migration changes its arrays."
            )
        stored = load.source.leaf
        dtype = leaf.dtype if dtypes.is_key(leaf.dtype) else stored.dtype
        leaves.append(leaf._replace(disk=stored.disk, dtype=dtype))
    inventory = replace(locked, leaves=tuple(leaves), layout=origin.manifest.inventory.layout)
    return origin._replace(manifest=replace(origin.manifest, inventory=inventory))


def _mean_of(source: Run, numbers: list[int], label: Callable[[Origin], Origin]) -> NewStep:
    origins = [read_step(source, number, label, hosts.alone) for number in numbers]
    latest = origins[-1]
    for number, origin in zip(numbers, origins, strict=True):
        _require_alike(origin, latest)
        _require_one_line(origin, number, latest)
    leaves = [leaf for leaf in latest.manifest.inventory.leaves if leaf.role is not Role.OPT_STATE]
    values = _stored_values(latest, leaves) | _frozen_values(latest, leaves, None) | _means(origins)
    new = _new_step(latest, leaves, values)
    notes = _notes_of_mean(origins, numbers)
    # One chunk at a time, since its sum is up to eight times as large.
    return replace(new, manifest=replace(new.manifest, notes=notes), threads=0)


def _notes_of_mean(origins: Sequence[Origin], numbers: list[int]) -> Notes:
    each = [origin.manifest.notes for origin in origins]
    diverged = []
    for origin, notes in zip(origins, each, strict=True):
        if notes.has_nan or notes.has_new_infinity:
            diverged.append(origin.name)
    if diverged:
        raise MismatchError(
            "These steps hold NaN or a new infinity, and so would the mean. Name the others in "
            f"`steps`:{listing(diverged, 8)}"
        )
    return replace(each[-1], metrics={}, provenance=each[-1].provenance | {"averaged": numbers})


def _parse_only(only: Iterable[str] | None) -> frozenset[str] | None:
    if only is None:
        return None
    wanted = frozenset([only] if isinstance(only, str) else only)
    if not wanted:
        raise UsageError("`only` is empty, so nothing would be copied.")
    return wanted


def _names_of(leaf: Leaf) -> set[str]:
    """Another writer's leaf has no collection, and goes by the first key of its path."""
    if leaf.role is None:
        return {leaf.path[0]}
    return {leaf.collection, leaf.role.name.lower()}


def _is_named(leaf: Leaf, wanted: frozenset[str] | None) -> bool:
    return wanted is None or not wanted.isdisjoint(_names_of(leaf))


def _select(origin: Origin, wanted: frozenset[str] | None) -> list[Leaf]:
    stored = origin.manifest.without_plain_items().leaves
    texts = [spell(leaf.path) for leaf in stored if leaf.dtype == dtypes.OPAQUE]
    if texts:
        warn(f"A step holds only arrays, so the copy of {origin.name} lacks:{listing(texts, 8)}")
    leaves = [leaf for leaf in stored if leaf.dtype != dtypes.OPAQUE]
    if wanted is None:
        return leaves
    known = set().union(*map(_names_of, leaves))
    roles = {role.name.lower() for role in Role} if origin.manifest.inventory.schema else set()
    for name in sorted(wanted - known - roles):
        hint = did_you_mean(name, known) or f"; choose from {', '.join(sorted(known))}"
        raise UsageError(f"{origin.name} has no collection {name!r}{hint}")
    collections = {leaf.collection for leaf in leaves}
    # A name that is a collection's means just that one, although it may be a role's too.
    by_role = wanted - collections
    chosen = [leaf for leaf in leaves if leaf.collection in wanted or _is_named(leaf, by_role)]
    if not any(leaf.role is Role.PARAMS for leaf in chosen):
        return chosen
    paths = {leaf.path for leaf in chosen}  # Weights are of no use without their Frozen base.
    return [leaf for leaf in leaves if leaf.path in paths or leaf.role is Role.FROZEN]


def _valueless(leaves: Iterable[Leaf]) -> list[Leaf]:
    return [leaf for leaf in leaves if leaf.is_checksum_only and 0 not in leaf.shape]


def _frozen_values(origin: Origin, leaves: Sequence[Leaf], base: Directory | None) -> LeafValues:
    frozen = _valueless(leaves)
    if frozen:
        return find_frozen(origin, frozen, base)
    if base is not None and not any(leaf.role is Role.FROZEN for leaf in leaves):
        raise UsageError(f"A base gives Frozen values, and this copy of {origin.name} has none.")
    return {}


def _require_values(origin: Origin, lacking: Sequence[Leaf]) -> None:
    if lacking:
        paths = [spell(leaf.path) for leaf in lacking]
        raise UsageError(
            f"The run does not hold the Frozen values of {origin.name}. Pass the checkpoint that "
            f"has them as the base.{origin.manifest.history.frozen.hint()} To go on from the "
            f"step in a new run, pass `fork_from=` to `restore_or_init`.{listing(paths, 8)}",
            paths,
        )


def _stored_values(origin: Origin, leaves: Sequence[Leaf]) -> LeafValues:
    reader = origin.open()
    written = [leaf for leaf in leaves if leaf.disk is not None and 0 not in leaf.shape]
    return {leaf.path: StoredLeaf(origin, reader, leaf) for leaf in written}


def _new_step(origin: Origin, leaves: Sequence[Leaf], values: LeafValues) -> NewStep:
    assert origin.copy is not None
    stored = origin.manifest.inventory
    placed = []
    for leaf in leaves:
        disk = (leaf.disk_in_tree or _place_frozen(leaf, stored)) if leaf.path in values else None
        placed.append(leaf._replace(disk=disk))
    if not values:
        raise UsageError(f"These collections of {origin.name} hold no array.")
    for _, text in collisions(placed):
        raise UsageError(f"{origin.name} cannot be copied: {text}.")
    for name, extra in origin.manifest.extras.items():
        if extra.kind == "item":
            folders.read(origin.copy.place / name, extra)
    history = origin.manifest.history
    if len(leaves) < len(
        origin.manifest.without_plain_items().leaves
    ):  # No whole step is an earlier form of a part.
        history = replace(history, outlines=())
    manifest = replace(
        origin.manifest, inventory=replace(stored, leaves=tuple(placed)), history=history
    )
    place = origin.copy.place
    number = names.saved_under(place.name) or 0
    # From a disk, threads gain nothing and scatter the buffers over more memory.
    threads = READERS if place.is_remote else 0
    sources = {place}.union(*(each.sources for each in values.values()))
    return NewStep(number, place, manifest, values, threads, sorted(sources))


def _place_frozen(leaf: Leaf, stored: Inventory) -> Path:
    layout = layouts.named(stored.layout)
    if not layout.item:  # The old code expects nothing more in its items.
        return (FROZEN_ITEM, *leaf.path)
    if layout.own_tree:
        return leaf.path
    if layout.one_model:
        return (AUX_KEY, *leaf.path)
    return (leaf.collection, *leaf.path)


def _choose_steps(run: Run, last: int | None, steps: Iterable[int] | None) -> list[int]:
    """In order."""
    if (last is None) == (steps is None):
        raise UsageError("Say which steps to average, with either `last` or `steps`.")
    if steps is not None:
        numbers = sorted(map(as_step, steps))
        if not numbers or len(set(numbers)) < len(numbers):
            raise UsageError(f"`steps` must name one or more different steps, not {numbers}.")
        return numbers
    require_positive(last=last)
    committed = sorted(found.number for found in run.scan(run.entries()) if found.is_committed)
    if not committed:
        raise run.not_found(None)
    if last is None or last > len(committed):
        raise UsageError(f"{run.place} has only {count(len(committed), 'step')}, not {last}.")
    return committed[-last:]


def _require_alike(origin: Origin, latest: Origin) -> None:
    if origin.manifest.inventory.schema is None:
        raise UsageError(
            f"{origin.name} is another writer's, and does not say what is Params. "
            "Give `schemagen average` its `--schema`."
        )
    ours, theirs = _outline(origin.manifest), _outline(latest.manifest)
    differing = [spell(path) for path in ours | theirs if ours.get(path) != theirs.get(path)]
    if differing:
        raise MismatchError(
            f"{origin.name} and {latest.name} cannot be averaged. They differ in the shape, dtype "
            "or role of these leaves, or in values that have no mean, such as Frozen or integer "
            f"ones:{listing(differing)}",
            differing,
        )


def _require_one_line(origin: Origin, number: int, latest: Origin) -> None:
    """Leaves of the same paths and shapes may yet mean other things."""
    earlier, later = origin.manifest, latest.manifest
    if not lies_on_branch_of(earlier.history.lineage, number, later.history.lineage):
        cause = "the later does not descend from the earlier"
    elif earlier.inventory.version != later.inventory.version:
        cause = "a migration lies between them"
    elif earlier.history.applied != later.history.applied:
        cause = "an edit lies between them"
    else:
        return
    raise MismatchError(f"{origin.name} and {latest.name} cannot be averaged: {cause}.")


def _outline(manifest: Manifest) -> dict[Path, object]:
    """What must be equal in all steps."""
    outline: dict[Path, object] = {}
    for leaf in manifest.inventory.leaves:
        is_fixed = leaf.role is Role.FROZEN or (leaf.role is Role.PARAMS and not _has_mean(leaf))
        outline[leaf.path] = (leaf.form, leaf.role, leaf.checksum if is_fixed else None)
    return outline


def _has_mean(leaf: Leaf) -> bool:
    return dtypes.is_floating(leaf.dtype) or leaf.dtype.startswith("complex")


def _means(origins: Sequence[Origin]) -> LeafValues:
    terms: dict[Path, list[StoredLeaf]] = {}
    leaves: dict[Path, Leaf] = {}
    for origin in origins:
        reader = origin.open()
        for leaf in origin.manifest.inventory.leaves:
            is_averaged = leaf.role in (Role.PARAMS, Role.AUX) and not leaf.setting
            if is_averaged and leaf.disk is not None and _has_mean(leaf):
                terms.setdefault(leaf.path, []).append(StoredLeaf(origin, reader, leaf))
                leaves[leaf.path] = leaf
    if not any(leaf.role is Role.PARAMS for leaf in leaves.values()):
        raise UsageError(f"{origins[-1].name} has no floating Params to average.")
    return {path: Mean(leaves[path], terms[path]) for path in terms}
