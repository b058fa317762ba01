"""Goes on from a checkpoint: by a resume, by a rollback, or by a save with neither before it.

Each of the three returns the manager's next `RunState`. All hosts make these calls together.
`search.py` finds the checkpoint, and `guards.py` decides whether the run may go on from it.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from schemagen import hosts
from schemagen.checkpoint import record, rollback
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.restore.restore import Outcome, Restore
from schemagen.checkpoint.restore.results import Restored
from schemagen.checkpoint.save.saver import Saver
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import warn
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.history.configs import Config
from schemagen.history.lineage import with_ids
from schemagen.history.retention import Best
from schemagen.interpreter import interrupts_deferred
from schemagen.plan.masking import Secrets
from schemagen.plan.spec import Role
from schemagen.run.guards import require_same_config
from schemagen.run.search import LoadedCheckpoint, Read, load_exactly, load_newest
from schemagen.run.state import ResumePoint, RunState, on_first_save, on_resume
from schemagen.run.tiers import Tiers
from schemagen.state.settings import InitialValues
from schemagen.storage import leftovers, names
from schemagen.storage.run import Run


@dataclass(frozen=True)
class Job:
    """The parts of a manager that a resume needs."""

    tiers: Tiers
    saver: Saver
    config: Config


class Resumed(NamedTuple):
    """The result of a resume or a rollback."""

    run_state: RunState
    restored: Restored[Any]
    initial: InitialValues | None  # The initial value of each setting. None without a checkpoint.


def resume(
    run_state: RunState, job: Job, restore: Restore, read: Read, step: int | Best | None
) -> Resumed:
    """Goes on from the newest whole checkpoint, or from a new state if there is none."""
    tiers, run = job.tiers, job.tiers.run
    loaded, search = load_newest(restore, read, tiers, step)
    own_history = _history_of(job, loaded.outcome)

    search.set_abandoned_aside()
    # Read before damaged checkpoints are set aside, since one may still hold the retention policy.
    before = hosts.main.only_on_host_0(lambda: _read_head(run, loaded))
    _set_abandoned_aside_locally(tiers)
    has_renamed = search.set_skipped_aside(loaded)

    def record_the_resume() -> History:
        assert before is not None
        head, run_history = before
        if has_renamed:
            head = RunHead(run)
        if head.latest is not None and head.latest.number > own_history.number:
            # Another job has saved since the read. Write no record, and let the first save decide
            # whether that job was a predecessor, or a second writer that must be refused.
            return replace(own_history, lineage=with_ids(own_history.lineage, record.new_id()))
        history = record.history_after_resume(own_history, run_history, head.latest)
        head.record_resume(history, loaded.outcome.stored, needs_ids=tiers.local is not None)
        return history

    history = hosts.main.only_on_host_0(record_the_resume)
    return _go_on(run_state, job, loaded, history or own_history)


def roll_back(run_state: RunState, job: Job, read: Read, step: int | Best) -> Resumed:
    """Goes on from an earlier checkpoint, and sets the later ones aside."""
    tiers, run = job.tiers, job.tiers.run
    number = hosts.main.on_host_0(lambda: resolve_step(run, step))
    with rollback.announced(run, number or 0, hosts.main):
        loaded = load_exactly(read, tiers, number)
        own_history = _history_of(job, loaded.outcome)
        checkpoint = loaded.checkpoint
        assert checkpoint is not None
        all_copies = itertools.chain.from_iterable(tiers.by_step())
        later_copies = rollback.to_set_aside(all_copies, checkpoint.number)
        with interrupts_deferred():
            history = hosts.main.only_on_host_0(
                lambda: rollback.begin_branch(run, own_history, is_durable=checkpoint.is_persistent)
            )
            for stored in later_copies:
                stored.tier.set_aside(stored.copy, names.ROLLED_BACK)
            if tiers.local is not None:
                tiers.local.set_abandoned_aside()
    return _go_on(run_state, job, loaded, history or own_history)


def go_on_from_latest(run_state: RunState, job: Job) -> RunState:
    """Takes over the history of the latest checkpoint, for a manager that has not resumed."""
    run, config = job.tiers.run, job.config

    def read_history() -> History:
        spec = job.saver.rules.spec
        stored = record.history_without_resume(run, Secrets.of(spec))
        history = require_same_config(stored, config, spec, str(run.place))
        if job.tiers.local is not None:
            record.write_record(run, stored)
        return changes.under_config(history, config, is_accepted=True)

    _set_abandoned_aside_locally(job.tiers)
    history = hosts.main.only_on_host_0(read_history)
    return on_first_save(run_state, history or History())


def _go_on(run_state: RunState, job: Job, loaded: LoadedCheckpoint, history: History) -> Resumed:
    """Makes the loaded state the point that the run stands at."""
    outcome, checkpoint = loaded
    tiers = job.tiers
    is_new = outcome.history.parent is None
    position = job.saver.rules.spec.step_after(0) if is_new else outcome.restored.number
    tiers.persistent.resumed = history.lineage
    run_state = on_resume(run_state, history, position, checkpoint)
    run_state = run_state._replace(
        is_overdue=_warn_of_missed_save(tiers.run, checkpoint),
        conflicting_count=outcome.conflicting_count,
    )
    return Resumed(run_state, outcome.restored, outcome.initial)


def _read_head(run: Run, loaded: LoadedCheckpoint) -> tuple[RunHead, History]:
    """Returns the run's head, and the history that it has there."""
    head = RunHead(run)
    loaded_history = loaded.outcome.stored
    is_latest = head.latest is not None and head.latest.number == loaded_history.number
    if loaded.is_persistent and is_latest:
        return head, head.history(of_latest=loaded_history)
    return head, head.history()


def _history_of(job: Job, outcome: Outcome) -> History:
    """Returns the history of a restored state under this job's config."""
    history = changes.under_config(outcome.history, job.config, is_accepted=True)
    if not _lacks_frozen_checksums(history):
        return history
    frozen_leaves = job.saver.frozen_checker.frozen_inventory(outcome.restored.state)
    return changes.with_frozen_checksums(history, frozen_leaves)


def _lacks_frozen_checksums(history: History) -> bool:
    """Returns whether a Frozen leaf lacks a checksum, as a converted one or a new base's does."""
    if history.parent is None:
        return history.frozen.base is not None
    frozen_leaves = history.parent.inventory.with_role(Role.FROZEN)
    return any(leaf.checksum is None for leaf in frozen_leaves)


def _set_abandoned_aside_locally(tiers: Tiers) -> None:
    """Sets aside, with a warning, the local checkpoints that this run must not resume from."""
    if tiers.local is None:
        return
    new_names = tiers.local.set_abandoned_aside()
    if new_names:
        warn(
            "These checkpoints on the hosts' own disks are another run's, or this run was rolled "
            f"back from them, so they are now {', '.join(new_names)}."
        )


def _warn_of_missed_save(run: Run, checkpoint: ResumePoint | None) -> bool:
    """Warns and returns True if a killed job left a persistent save unfinished.

    That matters only to a resume from a local checkpoint.
    """
    if checkpoint is None or checkpoint.is_persistent:
        return False
    missed = hosts.main.on_host_0(lambda: leftovers.last_cut_short(run, checkpoint.number))
    if missed is None:
        return False
    warn(
        f"The job ended before step {missed} was committed in {run.place}. The run goes on from "
        f"the local checkpoint of step {checkpoint.number}, and saves the next step in that "
        "directory instead."
    )
    return True
