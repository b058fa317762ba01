"""`prune`, which applies a retention policy to a run with the pruner that a manager uses."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint import rollback
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import DamageError, UsageError, listing
from schemagen.history import changes
from schemagen.history.retention import Best, Policy, retain
from schemagen.run.pruner import Pruner
from schemagen.storage import leftovers, names
from schemagen.storage.commits import remove_claim_last
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.tools.sweeps import size_on_disk


@dataclass(frozen=True)
class Pruned:
    """The result of `prune`: what it deleted or would delete, and what it keeps.

    Attributes:
        deleted: the size in bytes of each deleted folder, by its name.
        kept: the reasons to keep each of schemagen's checkpoints, by its step.
    """

    deleted: dict[str, int]
    kept: dict[int, list[str]]

    @property
    def nbytes(self) -> int:
        """The bytes that are freed."""
        return sum(self.deleted.values())


class _Choice(NamedTuple):
    """The checkpoints that `prune` will delete and keep, and the pruner that deletes them."""

    pruner: Pruner
    latest: int
    doomed: list[str]
    kept: dict[int, list[str]]


def prune(
    run: Directory,
    *,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: Best | Sequence[Best] | None = None,
    forget_policy: bool = False,
    set_aside: bool = False,
    dry_run: bool = False,
    commit_file: bool = False,
) -> Pruned:
    """Deletes the checkpoints that a manager with these options would not keep.

    It never deletes the latest checkpoint, one that a kept checkpoint needs, or one that is not
    this run's. With no option it deletes nothing. A trainer may be running meanwhile.

    Args:
        run: the folder that holds the checkpoints.
        keep: how many of the latest checkpoints to keep.
        keep_every: keep the checkpoints whose step is a multiple of this.
        keep_best: keep the best checkpoints by a metric.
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

    >>> for step in (1, 2, 3):
    ...     job.save("runs/long", make_state(), step=step)
    >>> sorted(prune("runs/long", keep=1).deleted)
    ['1', '2']
    """
    policy = Policy.of(keep, keep_every, keep_best)
    newest = Run(run, commit_file).latest()
    folder = Run(run, commit_file, names.format_of(newest.place.name) if newest else "{}")
    entries = folder.entries()
    aside = _set_aside_steps(entries) if set_aside else []

    def choose(latest: Origin) -> _Choice:
        choice = _choose(folder, policy, latest, forget_policy)
        if (choice.doomed or aside) and not dry_run:
            _require_whole(latest)
        return choice

    choice = read_step(folder, None, choose, hosts.alone)
    sizes = {name: size_on_disk(folder.place / name) for name in [*choice.doomed, *aside]}
    if dry_run:
        return Pruned(sizes, choice.kept)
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
    return Pruned(deleted, dict(sorted(kept.items())))


def _choose(run: Run, policy: Policy, latest: Origin, forget_policy: bool) -> _Choice:
    """Decides which checkpoints to delete under `policy`, and deletes nothing yet."""
    assert latest.copy is not None
    inventory = latest.manifest.inventory
    if inventory.is_foreign:
        raise UsageError(f"{latest.name} is another writer's, and `prune` deletes only its own.")
    number = names.step_number(latest.copy.place.name) or 0
    stored = latest.manifest.history_after(latest.copy.place.name, number)
    standing = RunHead(run).history(stored)
    policy = policy.with_modes(standing.bests)
    # There is no schema to ask, so any older version of the latest one's counts as restorable.
    pruner = Pruner(run, policy, lambda other: other.is_older_version_of(inventory))
    pruner.follow(number, latest.manifest, run.entries(), READERS)
    steps = pruner.steps(number)
    facts = list(steps.values())
    for best in policy.keep_best:
        best.choose(facts, run.place)  # Raises for a misspelled metric, which would keep nothing.
    history = changes.under_policy(standing, policy)
    kept = retain(facts, policy, () if forget_policy else history.former_policies)
    doomed = [name for name in steps if steps[name].step not in kept]
    if policy.keeps_all:  # The pruner has then read no checkpoint, so no reasons are known.
        kept = {}
    return _Choice(pruner, number, doomed, dict(sorted(kept.items())))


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
