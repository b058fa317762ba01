"""Arranges a run's statistics as one table of saves against leaves, and groups it by module."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemagen.checkpoint.statistics_log import ROW
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path, sort_key
from schemagen.plan.spec import Role
from schemagen.tools.statistics import Timeline

Table = NDArray[Any]  # A row for each save, and a column for each leaf or module.

MAX_MODULES = 24  # As many as fit on a screen below the findings.

# Another writer's checkpoint has no roles. These are the names that Flax gives them.
_ROLES_BY_NAME = {
    "opt_state": Role.OPT_STATE,
    "optimizer": Role.OPT_STATE,
    "params": Role.PARAMS,
    "model": Role.PARAMS,
}


class Series(NamedTuple):
    """The statistics of the latest checkpoint's floating leaves, at each save."""

    steps: NDArray[np.int64]
    leaves: list[Leaf]
    rows: Table  # Of `ROW`s, which are zero where a save lacks the leaf.
    is_present: Table

    def with_roles(self, *roles: Role | None) -> "Series":
        """Returns the columns of the leaves that have one of these roles."""
        columns = [number for number, leaf in enumerate(self.leaves) if leaf.role in roles]
        leaves = [self.leaves[number] for number in columns]
        return Series(self.steps, leaves, self.rows[:, columns], self.is_present[:, columns])

    def paths(self, columns: Sequence[int] | NDArray[np.intp]) -> list[str]:
        """Returns the paths of the leaves in these columns."""
        return [format_path(self.leaves[number].path) for number in columns]


def leaves_of(timeline: Timeline) -> list[Leaf]:
    """Returns the leaves of the latest checkpoint, with their roles as far as those are known."""
    leaves = sorted(timeline.inventory.leaves, key=lambda leaf: sort_key(leaf.path))
    return [leaf if leaf.role else leaf._replace(role=_role_by_name(leaf)) for leaf in leaves]


def _role_by_name(leaf: Leaf) -> Role | None:
    named = (_ROLES_BY_NAME[key] for key in leaf.path[:2] if key in _ROLES_BY_NAME)
    return next(named, None)


def series_of(timeline: Timeline) -> Series:
    """Returns a timeline as a table."""
    leaves = [leaf for leaf in leaves_of(timeline) if leaf.disk and dtypes.is_inexact(leaf.dtype)]
    texts = [format_path(leaf.path) for leaf in leaves]
    rows = np.zeros((len(timeline.saves), len(leaves)), ROW)
    is_present = np.zeros(rows.shape, bool)
    start = 0
    for paths, group in itertools.groupby(timeline.saves, key=lambda save: save.paths):
        stored = np.stack([save.rows for save in group])
        places = {path: number for number, path in enumerate(paths)}
        columns = [number for number, text in enumerate(texts) if text in places]
        saves = slice(start, start + len(stored))
        rows[saves, columns] = stored[:, [places[texts[number]] for number in columns]]
        is_present[saves, columns] = True
        start += len(stored)
    steps = np.array([save.step for save in timeline.saves], np.int64)
    return Series(steps, leaves, rows, is_present)


class Module(NamedTuple):
    """The statistics of some neighbouring leaves together, at each save."""

    name: str
    paths: list[str]
    rms: NDArray[np.float64]  # NaN at a save that has none of the leaves.
    max_abs: NDArray[np.float64]
    has_diverged: NDArray[np.bool_]


def has_diverged(series: Series) -> Table:
    """Returns where a leaf holds NaN, or more infinite values than it did at first."""
    infinities = series.rows["infinities"]
    at_first = first_values(infinities, series.is_present)  # A mask may always hold some.
    return (series.rows["nans"] > 0) | (infinities > at_first)


def first_values(table: Table, where: Table) -> NDArray[Any]:
    """Returns each column's value at the first save at which `where` is true."""
    return table[where.argmax(axis=0), np.arange(table.shape[1])]


def modules_of(series: Series) -> list[Module]:
    """Groups the Params into at most `MAX_MODULES` modules. Without Params it takes all leaves."""
    weights = series.with_roles(Role.PARAMS)
    weights = weights if weights.leaves else series
    sizes = np.array([np.prod(leaf.shape, dtype=float) for leaf in weights.leaves])
    diverged = has_diverged(weights)
    modules = []
    for name, columns in _group([leaf.path for leaf in weights.leaves]).items():
        rows = weights.rows[:, columns]
        counts = weights.is_present[:, columns] * sizes[columns]
        with np.errstate(invalid="ignore"):
            shares = np.sqrt(counts / counts.sum(axis=1, keepdims=True))
        modules.append(
            Module(
                name,
                weights.paths(columns),
                rms=np.hypot.reduce(rows["rms"] * shares, axis=1),
                max_abs=rows["max_abs"].max(axis=1),
                has_diverged=diverged[:, columns].any(axis=1),
            )
        )
    return modules


def _group(paths: Sequence[Path]) -> dict[str, list[int]]:
    """Names groups of sorted paths, and returns the indices of each group's paths.

    It takes the leaves' own modules if those are few enough. Otherwise it goes up until they are,
    and then joins neighbours at the level below, as in `model/layers/0..3`.
    """
    modules = [path[:-1] if len(path) > 2 else path for path in paths]
    deepest = max(map(len, modules), default=0)
    depth = 1
    while depth < deepest and len({module[:depth] for module in modules}) <= MAX_MODULES:
        depth += 1
    members: dict[Path, list[int]] = {}
    for number, module in enumerate(modules):
        members.setdefault(module[:depth], []).append(number)
    siblings: dict[Path, list[Path]] = {}
    for module in members:
        siblings.setdefault(module[: depth - 1], []).append(module)

    width = 1
    while sum(-(-len(family) // width) for family in siblings.values()) > MAX_MODULES:
        width += 1
    groups = {}
    for family in siblings.values():
        for start in range(0, len(family), width):
            joined = family[start : start + width]
            last = f"..{format_path(joined[-1][-1:])}" if len(joined) > 1 else ""
            groups[format_path(joined[0]) + last] = [n for each in joined for n in members[each]]
    return groups
