"""Finds and reads the values of Frozen leaves, of which a checkpoint has only checksums.

The values may lie in three places, which are tried in this order:

1. A *holder*: an earlier checkpoint of the same run, which has stored them.
2. A *base*: another run or published weights, which the user passes as `base=`.
3. The target itself, if its factory loads or computes the same values.

`FrozenFinder` searches the first two for a restore, an export and a copy alike.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from schemagen import hosts
from schemagen.arrays import checksums
from schemagen.checkpoint import readers
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.loading import load
from schemagen.checkpoint.restore.options import (
    Base,
    WeightsReader,
    at_recorded_step,
    read_base,
    record_of,
    will_last,
)
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy, read_step
from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    SchemagenError,
    listing,
)
from schemagen.history.frozen import BaseRecord, FrozenLocations, Holder, find_counterparts
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.migrate import Source
from schemagen.plan.paths import Path, format_path
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Spec
from schemagen.state.flat import Value, Values
from schemagen.state.target import Target
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status
from schemagen.storage.run import Run

K = TypeVar("K")
V = TypeVar("V")


class HeldLeaves(NamedTuple):
    """A checkpoint of the run, and the Frozen leaves whose values it holds.

    Either every `Holder` in `leaves` records the path of its array on disk, or none does.
    """

    place: StoragePath
    leaves: dict[Path, Holder]

    def view(self, origin: Origin, like: Inventory) -> Origin:
        """Presents the checkpoint as a base with just these leaves, at their keys in `leaves`.

        `like` gives all of the inventory but its leaves, such as the schema's name and version. The
        paths are up to date already, so the migrations must not see the holder's older version.
        """
        if not all(holder.disk for holder in self.leaves.values()):
            return origin  # The schema's migrations have to find them.
        stored = {leaf.disk: leaf for leaf in origin.manifest.inventory.leaves}
        found = [
            stored[x.disk]._replace(path=path)
            for path, x in self.leaves.items()
            if x.disk in stored
        ]
        inventory = replace(like, leaves=tuple(found))
        return origin._replace(manifest=Manifest(inventory), only_leaves=self.leaves.keys())


def find_holders(
    run: StoragePath, manifest: Manifest, frozen: Mapping[Path, Leaf]
) -> list[HeldLeaves]:
    """Returns the checkpoints of `run` that hold the values of the manifest's Frozen leaves.

    `frozen` maps the path that the caller wants to the leaf as the manifest lists it. A leaf that
    has no holder is left out.
    """
    manifest_in = functools.cache(functools.partial(manifest_of, run))
    groups: dict[tuple[str, bool], dict[Path, Holder]] = collections.defaultdict(dict)
    for path, leaf in frozen.items():
        holder = manifest.history.frozen.holders.get(leaf.path)
        visited = set()
        # A `Holder` may lack the array's path. Then the leaf is looked up by its checksum in the
        # holder's manifest, which may point on to an older checkpoint.
        while holder is not None and not holder.disk and holder.step not in visited:
            visited.add(holder.step)
            holder = _look_in(manifest_in(holder.step), holder, leaf)
        if holder is not None:
            groups[holder.step, bool(holder.disk)][path] = holder
    return [HeldLeaves(run / step, leaves) for (step, _), leaves in groups.items()]


def _look_in(manifest: Manifest | None, holder: Holder, leaf: Leaf) -> Holder | None:
    """Returns a more exact record of where `leaf` lies, from the manifest of its `holder`.

    The result names the array if the holder stores it, and otherwise is the holder's own holder. If
    the manifest does not list the leaf, `holder` comes back unchanged.
    """
    found = find_counterparts(manifest.inventory.leaves, [leaf]) if manifest else {}
    if manifest is None or leaf.path not in found:
        return holder
    stored = found[leaf.path]
    if stored.disk is not None:
        return Holder(holder.step, stored.disk)
    return manifest.history.frozen.holders.get(stored.path)


def manifest_of(run: StoragePath, step: str) -> Manifest | None:
    """Returns the manifest of a committed checkpoint, or None if it is gone or damaged."""
    place = run / step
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
        if manifest_of(run, held.place.name) is not None:
            view = functools.partial(held.view, like=like)
            yield read_copy(StoredCopy(held.place), view, hosts.alone)


# By the wanted path: the checkpoint's entry for the leaf, whose checksum the values must match.
# None if it has no such entry, so any values will do: the run is new, an `Add` brings the leaf in,
# or another writer did not store it.
FrozenLeaves = Mapping[Path, Source | None]


class DamagedBaseError(DamageError):
    """The base is damaged. The run's own checkpoints are not, so a resume does not fall back."""


class FrozenRead(NamedTuple, Generic[K, V]):
    """The Frozen values that one source gave, and the leaves that did not match their checksum."""

    values: dict[K, V]
    wrong: list[str]  # The leaves that differ from what the run was trained on.
    base: BaseRecord | None = None  # None if the values are the target's own.
    # The leaves that the run need not store itself, since no retention will delete their source.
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


def plan_base(origin: Origin, spec: Spec, wanted: Inventory, frozen: FrozenLeaves) -> Plan:
    """Plans to read the `frozen` leaves from the base `origin`, or raises MismatchError."""

    # The planner converts a wanted leaf that has a checksum without a `Cast`, since the checksum
    # will prove the result. So a float32 base can serve a run that was trained on it in bfloat16.
    def with_checksum(leaf: Leaf) -> Leaf:
        source = frozen.get(leaf.path)
        if source and leaf.dtype in (source.leaf.dtype, *source.casts):
            return leaf._replace(checksum=source.leaf.checksum)
        return leaf

    leaves = replace(wanted, leaves=tuple(map(with_checksum, wanted.leaves)))
    only_leaves = (
        frozen.keys() if origin.only_leaves is None else frozen.keys() & origin.only_leaves
    )
    plan = resolve(
        Request(spec, origin.manifest.inventory, leaves, origin.edits, only_leaves=only_leaves)
    )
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
        result: FromHolders[K, V] = FromHolders()
        for held in self.channel.on_host_0(
            lambda: find_holders(run, manifest, recorded_leaves(frozen))
        ):
            try:
                result.values |= self._in_holder(held, frozen)
                result.holders |= held.leaves
            except (CheckpointNotFoundError, DamageError, MismatchError) as error:
                result.lost[held.place.name] = error
        return result

    def in_base(self, frozen: FrozenLeaves, base: Origin) -> FrozenRead[K, V]:
        """Reads the leaves from `base`, or from its own holders if it has them Frozen too."""
        held: FromHolders[K, V] = FromHolders()
        if base.copy is not None and base.manifest.history.frozen.holders:
            known = _with_sources(frozen, base.manifest)
            held = self.in_holders(known, base.manifest, base.copy.place.parent)
        found = self.read(base, without_held(frozen, held.holders))
        borrowed = found.borrowed.union(held.holders)
        return found._replace(values=found.values | held.values, borrowed=borrowed)

    def _in_holder(self, held: HeldLeaves, frozen: FrozenLeaves) -> dict[K, V]:
        def read(origin: Origin) -> FrozenRead[K, V]:
            leaves = {path: frozen[path] for path in held.leaves}
            return self.read(held.view(origin, self.wanted), leaves)

        found = read_step(Run(held.place.url), None, read, self.channel)
        if found.wrong:
            raise MismatchError(
                f"It has other values than the run was trained on:{listing(found.wrong, 8)}",
                found.wrong,
            )
        return found.values


_Loaded = FrozenRead[int, Value]  # The values by the number of their slot in the target.


@dataclass(frozen=True)
class FrozenLoader:
    """Loads a target's Frozen leaves from the run's checkpoints, a base or the target itself."""

    spec: Spec
    wanted: Inventory
    target: Target
    weights: WeightsReader

    def load(
        self,
        frozen: FrozenLeaves,
        origin: Origin,
        run: StoragePath,
        base: Base | None,
        fallback: Base | None,
    ) -> tuple[Values, FrozenLocations]:
        """Returns the values of the `frozen` leaves of `origin`, and where they were found.

        `fallback` is the user's `init_from=`, which may have supplied the values at the run's
        start. It is read if there is no `base` and the target's own values are the wrong ones.
        """
        stored = origin.manifest.history.frozen
        held = self._finder.in_holders(frozen, origin.manifest, run)
        rest = without_held(frozen, held.holders)
        try:
            found = self._from_elsewhere(rest, origin, base, fallback)
        except (CheckpointNotFoundError, MismatchError) as error:
            raise _with_locations(error, stored, held.lost) from None
        borrowed = found.borrowed
        # The target gave values that once came from a base, so they still lie in that base.
        if found.base is None and stored.base is not None:
            recorded = recorded_leaves(rest)
            borrowed = frozenset(
                path for path in recorded if recorded[path].path not in stored.holders
            )
        unstored = frozenset(rest.keys() - borrowed)
        locations = FrozenLocations(held.holders, found.base or stored.base, unstored)
        return held.values | found.values, locations

    def from_base(self, frozen: FrozenLeaves, base: Base) -> _Loaded:
        """Reads the `frozen` leaves from `base`, or from the checkpoints that hold them for it."""

        def read(origin: Origin) -> _Loaded:
            found = self._finder.in_base(frozen, origin)
            if hosts.main.on_host_0(lambda: will_last(base, origin)):
                return found
            return found._replace(borrowed=frozenset())

        try:
            return read_base(base, self.spec, self.wanted, read, self.weights)
        except DamageError as error:
            raise DamagedBaseError(f"The base is damaged. {error}", error.problems) from error

    @property
    def _finder(self) -> FrozenFinder[int, Value]:
        return FrozenFinder(self.wanted, self._read, hosts.main)

    def _from_elsewhere(
        self, frozen: FrozenLeaves, origin: Origin, base: Base | None, fallback: Base | None
    ) -> _Loaded:
        absent = [format_path(path) for path, source in frozen.items() if source is None]
        # An adopted run (one with `items`) may have saved only its adapters, and a live target
        # may be loaded already. A factory alone would give untrained values.
        may_be_in_target = bool(self.spec.items) or self.target.factory is None
        if base is None and absent and not may_be_in_target:
            message = f"{origin.name} lacks these Frozen leaves; pass `base=` to load them:"
            raise MismatchError(message + listing(absent), absent)
        if base is None or not frozen:
            found = self._from_target(frozen)
        elif absent:
            found = self.from_base(frozen, base)
        else:
            recorded = at_recorded_step(base, origin.manifest.history.frozen.base, self.weights)
            found = self.from_base(frozen, recorded)
        if not found.wrong:
            return found
        if base is None and fallback is not None:
            return self._from_elsewhere(frozen, origin, fallback, None)
        tried = f"the base {base.directory}" if base else "the target"
        raise MismatchError(
            f"{origin.name} was trained on other Frozen weights than {tried} has. Of these leaves "
            "only the checksums are stored, so pass the checkpoint that has their values as "
            f"`base=`:{listing(found.wrong)}",
            found.wrong,
        )

    def _read(self, origin: Origin, frozen: FrozenLeaves) -> _Loaded:
        plan = hosts.main.each(lambda: plan_base(origin, self.spec, self.wanted, frozen))
        loaded = frozenset(each.wanted.path for each in plan.loads)
        recorded = recorded_leaves(frozen)
        expected = {path: leaf for path, leaf in recorded.items() if path in loaded}
        values, wrong = load(origin, plan, self.target, expected)
        # The base's edits may `Add` a leaf that the base lacks. Its values are the target's.
        added = self._from_target({path: frozen[path] for path in recorded if path not in loaded})
        whole = frozenset(each.wanted.path for each in plan.loads if not each.resized)
        return FrozenRead(values | added.values, wrong + added.wrong, record_of(origin), whole)

    def _from_target(self, frozen: FrozenLeaves) -> _Loaded:
        if not frozen:
            return FrozenRead({}, [])
        found = self._compare(self.target, frozen)
        if found.wrong and self.target.traced:
            # Traced values can differ in the last bit, so call the factory and compare again.
            del found  # Frees the initial values before the second ones are made.
            return self._compare(hosts.main.each(self.target.called), frozen)
        return found

    def _compare(self, target: Target, frozen: FrozenLeaves) -> _Loaded:
        paths = {}
        for number, leaf in enumerate(self.wanted.leaves):
            if leaf.path in frozen:
                paths[number] = leaf.path
        target.require_values(list(paths))
        values = hosts.main.each(lambda: target.initial(list(paths)))
        recorded = recorded_leaves(frozen)

        def differing(shares: list[dict[int, checksums.Sums]]) -> list[str]:
            wrong = []
            for number, path in paths.items():
                total = checksums.total(sums[number] for sums in shares)
                if path in recorded and total != recorded[path].checksum:
                    wrong.append(format_path(path))
            return wrong

        return FrozenRead(
            values, hosts.main.agree(lambda: checksums.checksum_in_place(values), differing)
        )


def without_held(frozen: FrozenLeaves, held: Mapping[Path, Holder]) -> FrozenLeaves:
    """Returns the leaves that no holder has supplied."""
    return {path: source for path, source in frozen.items() if path not in held}


def _with_sources(frozen: FrozenLeaves, base: Manifest) -> FrozenLeaves:
    """Returns the `frozen` leaves that `base` lists too, each with the base's own entry for it.

    A leaf that the run was trained on is matched by its checksum, and any other by its path.
    """
    recorded = recorded_leaves(frozen)
    by_values = find_counterparts(base.inventory.leaves, list(recorded.values()))
    by_path = {leaf.path: leaf for leaf in base.inventory.leaves}
    known = {}
    for path, source in frozen.items():
        theirs = by_path.get(path) if source is None else by_values.get(source.leaf.path)
        if theirs is not None:
            known[path] = (source or Source(theirs, theirs.shape))._replace(leaf=theirs)
    return known


def _with_locations(
    error: SchemagenError, stored: FrozenLocations, lost: Mapping[str, SchemagenError]
) -> SchemagenError:
    """Adds to `error` what the checkpoint has recorded of where its Frozen values lay."""
    kind, lines = type(error), [str(error)]
    for step, cause in lost.items():
        lines.append(
            f"Step {step} of the run held Frozen values of this state, and cannot be read. {cause}"
        )
        if isinstance(cause, DamageError):
            kind = DamagedBaseError
    if stored.base is not None:
        lines.append(stored.hint().strip())
    return kind("\n".join(lines), error.problems)
