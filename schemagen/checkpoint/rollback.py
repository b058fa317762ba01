"""Records a rollback in a run's folder, and finds the checkpoints that it has abandoned.

A rollback writes the run's record first, and then sets the later checkpoints aside. If it is killed
in between, the record shows that those are abandoned.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from schemagen.checkpoint import record
from schemagen.checkpoint.manifest import commit_time_in
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import CheckpointNotFoundError, DamageError
from schemagen.history import lineage
from schemagen.history.changes import History
from schemagen.history.lineage import Lineage
from schemagen.hosts import Channel
from schemagen.plan.paths import is_index
from schemagen.storage import names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run, first_committed
from schemagen.threads import map_ahead

_MAX_EXAMINED = 256  # How many checkpoints to examine if there is no sign of a rollback.
_TIME_BYTES = 256  # The commit time lies within this many bytes of the start of our metadata.


class Listed(Protocol):
    """A checkpoint in a listing, with its step number and its commit status."""

    @property
    def number(self) -> int: ...

    @property
    def status(self) -> Status: ...


T = TypeVar("T", bound=Listed)


@contextlib.contextmanager
def announced(run: Run, step: int, channel: Channel) -> Iterator[None]:
    """Announces a rollback to `step` for as long as the block runs.

    Meanwhile `prune` spares that checkpoint, and the earlier ones that it may need.
    """
    flag = run.place / f"{names.GOING_BACK}{step}"

    def announce() -> None:
        if run.entries():  # Do not create a folder for a mistyped path.
            run.place.write({flag.name: b"A rollback is under way."})

    channel.on_host_0(announce)
    try:
        yield
    finally:
        if channel.service.host == 0:
            with retries.best_effort():
                flag.remove()


def announced_steps(run: Run) -> list[int]:
    """Returns the steps to which rollbacks are under way."""
    flags = [name for name in run.entries() if name.startswith(names.GOING_BACK)]
    numbers = [name.removeprefix(names.GOING_BACK) for name in flags]
    return [int(number) for number in numbers if is_index(number)]


def begin_branch(run: Run, restored: History, *, is_durable: bool) -> History:
    """Records a rollback to the checkpoint that `restored` follows, and returns the new history.

    `is_durable` says that the checkpoint was read from `run`, and not from the hosts' own disks.
    """
    earlier = (each for each in run.scan(run.entries()) if each.number <= restored.number)
    latest = record.link_to(first_committed(earlier))
    if is_durable and (latest is None or latest.number != restored.number):
        raise CheckpointNotFoundError(
            f"Step {restored.number} of {run.place} was deleted meanwhile, so nothing was moved."
        )
    of_run = record.RunHead(run).history()
    history = record.history_after_resume(restored, of_run, latest)
    history = replace(history, lineage=lineage.after_rollback(history.lineage, record.new_id()))
    record.write_record(run, history)
    return history


def to_set_aside(newest_first: Iterable[T], step: int) -> list[T]:
    """Returns the checkpoints that a rollback to `step` must set aside, oldest first."""
    later = list(itertools.takewhile(lambda listed: listed.number > step, newest_first))
    return [listed for listed in reversed(later) if listed.status is not Status.UNPROVEN]


def find_abandoned(run: Run, entries: Entries) -> list[StepFolder]:
    """Returns the checkpoints above the tip of the present branch, newest first.

    A rollback that was killed leaves them behind, and so does a mirror that never deletes. If a
    run went back from step 300 to 100 and then saved 150, these are the old 300 and 200.
    """
    branches = _branches_after_rollback(run, entries)
    if not branches:
        return []
    abandoned: list[StepFolder] = []
    for checkpoint in run.scan(entries):
        if not checkpoint.is_committed:
            continue
        if not _is_abandoned(checkpoint, branches):
            return abandoned
        abandoned.append(checkpoint)
    return []  # The present branch has no checkpoint left.


def _is_abandoned(checkpoint: StepFolder, branches: list[Lineage]) -> bool:
    manifest = record.manifest_of(checkpoint)
    if manifest is None:
        return False
    own = manifest.history.lineage
    return any(lineage.has_left(branch, own, checkpoint.number) for branch in branches)


def _branches_after_rollback(run: Run, entries: Entries) -> list[Lineage]:
    """Returns the lineages that may show a rollback which the highest checkpoint does not know."""
    has_gone_back = any(name == names.RECORD or names.ROLLED_BACK in name for name in entries)
    if run.place.is_remote and not has_gone_back:  # Spares each restore the requests below.
        return []
    folders = [name for name in entries if entries[name] and run.number_of(name) is not None]
    folders.sort(key=lambda name: run.number_of(name) or 0, reverse=True)
    if not has_gone_back:
        folders = folders[:_MAX_EXAMINED]
    recorded = None
    with contextlib.suppress(DamageError):  # A resume or a save reports a damaged record.
        recorded = record.read_record(run, entries)
    histories = (recorded, _history_committed_last(run, folders))
    return [history.lineage for history in histories if history and history.lineage.forks]


def _history_committed_last(run: Run, highest_first: list[str]) -> History | None:
    """Returns the history of the checkpoint that was committed last, unless it is the highest."""
    if len(highest_first) < 2:
        return None

    def commit_time(name: str) -> int:
        opening = (run.place / name / names.STEP_METADATA).read(_TIME_BYTES) or b""
        return commit_time_in(opening)

    threads = READERS if run.place.is_remote else 0
    times = list(map_ahead(commit_time, highest_first, threads))
    if times[0] == max(times):
        return None
    last = highest_first[times.index(max(times))]
    # `manifest_of` ignores the number and the status, so both are dummies.
    manifest = record.manifest_of(StepFolder(0, run.place / last, Status.COMMITTED))
    if manifest is None or not run.has_committed(last):
        return None
    return manifest.history
