"""A run's history, and the pure functions that give the history after each event.

It is one immutable value. Each step stores it, and only the pure functions here change it.
"""

import json
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from schemagen.fields import Json
from schemagen.history import lineage
from schemagen.history.comparison import Change, are_equal, display
from schemagen.history.configs import Config
from schemagen.history.frozen import BaseRecord, FrozenLocations
from schemagen.history.lineage import Lineage
from schemagen.history.masking import Secrets, has_digest, mask_local_paths, salt_for
from schemagen.history.retention import Best, FormerPolicy, Policy
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path
from schemagen.plan.planner import Load, Plan
from schemagen.plan.spec import Role

METRICS = "metrics"  # The item in which Orbax keeps them.

ItemKind = Literal[
    "custom",  # A key of the step's `custom_metadata`.
    "json",  # An item with one JSON file.
    "plain",  # An Orbax tree of nothing but numbers and strings.
    "other",  # An item of the state, or one whose files an extra writes itself.
]


class ItemHandler(NamedTuple):
    kind: ItemKind
    handler: str = ""  # Orbax's name for what reads the item. It is only copied, never imported.
    file: str = ""


ItemHandlers = Mapping[str, ItemHandler]


TRAINED = frozenset({Role.PARAMS, Role.OPT_STATE})  # Whose NaN and infinities are a divergence.

_MAX_CHANGES = 100  # Of the config, that a step remembers.
_MAX_CHANGE_CHARACTERS = 200
_SALT_FOR_OLD_STEPS = salt_for(None)


class Static(NamedTuple):
    """An unsaved value that training has changed, as JSON."""

    first: Any  # As the factory gave it. None if it gave none.
    value: Any


class ConfigChange(NamedTuple):
    """A guarded key of the config that was given another value."""

    step: int  # The last that was trained with the old value.
    key: Path
    old: Any
    new: Any
    is_accepted: bool = True  # Otherwise the `save` function found it, too late to refuse.


@dataclass(frozen=True)
class Parent:
    """The step that the next one follows."""

    step: str  # The name of its folder.
    inventory: Inventory
    # By name: each plain value as it is stored, and None for an iterator.
    extras: Mapping[str, Json | None] = field(default_factory=dict)
    number: int = 0

    @cached_property
    def by_path(self) -> dict[Path, Leaf]:
        return {leaf.path: leaf for leaf in self.inventory.leaves}


@dataclass(frozen=True)
class History:
    lineage: Lineage = field(default_factory=Lineage)
    applied: tuple[str, ...] = ()  # The edits that the state descends from, as text.
    frozen: FrozenLocations = field(default_factory=FrozenLocations)
    policy: Policy | None = None  # Of the last manager that wrote.
    former_policies: tuple[FormerPolicy, ...] = ()
    passed_metrics: frozenset[str] = frozenset()  # Those of `keep_best` that the trainer passes.
    # How many infinite values each leaf held before any divergence. None if nobody has counted.
    infinities: Mapping[Path, int] | None = None
    outlines: tuple[str, ...] = ()  # Of the earlier steps, from before its leaves changed.
    config: Json | None = None
    names: Mapping[Path, str] = field(default_factory=dict)  # As in `Config`.
    config_changes: tuple[ConfigChange, ...] = ()
    item_handlers: ItemHandlers = field(default_factory=dict)
    origin: BaseRecord | None = None  # The step that the run was forked or warm-started from.
    step_name: str = field(default="{}", compare=False)  # The schema's. No step stores it.
    statics: Mapping[Path, Static] = field(default_factory=dict)
    # What the factory gave the saved scalars that a resume compares.
    first_scalars: Mapping[Path, Any] = field(default_factory=dict)
    # The config of a step from before secrets were masked. It serves only `with_secrets_masked`.
    unmasked_config: Json | None = field(default=None, compare=False, repr=False)
    # A step does not store this, since it is its own record of it.
    parent: Parent | None = field(default=None, compare=False, repr=False)

    @property
    def number(self) -> int:
        return self.parent.number if self.parent else -1

    @property
    def bests(self) -> list[Best]:
        """Those that the run is kept by, the latest first."""
        policies = [self.policy, *(former.policy for former in reversed(self.former_policies))]
        return [best for policy in policies if policy for best in policy.keep_best]


def after_start(edits: Iterable[object], frozen: FrozenLocations) -> History:
    """A new state has the form that `edits` would give an old one, so they count as applied."""
    return History(applied=tuple(map(repr, edits)), frozen=frozen)


def after_fork(resumed: History, origin: BaseRecord) -> History:
    """A new run goes on from another's step. Its first save writes every Frozen value."""
    assert resumed.parent is not None
    frozen = frozenset(leaf.path for leaf in resumed.parent.inventory.with_role(Role.FROZEN))
    return replace(
        resumed,
        lineage=Lineage(),
        frozen=FrozenLocations(base=resumed.frozen.base, unstored=frozen),
        policy=None,
        former_policies=(),
        passed_metrics=frozenset(),
        outlines=(),
        origin=origin,
    )


def after_resume(
    stored: History, plan: Plan, *, edits: Iterable[object], frozen: FrozenLocations
) -> History:
    """The parent becomes the restored state. A Frozen leaf has no checksum if it was converted."""
    assert stored.parent is not None
    wanted = plan.request.wanted
    sources = plan.frozen | {load.wanted.path: load.source for load in plan.loads}
    leaves = [load.wanted for load in plan.loads if _was_counted(load)]
    for leaf in wanted.with_role(Role.FROZEN):
        source = sources.get(leaf.path)
        is_same = source is not None and not source.parts and source.leaf.form == leaf.form
        leaves.append(leaf._replace(checksum=source.leaf.checksum if source and is_same else None))
    outlines = stored.outlines
    if plan.request.only is None and _has_changed(plan):
        outlines = tuple(dict.fromkeys([*outlines, stored.parent.inventory.outline()]))
    return replace(
        stored,
        applied=(*stored.applied, *map(repr, edits)),
        frozen=frozen,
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
    if stored.is_foreign:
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


def with_frozen_checksums(history: History, frozen: Inventory) -> History:
    """These are the Frozen leaves of the state that was resumed, which the next step must have."""
    parent = history.parent or Parent("", replace(frozen, leaves=()), number=-1)
    others = [leaf for leaf in parent.inventory.leaves if leaf.role is not Role.FROZEN]
    inventory = replace(parent.inventory, leaves=(*others, *frozen.leaves))
    return replace(history, parent=replace(parent, inventory=inventory))


def in_run(history: History, run: History) -> History:
    """The ids and the retention belong to the run, whichever of its steps was resumed from."""
    history = replace(history, lineage=lineage.in_run(history.lineage, run.lineage))
    if history.number > run.number:  # A local step is later than all that the run's folder says.
        return history
    former = [
        each._replace(last_step=min(each.last_step, history.number)) for each in run.former_policies
    ]
    return replace(history, policy=run.policy, former_policies=tuple(former))


def across_another_writer(own: History, theirs: History) -> History:
    """Carries a run's history over a checkpoint that another writer has added to it."""
    return replace(own, frozen=theirs.frozen, item_handlers=theirs.item_handlers, infinities=None)


def under_policy(history: History, policy: Policy) -> History:
    """A manager takes over. What it leaves out of the policy still keeps the steps so far."""
    if policy == history.policy:
        return history
    candidates = list(history.former_policies)
    if history.policy is not None and history.number >= 0:
        candidates.append(FormerPolicy(history.policy, history.number))
    former = []
    for candidate in candidates:
        left_out = candidate.policy.left_out_of(policy)
        if left_out is not None:
            former.append(FormerPolicy(left_out, candidate.last_step))
    return replace(history, policy=policy, former_policies=tuple(former))


def under_config(history: History, config: Config, *, is_accepted: bool) -> History:
    """A writer takes over, and each guarded value that it changes is recorded."""
    found = config.changes_since(history.config, history.names)
    history = with_changes(history, found, is_accepted=is_accepted)
    if config.values is None:
        return replace(history, names={**history.names, **config.names})
    stored = config.secrets.conceal(config.values, salt_for(history.config))
    return replace(history, config=stored, names=config.names)


def with_changes(history: History, changes: Sequence[Change], *, is_accepted: bool) -> History:
    recorded = list(history.config_changes)
    if history.number >= 0:
        recorded += [ConfigChange(history.number, *change, is_accepted) for change in changes]
    short = [
        each._replace(old=_short(each.old), new=_short(each.new))
        for each in recorded[-_MAX_CHANGES:]
    ]
    return replace(history, config_changes=tuple(short))


def _short(value: Any) -> Any:
    if len(json.dumps(value)) <= _MAX_CHANGE_CHARACTERS:
        return value
    return display(value)[: _MAX_CHANGE_CHARACTERS // 8] + "..."


def with_secrets_masked(history: History, secrets: Secrets) -> History:
    """Hides what a history was stored with under another rule for secrets, or under none."""
    # One salt for all the steps of a run, so that reading them all computes each digest once.
    salt = salt_for(history.config) if has_digest(history.config) else _SALT_FOR_OLD_STEPS
    history = replace(history, config=history.unmasked_config or history.config)
    return _with_masked(history, lambda x, key: secrets.conceal(secrets.mask(x, key), salt, key))


def _with_masked(history: History, mask: Callable[[Any, Path], Any]) -> History:
    changes = []
    for change in history.config_changes:
        old, new = mask(change.old, change.key), mask(change.new, change.key)
        if (old, new) == (change.old, change.new) or not are_equal(old, new):
            changes.append(change._replace(old=old, new=new))
    config = mask(history.config, ())
    return replace(history, config=config, config_changes=tuple(changes), unmasked_config=None)


def for_another_run(
    history: History, run: History, number: int, new_id: str, *, with_config: bool
) -> History:
    """Returns the history for a copy of a step, which may leave this machine.

    The copy stays on the branch of its source. Unless it goes `with_config`, each text of the
    config becomes a digest.
    """
    ids = replace(
        history.lineage,
        run=run.lineage.run or new_id,
        number=-1,
        links=(),
        set_aside=(),
        location=(),
    )
    moved = replace(
        history,
        lineage=lineage.with_next_step(ids, number, new_id, is_durable=True),
        frozen=FrozenLocations(base=_without_local_folder(history.frozen.base)),
        origin=_without_local_folder(history.origin),
        step_name="{}",
        policy=run.policy,
        former_policies=run.former_policies,
        statics=_without_local_paths(history.statics),
    )
    if not with_config:
        salt = salt_for(history.config)
        moved = _with_masked(moved, lambda x, key: Secrets().conceal(x, salt, every_text=True))
    return _with_masked(moved, lambda value, key: mask_local_paths(value))


def _without_local_folder(record: BaseRecord | None) -> BaseRecord | None:
    if record is None or "://" in record.location:
        return record
    return record._replace(location=posixpath.basename(record.location))


def _without_local_paths(statics: Mapping[Path, Static]) -> dict[Path, Static]:
    return {path: x for path, x in statics.items() if mask_local_paths(list(x)) == list(x)}


def without_extras(history: History, names: Iterable[str]) -> History:
    if history.parent is None:
        return history
    kept = {name: x for name, x in history.parent.extras.items() if name not in names}
    return replace(history, parent=replace(history.parent, extras=kept))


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
    extras: Mapping[str, Json | None],
    infinities: Mapping[Path, int],
) -> History:
    """What the new step stores. `inventory` has its checksums."""
    if has_new_infinity(history, infinities):
        infinities = history.infinities or {}
    parent = Parent(history.step_name.format(step), inventory, extras, step)
    return replace(history, infinities=infinities, parent=parent)
