"""A run's history, and the pure functions that give the history after each event.

The history is one immutable value. Each checkpoint stores it, and only these functions change it.
"""

import json
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from schemagen.fields import Json
from schemagen.history import lineage
from schemagen.history.configs import Config
from schemagen.history.frozen import BaseRecord, FrozenLocations
from schemagen.history.lineage import Lineage
from schemagen.history.retention import Best, FormerPolicy, Policy
from schemagen.plan.comparison import Change, are_equal, display
from schemagen.plan.inventory import Inventory, Leaf, Metadata
from schemagen.plan.masking import Secrets, has_digest, mask_local_paths, salt_for
from schemagen.plan.metadata import config_leaves, in_config
from schemagen.plan.paths import Path
from schemagen.plan.planner import Load, Plan
from schemagen.plan.spec import Role

METRICS = "metrics"  # The item in which Orbax keeps a checkpoint's metrics.

ItemKind = Literal[
    "custom",  # A key of the checkpoint's `custom_metadata`.
    "json",  # An item with one JSON file.
    "plain",  # An Orbax tree of nothing but numbers and strings.
    "other",  # An item of the state, or one whose files an extra writes itself.
]


class ItemHandler(NamedTuple):
    """A description of how one item of an Orbax checkpoint is stored and read."""

    kind: ItemKind
    handler: str = ""  # Orbax's name for what reads the item. It is only copied, never imported.
    file: str = ""


ItemHandlers = Mapping[str, ItemHandler]


TRAINED = frozenset({Role.PARAMS, Role.OPT_STATE})  # NaN or infinity in these is a divergence.

_MAX_CHANGES = 100  # How many changes of the config a checkpoint remembers.
_MAX_CHANGE_CHARACTERS = 200
_SALT_FOR_OLD_STEPS = salt_for(None)


class Static(NamedTuple):
    """A value in the state that is no saved leaf, and that training has changed, as JSON."""

    initial: Any  # As the factory gave it. None if it gave none.
    value: Any


class ConfigChange(NamedTuple):
    """A guarded key of the config that was given another value."""

    step: int  # The last step that was trained with the old value.
    key: Path
    old: Any
    new: Any
    is_accepted: bool = True  # Otherwise the `save` function found it, too late to refuse.


@dataclass(frozen=True)
class Parent:
    """The checkpoint that the next save follows."""

    step: str  # The name of its folder.
    inventory: Inventory
    # What was saved with the state, by name: a plain value as stored, and None for an iterator.
    extras: Mapping[str, Json | None] = field(default_factory=dict)
    number: int = 0

    @cached_property
    def by_path(self) -> dict[Path, Leaf]:
        """The checkpoint's leaves, by their paths."""
        return {leaf.path: leaf for leaf in self.inventory.leaves}


@dataclass(frozen=True)
class History:
    """The record that a run carries from each checkpoint to the next."""

    lineage: Lineage = field(default_factory=Lineage)
    applied: tuple[str, ...] = ()  # The edits that have been applied to the state, as text.
    frozen: FrozenLocations = field(default_factory=FrozenLocations)
    policy: Policy | None = None  # The retention policy of the last manager that saved, if any.
    former_policies: tuple[FormerPolicy, ...] = ()
    passed_metrics: frozenset[str] = frozenset()  # The `keep_best` metrics the trainer passes.
    # How many infinite values each leaf held before any divergence. None if nobody has counted.
    infinities: Mapping[Path, int] | None = None
    earlier_forms: tuple[str, ...] = ()  # `form_digest` from before each change of the leaves.
    config: Json | None = None  # None if no writer has passed one.
    names: Mapping[Path, str] = field(default_factory=dict)  # As in `Config`.
    config_changes: tuple[ConfigChange, ...] = ()
    item_handlers: ItemHandlers = field(default_factory=dict)
    origin: BaseRecord | None = None  # The checkpoint that the run was forked or warm-started from.
    step_name: str = field(default="{}", compare=False)  # From the schema, and never stored.
    statics: Mapping[Path, Static] = field(default_factory=dict)
    # What the factory gave the saved scalars that a resume compares.
    initial_scalars: Mapping[Path, Any] = field(default_factory=dict)
    # The config of a checkpoint from before secrets were masked, for `with_secrets_masked` only.
    unmasked_config: Json | None = field(default=None, compare=False, repr=False)
    # Not stored, since a checkpoint that is read becomes the parent itself.
    parent: Parent | None = field(default=None, compare=False, repr=False)

    @property
    def number(self) -> int:
        """The step of the parent checkpoint, or -1 if there is none."""
        return self.parent.number if self.parent else -1

    @property
    def bests(self) -> list[Best]:
        """The `keep_best` rules of the present and former policies, the latest first."""
        policies = [self.policy, *(former.policy for former in reversed(self.former_policies))]
        return [best for policy in policies if policy for best in policy.keep_best]


def after_start(edits: Iterable[object], frozen: FrozenLocations) -> History:
    """Returns the history of a run that starts from a new state.

    A new state already has the form that `edits` would give an old one, so they count as applied.
    """
    return History(applied=tuple(map(repr, edits)), frozen=frozen)


def after_fork(resumed: History, origin: BaseRecord) -> History:
    """Returns the history of a new run that continues from another run's checkpoint.

    The first save of the new run writes every Frozen value.
    """
    assert resumed.parent is not None
    frozen = frozenset(leaf.path for leaf in resumed.parent.inventory.with_role(Role.FROZEN))
    return replace(
        resumed,
        lineage=Lineage(),
        frozen=FrozenLocations(base=resumed.frozen.base, unstored=frozen),
        policy=None,
        former_policies=(),
        passed_metrics=frozenset(),
        earlier_forms=(),
        origin=origin,
    )


def after_resume(
    stored: History, plan: Plan, *, edits: Iterable[object], frozen: FrozenLocations
) -> History:
    """Returns the history after a resume, whose parent describes the state as it was restored.

    In that parent, a Frozen leaf that the restore converted has no checksum yet.
    """
    assert stored.parent is not None
    wanted = plan.request.wanted
    sources = plan.frozen | {load.wanted.path: load.source for load in plan.loads}
    leaves = [load.wanted for load in plan.loads if _was_counted(load)]
    for leaf in wanted.with_role(Role.FROZEN):
        source = sources.get(leaf.path)
        is_same = source is not None and not source.parts and source.leaf.form == leaf.form
        leaves.append(leaf._replace(checksum=source.leaf.checksum if source and is_same else None))
    earlier_forms = stored.earlier_forms
    if plan.request.only is None and _has_changed(plan):
        earlier_forms = tuple(
            dict.fromkeys([*earlier_forms, stored.parent.inventory.form_digest()])
        )
    return replace(
        stored,
        applied=(*stored.applied, *map(repr, edits)),
        frozen=frozen,
        earlier_forms=earlier_forms,
        infinities=_at_new_paths(stored.infinities, plan.loads),
        parent=replace(stored.parent, inventory=replace(wanted, leaves=tuple(leaves))),
    )


def _was_counted(load: Load) -> bool:
    """Returns whether the checkpoint's count of infinite values still holds for a loaded leaf."""
    roles = {load.wanted.role, load.source.leaf.role}
    return roles <= TRAINED and not load.resized and not load.cast


def _has_changed(plan: Plan) -> bool:
    """Returns whether the next checkpoint may have other leaves than the one that was resumed."""
    stored, wanted = plan.request.stored, plan.request.wanted
    if not stored.guarantees.version:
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
    """Records the resumed state's Frozen leaves, whose checksums the next save must match."""
    # A new run has no parent, so an empty one with the step -1 carries the checksums.
    parent = history.parent or Parent("", replace(frozen, leaves=()), number=-1)
    others = [leaf for leaf in parent.inventory.leaves if leaf.role is not Role.FROZEN]
    inventory = replace(parent.inventory, leaves=(*others, *frozen.leaves))
    return replace(history, parent=replace(parent, inventory=inventory))


def with_run_ids_and_policy(history: History, run: History) -> History:
    """Returns a resumed checkpoint's history with the ids and retention policy of `run`.

    Those belong to the run, whichever of its checkpoints was resumed from.
    """
    history = replace(history, lineage=lineage.with_run_ids(history.lineage, run.lineage))
    if history.number > run.number:  # A local checkpoint is newer than the run's folder.
        return history
    former = [
        each._replace(last_step=min(each.last_step, history.number)) for each in run.former_policies
    ]
    return replace(history, policy=run.policy, former_policies=tuple(former))


def across_another_writer(own: History, theirs: History) -> History:
    """Carries a run's history over a checkpoint that another writer has added to it."""
    return replace(own, frozen=theirs.frozen, item_handlers=theirs.item_handlers, infinities=None)


def under_policy(history: History, policy: Policy) -> History:
    """Returns the history once a manager with this retention policy has taken over.

    A rule that the new policy leaves out still keeps the checkpoints that were saved so far. If a
    job resumes at step 250 without its `keep_every=100`, steps 100 and 200 stay, but 300 may go.
    """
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


def config_metadata(history: History) -> Metadata:
    """Returns the stored config as the planner takes it."""
    return Metadata(config=config_leaves(history.config), names=in_config(history.names))


def with_edited_config(history: History, plan: Plan) -> History:
    """Returns the history with its config's keys where the plan's edits have put them."""
    config = plan.stored_config
    if config is None:
        return history
    names = {path[1:]: name for path, name in plan.stored_config_names.items()}
    is_same = config == history.config  # Then it keeps the order of its keys.
    return replace(history, config=history.config if is_same else config, names=names)


def under_config(history: History, config: Config, *, is_accepted: bool) -> History:
    """Returns the history with a new writer's config, and a record of the keys that it changes."""
    found = config.changes_since(history.config, history.names)
    history = with_changes(history, found, is_accepted=is_accepted)
    if config.values is None:
        return replace(history, names={**history.names, **config.names})
    stored = config.secrets.conceal(config.values, salt_for(history.config))
    return replace(history, config=stored, names=config.names)


def with_changes(history: History, changes: Sequence[Change], *, is_accepted: bool) -> History:
    """Appends changes of the config to the history, which keeps the latest ones, shortened."""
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
    """Masks the secrets of a history that was stored under another rule for them, or under none."""
    # One salt for all of a run's checkpoints, so that reading them computes each digest once.
    salt = salt_for(history.config) if has_digest(history.config) else _SALT_FOR_OLD_STEPS
    history = replace(history, config=history.unmasked_config or history.config)
    return _with_masked(history, lambda x, key: secrets.conceal(secrets.mask(x, key), salt, key))


def _with_masked(history: History, mask: Callable[[Any, Path], Any]) -> History:
    changes = []
    for change in history.config_changes:
        old, new = mask(change.old, change.key), mask(change.new, change.key)
        # A change is dropped if masking has hidden all that differed.
        if (old, new) == (change.old, change.new) or not are_equal(old, new):
            changes.append(change._replace(old=old, new=new))
    config = mask(history.config, ())
    return replace(history, config=config, config_changes=tuple(changes), unmasked_config=None)


def for_another_run(
    history: History, run: History, number: int, new_id: str, *, with_config: bool
) -> History:
    """Returns the history for a copy of a checkpoint, which may leave this machine.

    The copy stays on the branch of its source. Unless `with_config` is true, each string of the
    config becomes a digest.
    """
    ids = replace(
        history.lineage,
        run=run.lineage.run or new_id,
        number=-1,
        ordinal=run.lineage.ordinal,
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


def with_extras(history: History, extras: Mapping[str, Json | None]) -> History:
    """Returns the history with these extras in its parent, for the next checkpoint to inherit."""
    assert history.parent is not None
    return replace(history, parent=replace(history.parent, extras=extras))


def has_new_infinity(history: History, infinities: Mapping[Path, int]) -> bool:
    """Returns whether a Params or OptState leaf holds more infinite values than were counted.

    Counts are compared, because a mask that always held infinite values is no divergence.
    """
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
    """Returns the history that a new checkpoint stores. `inventory` has its checksums."""
    if has_new_infinity(history, infinities):  # Keep the old counts, so later saves show it too.
        infinities = history.infinities or {}
    parent = Parent(history.step_name.format(step), inventory, extras, step)
    return replace(history, infinities=infinities, parent=parent)
