"""Tracks which run a checkpoint belongs to, and which checkpoints it descends from.

A *branch* is a line of checkpoints that no rollback interrupts. A checkpoint is *durable* if it
lies in the run's directory, and not only on the hosts' own disks. The caller makes the random ids.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

_LINKS_KEPT = 8  # More than one, since the newest saves may be in flight, or have failed.


class Link(NamedTuple):
    """A reference to a checkpoint in the run's own directory."""

    number: int
    id: str  # Empty for another writer's checkpoint, or an older release's.


class Fork(NamedTuple):
    """A branch that a rollback has left."""

    branch: str
    last_step: int  # The last step on it that the later branch descends from.


@dataclass(frozen=True)
class Lineage:
    """The ids of a checkpoint, of its run and branch, and of its latest ancestors."""

    run: str = ""  # Empty until a writer gives the run an id.
    branch: str = ""  # Empty for the branch that a run was on before it had an id.
    forks: tuple[Fork, ...] = ()  # Oldest first.
    number: int = -1  # The checkpoint's step, or -1 at the start of a run.
    ordinal: int = -1  # It counts the durable checkpoints from 0. A local one repeats the last.
    step: str = ""  # The checkpoint's id. Its durable and local copies share it.
    parent: str = ""  # The id of the checkpoint before it, or empty if there is none.
    links: tuple[Link, ...] = ()  # Its newest durable ancestors, and itself if it is durable.
    # In place of a branch, a run without an id has the folders that rollbacks have set aside.
    set_aside: tuple[str, ...] = ()
    # Digests of the run's directory. They tell a run from its copy, which has the same ids.
    location: tuple[str, ...] = ()


def with_ids(lineage: Lineage, new_id: str) -> Lineage:
    """Gives a run an id if it has none. A run with checkpoints stays on their unnamed branch."""
    if lineage.run:
        return lineage
    is_new = lineage.number < 0 and not lineage.branch
    return replace(lineage, run=new_id, branch=new_id if is_new else lineage.branch, set_aside=())


def with_run_ids(lineage: Lineage, run: Lineage) -> Lineage:
    """Moves the lineage of a resumed checkpoint to the run and present branch of `run`."""
    if not run.run:
        return lineage
    return replace(lineage, run=run.run, branch=run.branch, forks=run.forks)


def on_top_of(lineage: Lineage, latest: Link | None) -> Lineage:
    """Makes `latest` the newest link of a lineage, and drops any link at or after its step."""
    if latest is None:
        return lineage
    earlier = [link for link in lineage.links if link.number < latest.number]
    return replace(lineage, links=(*earlier, latest)[-_LINKS_KEPT:])


def after_rollback(lineage: Lineage, new_id: str) -> Lineage:
    """Starts a new branch at the checkpoint that the run goes back to, which has `lineage`."""
    forks = [fork._replace(last_step=min(fork.last_step, lineage.number)) for fork in lineage.forks]
    return replace(lineage, branch=new_id, forks=(*forks, Fork(lineage.branch, lineage.number)))


def with_next_step(lineage: Lineage, number: int, new_id: str, *, is_durable: bool) -> Lineage:
    """Returns the lineage of the next checkpoint, which gets a link only if it is durable."""
    if number != lineage.number:  # Otherwise this is a second copy, which keeps the id.
        lineage = replace(lineage, number=number, step=new_id, parent=lineage.step)
    if not is_durable:
        return lineage
    return on_top_of(replace(lineage, ordinal=lineage.ordinal + 1), Link(number, lineage.step))


def descends_from(lineage: Lineage, step: Link) -> bool:
    """Returns whether a lineage links to a checkpoint. One without an id is matched by number."""
    return any(link.number == step.number and step.id in ("", link.id) for link in lineage.links)


def continues(local: Lineage, run: Lineage, location: tuple[str, ...] = ()) -> bool:
    """Returns whether a checkpoint on a host's own disk lies on the present branch of the run."""
    if local.step == run.step:
        return True
    is_of_a_copy = bool(local.location) and set(local.location).isdisjoint(location)
    if is_of_a_copy or (local.run, local.branch) != (run.run, run.branch):
        return False
    if not run.run:
        return set(run.set_aside) <= set(local.set_aside)
    if not run.links or run.links[-1].number > local.number:
        return True
    return descends_from(local, run.links[-1])


def lies_on_branch_of(earlier: Lineage, number: int, later: Lineage) -> bool:
    """Returns whether the `earlier` checkpoint, at step `number`, is on the branch to `later`."""
    if earlier.branch == later.branch:
        return True
    return any(earlier.branch == branch and number <= last for branch, last in later.forks)


def may_precede(earlier: Lineage, number: int, later: Lineage) -> bool:
    """Returns whether the `earlier` checkpoint, at step `number`, may be an ancestor of `later`."""
    return earlier.run in ("", later.run) and lies_on_branch_of(earlier, number, later)


def has_left(later: Lineage, other: Lineage, number: int) -> bool:
    """Returns whether a rollback that `later` descends from abandoned the `other` checkpoint."""
    is_same_run = other.run in ("", later.run)
    return is_same_run and any(other.branch == at and number > last for at, last in later.forks)


def parts_at(theirs: Lineage, ours: Lineage, start: Lineage) -> bool:
    """Returns whether two jobs continued from the checkpoint `start`, and share no later one.

    Jobs with links to the steps (10, 20, 23) and (10, 20, 30) part at step 20.
    """
    shared = [link for link in theirs.links if descends_from(ours, link) or link in start.links]
    if not start.links:  # Both began without a checkpoint. A full list may have lost a shared link.
        return not shared and len(theirs.links) < _LINKS_KEPT
    return shared[-1:] == [start.links[-1]] and theirs.forks == ours.forks
