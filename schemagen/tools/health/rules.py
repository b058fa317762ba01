"""The rules of `health`: `diverged`, `jumped` and `never-trained`."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemagen.checkpoint.record import manifest_of
from schemagen.errors import count
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import moment_trees
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role
from schemagen.tools.health.jumps import Jump, find_jumps
from schemagen.tools.health.series import Series, first_values, has_diverged, leaves_of
from schemagen.tools.statistics import Timeline

# A layer gets no gradient while one after it is still zero, as LoRA's first factor does.
_STEPS_WITHOUT_GRADIENT = 10
_STEPS_WITHOUT_CHANGE = 20


class HealthFinding(NamedTuple):
    """One thing that is wrong with a run, and what to do about it."""

    rule: str
    step: int
    paths: list[str]
    message: str
    advice: str
    rollback: int | None = None  # The checkpoint to go back to, if that helps and one is left.


def check_health(timeline: Timeline, series: Series, run: str) -> list[HealthFinding]:
    """Returns the findings, the worst first. `run` is the run's folder as the user typed it."""
    weights = series.with_roles(Role.PARAMS)
    jumped = [_jumped(weights, group) for group in (find_jumps(weights) if weights.leaves else [])]
    findings = []
    diverged = _diverged(series)
    if diverged is not None:
        causes = [each.step for each in jumped if each.step <= diverged.step]
        findings.append(_with_rollback(diverged, max(causes, default=diverged.step), timeline, run))
    findings += [_with_rollback(each, each.step, timeline, run) for each in jumped]
    return [*findings, *_never_trained(series, leaves_of(timeline))]


def _diverged(series: Series) -> HealthFinding | None:
    trained = series.with_roles(Role.PARAMS, Role.OPT_STATE, None)
    diverged = has_diverged(trained)
    if not diverged.any():
        return None
    save = diverged.any(axis=1).argmax()
    columns = np.flatnonzero(diverged[save]).tolist()
    columns.sort(key=lambda number: trained.leaves[number].role is not Role.PARAMS)
    message = f"NaN or infinity first appeared in {count(len(columns), 'leaf')}."
    return HealthFinding("diverged", int(series.steps[save]), trained.paths(columns), message, "")


def _jumped(weights: Series, group: Sequence[Jump]) -> HealthFinding:
    worst = group[0]
    first = [jump.column for jump in group if jump.began == worst.began]
    before, seen = weights.steps[worst.began - 1], weights.steps[worst.seen]
    message = (
        f"The rms of {count(len(first), 'leaf')} grew up to {worst.growth:.3g} times between steps "
        f"{before} and {seen}."
    )
    if len(group) > len(first):
        message += f" Then {count(len(group) - len(first), 'other leaf')} followed."
    step = int(weights.steps[worst.began])
    return HealthFinding("jumped", step, weights.paths(first), message, "")


def _with_rollback(
    finding: HealthFinding, began: int, timeline: Timeline, run: str
) -> HealthFinding:
    """Adds to a finding the latest checkpoint before step `began` that a run can go on from."""
    advice = f"No checkpoint from before step {began} is left. `keep_every` would keep some."
    for checkpoint in (x for x in timeline.checkpoints if x.number < began):
        manifest = manifest_of(checkpoint)
        facts = manifest.facts(checkpoint.number) if manifest else None
        if facts is None or (facts.is_sound and not facts.is_thinned):
            command = shlex.join(["schemagen", "rollback", run, str(checkpoint.number)])
            advice = f"Go back to step {checkpoint.number}: {command}"
            return finding._replace(advice=advice, rollback=checkpoint.number)
        if facts.is_thinned:
            advice = (
                f"Only thinned checkpoints from before step {began} are left. Start a new run from "
                "one with `init_from=`."
            )
    return finding._replace(advice=advice)


def _never_trained(series: Series, leaves: Sequence[Leaf]) -> Iterator[HealthFinding]:
    """Finds the weights that have an optimizer, and yet get no gradient or never change."""
    bits, is_present = series.rows["bits"], series.is_present
    has_changed = (is_present & (bits != first_values(bits, is_present))).any(axis=0)
    steps = np.broadcast_to(series.steps[:, None], bits.shape)
    since = first_values(steps, is_present)
    spans = series.steps[-1] - since
    is_zero = ~((series.rows["max_abs"] > 0) | (series.rows["nans"] > 0)).any(axis=0)
    # With one save there is nothing to compare. Zeros then speak for all steps since the start.
    ages = np.where(is_zero & (since == series.steps[0]), series.steps[-1], spans)
    is_idle = ~has_changed & (ages >= _STEPS_WITHOUT_GRADIENT)
    is_active = has_changed if len(series.steps) > 1 else ~is_zero

    moments = _moments_by_owners(series, leaves)
    is_training = any(is_active[columns].any() for columns in moments.values())
    without_gradient: list[int] = []
    rounded: list[int] = []
    for owners, columns in moments.items():
        if is_training and is_idle[columns].all():
            without_gradient += owners
            continue
        is_still = all(not has_changed[n] and spans[n] >= _STEPS_WITHOUT_CHANGE for n in owners)
        if is_still and has_changed[columns].any() and _may_round(series, owners[0], columns):
            rounded += owners

    step = int(series.steps[-1])
    if without_gradient:
        yield HealthFinding(
            "never-trained",
            step,
            series.paths(sorted(set(without_gradient))),
            "No gradient reaches these weights: their moments are zero, or have never changed.",
            "Look for a `stop_gradient` or an unused layer. If that is meant, declare them Frozen.",
        )
    if rounded:
        yield HealthFinding(
            "never-trained",
            step,
            series.paths(sorted(set(rounded))),
            f"These weights never change although their moments move, so their updates are rounded "
            f"away in {series.leaves[rounded[0]].dtype}.",
            "Keep them in float32, as with `param_dtype=jnp.float32`, and add a `Cast` migration.",
        )


def _moments_by_owners(series: Series, leaves: Sequence[Leaf]) -> dict[tuple[int, ...], list[int]]:
    """Returns the columns of the moments, by the columns of the weights that they may belong to."""
    columns = {leaf.path: number for number, leaf in enumerate(series.leaves)}
    weights: set[Path] = {leaf.path for leaf in series.leaves if leaf.role is Role.PARAMS}
    found = defaultdict(list)
    for tree in moment_trees(leaves, None):
        for moment in tree.moments:
            owners = tuple(columns[path] for path in tree.owners(moment) if path in weights)
            if owners and moment.path in columns:
                found[owners].append(columns[moment.path])
    return found


def _may_round(series: Series, weight: int, moments: list[int]) -> bool:
    """Returns whether rounding explains a weight that never changes, and a mask does not."""
    leaf, latest = series.leaves[weight], series.rows[-1]
    rms, max_abs = latest["rms"][weight], latest["max_abs"][weight]
    if dtypes.BITS.get(leaf.dtype, 64) > 16 or rms == 0:
        return False
    # Among a matrix's values some lie near zero, where even a small update shows.
    if len(leaf.shape) > 1 and rms < 0.7 * max_abs:
        return False
    is_copy: NDArray[np.bool_] = np.isclose(latest["rms"][moments], rms, rtol=0.01, atol=0)
    return not is_copy.any()  # An optimizer with a float32 copy of the weight loses no update.
