"""Checks a state before it is saved, and compares it with a checkpoint that exists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Sharding

from schemagen import hosts
from schemagen.arrays import checksums, encodings, placement, regions
from schemagen.checkpoint.manifest import Notes
from schemagen.checkpoint.restore.origins import Origin
from schemagen.checkpoint.restore.tasks import read_source
from schemagen.checkpoint.save.fingerprints import FrozenSums, sum_up
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.errors import (
    MismatchError,
    SchemagenError,
    StateError,
    UsageError,
    listing,
    summarize,
    warn,
)
from schemagen.fields import MAX_BYTES
from schemagen.history import frozen
from schemagen.history.changes import History, Parent, Static
from schemagen.history.retention import as_step
from schemagen.plan.dtypes import Shape
from schemagen.plan.explain import group_problems
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.migrate import Source
from schemagen.plan.paths import Path, format_path, parse_patterns
from schemagen.plan.planner import Fault, Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role
from schemagen.state import generators, settings, statics, trees
from schemagen.state.extras import Captured, Extras, capture, grain_items, require_within, validate
from schemagen.state.flat import Flat
from schemagen.state.metrics import Metrics, capture_metrics, counted_steps
from schemagen.state.settings import InitialValues
from schemagen.state.survey import Rules, Survey
from schemagen.storage.run import Run

_Forms = list[tuple[Path, Shape, str, str]]
_FrozenShare = dict[Path, checksums.Sums]

# What a manifest may need beside its extras.
_MANIFEST_BYTES, _MANIFEST_BYTES_PER_LEAF = 1 << 20, 200


class SaveRequest(NamedTuple):
    """The arguments of one call of `save`."""

    state: object
    step: int
    extras: Extras | None
    metrics: Metrics | None
    is_final: bool = False  # Whether it answers a preemption.


class _Intent(NamedTuple):
    """The step and the state's structure, on which all hosts must agree before a save."""

    step: int
    structure: str


class _Checked(NamedTuple):
    """A state and its extras, once they have passed the checks of a save."""

    flat: Flat
    survey: Survey
    extras: Captured
    unstorable: dict[str, str]  # The extras that could not be captured, each with its error.


class Saver:
    """The first stage of a save, which checks a state and turns it into a `PendingSave`.

    Given `target`, it refuses a state that the target could not restore.
    """

    def __init__(self, rules: Rules, target: Inventory | None = None) -> None:
        self.rules = rules
        self._target = target
        self._accepted = None if target is None else _forms(target)
        # The initial value of each setting. Only a manager sets it, since it has the factory.
        self.initial: InitialValues | None = None
        self.is_checked = False  # Whether a save request has passed all checks.
        self._lost_extras: set[str] = set()
        self._sum_frozen: Callable[[Mapping[Path, Any]], _FrozenShare] = sum_up
        if target is not None:  # A manager saves repeatedly, so it pays to cache the sums.
            self._sum_frozen = FrozenSums().of

    def read_step(self, state: object) -> int:
        """Returns the value of the state's Step leaf. Raises UsageError if it has none."""
        flat = Flat(state)
        for slot, leaf in zip(flat.slots, self.rules.survey(flat).inventory.leaves, strict=True):
            if leaf.role is Role.STEP:
                trees.require_concrete([slot], [leaf])
                return as_step(counted_steps(leaf, slot.value))
        raise UsageError(
            f"This state has no Step in schema {self.rules.spec.name!r}; pass `step=`."
        )

    def prepare(
        self,
        request: SaveRequest,
        history: History,
        run: Run | None,
        shardings: Mapping[Path, Sharding] | None = None,
    ) -> PendingSave:
        """Checks a state, and describes its checkpoint. With `shardings`, arrays move there first.

        Frozen values are written again if the checkpoint that held them is no longer in `run`.
        """
        flat, survey, captured, own_unstorable = hosts.main.each(lambda: self.check(request))
        inventory, values = survey.inventory, [slot.value for slot in flat.slots]

        def intent() -> tuple[_Intent, dict[str, str]]:
            return _Intent(request.step, hosts.fingerprint(_forms(inventory))), own_unstorable

        unstorable = hosts.main.agree(intent, _require_same)
        extras = {name: x for name, x in validate(request.extras).items() if name not in unstorable}

        changed = hosts.main.each(lambda: self._changed_statics(history, flat, inventory))
        router = self.rules.router
        undeclared = hosts.main.on_host_0(lambda: settings.undeclared(changed, router))

        def take() -> PendingSave:
            updated = replace(
                history,
                statics=settings.without_secrets(changed, router),
                initial_scalars=self.initial.saved if self.initial else history.initial_scalars,
                step_name=self.rules.spec.step_name,
            )
            notes = replace(
                _notes(flat, inventory, request.metrics),
                is_final=request.is_final,
                lacking_extras=tuple(unstorable),
                undeclared=tuple(map(format_path, undeclared)),
            )
            return PendingSave(
                step=request.step,
                survey=survey,
                values=_placed(inventory, values, shardings) if shardings else values,
                iterators=grain_items(extras),
                extras={name: captured[name] for name in extras},
                notes=notes,
                history=updated,
                may_drift=parse_patterns(self.rules.spec.may_drift),
                refusal=_refusal(request.step, unstorable, undeclared),
            )

        pending = hosts.main.each(take)
        if inventory.with_role(Role.FROZEN):
            self._settle_frozen(pending, values, run)
        else:
            unfrozen = frozen.FrozenLocations(base=history.frozen.base)
            pending.history = replace(pending.history, frozen=unfrozen)
        self._warn_of_lost_iterators(pending)
        return pending

    def _changed_statics(
        self, history: History, flat: Flat, inventory: Inventory
    ) -> dict[Path, Static]:
        router = self.rules.router
        if self.initial is not None:
            return settings.changed_statics(flat, inventory.leaves, self.initial.unsaved, router)
        if not history.statics:
            return {}
        # The `save` function has no factory to compare with. It updates only the static values
        # whose initial value a manager has recorded.
        initial = {path: static.initial for path, static in history.statics.items()}
        changed = settings.changed_statics(flat, inventory.leaves, initial, router)
        return {path: static for path, static in changed.items() if path in initial}

    def _warn_of_lost_iterators(self, pending: PendingSave) -> None:
        """Warns once of each iterator that the previous checkpoint had and this one lacks.

        A resume refuses to drop an iterator, so this concerns the `save` function, and a manager
        that saves into a run without `restore_or_init`.
        """
        earlier = pending.history.parent.extras if pending.history.parent else {}
        lost = {name for name, row in earlier.items() if row is None}  # None: not a plain value.
        lost -= {*pending.extras, *pending.notes.lacking_extras, *self._lost_extras}
        if lost and hosts.main.service.host == 0:
            self._lost_extras |= lost
            warn(
                f"Step {pending.step} lacks iterators that the previous checkpoint had, so a "
                f"resume that passes them will be refused: {', '.join(map(repr, sorted(lost)))}."
            )

    def frozen_inventory(self, state: object) -> Inventory:
        """Returns the state's Frozen leaves with their checksums. All hosts call it together."""
        flat = Flat(state)
        inventory = self.rules.survey(flat).inventory
        values = [slot.value for slot in flat.slots]
        return hosts.main.agree(
            lambda: self._frozen_share(inventory, values),
            lambda shares: _with_checksums(inventory, shares),
        )

    def _frozen_share(self, inventory: Inventory, values: Sequence[Any]) -> _FrozenShare:
        pairs = zip(inventory.leaves, values, strict=True)
        return self._sum_frozen({leaf.path: x for leaf, x in pairs if leaf.role is Role.FROZEN})

    def _settle_frozen(self, pending: PendingSave, values: Sequence[Any], run: Run | None) -> None:
        """Refuses changed Frozen leaves, and adds those that are stored nowhere to this save."""
        inventory = pending.survey.inventory

        def find_unstored(shares: list[_FrozenShare]) -> frozenset[Path]:
            leaves = _with_checksums(inventory, shares)
            parent = pending.history.parent or Parent("", Inventory(()))
            _require_unchanged(parent.inventory, leaves)
            found = frozen.for_next_step(
                pending.history.frozen, parent.inventory, parent.step, leaves.leaves
            )
            for holder in {each.step for each in found.holders.values()}:
                if run is not None and not run.has_committed(holder):
                    found = frozen.without_holder(found, holder)
            pending.frozen = {leaf.path: leaf.checksum for leaf in leaves.leaves}
            pending.history = replace(pending.history, frozen=replace(found, unstored=frozenset()))
            return found.unstored

        unstored = hosts.main.agree(lambda: self._frozen_share(inventory, values), find_unstored)
        leaves = list(inventory.leaves)
        for number, leaf in enumerate(leaves):
            if leaf.path in unstored:
                leaves[number] = leaf._replace(disk=(FROZEN_ITEM, str(number)))
        pending.survey = replace(pending.survey, inventory=replace(inventory, leaves=tuple(leaves)))
        pending.stores_frozen = bool(unstored)

    def check(self, request: SaveRequest) -> _Checked:
        """Runs the checks of a save that need no other host, and raises what the save would."""
        flat = Flat(request.state)
        survey = self.rules.survey(flat)
        leaves = survey.inventory.leaves
        trees.require_writable(survey)
        trees.require_distinct_names(leaves)
        trees.require_concrete(flat.slots, leaves)
        if not any(leaf.disk for leaf in leaves):
            raise StateError("This state has no array to save.")
        self._require_restorable(survey.inventory)
        for slot, leaf in zip(flat.slots, leaves, strict=True):
            if leaf.role is Role.STEP and leaf.shape:
                counted_steps(leaf, slot.value)
        values = [slot.value for slot in flat.slots]
        self._check_python_integers(survey.inventory, values)
        captured: Captured = {}
        unstorable = {}
        room = MAX_BYTES - _MANIFEST_BYTES - _MANIFEST_BYTES_PER_LEAF * len(leaves)
        for name, value in validate(request.extras).items():
            try:
                captured |= capture({name: value})
                room -= require_within(name, captured[name], room)
                if captured[name].files and name in self.rules.spec.items:
                    raise UsageError(f"The extra {name!r} has the name of an item of the state.")
            except Exception as error:
                if not self.is_checked:  # The first request fails at once, to show the bug early.
                    raise
                unstorable[name] = summarize(error)  # Save the rest, and raise after the commit.
        self.is_checked = True
        return _Checked(flat, survey, captured, unstorable)

    def _require_restorable(self, inventory: Inventory) -> None:
        if self._target is None:
            return
        forms = _forms(inventory)
        if forms == self._accepted:
            return
        plan = resolve(Request(self.rules.spec, inventory.persistent(), self._target))
        if plan.problems:
            raise MismatchError(
                "The manager's target could not restore a checkpoint of this state, so it was "
                f"not saved. {_likely_cause(plan)}{group_problems(plan)}",
                map(str, plan.problems),
            )
        self._accepted = forms

    def _check_python_integers(self, inventory: Inventory, values: Sequence[Any]) -> None:
        """Refuses a Python int that has outgrown the dtype that the target gives it."""
        integers = {}
        for leaf, value in zip(inventory.leaves, values, strict=True):
            if leaf.dtype == "int" and leaf.disk:
                integers[leaf.path] = np.array(value)
        if self._target is None or not integers:
            return
        for leaf in self._target.leaves:
            if leaf.path not in integers:
                continue
            try:
                encodings.convert(integers[leaf.path], encodings.numpy_dtype(leaf.dtype), False)
            except OverflowError as error:
                raise MismatchError(
                    f"The manager's target could not restore {format_path(leaf.path)}: {error}."
                ) from None


def _likely_cause(failed: Plan) -> str:
    retyped = set(failed.paths_with(Fault.RETYPED))
    roles = {leaf.role for leaf in failed.request.wanted.leaves if leaf.path in retyped}
    if Role.OPT_STATE in roles:
        return (
            "Training has changed the dtype of the optimizer's state. optax makes each moment in "
            "the dtype of its weight, and the first update widens it to that of the gradient. Make "
            "the moments in the dtype that they end up with: pass `mu_dtype=`, and cast the others "
            "after `init`. Or cast the gradients to the dtype of the weights."
        )
    if roles:
        return "Training has changed a dtype. Build the leaf in the dtype that it ends up with."
    return "Build both in the same way: the state and the manager's target."


def _refusal(
    step: int, unstorable: Mapping[str, str], undeclared: Sequence[Path]
) -> SchemagenError | None:
    """Returns the error to raise after the commit, for lost extras or undeclared values."""
    if unstorable:
        causes = list(unstorable.values())
        return UsageError(f"Step {step} was saved without some extras:{listing(causes)}")
    if not undeclared:
        return None
    paths = [format_path(path) for path in undeclared]
    return StateError(
        f"Step {step} was saved, but training has changed values that may or may not be state, "
        f"such as a bool that may be a mode:{listing(paths, 8)}\n"
        + settings.how_to_declare(undeclared),
        paths,
    )


def _forms(inventory: Inventory) -> _Forms:
    leaves = inventory.persistent().leaves
    return [(leaf.path, leaf.shape, leaf.dtype, leaf.collection) for leaf in leaves]


def _placed(
    inventory: Inventory, values: Sequence[Any], shardings: Mapping[Path, Sharding]
) -> list[Any]:
    pairs = zip(inventory.leaves, values, strict=True)
    return [placement.place(value, shardings.get(leaf.path)) for leaf, value in pairs]


def _notes(flat: Flat, inventory: Inventory, metrics: Metrics | None) -> Notes:
    seeds, counted = {}, None
    for slot, leaf in zip(flat.slots, inventory.leaves, strict=True):
        if leaf.role is Role.STEP and placement.local_shards(slot.value):
            counted = counted_steps(leaf, slot.value)
        text = generators.seeds_of(slot.leaf) if leaf.is_random and leaf.disk else None
        if text is not None:
            seeds[leaf.path] = text
    classes = statics.optimizer_classes(flat, inventory.leaves)
    return Notes(
        capture_metrics(metrics),
        counted_steps=counted,
        classes=classes,
        orders=statics.orders(flat),
        seeds=seeds,
    )


def _require_same(answers: list[tuple[_Intent, dict[str, str]]]) -> dict[str, str]:
    """Refuses hosts that save different things, and returns the extras that any cannot store."""
    intents = [intent for intent, _ in answers]
    steps = [intent.step for intent in intents]
    if len(set(steps)) > 1:
        raise UsageError(f"The hosts are saving different steps: {steps}.")
    if len(set(intents)) > 1:
        raise StateError("The hosts are saving states of different structure.")
    return {name: error for _, errors in answers for name, error in errors.items()}


def _with_checksums(inventory: Inventory, shares: Sequence[_FrozenShare]) -> Inventory:
    """Returns an inventory of only the Frozen leaves, with checksums from the hosts' shares."""
    leaves = []
    for leaf in inventory.with_role(Role.FROZEN):
        total = checksums.total_of_first_copies(share[leaf.path] for share in shares)
        leaves.append(leaf._replace(checksum=total))
    return replace(inventory, leaves=tuple(leaves))


def _require_unchanged(parent: Inventory, leaves: Inventory) -> None:
    changed = [format_path(path) for path in frozen.changed_leaves(parent, leaves)]
    if changed:
        raise StateError(
            "The state was not saved: these Frozen leaves have changed. If they are trained or "
            "updated, make them Params or Aux. To swap the base, resume with a Drop and an Add of "
            f"their paths.{listing(changed)}",
            changed,
        )


def differing_leaves(rules: Rules, state: object, origin: Origin) -> list[str]:
    """Returns a line for each leaf in which a state differs from a checkpoint.

    All hosts call it together.
    """
    flat = Flat(state)
    inventory = rules.survey(flat).inventory
    trees.require_concrete(flat.slots, inventory.leaves)
    plan = resolve(Request(rules.spec, origin.inventory_for(rules.spec, inventory), inventory))
    if plan.problems:
        return [str(problem) for problem in plan.problems]
    sources = {path: source for path, source in plan.frozen.items() if source is not None}
    sources |= {load.wanted.path: load.source for load in plan.loads}
    pairs = zip(plan.request.wanted.leaves, flat.slots, strict=True)
    compared = {leaf: slot.value for leaf, slot in pairs if leaf.path in sources and leaf.byte_size}

    def compare(shares: list[dict[Path, checksums.Sums]]) -> list[str]:
        lines = []
        for leaf in compared:
            present = checksums.total_of_first_copies(share[leaf.path] for share in shares)
            if present != _stored_checksum(origin, sources[leaf.path], leaf):
                lines.append(format_path(leaf.path))
        return lines

    return hosts.main.agree(lambda: sum_up({x.path: compared[x] for x in compared}), compare)


def _stored_checksum(origin: Origin, source: Source, wanted: Leaf) -> int | None:
    """Returns the checksum that a stored leaf has in the wanted form.

    It reads the array only if the checkpoint has no checksum of it in that form.
    """
    stored = source.leaf
    is_same_form = not source.parts and stored.dtype == wanted.dtype
    if stored.checksum is not None and (is_same_form or stored.is_checksum_only):
        return stored.checksum
    array = read_source(origin.name, origin.open(), source)
    array = encodings.convert(array, encodings.numpy_dtype(wanted.dtype), lossy=True)
    return checksums.partial_sum(array, regions.whole(wanted.shape), wanted.shape)
