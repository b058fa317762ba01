"""`prune`, which applies a retention policy to a run with the pruner that a manager uses."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint import rollback
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import DamageError, SchemagenError, UsageError, listing
from schemagen.history import changes
from schemagen.history.retention import Best, Policy, retain
from schemagen.run.pruner import Pruner
from schemagen.storage import leftovers, names
from schemagen.storage.commits import remove_claim_last
from schemagen.storage.files import Directory, locate
from schemagen.storage.run import Run
from schemagen.tools.sweeps import runs_below, size_on_disk


@dataclass(frozen=True)
class Pruned:
    """The result of `prune`: what it deleted or would delete, and what it keeps.

    Attributes:
        deleted: the size in bytes of each deleted folder, by its name.
        kept: the reasons to keep each of schemagen's checkpoints, by its step.
        thinned: the bytes of OptState that each thinned checkpoint has lost, by its name.
        runs: for a folder of runs, the result for each, by its path in the folder. `kept` is then
            empty, and the names in `deleted` and `thinned` begin with those paths.
        failed: for a folder of runs, the error of each one that could not be pruned.
    """

    deleted: dict[str, int]
    kept: dict[int, list[str]]
    thinned: dict[str, int] = field(default_factory=dict)
    runs: dict[str, "Pruned"] = field(default_factory=dict)
    failed: dict[str, SchemagenError] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The bytes that are freed."""
        return sum(self.deleted.values()) + sum(self.thinned.values())


class _Options(NamedTuple):
    """The arguments of `prune` that apply to each run."""

    policy: Policy
    forget_policy: bool
    set_aside: bool
    dry_run: bool
    commit_file: bool


class _Choice(NamedTuple):
    """The checkpoints that `prune` will delete and keep, and the pruner that deletes them."""

    pruner: Pruner
    latest: int
    doomed: list[str]
    to_thin: dict[str, int]
    kept: dict[int, list[str]]


def prune(
    run: Directory,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: Best | Sequence[Best] | None = None,
    thin: bool = False,
    forget_policy: bool = False,
    set_aside: bool = False,
    dry_run: bool = False,
    commit_file: bool = False,
) -> Pruned:
    """Deletes the checkpoints that a manager with these options would not keep.

    It never deletes the latest checkpoint, one that a kept checkpoint needs, or one that is not
    this run's. With no option it deletes nothing. A trainer may be running meanwhile.

    Args:
        run: the folder that holds the checkpoints, or a folder of runs, as of a sweep.
        keep: how many of the latest checkpoints to keep.
        keep_every: keep the checkpoints whose step is a multiple of this.
        keep_best: keep the best checkpoints by a metric.
        thin: delete the OptState of each checkpoint that stays only as a milestone or a best one.
            Without another option, the run's own policy says which those are.
        forget_policy: also delete the run's own best checkpoints and milestones. By default they
            are kept. To change which ones, pass `keep_best` or `keep_every`.
        set_aside: also delete the folders that were set aside, such as `16.rolled-back`.
        dry_run: only report what would be deleted.
        commit_file: delete without a rename, on a mount that has none.

    Returns:
        What was deleted, and why the rest is kept.

    Raises:
        DamageError: the latest checkpoint is damaged, so the earlier ones are needed. Nothing
            was deleted.
        UsageError: no checkpoint has a metric of `keep_best`. Nothing was deleted.

    In a folder of runs, such an error only skips its run, and is returned in `failed`.

    >>> for step in (1, 2, 3):
    ...     job.save("runs/long", make_state(), step=step)
    >>> sorted(prune("runs/long", keep=1).deleted)
    ['1', '2']
    """
    policy = replace(Policy.of(keep, keep_every, keep_best), thin=thin)
    options = _Options(policy, forget_policy, set_aside, dry_run, commit_file)
    folder = locate(run)
    places = runs_below(folder)
    if not places:
        return _prune_run(run, options)

    total = Pruned({}, {})
    for place in places:
        name = place.url.removeprefix(folder.url).lstrip("/")
        try:
            pruned = total.runs[name] = _prune_run(place.url, options)
        except SchemagenError as error:
            total.failed[name] = error
            continue
        total.deleted.update({f"{name}/{step}": size for step, size in pruned.deleted.items()})
        total.thinned.update({f"{name}/{step}": size for step, size in pruned.thinned.items()})
    if not total.runs:
        raise next(iter(total.failed.values()))
    return total


def _prune_run(run: Directory, options: _Options) -> Pruned:
    policy, forget_policy, set_aside, dry_run, commit_file = options
    newest = Run(run, commit_file).latest()
    folder = Run(run, commit_file, names.format_of(newest.place.name) if newest else "{}")
    entries = folder.entries()
    aside = _set_aside_steps(entries) if set_aside else []

    def choose(latest: Origin) -> _Choice:
        choice = _choose(folder, policy, latest, forget_policy)
        if (choice.doomed or choice.to_thin or aside) and not dry_run:
            _require_whole(latest)
        return choice

    choice = read_step(folder, None, choose, hosts.alone)
    sizes = {name: size_on_disk(folder.place / name) for name in [*choice.doomed, *aside]}
    if dry_run:
        return Pruned(sizes, choice.kept, choice.to_thin)
    leftovers.clear_deletions(folder, entries, choice.latest)
    deleted, kept = {}, dict(choice.kept)
    for name in choice.doomed:
        number = names.step_number(name) or 0
        is_wanted = functools.partial(_is_wanted_by_rollback, folder, number, choice.latest)
        if not is_wanted() and choice.pruner.delete(name, is_wanted):
            deleted[name] = sizes[name]
        elif is_wanted():
            kept[number] = ["the run is going back"]
    for name in aside:
        remove_claim_last(folder.place / name)
        deleted[name] = sizes[name]
    thinned = {}
    for name, nbytes in choice.to_thin.items():
        number = names.step_number(name) or 0
        is_wanted = functools.partial(_is_wanted_by_rollback, folder, number, choice.latest)
        if choice.pruner.thin(name, is_wanted):
            thinned[name] = nbytes
    return Pruned(deleted, dict(sorted(kept.items())), thinned)


def _choose(run: Run, policy: Policy, latest: Origin, forget_policy: bool) -> _Choice:
    """Decides which checkpoints to delete under `policy`, and deletes nothing yet."""
    assert latest.copy is not None
    inventory = latest.manifest.inventory
    if inventory.is_foreign:
        raise UsageError(f"{latest.name} is another writer's, and `prune` deletes only its own.")
    number = names.step_number(latest.copy.place.name) or 0
    stored = latest.manifest.history_after(latest.copy.place.name, number)
    standing = RunHead(run).history(stored)
    only_thins = policy.thin and policy.keeps_all
    if only_thins:
        policy = replace(standing.policy or policy, thin=True)
    policy = policy.with_modes(standing.bests)
    # There is no schema to ask, so any older version of the latest one's counts as restorable.
    pruner = Pruner(run, policy, lambda other: other.is_older_version_of(inventory))
    pruner.follow(number, latest.manifest, run.entries(), READERS)
    steps = pruner.steps(number)
    facts = list(steps.values())
    for best in () if only_thins else policy.keep_best:
        best.choose(facts, run.place)  # Raises for a misspelled metric, which would keep nothing.
    history = changes.under_policy(standing, policy)
    former = () if forget_policy else history.former_policies
    kept = retain(facts, policy, former)
    doomed = [name for name in steps if steps[name].step not in kept and not only_thins]
    to_thin = pruner.to_thin(number, former) if policy.thin else {}
    to_thin = {name: nbytes for name, nbytes in to_thin.items() if name not in doomed}
    if policy.keeps_all:  # The pruner has then read no checkpoint, so no reasons are known.
        kept = {}
    return _Choice(pruner, number, doomed, to_thin, dict(sorted(kept.items())))


def _set_aside_steps(entries: Iterable[str]) -> list[str]:
    aside = []
    for name in sorted(entries):
        if names.ASIDE.fullmatch(name) and names.saved_under(name) is not None:
            aside.append(name)
    return aside


def _require_whole(latest: Origin) -> None:
    """Raises if the latest checkpoint is damaged, since a resume would need an earlier one."""
    from schemagen.tools.verify import Verifier  # It imports JAX.

    assert latest.copy is not None
    damage = Verifier().damage(latest.copy.place, latest.manifest)
    if damage:
        message = f"The latest checkpoint, {latest.name}, is damaged, so nothing was deleted:"
        raise DamageError(message + listing(damage), damage)


def _is_wanted_by_rollback(run: Run, step: int, latest: int) -> bool:
    """Returns whether a rollback, under way or just finished, may need the checkpoint at `step`.

    `latest` was the latest step when `prune` chose. A lower one now means that the run went back.
    A rollback announces itself before it reads, and withdraws the announcement only after the run
    has gone back. So checking the announcement first and the latest step second leaves no gap.
    """
    if any(step <= target for target in rollback.announced_steps(run)):
        return True
    now = run.latest()
    return now is None or now.number < latest
