"""`average`, which writes the mean of several checkpoints to another run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from schemagen import hosts
from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.checkpoint.restore.origins import MAX_MOVES, Origin, read_step
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    StorageError,
    UsageError,
    count,
    listing,
)
from schemagen.history.lineage import lies_on_branch_of
from schemagen.history.retention import as_step, require_positive
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.plan.spec import Role
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.tools.labels import labelled_by_run
from schemagen.tools.sharing.leaf_values import LeafValues, Mean, StoredLeaf
from schemagen.tools.sharing.new_checkpoints import frozen_values, new_checkpoint, stored_values
from schemagen.tools.sharing.streaming import NewCheckpoint, write_checkpoint


def average(
    run: Directory,
    out: Directory,
    *,
    last: int | None = None,
    steps: Iterable[int] | None = None,
    with_config: bool = False,
    compress: bool = False,
    commit_file: bool = False,
) -> StepInfo:
    """Writes the mean of several checkpoints' Params and floating Aux to another run.

    The new checkpoint takes its step and all else from the latest of them. It has no OptState and
    no metrics, since neither would be true of the mean.

    Args:
        run: the run whose checkpoints are averaged.
        out: the run that gets the new checkpoint.
        last: how many of the latest checkpoints to average.
        steps: the steps to average, instead of `last`.
        with_config: keep the texts of the config readable. By default each becomes a digest.
        compress: compress the new checkpoint's arrays with Zstd.
        commit_file: commit by a marker file, on a mount that cannot rename.

    Returns:
        The new checkpoint.

    Raises:
        CheckpointNotFoundError: one of the checkpoints is not there.
        DamageError: a file is missing, or does not match its checksum. Nothing was written.
        MismatchError: the checkpoints have different leaves, an edit or a migration lies between
            them, or one has diverged.

    >>> for step in (1, 2):
    ...     job.save("runs/noisy", make_state(), step=step)
    >>> average("runs/noisy", "runs/mean", last=2).step
    2
    """
    steps = None if steps is None else list(steps)
    return write_mean(
        Run(run), Run(out, commit_file), last, steps, compress=compress, with_config=with_config
    )


def write_mean(
    source: Run,
    destination: Run,
    last: int | None,
    steps: list[int] | None,
    *,
    compress: bool,
    with_config: bool,
    label: Callable[[Origin], Origin] = labelled_by_run,
) -> StepInfo:
    """Writes the mean of the chosen checkpoints of `source` to `destination`.

    `label` can give roles to the leaves of another writer's checkpoints. With `last`, it chooses
    again if a checkpoint is deleted while it is being read.
    """
    for _ in range(MAX_MOVES):
        numbers = _choose_steps(source, last, steps)
        try:
            mean = _mean_of(source, numbers, label)
            return write_checkpoint(mean, destination, compress=compress, with_config=with_config)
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
        f"The checkpoints of {source.place} are deleted faster than they can be read. "
        "Raise the trainer's `keep`."
    )


def _mean_of(source: Run, numbers: list[int], label: Callable[[Origin], Origin]) -> NewCheckpoint:
    origins = [read_step(source, number, label, hosts.alone) for number in numbers]
    latest = origins[-1]
    _require_alike(latest, latest)  # If it has no roles, that is what to report.
    for number, origin in zip(numbers, origins, strict=True):
        _require_alike(origin, latest)
        _require_same_lineage(origin, number, latest)
    leaves = [leaf for leaf in latest.manifest.inventory.leaves if leaf.role is not Role.OPT_STATE]
    values = stored_values(latest, leaves) | frozen_values(latest, leaves, None) | _means(origins)
    new = new_checkpoint(latest, leaves, values)
    notes = _notes_of_mean(origins, numbers)
    # Read without threads, since a chunk's widened sum is up to eight times as large as the chunk.
    return replace(new, manifest=replace(new.manifest, notes=notes, thinned=()), threads=0)


def _notes_of_mean(origins: Sequence[Origin], numbers: list[int]) -> Notes:
    """Returns the notes for the mean's manifest, and raises if any checkpoint has diverged."""
    each = [origin.manifest.notes for origin in origins]
    diverged = []
    for origin, notes in zip(origins, each, strict=True):
        if notes.has_nan or notes.has_new_infinity:
            diverged.append(origin.name)
    if diverged:
        raise MismatchError(
            "These checkpoints hold NaN or a new infinity, and so would the mean. Name the others "
            f"in `steps`:{listing(diverged, 8)}"
        )
    return replace(each[-1], metrics={}, provenance=each[-1].provenance | {"averaged": numbers})


def _choose_steps(run: Run, last: int | None, steps: Iterable[int] | None) -> list[int]:
    """Returns the steps to average, in ascending order."""
    if (last is None) == (steps is None):
        raise UsageError("Say which checkpoints to average, with either `last` or `steps`.")
    if steps is not None:
        numbers = sorted(map(as_step, steps))
        if not numbers or len(set(numbers)) < len(numbers):
            raise UsageError(f"`steps` must name one or more different checkpoints, not {numbers}.")
        return numbers
    require_positive(last=last)
    committed = sorted(found.number for found in run.scan(run.entries()) if found.is_committed)
    if not committed:
        raise run.not_found(None)
    if last is None or last > len(committed):
        raise UsageError(f"{run.place} has only {count(len(committed), 'checkpoint')}, not {last}.")
    return committed[-last:]


def _require_alike(origin: Origin, latest: Origin) -> None:
    """Raises unless both checkpoints have the same leaves, and agree in those with no mean."""
    if not origin.manifest.inventory.guarantees.state_paths:
        raise UsageError(
            f"{origin.name} is another writer's, and does not say what is Params. "
            "Give `schemagen average` its `--schema`."
        )
    # Another writer may leave out random state, and stores counters in dtypes of its own.
    is_loose = not (
        origin.manifest.inventory.has_checksums and latest.manifest.inventory.has_checksums
    )
    ours, theirs = _must_agree(origin.manifest, is_loose), _must_agree(latest.manifest, is_loose)
    differing = [format_path(path) for path in ours | theirs if ours.get(path) != theirs.get(path)]
    if differing:
        raise MismatchError(
            f"{origin.name} and {latest.name} cannot be averaged. They differ in the shape, dtype "
            "or role of these leaves, or in values that have no mean, such as Frozen or integer "
            f"ones:{listing(differing)}",
            differing,
        )


def _require_same_lineage(origin: Origin, number: int, latest: Origin) -> None:
    """Raises unless `latest` descends from `origin`, with no migration or edit between them.

    Otherwise leaves of the same paths and shapes may mean different things.
    """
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


def _must_agree(manifest: Manifest, is_loose: bool) -> dict[Path, object]:
    """Returns, for each leaf, what must be equal in all the averaged checkpoints."""
    facts: dict[Path, object] = {}
    for leaf in manifest.unthinned().leaves:
        is_fixed = leaf.role is Role.FROZEN or (leaf.role is Role.PARAMS and not _has_mean(leaf))
        if not is_loose:
            facts[leaf.path] = (leaf.form, leaf.role, leaf.checksum if is_fixed else None)
        elif leaf.role is Role.PARAMS or _is_averaged(leaf):
            facts[leaf.path] = (leaf.form, leaf.role)
    return facts


def _is_averaged(leaf: Leaf) -> bool:
    has_role = leaf.role in (Role.PARAMS, Role.AUX) and not leaf.setting
    return has_role and leaf.disk is not None and _has_mean(leaf)


def _has_mean(leaf: Leaf) -> bool:
    return dtypes.is_inexact(leaf.dtype)


def _means(origins: Sequence[Origin]) -> LeafValues:
    """Returns a `Mean` for each floating leaf of the Params and Aux, other than settings."""
    terms: dict[Path, list[StoredLeaf]] = {}
    leaves: dict[Path, Leaf] = {}
    for origin in origins:
        reader = origin.open()
        for leaf in origin.manifest.inventory.leaves:
            if _is_averaged(leaf):
                terms.setdefault(leaf.path, []).append(StoredLeaf(origin, reader, leaf))
                leaves[leaf.path] = leaf
    if not any(leaf.role is Role.PARAMS for leaf in leaves.values()):
        raise UsageError(f"{origins[-1].name} has no floating Params to average.")
    return {path: Mean(leaves[path], terms[path]) for path in terms}
