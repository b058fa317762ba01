"""`prune`: applies a retention to a run now, with the pruner that a manager uses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import DamageError, StepError, UsageError, listing
from schemagen.history.retention import Best, Policy, retain
from schemagen.run.pruner import Pruner
from schemagen.storage import names
from schemagen.storage.commits import remove_claim_last
from schemagen.storage.files import Directory, Place
from schemagen.storage.run import Run


@dataclass(frozen=True)
class Pruned:
    """What `prune` has deleted, or would delete.

    Attributes:
        deleted: the bytes of each folder that goes, by its name.
        kept: the reasons for which each of schemagen's steps stays, by its number.
    """

    deleted: dict[str, int]
    kept: dict[int, list[str]]

    @property
    def nbytes(self) -> int:
        """The bytes that are freed."""
        return sum(self.deleted.values())


class _Choice(NamedTuple):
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
    set_aside: bool = False,
    dry_run: bool = False,
    commit_file: bool = False,
) -> Pruned:
    """Deletes the steps that a manager with these options would not keep. A trainer may be running.

    It never deletes the latest step, one that a kept step needs, or one that is not this run's.
    With no option it deletes nothing.

    Args:
        run: the folder that holds the steps.
        keep: this many of the latest steps stay.
        keep_every: multiples of this stay.
        keep_best: the best steps by a metric stay.
        set_aside: also delete the folders that were set aside, such as `16.rolled-back`.
        dry_run: only say what would go.
        commit_file: delete without a rename, on a mount that has none.

    Returns:
        What went, and why the rest stays.

    Raises:
        DamageError: the latest step is damaged, so the earlier ones are needed. Nothing went.
        UsageError: no step has a metric of `keep_best`. Nothing went.

    >>> for step in (1, 2, 3):
    ...     job.save("runs/long", make_state(), step=step)
    >>> sorted(prune("runs/long", keep=1).deleted)
    ['1', '2']
    """
    policy = Policy.of(keep, keep_every, keep_best)
    folder = Run(run, commit_file)
    entries = folder.entries()
    aside = _set_aside_steps(entries) if set_aside else []

    def choose(latest: Origin) -> _Choice:
        choice = _choose(folder, policy, latest)
        if (choice.doomed or aside) and not dry_run:
            _require_whole(latest)
        return choice

    choice = read_step(folder, None, choose, hosts.alone)
    sizes = {name: _size(folder.place / name) for name in [*choice.doomed, *aside]}
    if dry_run:
        return Pruned(sizes, choice.kept)
    deleted = {}
    for name in choice.doomed:
        _require_no_rollback(folder, choice.latest)
        if choice.pruner.delete(name):
            deleted[name] = sizes[name]
    for name in aside:
        remove_claim_last(folder.place / name)
        deleted[name] = sizes[name]
    return Pruned(deleted, choice.kept)


def _choose(run: Run, policy: Policy, latest: Origin) -> _Choice:
    assert latest.copy is not None
    inventory = latest.manifest.inventory
    if inventory.schema is None:
        raise UsageError(f"{latest.name} is another writer's, and `prune` deletes only its own.")
    number = names.step_number(latest.copy.place.name) or 0
    pruner = Pruner(run, policy, lambda other: other.is_older_version_of(inventory))
    pruner.follow(number, latest.manifest, run.entries(), READERS)
    steps = pruner.steps(number)
    facts = list(steps.values())
    for best in policy.keep_best:
        best.choose(facts, run.place)  # A misspelled metric would keep nothing.
    kept = retain(facts, policy)
    doomed = [name for name in steps if steps[name].step not in kept]
    if policy.keeps_all:  # Then the pruner has read no step.
        kept = {}
    return _Choice(pruner, number, doomed, dict(sorted(kept.items())))


def _set_aside_steps(entries: Iterable[str]) -> list[str]:
    aside = []
    for name in sorted(entries):
        if names.ASIDE.fullmatch(name) and names.saved_under(name) is not None:
            aside.append(name)
    return aside


def _require_whole(latest: Origin) -> None:
    from schemagen.tools.soundness import Verifier  # It imports JAX.

    assert latest.copy is not None
    damage = Verifier().damage(latest.copy.place, latest.manifest)
    if damage:
        message = f"The latest step, {latest.name}, is damaged, so nothing was deleted:"
        raise DamageError(message + listing(damage), damage)


def _require_no_rollback(run: Run, latest: int) -> None:
    now = run.latest()
    if now is None or now.number < latest:
        raise StepError(f"{run.place} has gone back from step {latest}, so `prune` has stopped.")


def _size(folder: Place) -> int:
    if folder.is_link():  # Only the link goes.
        return 0
    return sum(file.size for file in folder.walk().values())
