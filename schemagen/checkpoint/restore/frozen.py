"""Finds and reads the values of Frozen leaves, of which a checkpoint has only checksums.

They come from an earlier checkpoint of the run, from a base or from the target, and must match.
"""

import collections
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy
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
from schemagen.state.flat import Values
from schemagen.state.target import Target
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status
from schemagen.storage.run import Run


class HeldLeaves(NamedTuple):
    """A checkpoint of the run, and the Frozen leaves whose values it holds.

    Either every holder in `leaves` names its array on disk, or none does.
    """

    place: StoragePath
    leaves: dict[Path, Holder]

    def view(self, origin: Origin, like: Inventory) -> Origin:
        """Presents the checkpoint as a base with just these leaves, at their paths in `like`."""
        if not all(holder.disk for holder in self.leaves.values()):
            return origin  # The schema's migrations have to find them.
        stored = {leaf.disk: leaf for leaf in origin.manifest.inventory.leaves}
        found = [
            stored[x.disk]._replace(path=path)
            for path, x in self.leaves.items()
            if x.disk in stored
        ]
        inventory = replace(like, leaves=tuple(found))
        return origin._replace(manifest=Manifest(inventory), part=self.leaves.keys())


def find_holders(
    run: StoragePath, manifest: Manifest, frozen: Mapping[Path, Leaf]
) -> list[HeldLeaves]:
    """Returns the checkpoints of `run` that hold the values of the manifest's Frozen leaves.

    `frozen` has leaves of the manifest, under any paths. A leaf without a holder is left out.
    """
    manifest_in = functools.cache(functools.partial(manifest_of, run))
    groups: dict[tuple[str, bool], dict[Path, Holder]] = collections.defaultdict(dict)
    for path, leaf in frozen.items():
        holder = manifest.history.frozen.holders.get(leaf.path)
        visited = set()
        # Without the name of an array, it is found by its checksum, perhaps in a still older step.
        while holder is not None and not holder.disk and holder.step not in visited:
            visited.add(holder.step)
            holder = _look_in(manifest_in(holder.step), holder, leaf)
        if holder is not None:
            groups[holder.step, bool(holder.disk)][path] = holder
    return [HeldLeaves(run / step, leaves) for (step, _), leaves in groups.items()]


def _look_in(manifest: Manifest | None, holder: Holder, leaf: Leaf) -> Holder | None:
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


def open_holders(
    origin: Origin, frozen: Mapping[Path, Leaf], like: Inventory
) -> Iterator[tuple[HeldLeaves, Origin]]:
    """Opens each checkpoint that holds some of the `frozen` leaves of `origin`."""
    assert origin.copy is not None
    run = origin.copy.place.parent
    for held in find_holders(run, origin.manifest, frozen):
        if manifest_of(run, held.place.name) is not None:
            yield (
                held,
                read_copy(
                    StoredCopy(held.place), functools.partial(held.view, like=like), hosts.alone
                ),
            )


# By the wanted path: what the checkpoint says of the leaf, or None if any values will do.
FrozenLeaves = Mapping[Path, Source | None]


class DamagedBaseError(DamageError):
    """The base is damaged. The run's own checkpoints are not, so a resume does not fall back."""


class FrozenRead(NamedTuple):
    """The Frozen values that one source gave, and the leaves that did not match their checksum."""

    values: Values
    wrong: list[str]  # The leaves that differ from what the run was trained on.
    base: BaseRecord | None = None
    borrowed: frozenset[Path] = frozenset()  # Those that came from a place that will last.


@dataclass
class _FromHolders:
    """The Frozen values that were read from earlier checkpoints of the same run."""

    values: Values = field(default_factory=dict)
    holders: dict[Path, Holder] = field(default_factory=dict)  # Those that were read.
    lost: dict[str, SchemagenError] = field(default_factory=dict)  # Why a step was of no use.


def trained_leaves(frozen: FrozenLeaves) -> dict[Path, Leaf]:
    """Returns the Frozen leaves that the run was trained on, and whose checksums must match."""
    return {path: source.leaf for path, source in frozen.items() if source is not None}


def plan_base(origin: Origin, spec: Spec, wanted: Inventory, frozen: FrozenLeaves) -> Plan:
    """Plans to read the `frozen` leaves from the base `origin`, or raises MismatchError."""

    def with_checksum(leaf: Leaf) -> Leaf:
        source = frozen.get(leaf.path)
        if source and leaf.dtype in (source.leaf.dtype, *source.casts):
            return leaf._replace(checksum=source.leaf.checksum)
        return leaf

    leaves = replace(wanted, leaves=tuple(map(with_checksum, wanted.leaves)))
    part = frozen.keys() if origin.part is None else frozen.keys() & origin.part
    plan = resolve(Request(spec, origin.manifest.inventory, leaves, origin.edits, part=part))
    if plan.problems:
        raise mismatch_error(plan, f"The base {origin.name}")
    return plan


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

        If there is no `base` and the target's own values are the wrong ones, it reads `fallback`.
        """
        stored = origin.manifest.history.frozen
        held = self._from_holders(frozen, origin.manifest, run)
        rest = _without(frozen, held.holders)
        try:
            attempt = self._from_elsewhere(rest, origin, base, fallback)
        except (CheckpointNotFoundError, MismatchError) as error:
            raise _with_locations(error, stored, held.lost) from None
        borrowed = attempt.borrowed
        if attempt.base is None and stored.base is not None:  # The target has the base in it.
            trained = trained_leaves(rest)
            borrowed = frozenset(
                path for path in trained if trained[path].path not in stored.holders
            )
        unstored = frozenset(rest.keys() - borrowed)
        locations = FrozenLocations(held.holders, attempt.base or stored.base, unstored)
        return held.values | attempt.values, locations

    def from_base(self, frozen: FrozenLeaves, base: Base) -> FrozenRead:
        """Reads the `frozen` leaves from `base`, or from the checkpoints that hold them for it."""

        def read(origin: Origin) -> FrozenRead:
            held = _FromHolders()  # The base may be a run that has frozen some of them itself.
            if origin.copy is not None and origin.manifest.history.frozen.holders:
                known = _with_sources(frozen, origin.manifest)
                held = self._from_holders(known, origin.manifest, origin.copy.place.parent)
            attempt = self._read(origin, _without(frozen, held.holders))
            borrowed = attempt.borrowed.union(held.holders)
            if not hosts.main.first(lambda: will_last(base, origin)):
                borrowed = frozenset()
            return attempt._replace(values=attempt.values | held.values, borrowed=borrowed)

        try:
            return read_base(base, self.spec, self.wanted, read, self.weights)
        except DamageError as error:
            raise DamagedBaseError(f"The base is damaged. {error}", error.problems) from error

    def _from_holders(
        self, frozen: FrozenLeaves, manifest: Manifest, run: StoragePath
    ) -> _FromHolders:
        result = _FromHolders()
        for held in hosts.main.first(lambda: find_holders(run, manifest, trained_leaves(frozen))):
            try:
                result.values |= self._from_holder(held, frozen)
                result.holders |= held.leaves
            except (CheckpointNotFoundError, DamageError, MismatchError) as error:
                result.lost[held.place.name] = error
        return result

    def _from_holder(self, held: HeldLeaves, frozen: FrozenLeaves) -> Values:
        def read(origin: Origin) -> FrozenRead:
            leaves = {path: frozen[path] for path in held.leaves}
            return self._read(held.view(origin, self.wanted), leaves)

        attempt = read_base(Base(held.place.url), self.spec, self.wanted, read, self.weights)
        if attempt.wrong:
            raise MismatchError(f"It has other values:{listing(attempt.wrong, 8)}", attempt.wrong)
        return attempt.values

    def _from_elsewhere(
        self, frozen: FrozenLeaves, origin: Origin, base: Base | None, fallback: Base | None
    ) -> FrozenRead:
        absent = [format_path(path) for path, source in frozen.items() if source is None]
        # A run that saved only its adapters had the base in its target.
        may_be_in_target = bool(self.spec.items) or self.target.factory is None
        if base is None and absent and not may_be_in_target:
            message = f"{origin.name} lacks these Frozen leaves; pass `base=` to load them:"
            raise MismatchError(message + listing(absent), absent)
        if base is None or not frozen:
            attempt = self._from_target(frozen)
        elif absent:
            attempt = self.from_base(frozen, base)
        else:
            recorded = at_recorded_step(base, origin.manifest.history.frozen.base, self.weights)
            attempt = self.from_base(frozen, recorded)
        if not attempt.wrong:
            return attempt
        if base is None and fallback is not None:
            return self._from_elsewhere(frozen, origin, fallback, None)
        tried = f"the base {base.directory}" if base else "the target"
        raise MismatchError(
            f"{origin.name} was trained on other Frozen weights than {tried} has. Of these leaves "
            "only the checksums are stored, so pass the checkpoint that has their values as "
            f"`base=`:{listing(attempt.wrong)}",
            attempt.wrong,
        )

    def _read(self, origin: Origin, frozen: FrozenLeaves) -> FrozenRead:
        plan = hosts.main.each(lambda: plan_base(origin, self.spec, self.wanted, frozen))
        loaded = frozenset(each.wanted.path for each in plan.loads)
        trained = trained_leaves(frozen)
        expected = {path: leaf for path, leaf in trained.items() if path in loaded}
        values, wrong = load(origin, plan, self.target, expected)
        # What the base's own edits Add, the run took from the target.
        added = self._from_target({path: frozen[path] for path in trained if path not in loaded})
        whole = frozenset(each.wanted.path for each in plan.loads if not each.resized)
        return FrozenRead(values | added.values, wrong + added.wrong, record_of(origin), whole)

    def _from_target(self, frozen: FrozenLeaves) -> FrozenRead:
        if not frozen:
            return FrozenRead({}, [])
        attempt = self._compare(self.target, frozen)
        if attempt.wrong and self.target.traced:
            # A traced initialiser can differ from the function itself in the last bit.
            del attempt
            return self._compare(hosts.main.each(self.target.called), frozen)
        return attempt

    def _compare(self, target: Target, frozen: FrozenLeaves) -> FrozenRead:
        paths = {}
        for number, leaf in enumerate(self.wanted.leaves):
            if leaf.path in frozen:
                paths[number] = leaf.path
        target.require_values(list(paths))
        values = hosts.main.each(lambda: target.initial(list(paths)))
        trained = trained_leaves(frozen)

        def differing(shares: list[dict[int, checksums.Sums]]) -> list[str]:
            wrong = []
            for number, path in paths.items():
                total = checksums.total(sums[number] for sums in shares)
                if path in trained and total != trained[path].checksum:
                    wrong.append(format_path(path))
            return wrong

        return FrozenRead(
            values, hosts.main.agree(lambda: checksums.checksum_in_place(values), differing)
        )


def _without(frozen: FrozenLeaves, held: Mapping[Path, Holder]) -> FrozenLeaves:
    return {path: source for path, source in frozen.items() if path not in held}


def _with_sources(frozen: FrozenLeaves, base: Manifest) -> FrozenLeaves:
    """Returns the leaves as a base that also has them Frozen lists them, by values or by path."""
    trained = trained_leaves(frozen)
    by_values = find_counterparts(base.inventory.leaves, list(trained.values()))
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
            f"Step {step} of the run held Frozen values of it, and cannot be read. {cause}"
        )
        if isinstance(cause, DamageError):
            kind = DamagedBaseError
    if stored.base is not None:
        lines.append(stored.hint().strip())
    return kind("\n".join(lines), error.problems)
