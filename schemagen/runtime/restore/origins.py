"""What a restore reads from, which a live writer may delete at any moment."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax

from schemagen.core.documents import Manifest
from schemagen.core.edits import Edit
from schemagen.core.errors import CheckpointNotFoundError, DamageError, StorageError
from schemagen.core.inventory import Inventory
from schemagen.core.mappings.entries import Entry
from schemagen.core.mappings.matching import match
from schemagen.core.paths import Path
from schemagen.core.retention import Best
from schemagen.runtime import hosts
from schemagen.runtime.hosts.replicas import Replica
from schemagen.runtime.store import readers
from schemagen.runtime.store.files import Directory, Place
from schemagen.runtime.store.published import open_published
from schemagen.runtime.store.readers.base import Checkpoint, Reader
from schemagen.runtime.store.readers.safetensors import SafetensorsReader
from schemagen.runtime.store.run import Run, StepDeletedError, require_undeleted
from schemagen.runtime.store.steps import resolve_step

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
    edits: tuple[Edit, ...] = ()  # Those that come with it: a base's, or a mapping's.
    part: Set[Path] | None = None  # The only leaves that it can fill, if it is mapped.


def published_origin(
    source: Directory, entries: Sequence[Entry], wanted: Inventory, edits: Sequence[Edit]
) -> Origin:
    files = open_published(source)
    found = match(entries, wanted.leaves, files.forms, str(source), edits)
    # The mapping is written for today's leaves, so no migration applies.
    manifest = Manifest(replace(wanted, leaves=found.leaves, complete=True))
    reader, copy = SafetensorsReader(files, found.pairings), Copy(files.folder)
    return Origin(str(source), manifest, lambda: reader, copy, found.edits, found.pairings.keys())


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
            if is_damage:
                _require_shared(copy.place, channel)
        raise


def _require_shared(step: Place, channel: hosts.Channel) -> None:
    """A file that one host lacks is no damage if another host has it."""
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
