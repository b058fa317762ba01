"""A save that is ready to be written, and the checksums and provenance that its manifest gets."""

import collections
import functools
import os
import pathlib
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import NamedTuple

import jax
import numpy as np

from schemagen.arrays import checksums, encodings
from schemagen.arrays.regions import Array
from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.checkpoint.save.snapshot import Shard
from schemagen.errors import SchemagenError
from schemagen.fields import Json
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role
from schemagen.state import extras
from schemagen.state.flat import Value
from schemagen.state.survey import Survey
from schemagen.state.tagged import StoredExtra, carried

_PACKAGES = ("schemagen-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_GIT_SECONDS = 5


@functools.cache
def provenance() -> Json:
    """Returns the script, git commit, library versions and devices of this process.

    They are read once, at the first call. What cannot be known is left out.
    """
    file = getattr(sys.modules["__main__"], "__file__", None)
    found: Json = {}
    folder = pathlib.Path()
    if file is not None:
        found["script"] = _script_name(pathlib.Path(file))
        folder = pathlib.Path(file).absolute().parent
    found |= _read_git(folder)
    found["versions"] = _versions()
    found["devices"] = {
        "kind": jax.local_devices()[0].device_kind,
        "count": jax.device_count(),
        "hosts": jax.process_count(),
    }
    return found


def _script_name(file: pathlib.Path) -> str:
    """Returns the main script's name, never its whole path, which may hold a user's name."""
    spec = sys.modules["__main__"].__spec__
    if spec is None:  # It was not run with -m.
        return file.name
    return spec.name.replace(".", "/") + file.suffix


def _read_git(folder: pathlib.Path) -> Json:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = os.fsdecode(result.stdout).splitlines()
    for line in lines:
        commit = line.removeprefix("# branch.oid ")
        if commit not in (line, "(initial)"):
            return {"commit": commit, "dirty": any(not each.startswith("#") for each in lines)}
    return {}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package.removesuffix("-jax")] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


class ShardStats(NamedTuple):
    """The checksum shares, NaNs and infinities of some shards, by the index of their leaf."""

    sums: Array  # uint64, so that additions wrap around.
    with_nan: set[int]
    infinities: collections.Counter[int]


def _add_up(of_hosts: Sequence[ShardStats]) -> ShardStats:
    total = ShardStats(np.zeros_like(of_hosts[0].sums), set(), collections.Counter())
    for stats in of_hosts:
        total.sums[:] += stats.sums
        total.with_nan.update(stats.with_nan)
        total.infinities.update(stats.infinities)
    return total


class ChecksumAccumulator:
    """A running total of the checksums, NaNs and infinities of the shards that this host owns."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves
        self._sums = [0] * len(leaves)
        self._with_nan: set[int] = set()
        self._infinities: collections.Counter[int] = collections.Counter()

    def add(self, fetched: Sequence[Shard]) -> None:
        """Adds shards that are on the host, skipping those that another host owns."""
        for shard in fetched:
            if not shard.is_own:
                continue
            leaf = self._leaves[shard.number]
            self._sums[shard.number] += checksums.partial_sum(shard.data, shard.region, leaf.shape)
            if leaf.role in changes.TRAINED:
                self._count_non_finite(shard)

    def finish(self) -> ShardStats:
        """Returns the totals of all the shards that were added."""
        sums = np.array([total % 2**64 for total in self._sums], np.uint64)
        return ShardStats(sums, self._with_nan, self._infinities)

    def _count_non_finite(self, shard: Shard) -> None:
        found = encodings.non_finite(shard.data)
        if found.has_nan:
            self._with_nan.add(shard.number)
        if found.infinities:
            self._infinities[shard.number] += found.infinities


class HostReport(NamedTuple):
    """One host's part of the manifest."""

    extras: extras.Captured
    stats: ShardStats
    batches: int  # How many batches of shards it has written to the shared destination.


@dataclass
class PendingSave:
    """A state that has passed the checks of a save, with all that is needed to write it."""

    step: int
    survey: Survey
    values: list[Value]
    iterators: extras.GrainItems
    extras: extras.Captured
    notes: Notes  # Incomplete until `seal` adds what the arrays show.
    history: History  # Up to the previous checkpoint.
    may_drift: tuple[Path, ...]
    refusal: SchemagenError | None  # Raised after the commit, so that it costs no training.
    frozen: Mapping[Path, int | None] = field(default_factory=dict)  # Checksums, on host 0.
    stores_frozen: bool = False  # Whether it writes the values of any Frozen leaf.

    def seal(self, shares: Sequence[HostReport], drifted: tuple[str, ...]) -> Manifest:
        """Returns the checkpoint's finished manifest, from the reports of all hosts."""
        stats = _add_up([share.stats for share in shares])
        inventory = self._with_checksums(stats)
        leaves = self.survey.inventory.leaves
        infinities = {leaves[number].path: count for number, count in stats.infinities.items()}
        notes = replace(
            self.notes,
            has_nan=bool(stats.with_nan),
            has_new_infinity=changes.has_new_infinity(self.history, infinities),
            provenance=provenance(),
            drifted=drifted,
        )
        earlier = self.history.parent.extras if self.history.parent else {}
        earlier = {name: x for name, x in earlier.items() if name not in notes.lacking_extras}
        # Plain values are inherited. A row of None is another kind of extra, such as an iterator.
        combined = {name: StoredExtra(**row) for name, row in earlier.items() if row is not None}
        combined |= extras.combine([share.extras for share in shares])
        history = changes.after_save(
            self.history, self.step, inventory, carried(combined), infinities
        )
        return Manifest(inventory, combined, notes, history)

    def _with_checksums(self, stats: ShardStats) -> Inventory:
        leaves = []
        for number, leaf in enumerate(self.survey.inventory.leaves):
            if leaf.role is Role.FROZEN:
                checksum = self.frozen[leaf.path]
            else:
                checksum = int(stats.sums[number])
            leaves.append(leaf._replace(checksum=checksum))
        return replace(self.survey.inventory, leaves=tuple(leaves)).persistent()
