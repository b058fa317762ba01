"""What a restore reads from."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from etils import epath

from schemagen.core.documents import Manifest
from schemagen.runtime import hosts
from schemagen.runtime.hosts.replicas import Replica
from schemagen.runtime.store.listing import step_of
from schemagen.runtime.store.readers.base import Checkpoint, Reader
from schemagen.runtime.store.readers.orbax import describe
from schemagen.runtime.store.run import Directory, Run


class Copy(NamedTuple):
    """A stored step. With `replica`, it lies on the local disks of that replica's hosts."""

    path: epath.Path
    replica: Replica | None = None

    @property
    def hosts(self) -> frozenset[int]:
        return self.replica.hosts if self.replica else frozenset(range(jax.process_count()))


class Origin(NamedTuple):
    name: str
    manifest: Manifest
    open: Callable[[], Reader]
    copy: Copy | None = None  # None for a tree in memory.


def origin_of(copy: Copy) -> Origin:
    """One host looks, so that all plan on the same description."""
    looks = jax.process_index() == min(copy.hosts)
    checkpoint: Checkpoint = hosts.main.agree(
        lambda: [describe(copy.path)] if looks else [], lambda seen: max(seen, key=len)[0]
    )
    return Origin(str(copy.path), checkpoint.manifest, lambda: checkpoint.open(copy.path), copy)


def find(directory: Directory, step: int | None) -> Origin:
    return origin_of(Copy(hosts.main.first(lambda: step_of(Run(directory).find(step)))))
