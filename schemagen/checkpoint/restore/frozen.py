"""The values of leaves of which a step has only checksums.

They come from an earlier step of the run, from a base or from the target, and must match.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from schemagen import hosts
from schemagen.arrays import checksums
from schemagen.checkpoint.holders import by_step, find_holders
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.base import Base, read_base, record_of
from schemagen.checkpoint.restore.loading import load
from schemagen.checkpoint.restore.origins import Origin
from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    SchemagenError,
    listing,
    warn,
)
from schemagen.history.changes import BaseRecord, Holder
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path, spell
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.sources import Source
from schemagen.plan.spec import Role, Spec
from schemagen.state.flat import Values
from schemagen.state.target import Target
from schemagen.storage.files import Place

T = TypeVar("T")
# By the wanted path: what the step says of the leaf, or None if any values will do.
FrozenLeaves = Mapping[Path, Source | None]


class DamagedBaseError(DamageError):
    """Says nothing against the run's own steps, so a resume does not fall back from it."""


class Attempt(NamedTuple):
    values: Values
    wrong: list[str]  # The leaves that differ from what the run was trained on.
    base: BaseRecord | None = None


@dataclass
class FrozenValues:
    values: Values = field(default_factory=dict)
    holders: dict[Path, Holder] = field(default_factory=dict)  # Those that were read.
    base: BaseRecord | None = None


def trained_leaves(frozen: FrozenLeaves) -> dict[Path, Leaf]:
    return {path: source.leaf for path, source in frozen.items() if source is not None}


def plan_base(origin: Origin, spec: Spec, wanted: Inventory, frozen: FrozenLeaves) -> Plan:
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


def read_holder(
    step: Place,
    held: Mapping[Path, Holder],
    spec: Spec,
    wanted: Inventory,
    read: Callable[[Origin], T],
    channel: hosts.Channel = hosts.main,
) -> T:
    """Shows `read` that step as a base which has just the `held` leaves, at today's paths."""

    def read_in_place(origin: Origin) -> T:
        if any(holder.disk is None for holder in held.values()):
            return read(origin)
        stored = {leaf.disk: leaf for leaf in origin.manifest.inventory.leaves}
        leaves = []
        for path, holder in held.items():
            if holder.disk in stored:
                leaves.append(stored[holder.disk]._replace(path=path))
        manifest = Manifest(replace(wanted, leaves=tuple(leaves)))
        return read(origin._replace(manifest=manifest, part=held.keys()))

    return read_base(Base(step.url), spec, wanted, read_in_place, channel)


@dataclass(frozen=True)
class FrozenLoader:
    spec: Spec
    wanted: Inventory
    target: Target

    def load(
        self,
        frozen: FrozenLeaves,
        origin: Origin,
        run: Place,
        base: Base | None,
        fallback: Base | None,
    ) -> FrozenValues:
        """Without a `base`, the `fallback` serves if the target's own leaves are the wrong ones."""
        result = FrozenValues()
        lost = self._from_holders(frozen, origin.manifest, run, result)
        rest = _without(frozen, result.holders)
        try:
            attempt = self._from_elsewhere(rest, origin.name, base, fallback)
        except (CheckpointNotFoundError, MismatchError) as error:
            raise _with_whereabouts(error, origin, lost) from None
        result.values |= attempt.values
        result.base = attempt.base
        return result

    def from_base(self, frozen: FrozenLeaves, base: Base) -> Attempt:
        def read(origin: Origin) -> Attempt:
            held = FrozenValues()  # The base may be a run that has frozen some of them itself.
            if origin.copy is not None and origin.manifest.history.holders:
                self._from_holders(frozen, origin.manifest, origin.copy.place.parent, held)
            attempt = self._read(origin, _without(frozen, held.holders))
            return attempt._replace(values=attempt.values | held.values)

        try:
            return read_base(base, self.spec, self.wanted, read)
        except DamageError as error:
            raise DamagedBaseError(f"The base is damaged. {error}", error.problems) from error

    def add_unrequested(self, plan: Plan, origin: Origin, run: Place, result: FrozenValues) -> None:
        """The Frozen leaves that `only` leaves out: a holder's, or else the target's own."""
        frozen = {}
        for leaf in self.wanted.with_role(Role.FROZEN):
            if plan.request.asks_for(leaf) or leaf.path in plan.frozen:
                continue
            source = plan.sources.get(leaf.path)
            if source is not None and source.leaf.role is Role.FROZEN:
                frozen[leaf.path] = source
        written_in = {path: source for path, source in frozen.items() if source.leaf.disk}
        if written_in:  # The step is a copy.
            result.values |= self._read(origin, written_in).values
        frozen = {path: source for path, source in frozen.items() if path not in written_in}
        if not frozen:
            return
        self._from_holders(frozen, origin.manifest, run, result)
        attempt = self._from_target(_without(frozen, result.holders))
        result.values |= attempt.values
        if attempt.wrong:
            warn(
                f"{origin.name} was trained on a base, and the target's Frozen weights are not "
                "that base. Pass its checkpoint as `base=`. These keep their initial value:"
                + listing(attempt.wrong, 8)
            )

    def _from_holders(
        self, frozen: FrozenLeaves, manifest: Manifest, run: Place, result: FrozenValues
    ) -> dict[str, SchemagenError]:
        """Adds to `result`, and returns why any holder was of no use."""
        holders = hosts.main.first(lambda: find_holders(run, manifest, trained_leaves(frozen)))
        lost: dict[str, SchemagenError] = {}
        for step, held in by_step(holders):
            try:
                result.values |= self._from_holder(run / step, held, frozen)
                result.holders |= held
            except (CheckpointNotFoundError, DamageError, MismatchError) as error:
                lost[step] = error
        return lost

    def _from_holder(
        self, step: Place, held: Mapping[Path, Holder], frozen: FrozenLeaves
    ) -> Values:
        leaves = {path: frozen[path] for path in held}
        attempt = read_holder(step, held, self.spec, self.wanted, lambda at: self._read(at, leaves))
        if attempt.wrong:
            raise MismatchError(f"It has other values:{listing(attempt.wrong, 8)}", attempt.wrong)
        return attempt.values

    def _from_elsewhere(
        self, frozen: FrozenLeaves, where: str, base: Base | None, fallback: Base | None
    ) -> Attempt:
        absent = [spell(path) for path, source in frozen.items() if source is None]
        if base is None and absent:
            message = f"{where} lacks these Frozen leaves; pass `base=` to load them:"
            raise MismatchError(message + listing(absent), absent)
        attempt = self._from_target(frozen) if base is None else self.from_base(frozen, base)
        if not attempt.wrong:
            return attempt
        if base is None and fallback is not None:
            return self._from_elsewhere(frozen, where, fallback, None)
        tried = f"the base {base.directory}" if base else "the target"
        raise MismatchError(
            f"{where} was trained on other Frozen weights than {tried} has. Of a leaf that was "
            "Frozen, only its checksum is stored, so pass the checkpoint that has its values as "
            f"`base=`. These differ:{listing(attempt.wrong)}",
            attempt.wrong,
        )

    def _read(self, origin: Origin, frozen: FrozenLeaves) -> Attempt:
        plan = hosts.main.each(lambda: plan_base(origin, self.spec, self.wanted, frozen))
        loaded = {each.wanted.path for each in plan.loads}
        trained = trained_leaves(frozen)
        expected = {path: leaf for path, leaf in trained.items() if path in loaded}
        values, wrong = load(origin, plan, self.target, expected)
        # What the base's own edits Add, the run took from the target.
        added = self._from_target({path: frozen[path] for path in trained if path not in loaded})
        return Attempt(values | added.values, wrong + added.wrong, record_of(origin))

    def _from_target(self, frozen: FrozenLeaves) -> Attempt:
        if not frozen:
            return Attempt({}, [])
        attempt = self._compare(self.target, frozen)
        if attempt.wrong and self.target.traced:
            # A traced initialiser can differ from the function itself in the last bit.
            del attempt
            return self._compare(hosts.main.each(self.target.called), frozen)
        return attempt

    def _compare(self, target: Target, frozen: FrozenLeaves) -> Attempt:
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
                if checksums.total(sums[number] for sums in shares) != trained[path].checksum:
                    wrong.append(spell(path))
            return wrong

        return Attempt(
            values, hosts.main.agree(lambda: checksums.checksum_in_place(values), differing)
        )


def _without(frozen: FrozenLeaves, held: Mapping[Path, Holder]) -> FrozenLeaves:
    return {path: source for path, source in frozen.items() if path not in held}


def _with_whereabouts(
    error: SchemagenError, origin: Origin, lost: Mapping[str, SchemagenError]
) -> SchemagenError:
    """Adds what the step has recorded of where its Frozen values lay."""
    kind, lines = type(error), [str(error)]
    for step, cause in lost.items():
        lines.append(
            f"Step {step} of the run held Frozen values of it, and cannot be read. {cause}"
        )
        if isinstance(cause, DamageError):
            kind = DamagedBaseError
    if origin.manifest.history.base is not None:
        lines.append(f"Its base was {origin.manifest.history.base}.")
    return kind("\n".join(lines), error.problems)
