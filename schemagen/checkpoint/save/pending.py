"""A save that is ready to be written, with the checksums, statistics and provenance it gets."""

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

from schemagen.arrays import checksums, magnitudes
from schemagen.arrays.magnitudes import Magnitudes
from schemagen.arrays.regions import Array
from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.checkpoint.save.snapshot import Shard
from schemagen.checkpoint.statistics_log import StepStatistics
from schemagen.errors import SchemagenError
from schemagen.fields import Json
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.plan.spec import Role
from schemagen.state import extras
from schemagen.state.flat import Value
from schemagen.state.survey import Survey
from schemagen.state.tagged import StoredExtra, carried
from schemagen.threads import THREADS, batches, map_ahead, sharing_the_gil

_PACKAGES = ("schemagen-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_GIT_SECONDS = 5
_BYTES_FOR_A_THREAD = 1 << 27  # Threads with less would mostly wait for the GIL.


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


class ShardTotals(NamedTuple):
    """The checksum shares and the magnitudes of one host's shards, with a row for each leaf."""

    sums: Array  # uint64, so that additions wrap around.
    magnitudes: Array  # Each row has the fields of `Magnitudes`.


class Accumulator:
    """A running total of the checksums and magnitudes of the shards that this host owns."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves
        self._sums = [0] * len(leaves)
        self._parts: list[list[Magnitudes]] = [[] for _ in leaves]

    def add(self, fetched: Sequence[Shard]) -> None:
        """Adds shards that are on the host, skipping those that another host owns."""
        work = batches((x for x in fetched if x.is_own), lambda x: x.nbytes, _BYTES_FOR_A_THREAD)
        for results in map_ahead(self._measure, work, THREADS):
            for number, share, measures in results:
                self._sums[number] += share
                self._parts[number].append(measures)

    def _measure(self, shards: Sequence[Shard]) -> list[tuple[int, int, Magnitudes]]:
        results = []
        for shard in sharing_the_gil(shards):
            leaf = self._leaves[shard.number]
            share = checksums.partial_sum(shard.data, shard.region, leaf.shape)
            is_measured = dtypes.is_inexact(leaf.dtype)
            measures = magnitudes.measure(shard.data) if is_measured else Magnitudes()
            results.append((shard.number, share, measures))
        return results

    def finish(self) -> ShardTotals:
        """Returns the totals of all the shards that were added."""
        sums = np.array([total % 2**64 for total in self._sums], np.uint64)
        return ShardTotals(sums, np.array(list(map(magnitudes.merge, self._parts)), np.float64))


class HostReport(NamedTuple):
    """One host's part of the manifest."""

    extras: extras.Captured
    totals: ShardTotals
    batches: int  # How many batches of shards it has written to the shared destination.


class Sealed(NamedTuple):
    """A checkpoint's finished manifest and its statistics."""

    manifest: Manifest
    statistics: StepStatistics
    with_nan: list[str]  # The paths of the Params and OptState that hold NaN.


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

    def seal(self, shares: Sequence[HostReport], drifted: tuple[str, ...]) -> Sealed:
        """Completes the checkpoint's description from the reports of all hosts."""
        leaves = self._with_checksums(np.sum([share.totals.sums for share in shares], axis=0))
        inventory = replace(self.survey.inventory, leaves=leaves).persistent()
        merged = magnitudes.merge_tables([share.totals.magnitudes for share in shares])
        pairs = zip(leaves, merged, strict=True)
        measured = [(leaf, x) for leaf, x in pairs if leaf.disk and dtypes.is_inexact(leaf.dtype)]
        trained = [(leaf, x) for leaf, x in measured if leaf.role in changes.TRAINED]
        with_nan = [format_path(leaf.path) for leaf, x in trained if x.nans]
        infinities = {leaf.path: x.infinities for leaf, x in trained if x.infinities}
        notes = replace(
            self.notes,
            has_nan=bool(with_nan),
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
        manifest = Manifest(inventory, combined, notes, history)
        return Sealed(manifest, StepStatistics.of(self.step, manifest, measured), with_nan)

    def _with_checksums(self, sums: Array) -> tuple[Leaf, ...]:
        leaves = []
        for number, leaf in enumerate(self.survey.inventory.leaves):
            checksum = self.frozen[leaf.path] if leaf.role is Role.FROZEN else int(sums[number])
            leaves.append(leaf._replace(checksum=checksum))
        return tuple(leaves)
