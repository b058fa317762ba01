"""Finds the runs below a folder, as of a sweep, and sums each one up. It imports no JAX."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.step_info import StepInfo, list_steps
from schemagen.errors import SchemagenError, UsageError
from schemagen.history.retention import Best
from schemagen.plan import comparison
from schemagen.plan.paths import Path
from schemagen.storage import listing, names
from schemagen.storage.files import StoragePath
from schemagen.storage.run import Run, first_committed

_MAX_DEPTH = 4
_MAX_FOLDERS = 20_000


class Score(NamedTuple):
    """A metric's best value in a run. If nothing says what is better, it is the latest value."""

    value: float
    step: int
    is_best: bool


class RunSummary(NamedTuple):
    """One run of a sweep. If it cannot be read, `error` says why and it has only a size."""

    place: StoragePath
    nbytes: int
    step: int | None = None
    scores: Mapping[str, Score] = {}
    config: Mapping[Path, Any] = {}
    error: str | None = None


def runs_below(folder: StoragePath) -> list[StoragePath]:
    """Returns the runs below a folder, or none if it is itself a run or a checkpoint."""
    runs = []
    level = [folder]
    seen = 0
    for _ in range(_MAX_DEPTH + 1):
        below = []
        for place in level:
            entries = place.list()
            if entries is None or listing.is_checkpoint(place, entries):
                continue
            if _is_run(place):
                runs.append(place)
                continue
            children = [name for name in sorted(entries) if entries[name] and _may_hold_runs(name)]
            below += [place / name for name in children]
        seen += len(below)
        if seen > _MAX_FOLDERS:
            raise UsageError(
                f"{folder} has more than {_MAX_FOLDERS:,} folders. Pass one nearer the runs."
            )
        level = below
    # A run may be linked twice, as under `latest`. Its own name comes last, and so wins.
    by_target = {x.real_url: x for x in sorted(runs, key=lambda x: x.real_url == x.url)}
    return [] if runs == [folder] else sorted(by_target.values())


def _may_hold_runs(name: str) -> bool:
    return not name.startswith(".") and not names.is_withdrawn(name)


def _is_run(place: StoragePath) -> bool:
    run = Run(place.url)
    try:
        return first_committed(run.scan(run.entries())) is not None
    except UsageError:  # It has checkpoints, but their names do not tell which is the latest.
        return True


def size_on_disk(folder: StoragePath) -> int:
    """Returns the bytes that deleting a folder would free. That is nothing for a link."""
    if folder.is_link():
        return 0
    return sum(file.size for file in folder.walk().values())


def summarize_run(place: StoragePath) -> RunSummary:
    """Returns a run's latest step, best metrics, size and config."""
    nbytes = sum(file.size for file in place.walk().values())
    run = Run(place.url)
    try:
        steps = list_steps(run)
        history = RunHead(run).history()
    except SchemagenError as error:
        return RunSummary(place, nbytes, error=str(error))
    metrics = dict.fromkeys(name for info in steps for name in info.metrics)
    scores = {name: _score(name, steps, history.bests) for name in metrics}
    config = dict(comparison.flatten(history.config or {}))
    return RunSummary(place, nbytes, steps[-1].step if steps else None, scores, config)


def _score(metric: str, steps: Sequence[StepInfo], bests: Sequence[Best]) -> Score:
    values = {info.step: info.metrics[metric] for info in steps if metric in info.metrics}
    ranked = []
    with contextlib.suppress(UsageError):  # Nothing says whether more or less is better.
        ranked = Best(metric).with_mode(bests).rank(info.facts for info in steps)
    step = ranked[0] if ranked else max(values)
    return Score(values[step], step, is_best=bool(ranked))


def differing_keys(runs: Sequence[RunSummary]) -> list[Path]:
    """Returns the keys whose values differ between the configs of the runs that have one."""
    configs = [run.config for run in runs if run.config]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = []
    for key in keys:
        first, *others = [config.get(key, comparison.ABSENT) for config in configs]
        if not all(comparison.are_equal(first, other) for other in others):
            differing.append(key)
    return differing
