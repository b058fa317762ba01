"""Finds the values of Frozen leaves, of which a checkpoint has only checksums.

The values lie in a *holder*, which is an earlier checkpoint of the same run, or in a *base*, which
is another run or published weights. A restore, an export and a copy all use `FrozenFinder`.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from schemagen import hosts
from schemagen.checkpoint import readers
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy, read_step
from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    SchemagenError,
    listing,
)
from schemagen.history.frozen import BaseRecord, Holder, find_counterparts
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.migrate import Source
from schemagen.plan.paths import Path
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Spec
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status
from schemagen.storage.run import Run

K = TypeVar("K")
V = TypeVar("V")

# By the wanted path: the checkpoint's entry for the leaf, whose checksum the values must match.
# None if it has no such entry, so any values will do: the run is new, an `Add` brings the leaf in,
# or another writer did not store it.
FrozenLeaves = Mapping[Path, Source | None]


class HeldLeaves(NamedTuple):
    """A checkpoint of the run, and the Frozen leaves whose values it holds.

    Either every `Holder` in `leaves` records the path of its array on disk, or none does.
    """

    place: StoragePath
    leaves: dict[Path, Holder]

    def as_base(self, origin: Origin, like: Inventory) -> Origin:
        """Presents the checkpoint as a base with just these leaves, at their keys in `leaves`.

        The paths are up to date already, so the result takes its schema and version from `like`.
        Otherwise the migrations would run again.
        """
        if not all(holder.disk for holder in self.leaves.values()):
            return origin  # The schema's migrations have to find them.
        on_disk = {leaf.disk: leaf for leaf in origin.manifest.inventory.leaves}
        leaves = []
        for path, holder in self.leaves.items():
            if holder.disk in on_disk:
                leaves.append(on_disk[holder.disk]._replace(path=path))
        inventory = replace(like, leaves=tuple(leaves))
        return origin._replace(manifest=Manifest(inventory), only_leaves=self.leaves.keys())


def find_holders(
    run: StoragePath, manifest: Manifest, frozen: Mapping[Path, Leaf]
) -> list[HeldLeaves]:
    """Returns the checkpoints of `run` that hold the values of the manifest's Frozen leaves.

    `frozen` maps the path that the caller wants to the leaf as the manifest lists it. A leaf that
    has no holder is left out.
    """
    read_manifest = functools.cache(functools.partial(committed_manifest, run))
    groups: dict[tuple[str, bool], dict[Path, Holder]] = collections.defaultdict(dict)
    for path, leaf in frozen.items():
        holder = _find_holder(leaf, manifest, read_manifest)
        if holder is not None:
            groups[holder.step, bool(holder.disk)][path] = holder
    return [HeldLeaves(run / step, leaves) for (step, _), leaves in groups.items()]


def _find_holder(
    leaf: Leaf, manifest: Manifest, read_manifest: Callable[[str], Manifest | None]
) -> Holder | None:
    """Returns the holder of a leaf, with the path of its array if any manifest shows that."""
    holder = manifest.history.frozen.holders.get(leaf.path)
    visited = set()
    # Older releases recorded no array path. The holder's manifest has it, or points further back.
    while holder is not None and not holder.disk and holder.step not in visited:
        visited.add(holder.step)
        earlier = read_manifest(holder.step)
        if earlier is None:
            return holder
        counterpart = find_counterparts(earlier.inventory.leaves, [leaf]).get(leaf.path)
        if counterpart is None:
            return holder
        if counterpart.disk is not None:
            return Holder(holder.step, counterpart.disk)
        holder = earlier.history.frozen.holders.get(counterpart.path)
    return holder


def committed_manifest(run: StoragePath, name: str) -> Manifest | None:
    """Returns the manifest of a committed checkpoint, or None if it is gone or damaged."""
    place = run / name
    is_folder = place.list() is not None
    if Run(run.url).commits.status(place, is_folder) is not Status.COMMITTED:
        return None
    try:
        return readers.describe(place).manifest
    except DamageError:
        return None


def open_holders(origin: Origin, frozen: Mapping[Path, Leaf], like: Inventory) -> Iterator[Origin]:
    """Opens each checkpoint that holds some of the `frozen` leaves of `origin`."""
    assert origin.copy is not None
    run = origin.copy.place.parent
    for held in find_holders(run, origin.manifest, frozen):
        if committed_manifest(run, held.place.name) is not None:
            as_base = functools.partial(held.as_base, like=like)
            yield read_copy(StoredCopy(held.place), as_base, hosts.alone)


class FrozenRead(NamedTuple, Generic[K, V]):
    """The Frozen values that one origin gave, and the leaves that did not match their checksum."""

    values: dict[K, V]
    wrong: list[str]  # The leaves that differ from what the run was trained on.
    base: BaseRecord | None = None  # None if the values are the target's own.
    # The leaves that the run need not store itself, since no retention will delete their origin.
    # Any other leaf that has no holder becomes `unstored`, and the next save writes its values.
    borrowed: frozenset[Path] = frozenset()


@dataclass
class FromHolders(Generic[K, V]):
    """The Frozen values that were read from earlier checkpoints of the same run."""

    values: dict[K, V] = field(default_factory=dict)
    holders: dict[Path, Holder] = field(default_factory=dict)  # Those that were read.
    lost: dict[str, SchemagenError] = field(default_factory=dict)  # Why a holder was of no use.

    def require_undamaged(self) -> None:
        """Raises the error of a damaged holder, for a caller that has no base to try instead."""
        for cause in self.lost.values():
            if isinstance(cause, DamageError):
                raise cause


def recorded_leaves(frozen: FrozenLeaves) -> dict[Path, Leaf]:
    """Returns the Frozen leaves that the run was trained on, and whose checksums must match."""
    return {path: source.leaf for path, source in frozen.items() if source is not None}


def without_held(frozen: FrozenLeaves, held: Mapping[Path, Holder]) -> FrozenLeaves:
    """Returns the leaves that no holder has supplied."""
    return {path: source for path, source in frozen.items() if path not in held}


def plan_base(origin: Origin, spec: Spec, wanted: Inventory, frozen: FrozenLeaves) -> Plan:
    """Plans to read the `frozen` leaves from the base `origin`, or raises MismatchError."""

    # The planner converts a wanted leaf that has a checksum without a `Cast`, since the checksum
    # will prove the result. So a float32 base can serve a run that was trained on it in bfloat16.
    def with_checksum(leaf: Leaf) -> Leaf:
        source = frozen.get(leaf.path)
        if source and leaf.dtype in (source.leaf.dtype, *source.casts):
            return leaf._replace(checksum=source.leaf.checksum)
        return leaf

    with_checksums = replace(wanted, leaves=tuple(map(with_checksum, wanted.leaves)))
    paths = set(frozen)
    if origin.only_leaves is not None:
        paths.intersection_update(origin.only_leaves)
    stored = origin.manifest.inventory
    plan = resolve(Request(spec, stored, with_checksums, origin.edits, only_leaves=paths))
    if plan.problems:
        raise mismatch_error(plan, f"The base {origin.name}")
    return plan


@dataclass(frozen=True)
class FrozenFinder(Generic[K, V]):
    """Searches the holders of a run and of its base for Frozen leaves.

    `read` gets each checkpoint that is found and the leaves to take from it. A restore loads them
    there and then, while an export and a copy only prepare to read them.
    """

    wanted: Inventory
    read: Callable[[Origin, FrozenLeaves], FrozenRead[K, V]]
    channel: hosts.Channel

    def in_holders(
        self, frozen: FrozenLeaves, manifest: Manifest, run: StoragePath
    ) -> FromHolders[K, V]:
        """Reads those leaves that have a holder in `run`, and notes each holder that fails."""
        recorded = recorded_leaves(frozen)
        holders = self.channel.on_host_0(lambda: find_holders(run, manifest, recorded))
        result: FromHolders[K, V] = FromHolders()
        for held in holders:
            try:
                result.values |= self._read_holder(held, frozen)
                result.holders |= held.leaves
            except (CheckpointNotFoundError, DamageError, MismatchError) as error:
                result.lost[held.place.name] = error
        return result

    def in_base(self, frozen: FrozenLeaves, base: Origin) -> FrozenRead[K, V]:
        """Reads the leaves from `base`, or from its own holders if it has them Frozen too."""
        held: FromHolders[K, V] = FromHolders()
        if base.copy is not None and base.manifest.history.frozen.holders:
            listed = _as_listed_in(base.manifest, frozen)
            held = self.in_holders(listed, base.manifest, base.copy.place.parent)
        found = self.read(base, without_held(frozen, held.holders))
        borrowed = found.borrowed.union(held.holders)
        return found._replace(values=found.values | held.values, borrowed=borrowed)

    def _read_holder(self, held: HeldLeaves, frozen: FrozenLeaves) -> dict[K, V]:
        def read(origin: Origin) -> FrozenRead[K, V]:
            leaves = {path: frozen[path] for path in held.leaves}
            return self.read(held.as_base(origin, self.wanted), leaves)

        found = read_step(Run(held.place.url), None, read, self.channel)
        if found.wrong:
            raise MismatchError(
                f"It has other values than the run was trained on:{listing(found.wrong, 8)}",
                found.wrong,
            )
        return found.values


def _as_listed_in(base: Manifest, frozen: FrozenLeaves) -> FrozenLeaves:
    """Returns the `frozen` leaves that `base` lists too, each with the base's own entry for it."""
    recorded = recorded_leaves(frozen)
    by_values = find_counterparts(base.inventory.leaves, list(recorded.values()))
    by_path = {leaf.path: leaf for leaf in base.inventory.leaves}
    listed = {}
    for path, source in frozen.items():
        if source is not None and source.leaf.path in by_values:
            listed[path] = source._replace(leaf=by_values[source.leaf.path])
        elif source is None and path in by_path:  # There is no checksum to match it by.
            listed[path] = Source(by_path[path], by_path[path].shape)
    return listed
