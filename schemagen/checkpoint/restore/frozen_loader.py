"""Loads the values of Frozen leaves for a restore.

It tries the run's holders first. Other leaves come from `base=`, or else from the target itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from schemagen import hosts
from schemagen.arrays import checksums
from schemagen.checkpoint.restore.frozen import (
    FrozenFinder,
    FrozenLeaves,
    FrozenRead,
    plan_base,
    recorded_leaves,
    without_held,
)
from schemagen.checkpoint.restore.loading import load
from schemagen.checkpoint.restore.options import (
    Base,
    WeightsReader,
    at_recorded_step,
    read_base,
    record_of,
    will_last,
)
from schemagen.checkpoint.restore.origins import Origin
from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    SchemagenError,
    listing,
)
from schemagen.history.frozen import FrozenLocations
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import format_path
from schemagen.plan.spec import Spec
from schemagen.state.flat import Value, Values
from schemagen.state.target import Target
from schemagen.storage.files import StoragePath

_Loaded = FrozenRead[int, Value]  # The values by the number of their slot in the target.


class DamagedBaseError(DamageError):
    """The base is damaged. The run's own checkpoints are not, so a resume does not fall back."""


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
            found = self._from_base_or_target(rest, origin, base)
            if found.wrong and base is None and fallback is not None:
                base = fallback
                found = self._from_base_or_target(rest, origin, base)
            if found.wrong:
                raise _other_weights_error(origin, base, found.wrong)
        except (CheckpointNotFoundError, MismatchError) as error:
            raise _with_locations(error, stored, held.lost) from None

        borrowed = found.borrowed
        if found.base is None and stored.base is not None:
            # The target gave values that once came from a base, so they still lie in that base.
            recorded = recorded_leaves(rest).items()
            borrowed = frozenset(path for path, leaf in recorded if leaf.path not in stored.holders)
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
        return FrozenFinder(self.wanted, self._from_origin, hosts.main)

    def _from_base_or_target(
        self, frozen: FrozenLeaves, origin: Origin, base: Base | None
    ) -> _Loaded:
        absent = [format_path(path) for path, source in frozen.items() if source is None]
        if base is not None and frozen:
            if not absent:
                base = at_recorded_step(base, origin.manifest.history.frozen.base, self.weights)
            return self.from_base(frozen, base)
        # An adopted run (one with `items`) may have saved only its adapters, and a live target
        # may be loaded already. A factory alone would give untrained values.
        may_be_in_target = bool(self.spec.items) or self.target.factory is None
        if absent and not may_be_in_target:
            message = f"{origin.name} lacks these Frozen leaves; pass `base=` to load them:"
            raise MismatchError(message + listing(absent), absent)
        return self._from_target(frozen)

    def _from_origin(self, origin: Origin, frozen: FrozenLeaves) -> _Loaded:
        plan = hosts.main.each(lambda: plan_base(origin, self.spec, self.wanted, frozen))
        planned = {each.wanted.path for each in plan.loads}
        recorded = recorded_leaves(frozen)
        expected = {path: leaf for path, leaf in recorded.items() if path in planned}
        values, wrong = load(origin, plan, self.target, expected)
        # The base's edits may `Add` a leaf that the base lacks. Its values are the target's.
        added = self._from_target({path: frozen[path] for path in recorded if path not in planned})
        borrowed = frozenset(each.wanted.path for each in plan.loads if not each.resized)
        return FrozenRead(values | added.values, wrong + added.wrong, record_of(origin), borrowed)

    def _from_target(self, frozen: FrozenLeaves) -> _Loaded:
        if not frozen:
            return FrozenRead({}, [])
        found = self._initial_values(self.target, frozen)
        if found.wrong and self.target.traced:
            # Traced values can differ in the last bit, so call the factory and compare again.
            del found  # Frees the initial values before the second ones are made.
            called = hosts.main.each(self.target.called)
            return self._initial_values(called, frozen)
        return found

    def _initial_values(self, target: Target, frozen: FrozenLeaves) -> _Loaded:
        """Returns the target's own values, and the leaves that fail their recorded checksums."""
        leaves = self.wanted.leaves
        slots = [slot for slot, leaf in enumerate(leaves) if leaf.path in frozen]
        target.require_values(slots)
        values = hosts.main.each(lambda: target.initial(slots))
        recorded = recorded_leaves(frozen)

        def find_wrong(of_hosts: list[dict[int, checksums.Sums]]) -> list[str]:
            wrong = []
            for slot in slots:
                path = leaves[slot].path
                checksum = checksums.total(sums[slot] for sums in of_hosts)
                if path in recorded and checksum != recorded[path].checksum:
                    wrong.append(format_path(path))
            return wrong

        wrong = hosts.main.agree(lambda: checksums.checksum_in_place(values), find_wrong)
        return FrozenRead(values, wrong)


def _other_weights_error(origin: Origin, base: Base | None, wrong: list[str]) -> MismatchError:
    tried = f"the base {base.directory}" if base else "the target"
    return MismatchError(
        f"{origin.name} was trained on other Frozen weights than {tried} has. Of these leaves "
        "only the checksums are stored, so pass the checkpoint that has their values as "
        f"`base=`:{listing(wrong)}",
        wrong,
    )


def _with_locations(
    error: SchemagenError, stored: FrozenLocations, lost: Mapping[str, SchemagenError]
) -> SchemagenError:
    """Adds to `error` what the checkpoint has recorded of where its Frozen values lay."""
    lines = [str(error)]
    for step, cause in lost.items():
        lines.append(
            f"Step {step} of the run held Frozen values of this state, and cannot be read. {cause}"
        )
    if stored.base is not None:
        lines.append(stored.hint().strip())
    is_damage = any(isinstance(cause, DamageError) for cause in lost.values())
    kind = DamagedBaseError if is_damage else type(error)
    return kind("\n".join(lines), error.problems)
