"""A run's history: what a step descends from.

It is one immutable value. Each step stores it, and each writer carries it forward through the
functions here.
"""

import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from schemagen.fields import Json
from schemagen.history import configs
from schemagen.history.masking import Secrets, mask_local_paths
from schemagen.history.retention import FormerPolicy, Policy
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path, is_index
from schemagen.plan.planner import Load, Plan
from schemagen.plan.spec import Role

TRAINED = frozenset({Role.PARAMS, Role.OPT_STATE})  # Whose NaN and infinities are a divergence.


class Holder(NamedTuple):
    """An earlier step of the run, which has the values of a leaf that is Frozen now."""

    step: str  # The name of its folder.
    disk: Path | None  # Of the array there. None if the schema's migrations have to find it.


class BaseRecord(NamedTuple):
    """Where the Frozen values that no step holds were read from."""

    location: str
    step: int | None  # None for published weights, or a checkpoint without a number.

    def __str__(self) -> str:
        if self.step is None:
            return self.location
        return f"{self.location} (step {self.step})"


class Accepted(NamedTuple):
    """A guarded key of the config that was given another value."""

    step: int  # The last that was trained with the old value.
    key: Path
    old: Any
    new: Any


@dataclass(frozen=True)
class History:
    applied: tuple[str, ...] = ()  # The edits that the state descends from, as text.
    holders: Mapping[Path, Holder] = field(default_factory=dict)  # By the Frozen leaf's path.
    base: BaseRecord | None = None
    policy: Policy | None = None  # Of the last manager that wrote.
    former_policies: tuple[FormerPolicy, ...] = ()
    rollbacks: tuple[str, ...] = ()  # The later steps that were set aside before this one.
    # How many infinite values each leaf held before any divergence. None if nobody has counted.
    infinities: Mapping[Path, int] | None = None
    outlines: tuple[str, ...] = ()  # Of the earlier steps, from before its leaves changed.
    config: Json | None = None
    accepted: tuple[Accepted, ...] = ()
    # The config of a step from before secrets were masked. It serves only `with_secrets_masked`.
    unmasked_config: Json | None = field(default=None, compare=False, repr=False)
    # The step that the next one follows. It is not stored, since a step is its own record of that.
    parent: "Parent | None" = field(default=None, compare=False, repr=False)

    @property
    def needed_steps(self) -> frozenset[int]:
        names = {holder.step for holder in self.holders.values()}
        return frozenset(int(name) for name in names if is_index(name))


class _Content(NamedTuple):
    """Equal for two leaves with the same values, whatever their paths."""

    shape: Shape
    dtype: str
    checksum: int | None

    @classmethod
    def of(cls, leaf: Leaf) -> "_Content":
        return cls(leaf.shape, leaf.dtype, leaf.checksum)


@dataclass(frozen=True)
class Parent:
    step: str  # The name of its folder.
    inventory: Inventory  # A leaf has no checksum if the resume converted it.
    extras: frozenset[str] = frozenset()  # Their names.
    number: int = 0

    @cached_property
    def by_path(self) -> dict[Path, Leaf]:
        return {leaf.path: leaf for leaf in self.inventory.leaves}

    @cached_property
    def _by_content(self) -> dict[_Content, Leaf]:
        # A Frozen leaf comes last, and so wins: equal values elsewhere are a coincidence.
        leaves = sorted(self.inventory.leaves, key=lambda leaf: leaf.role is Role.FROZEN)
        return {_Content.of(leaf): leaf for leaf in leaves}

    def counterpart(self, leaf: Leaf) -> Leaf | None:
        """Its leaf with the same values, even if a migration has moved that."""
        namesake = self.by_path.get(leaf.path)
        if namesake is not None and namesake.checksum == leaf.checksum:
            return namesake
        if namesake is not None and namesake.role is Role.FROZEN and namesake.checksum is None:
            return namesake
        return self._by_content.get(_Content.of(leaf))


def with_secrets_masked(history: History, secrets: Secrets) -> History:
    """For a history that was stored under another rule for secrets, or under none."""
    config = history.unmasked_config or history.config
    return _with_masked(replace(history, config=config), secrets.mask)


def without_local_paths(history: History) -> History:
    """For a step that leaves this machine."""
    base = history.base
    if base is not None and "://" not in base.location:
        base = base._replace(location=posixpath.basename(base.location))
    history = replace(history, base=base)
    return _with_masked(history, lambda value, key: mask_local_paths(value))


def _with_masked(history: History, mask: Callable[[Any, Path], Any]) -> History:
    accepted = []
    for change in history.accepted:
        old, new = mask(change.old, change.key), mask(change.new, change.key)
        if not configs.are_equal(old, new):
            accepted.append(change._replace(old=old, new=new))
    config = mask(history.config, ())
    return replace(history, config=config, accepted=tuple(accepted), unmasked_config=None)


def after_start(edits: Iterable[object], base: BaseRecord | None) -> History:
    """A new state has the form that `edits` would give an old one, so they count as applied."""
    return History(applied=tuple(map(repr, edits)), base=base)


def after_resume(
    stored: History,
    plan: Plan,
    *,
    edits: Iterable[object],
    holders: Mapping[Path, Holder],
    base: BaseRecord | None,
) -> History:
    """`holders` and `base` say where the values lay that the step has only checksums of."""
    assert stored.parent is not None
    step, wanted = stored.parent.step, plan.request.wanted
    frozen = {leaf.path: leaf for leaf in wanted.leaves if leaf.role is Role.FROZEN}
    still_held = {path: holder for path, holder in holders.items() if path in frozen}
    checksums: dict[Path, int | None] = {}
    for path, source in plan.frozen.items():
        if path in frozen and source is not None and source.leaf.dtype == frozen[path].dtype:
            checksums[path] = source.leaf.checksum
    for load in plan.loads:
        path, source = load.wanted.path, load.source
        if path not in frozen or load.resized or source.leaf.disk is None:
            continue
        still_held[path] = Holder(step, None if source.parts else source.leaf.disk)
        if not source.parts and source.leaf.form == load.wanted.form:
            checksums[path] = source.leaf.checksum

    leaves = [leaf._replace(checksum=checksums.get(path)) for path, leaf in frozen.items()]
    leaves += [load.wanted for load in plan.loads if _was_counted(load)]
    outlines = stored.outlines
    if plan.request.only is None and _has_changed(plan):
        outlines = tuple(dict.fromkeys([*outlines, stored.parent.inventory.outline()]))
    return replace(
        stored,
        applied=(*stored.applied, *map(repr, edits)),
        holders=still_held,
        base=base or stored.base,
        outlines=outlines,
        infinities=_at_new_paths(stored.infinities, plan.loads),
        parent=replace(stored.parent, inventory=replace(wanted, leaves=tuple(leaves))),
    )


def _was_counted(load: Load) -> bool:
    """Whether the step knows how many infinite values the leaf holds now."""
    roles = {load.wanted.role, load.source.leaf.role}
    return roles <= TRAINED and not load.resized and not load.cast


def _has_changed(plan: Plan) -> bool:
    """Whether the next step may have other leaves than the one that was resumed from."""
    stored, wanted = plan.request.stored, plan.request.wanted
    if stored.schema is None:
        return False
    is_same_schema = (stored.schema, stored.version) == (wanted.schema, wanted.version)
    return bool(plan.request.edits) or not is_same_schema


def _at_new_paths(
    counts: Mapping[Path, int] | None, loads: Sequence[Load]
) -> Mapping[Path, int] | None:
    if not counts:
        return counts
    moved = {}
    for load in loads:
        total = sum(counts.get(leaf.path, 0) for leaf in load.source.stored())
        if total:
            moved[load.wanted.path] = total
    return moved


def with_frozen_start(history: History, frozen: Inventory) -> History:
    """A start has read these leaves from its base, so the first step must still have them."""
    return replace(history, parent=Parent("", frozen))


def with_retention_of(history: History, latest: History) -> History:
    """The steps after the one that was resumed from stay, and so do the reasons to keep them."""
    former = latest.former_policies
    if latest.policy is not None and latest.parent is not None:
        former += (FormerPolicy(latest.policy, latest.parent.number),)
    return replace(history, policy=None, former_policies=former)


def moved_to_run(history: History, latest: History) -> History:
    """For a step that goes into another run, whose `latest` step says what is kept there."""
    return replace(
        history,
        holders={},
        policy=latest.policy,
        former_policies=latest.former_policies,
        rollbacks=(),
    )


def after_rollback(history: History, set_aside: Iterable[str]) -> History:
    """`history` is that of the step which the run went back to."""
    return replace(history, rollbacks=tuple(set_aside))


def under_policy(history: History, policy: Policy) -> History:
    """A manager takes over. What it leaves out of the policy still keeps the steps so far."""
    if policy == history.policy:
        return history
    candidates = list(history.former_policies)
    if history.policy is not None and history.parent is not None:
        candidates.append(FormerPolicy(history.policy, history.parent.number))
    former = []
    for candidate in candidates:
        left_out = candidate.policy.left_out_of(policy)
        if left_out is not None:
            former.append(FormerPolicy(left_out, candidate.last_step))
    return replace(history, policy=policy, former_policies=tuple(former))


def under_config(history: History, config: Json | None, may_change: Sequence[Path]) -> History:
    """A writer takes over, and each guarded value that it changes is recorded."""
    if config is None or config is history.config:
        return history
    accepted = list(history.accepted)
    if history.config is not None and history.parent is not None:
        for change in configs.compare(history.config, config, may_change).changed:
            accepted.append(Accepted(history.parent.number, *change))
    return replace(history, config=config, accepted=tuple(accepted))


def lost_extras(history: History, extras: Iterable[str]) -> set[str]:
    """Those that the step before had, and a new one lacks."""
    if history.parent is None:
        return set()
    return set(history.parent.extras).difference(extras)


def changed_frozen(history: History, inventory: Inventory) -> list[Path]:
    """The Frozen leaves of a new step that had other values when they were Frozen in the last."""
    parent = history.parent
    if parent is None:
        return []
    if (parent.inventory.schema, parent.inventory.version) != (inventory.schema, inventory.version):
        return []  # A migration may have replaced them on purpose.
    changed = []
    for leaf in inventory.with_role(Role.FROZEN):
        before = parent.by_path.get(leaf.path)
        if before is None or before.role is not Role.FROZEN or before.form != leaf.form:
            continue
        if before.checksum not in (None, leaf.checksum):
            changed.append(leaf.path)
    return changed


def frozen_without_values(history: History, inventory: Inventory) -> list[Path]:
    """The leaves that were saved until now, and are Frozen with values that no step has."""
    if history.parent is None:
        return []
    paths = []
    for leaf in inventory.with_role(Role.FROZEN):
        before = history.parent.by_path.get(leaf.path)
        if before is not None and before.disk is not None and holder_of(history, leaf) is None:
            paths.append(leaf.path)
    return paths


def holder_of(history: History, leaf: Leaf) -> Holder | None:
    """The step that has the values of a Frozen leaf, as far as the parent shows."""
    parent = history.parent
    before = parent.counterpart(leaf) if parent else None
    if parent is None or before is None:
        return None
    if before.is_checksum_only:
        return history.holders.get(before.path)
    if before.disk is None:
        return None
    return Holder(parent.step, before.disk)


def has_new_infinity(history: History, infinities: Mapping[Path, int]) -> bool:
    """A mask that always held infinite values is no divergence."""
    if history.infinities is None or history.parent is None:
        return False
    for path, count in infinities.items():
        before = history.parent.by_path.get(path)
        was_counted = before is not None and before.role in TRAINED
        if was_counted and count > history.infinities.get(path, 0):
            return True
    return False


def after_save(
    history: History,
    step: int,
    inventory: Inventory,
    extras: Iterable[str],
    infinities: Mapping[Path, int],
) -> History:
    """What the new step stores. `inventory` has its checksums."""
    holders = {}
    for leaf in inventory.with_role(Role.FROZEN):
        holder = holder_of(history, leaf)
        if holder is not None:
            holders[leaf.path] = holder
    if has_new_infinity(history, infinities):
        infinities = history.infinities or {}
    parent = Parent(str(step), inventory, frozenset(extras), step)
    return replace(history, holders=holders, infinities=infinities, parent=parent)
