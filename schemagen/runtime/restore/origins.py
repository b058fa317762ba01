"""What a restore reads from, which a live writer may delete at any moment."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax

from schemagen.core.documents import Manifest
from schemagen.core.errors import CheckpointNotFoundError, DamageError, StorageError
from schemagen.core.retention import Best
from schemagen.runtime import hosts
from schemagen.runtime.hosts.replicas import Replica
from schemagen.runtime.store import readers
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.history import resolve_step
from schemagen.runtime.store.readers.base import Checkpoint, Reader
from schemagen.runtime.store.run import Run, StepDeletedError, require_undeleted

T = TypeVar("T")

_MAX_MOVES = 100  # To a newer step, after the latest was deleted during its read.


class Copy(NamedTuple):
    """A stored step. With `replica`, it lies on the local disks of that replica's hosts."""

    place: Place
    replica: Replica | None = None

    @property
    def hosts(self) -> frozenset[int]:
        return self.replica.hosts if self.replica else frozenset(range(jax.process_count()))


class Origin(NamedTuple):
    name: str
    manifest: Manifest
    open: Callable[[], Reader]
    copy: Copy | None = None  # None for a tree in memory.


def read_copy(copy: Copy, read: Callable[[Origin], T], channel: hosts.Channel = hosts.main) -> T:
    def describe() -> list[Checkpoint]:
        """One host looks, so that all plan on the same description."""
        return [readers.describe(copy.place)] if channel.service.host == min(copy.hosts) else []

    try:
        (found,) = channel.agree(describe, lambda seen: max(seen, key=len))
        return read(Origin(str(copy.place), found.manifest, lambda: found.open(copy.place), copy))
    except (DamageError, StorageError) as error:
        if copy.replica is None:
            is_damage = isinstance(error, DamageError)
            channel.first(lambda: require_undeleted(copy.place, patient=is_damage))
        raise


def read_step(
    run: Run,
    step: int | Best | None,
    read: Callable[[Origin], T],
    channel: hosts.Channel = hosts.main,
) -> T:
    """Whoever asks for the latest or the best moves on when a writer deletes it."""
    for _ in range(_MAX_MOVES):
        place = channel.first(lambda: run.find(resolve_step(run, step)))
        try:
            return read_copy(Copy(place), read, channel)
        except StepDeletedError:
            if isinstance(step, int) or place == run.place:
                raise
    raise CheckpointNotFoundError(
        f"The steps of {run.place} are deleted faster than they can be read. Raise its `keep`."
    )
