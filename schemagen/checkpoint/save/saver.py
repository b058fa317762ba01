"""The first stage of a save, which turns a call of `save` into a `PendingSave`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax.sharding import Sharding

from schemagen import hosts
from schemagen.arrays import placement
from schemagen.checkpoint.manifest import Notes
from schemagen.checkpoint.save.checks import StateChecker, forms_of
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.checkpoint.save.unchanged import FrozenChecker
from schemagen.errors import SchemagenError, StateError, UsageError, listing, warn
from schemagen.history.changes import History, Static
from schemagen.history.retention import as_step
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, format_path, parse_patterns
from schemagen.plan.spec import Role
from schemagen.state import generators, settings, statics, trees
from schemagen.state.extras import Extras, grain_items, validate
from schemagen.state.flat import Flat
from schemagen.state.metrics import Metrics, capture_metrics, counted_steps, nested_names
from schemagen.state.settings import InitialValues
from schemagen.state.survey import Rules
from schemagen.storage.run import Run


class SaveRequest(NamedTuple):
    """The arguments of one call of `save`."""

    state: object
    step: int
    extras: Extras | None
    metrics: Metrics | None
    is_final: bool = False  # Whether it answers a preemption.


class _Intent(NamedTuple):
    """What one host is about to save."""

    step: int
    structure: str  # A fingerprint of the leaves' forms.
    unstorable: dict[str, str]  # The extras that it cannot store, each with its error.


class Saver:
    """Checks a state, has the hosts agree on it, and describes its checkpoint.

    A manager passes `target`, and the saver then refuses a state that the target could not restore.
    """

    def __init__(self, rules: Rules, target: Inventory | None = None) -> None:
        self.rules = rules
        self.checker = StateChecker(rules, target)
        self.frozen_checker = FrozenChecker(rules, saves_repeatedly=target is not None)
        # The initial value of each setting. Only a manager sets it, since it has the factory.
        self.initial: InitialValues | None = None
        self._lost_iterators: set[str] = set()  # Those that it has warned of.

    def read_step(self, state: object) -> int:
        """Returns the value of the state's Step leaf. Raises UsageError if it has none."""
        flat = Flat(state)
        leaves = self.rules.survey(flat).inventory.leaves
        for slot, leaf in zip(flat.slots, leaves, strict=True):
            if leaf.role is Role.STEP:
                trees.require_concrete([slot], [leaf])
                step = self.rules.spec.step_after(counted_steps(leaf, slot.value))
                if step == -1 and self.rules.spec.counts_from == 0:
                    raise UsageError(
                        "With `counts_from=0` a checkpoint is named after its last update, and "
                        "this state has had none."
                    )
                return as_step(step)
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
        checked = hosts.main.each(lambda: self.checker.check(request.state, request.extras))
        flat, inventory = checked.flat, checked.survey.inventory
        values = [slot.value for slot in flat.slots]

        def own_intent() -> _Intent:
            structure = hosts.fingerprint(forms_of(inventory))
            return _Intent(request.step, structure, checked.unstorable)

        unstorable = hosts.main.agree(own_intent, _agree_on_unstorable)
        given = validate(request.extras)
        extras = {name: value for name, value in given.items() if name not in unstorable}

        changed = hosts.main.each(lambda: self._changed_statics(history, flat, inventory))
        undeclared = hosts.main.on_host_0(lambda: settings.undeclared(changed, self.rules.router))

        def describe() -> PendingSave:
            next_history = self._with_settings(history, changed)
            notes = replace(
                _notes_of(flat, inventory, request.metrics),
                is_final=request.is_final,
                has_declared_extras=bool(self.rules.spec.extras),
                lacking_extras=tuple(unstorable),
                undeclared=tuple(map(format_path, undeclared)),
            )
            return PendingSave(
                step=request.step,
                survey=checked.survey,
                values=_placed(inventory, values, shardings) if shardings else values,
                iterators=grain_items(extras),
                extras={name: checked.extras[name] for name in extras},
                notes=notes,
                history=next_history,
                may_drift=parse_patterns(self.rules.spec.may_drift),
                refusal=_error_after_commit(request.step, unstorable, undeclared),
            )

        pending = hosts.main.each(describe)
        self.frozen_checker.check_and_add(pending, values, run)
        self._warn_of_lost_iterators(pending)
        return pending

    def _changed_statics(
        self, history: History, flat: Flat, inventory: Inventory
    ) -> dict[Path, Static]:
        """Returns the static values that differ from their initial value."""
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

    def _with_settings(self, history: History, changed: dict[Path, Static]) -> History:
        """Returns the history with the settings that the next checkpoint stores."""
        if self.initial is not None:
            history = replace(history, initial_scalars=self.initial.saved)
        public = settings.without_secrets(changed, self.rules.router)
        return replace(history, statics=public, step_name=self.rules.spec.step_name)

    def _warn_of_lost_iterators(self, pending: PendingSave) -> None:
        """Warns once of each iterator that the previous checkpoint had and this one lacks.

        A resume refuses to drop an iterator, so this concerns the `save` function, and a manager
        that saves into a run without `restore_or_init`.
        """
        parent = pending.history.parent
        if parent is None or hosts.main.service.host != 0:
            return
        earlier = {name for name, row in parent.extras.items() if row is None}  # Not plain values.
        present = {*pending.extras, *pending.notes.lacking_extras}
        lost = earlier - present - self._lost_iterators
        if lost:
            self._lost_iterators |= lost
            warn(
                f"Step {pending.step} lacks iterators that the previous checkpoint had, so a "
                f"resume that passes them will be refused: {', '.join(map(repr, sorted(lost)))}."
            )


def _agree_on_unstorable(intents: list[_Intent]) -> dict[str, str]:
    """Returns the extras that any host cannot store. Raises if the hosts save different things."""
    steps = [intent.step for intent in intents]
    if len(set(steps)) > 1:
        raise UsageError(f"The hosts are saving different steps: {steps}.")
    if len({intent.structure for intent in intents}) > 1:
        raise StateError("The hosts are saving states of different structure.")
    return {name: error for intent in intents for name, error in intent.unstorable.items()}


def _error_after_commit(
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


def _placed(
    inventory: Inventory, values: Sequence[Any], shardings: Mapping[Path, Sharding]
) -> list[Any]:
    pairs = zip(inventory.leaves, values, strict=True)
    return [placement.place(value, shardings.get(leaf.path)) for leaf, value in pairs]


def _notes_of(flat: Flat, inventory: Inventory, metrics: Metrics | None) -> Notes:
    """Returns the manifest's notes on a state: its metrics, Step, classes, orders and seeds."""
    step_count = None
    seeds = {}
    for slot, leaf in zip(flat.slots, inventory.leaves, strict=True):
        if leaf.role is Role.STEP and placement.local_shards(slot.value):
            step_count = counted_steps(leaf, slot.value)
        if leaf.is_random and leaf.disk:
            text = generators.seeds_of(slot.leaf)
            if text is not None:
                seeds[leaf.path] = text
    return Notes(
        capture_metrics(metrics),
        counted_steps=step_count,
        classes=statics.optimizer_classes(flat, inventory.leaves),
        orders=statics.orders(flat),
        seeds=seeds,
        nested_metrics=nested_names(metrics),
    )
