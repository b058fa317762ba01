"""Finds and opens the checkpoint to restore, which a live writer may delete at any moment.

Finding and describing a checkpoint imports no JAX. Opening it does.
"""

import functools
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from schemagen import hosts
from schemagen.checkpoint import journal, readers, rollback
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.step_info import resolve_step
from schemagen.errors import CheckpointNotFoundError, DamageError, StorageError
from schemagen.history.retention import Best
from schemagen.plan.edits import Edit
from schemagen.plan.paths import Path
from schemagen.storage.files import StoragePath
from schemagen.storage.run import (
    Run,
    StepDeletedError,
    first_committed,
    require_no_pointer,
    require_undeleted,
)

if TYPE_CHECKING:
    from schemagen.arrays.placement import Replica
    from schemagen.checkpoint.readers.base import Checkpoint, Reader

T = TypeVar("T")

MAX_MOVES = 100  # How many checkpoints to try, if each is deleted while it is being read.


class StoredCopy(NamedTuple):
    """The location of a checkpoint. With `replica`, it is on the disks of that replica's hosts."""

    place: StoragePath
    replica: "Replica | None" = None

    @property
    def hosts(self) -> frozenset[int]:
        """The hosts that can read this copy."""
        if self.replica is not None:
            return self.replica.hosts
        return frozenset(range(hosts.main.service.hosts))


class Origin(NamedTuple):
    """What a restore reads from: a checkpoint, published weights or a tree in memory."""

    name: str
    manifest: Manifest
    open: Callable[[], "Reader"]
    copy: StoredCopy | None = None  # None for a tree in memory.
    edits: tuple[Edit, ...] = ()  # The edits that come with it, from a base or a mapping.
    only_leaves: Set[Path] | None = None  # The only leaves that it can fill, or None for any.
    # Its files. An export or a copy of it is made readable only to the users who can read these.
    private_files: Sequence[StoragePath] = ()


def read_copy(
    copy: StoredCopy, read: Callable[[Origin], T], channel: hosts.Channel = hosts.main
) -> T:
    """Describes a checkpoint, and returns the result of calling `read` on it.

    If reading fails because the checkpoint was deleted, or because the hosts see different files,
    the error says that instead of reporting damage.
    """
    journal.note_read(copy.place)
    try:
        checkpoint = _describe(copy, channel)
        open_reader = functools.partial(readers.open_reader, checkpoint, copy.place)
        return read(
            Origin(
                str(copy.place), checkpoint.manifest, open_reader, copy, private_files=[copy.place]
            )
        )
    except (DamageError, StorageError) as error:
        if copy.replica is None:
            is_damage = isinstance(error, DamageError)
            channel.on_host_0(lambda: require_undeleted(copy.place, patient=is_damage))
            if is_damage:
                channel.on_host_0(lambda: require_no_pointer(copy.place))
                _require_shared(copy.place, channel)
        raise


def _describe(copy: StoredCopy, channel: hosts.Channel) -> "Checkpoint":
    """Describes a checkpoint on one host and shares the result, so that all hosts plan alike."""
    describer = 0 if copy.replica is None else min(copy.replica.hosts)

    def look() -> "Checkpoint | None":
        if channel.service.host != describer:
            return None
        return readers.describe(copy.place)

    checkpoint = channel.agree(look, lambda seen: seen[describer])
    assert checkpoint is not None
    return checkpoint


def _require_shared(step: StoragePath, channel: hosts.Channel) -> None:
    """Raises StorageError if the hosts see different files, which would look like damage."""
    if channel.service.hosts == 1:
        return

    def compare(views: list[str]) -> None:
        for host, view in enumerate(views):
            if view != views[0]:
                raise StorageError(
                    f"Hosts 0 and {host} see different files at {step}, so they do not share the "
                    "run's folder. Put it on a network disk or in a bucket."
                )

    channel.agree(lambda: hosts.fingerprint(sorted(step.walk())), compare)


def read_step(
    run: Run,
    step: int | Best | None,
    read: Callable[[Origin], T],
    channel: hosts.Channel = hosts.main,
) -> T:
    """Finds the checkpoint that `step` selects, and returns the result of calling `read` on it.

    If the latest or the best checkpoint is deleted during the read, it chooses again.
    """
    for _ in range(MAX_MOVES):
        place = channel.on_host_0(lambda: _find(run, step))
        try:
            return read_copy(StoredCopy(place), read, channel)
        except StepDeletedError:
            if isinstance(step, int) or place == run.place:
                raise
    raise CheckpointNotFoundError(
        f"The checkpoints of {run.place} are deleted faster than they can be read. "
        "Raise the `keep` of the manager that writes them."
    )


def _find(run: Run, step: int | Best | None) -> StoragePath:
    """Finds a checkpoint. The latest is the tip of the present branch, not the highest number."""
    place = run.find(resolve_step(run, step))
    left = rollback.find_abandoned(run, run.listed) if step is None else []
    if not left:
        return place
    below = (found for found in run.scan(run.listed) if found.number < left[-1].number)
    tip = first_committed(below)
    return tip.place if tip else place
