"""Going back to a step: what is recorded and set aside, and in which order.

The record comes first, and counts once the last of the later steps is set aside. So a kill leaves
the run at its old latest step or at the new one.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from schemagen.errors import CheckpointNotFoundError
from schemagen.history import lineage
from schemagen.history.changes import History
from schemagen.hosts import Channel
from schemagen.plan.paths import is_index
from schemagen.run import record
from schemagen.storage import names, retries
from schemagen.storage.listing import Status
from schemagen.storage.run import Run, first_committed


class Listed(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def status(self) -> Status: ...


T = TypeVar("T", bound=Listed)


@contextlib.contextmanager
def announced(run: Run, step: int, channel: Channel) -> Iterator[None]:
    """While the block runs, `prune` spares the step, and the earlier ones that it may need."""
    flag = run.place / f"{names.GOING_BACK}{step}"

    def announce() -> None:
        if run.entries():  # A mistyped run is not made.
            run.place.write({flag.name: b"A rollback is under way."})

    channel.first(announce)
    try:
        yield
    finally:
        if channel.service.host == 0:
            with retries.at_once():
                flag.remove()


def announced_steps(run: Run) -> list[int]:
    flags = [name for name in run.entries() if name.startswith(names.GOING_BACK)]
    numbers = [name.removeprefix(names.GOING_BACK) for name in flags]
    return [int(number) for number in numbers if is_index(number)]


def begin_branch(run: Run, restored: History, *, is_durable: bool) -> History:
    """Records that the run goes on from the step that `restored` follows."""
    earlier = (found for found in run.scan(run.entries()) if found.number <= restored.number)
    latest = record.link_to(first_committed(earlier))
    if is_durable and (latest is None or latest.number != restored.number):
        raise CheckpointNotFoundError(
            f"Step {restored.number} of {run.place} was deleted meanwhile, so nothing was moved."
        )
    history = record.in_run(restored, record.Standing(run).history(), latest)
    history = replace(history, lineage=lineage.after_rollback(history.lineage, record.new_id()))
    record.write_record(run, history)
    return history


def to_set_aside(newest_first: Iterable[T], step: int) -> list[T]:
    """Oldest first."""
    later = list(itertools.takewhile(lambda listed: listed.number > step, newest_first))
    return [listed for listed in reversed(later) if listed.status is not Status.UNPROVEN]
