"""Gathers the statistics of a run's saves: from its log, or by reading checkpoints that it lacks.

JAX is imported only if a checkpoint must be read.
"""

from collections.abc import Sequence
from typing import NamedTuple

from schemagen import hosts
from schemagen.arrays import magnitudes
from schemagen.checkpoint import record, rollback, statistics_log
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy
from schemagen.checkpoint.statistics_log import COMPLETE_SAVES, StepStatistics
from schemagen.errors import DamageError, UsageError, did_you_mean, warn
from schemagen.history import lineage
from schemagen.history.lineage import Lineage
from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, covers, format_path, parse, parse_patterns
from schemagen.storage import names
from schemagen.storage.files import Directory
from schemagen.storage.listing import StepFolder
from schemagen.storage.run import Run, StepDeletedError
from schemagen.threads import progress
from schemagen.tools.diff import has_values
from schemagen.tools.labels import labelled_by_run
from schemagen.tools.sweeps import runs_below


class LeafStatistics(NamedTuple):
    """The size of one leaf's values at one step.

    Attributes:
        rms: the root of the mean square of its finite values, or 0 if it has none.
        max_abs: the largest absolute value among them.
        non_finite: how many of its values are NaN or infinite.
    """

    rms: float
    max_abs: float
    non_finite: int


def statistics(
    run: Directory, under: str | Sequence[str] | None = None
) -> dict[int, dict[str, LeafStatistics]]:
    """Returns what each save of a run recorded about its floating leaves.

    The statistics outlive a checkpoint's deletion. Those of steps that a rollback has left are
    not returned. It reads arrays only for a checkpoint that has no statistics, such as one that an
    older release or another writer saved.

    Args:
        run: the folder that holds the checkpoints.
        under: a path prefix, or a list of them. Only those leaves are returned.

    Returns:
        For each step in order, the `rms`, `max_abs` and `non_finite` of each leaf, by its path.

    Raises:
        CheckpointNotFoundError: the run has no checkpoint.
        UsageError: a prefix matches no floating leaf.

    >>> job.save("runs/measured", make_state(), step=7)
    >>> statistics("runs/measured", under="model/stem/bias")
    {7: {'model/stem/bias': LeafStatistics(rms=0.0, max_abs=0.0, non_finite=0)}}
    """
    patterns = parse_patterns([under] if isinstance(under, str) else under or [])
    saves = read_timeline(Run(run), patterns).saves
    selected = _select({path for paths in {x.paths for x in saves} for path in paths}, patterns)
    by_step = {}
    for save in saves:
        rows = save.rows
        columns = (rows["rms"], rows["max_abs"], rows["nans"] + rows["infinities"])
        leaves = zip(save.paths, *(column.tolist() for column in columns), strict=True)
        by_step[save.step] = {x[0]: LeafStatistics._make(x[1:]) for x in leaves if x[0] in selected}
    return by_step


def _select(texts: set[str], patterns: Sequence[Path]) -> set[str]:
    """Returns the paths that lie under a pattern, or all of them if there is no pattern."""
    if not patterns:
        return texts
    paths = {text: parse(text) for text in texts}
    selected = set()
    for pattern in patterns:
        matched = {text for text, path in paths.items() if covers(pattern, path)}
        if not matched:
            prefixes = {format_path(path[: len(pattern)]) for path in paths.values()}
            hint = did_you_mean(format_path(pattern), prefixes) or "."
            raise UsageError(f"No floating leaf was saved under {format_path(pattern)!r}{hint}")
        selected |= matched
    return selected


class Timeline(NamedTuple):
    """The saves on a run's present branch."""

    saves: list[StepStatistics]  # Oldest first.
    checkpoints: list[StepFolder]  # Those that are left, newest first.
    inventory: Inventory  # The leaves of the latest one that can be read.


def read_timeline(run: Run, patterns: Sequence[Path] = ()) -> Timeline:
    """Returns a run's timeline. Of a checkpoint that must be read, it reads only `patterns`."""
    entries = run.entries()
    abandoned = rollback.find_abandoned(run, entries)
    checkpoints = [x for x in run.scan(entries) if x.is_committed and x not in abandoned]
    if not checkpoints:
        runs = runs_below(run.place)
        if runs:
            raise UsageError(
                f"{run.place} is a folder of runs. Pass one of them, such as {runs[0]}."
            )
        raise run.not_found(None)
    newest = record.newest_manifest(checkpoints)
    inventory = newest[1].inventory if newest else None
    head = newest[1].history.lineage if newest else None
    saves = statistics_log.read(run.place, head) if head and names.STATISTICS in entries else []

    for checkpoint in _unlogged(checkpoints, saves, head):
        computed = _compute(checkpoint, head, patterns)
        if computed is not None:
            saves.append(computed[0])
            inventory = inventory or computed[1]
    if inventory is None:
        raise DamageError(f"No checkpoint of {run.place} can be read.")
    return Timeline(sorted(saves, key=lambda save: save.step), checkpoints, inventory)


def _unlogged(
    checkpoints: Sequence[StepFolder], logged: Sequence[StepStatistics], head: Lineage | None
) -> list[StepFolder]:
    """Returns the checkpoints without statistics, except those that the log dropped on purpose."""
    steps = {save.step for save in logged}
    oldest_complete = head.ordinal - COMPLETE_SAVES if head else 0
    old = [save.step for save in logged if save.lineage.ordinal <= oldest_complete]
    dropped = range(0)
    if old:
        recent = steps.difference(old)
        dropped = range(min(old), min(recent, default=max(old)))
    return [x for x in checkpoints if x.number not in steps and x.number not in dropped]


def _compute(
    checkpoint: StepFolder, head: Lineage | None, patterns: Sequence[Path]
) -> tuple[StepStatistics, Inventory] | None:
    """Measures a checkpoint, unless it is damaged, deleted meanwhile, or on another branch."""

    def read(origin: Origin) -> tuple[StepStatistics, Inventory] | None:
        own = origin.manifest.history.lineage
        if head and own.run and not lineage.may_precede(own, checkpoint.number, head):
            return None
        origin = labelled_by_run(origin)
        return _measure(checkpoint.number, origin, patterns), origin.manifest.inventory

    try:
        return read_copy(StoredCopy(checkpoint.place), read, hosts.alone)
    except StepDeletedError:
        return None
    except DamageError as error:
        warn(f"Step {checkpoint.number} has no statistics, and cannot be read. {error}")
        return None


def _measure(step: int, origin: Origin, patterns: Sequence[Path]) -> StepStatistics:
    from schemagen.arrays import checksums, regions
    from schemagen.checkpoint.readers.base import read_whole

    leaves = []
    for leaf in origin.manifest.without_plain_items().leaves:
        is_wanted = not patterns or any(covers(pattern, leaf.path) for pattern in patterns)
        if is_wanted and leaf.disk and has_values(leaf) and dtypes.is_inexact(leaf.dtype):
            leaves.append(leaf)
    measured = []
    with progress(f"Measuring {origin.name}", sum(leaf.byte_size for leaf in leaves)) as advance:
        for leaf, array in read_whole(origin.name, origin.open(), leaves):
            if leaf.checksum is None:
                checksum = checksums.partial_sum(array, regions.whole(leaf.shape), leaf.shape)
                leaf = leaf._replace(checksum=checksum)
            measured.append((leaf, magnitudes.measure(array)))
            advance(leaf.byte_size)
    return StepStatistics.of(step, origin.manifest, measured)
