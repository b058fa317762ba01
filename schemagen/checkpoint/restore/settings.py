"""Compares the settings that a checkpoint recorded with those of the target.

A *setting* is a scalar or static value, such as a learning rate, that the code or training may
change. Its *initial value* is the one that it had before any training.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.errors import StateError, listing
from schemagen.history.changes import Static
from schemagen.history.configs import Config
from schemagen.plan.comparison import Change, are_equal, display, refusal
from schemagen.plan.migrate import moved
from schemagen.plan.paths import Path, any_covers, parse
from schemagen.plan.planner import Plan
from schemagen.plan.spec import Role
from schemagen.state import settings
from schemagen.state.containers import ContainerFinder
from schemagen.state.flat import Values
from schemagen.state.settings import InitialValues
from schemagen.state.survey import Rules
from schemagen.state.target import Target


class ResumeTerms(NamedTuple):
    """What a resume needs to know to compare a checkpoint with the code."""

    initial: InitialValues  # The settings of the manager's target when the manager was opened.
    accept: tuple[Path, ...]  # The paths under which a change by the code is accepted.
    config: Config


class ResolvedSettings(NamedTuple):
    """The settings of a resumed state."""

    leaves: Values  # The values that replace loaded leaves.
    statics: dict[Path, Any]  # The static values to assign to the state.
    initial: InitialValues
    put_back: dict[Path, Static]  # The unsaved values that were put back.
    changes: list[Change]  # The accepted changes that the code has made.


class _Setting(NamedTuple):
    """One setting as the checkpoint has it, and as the code gives it now."""

    path: Path
    initial: Any  # Its initial value, as the checkpoint records it.
    value: Any  # Its value when the checkpoint was saved.
    code: Any  # What the target gives it now. None if the target does not show that.
    is_leaf: bool

    def is_same(self, one: Any, other: Any) -> bool:
        return settings.are_close(one, other) if self.is_leaf else are_equal(one, other)

    @property
    def was_changed_by_training(self) -> bool:
        return not self.is_same(self.initial, self.value)

    def __str__(self) -> str:
        text = str(Change(self.path, self.value, self.code))
        if self.was_changed_by_training:
            return f"{text}, and {display(self.initial)} before training changed it"
        return text


class SettingsResolver:
    """The choice, for each setting of a resume, between the stored value and the code's."""

    def __init__(self, rules: Rules, target: Target, plan: Plan, terms: ResumeTerms) -> None:
        self._router, self._target, self._plan, self._terms = rules.router, target, plan, terms
        self._leaves = target.survey(rules).inventory.leaves
        self._numbers = {leaf.path: number for number, leaf in enumerate(self._leaves)}
        self._finder = ContainerFinder(target.flat.root)

    def settle(self, manifest: Manifest, loaded: Values, where: str) -> ResolvedSettings:
        """Returns the settings to resume with, refusing any unaccepted change by the code.

        Say a rate began at 0.1, and training lowered it to 0.01. Code that gives 0.1 or 0.01
        resumes with 0.01. Code that gives 0.2 is refused, or resumes with 0.2 if that is accepted.
        """
        self._require_declared(manifest.notes, where)
        saved = list(self._saved(manifest.history.initial_scalars, loaded))
        unsaved = list(self._unsaved(manifest.history.statics))
        changed = self._changed_by_code(saved + unsaved)
        follows_config = {
            x.path for x in saved if self._plan.accepted_keys and not x.was_changed_by_training
        }
        refused = {}
        for path, setting in changed.items():
            if path not in follows_config and not any_covers(self._plan.accept, path):
                refused[path] = setting
        if refused:
            other_way = "To keep a stored value, give its whole path to an `Aux(under=...)`."
            raise refusal(f"The code has other values than {where}", refused, other_way)

        initial = {**self._terms.initial.saved, **self._terms.initial.unsaved}
        values = dict(self._terms.initial.unsaved)  # A live target may have been trained since.
        for setting in saved + unsaved:
            if setting.path in changed:
                values[setting.path] = setting.code
                continue
            if self._is_target_trained(setting):
                initial[setting.path] = setting.initial
            if setting.path not in self._numbers or self._numbers[setting.path] not in loaded:
                values[setting.path] = setting.value
        initial_saved = {path: initial.pop(path) for path in list(initial) if self._is_saved(path)}
        changes = [Change(path, x.value, x.code) for path, x in changed.items()]
        kept = [x.path for x in unsaved if x.path not in changed]
        put_back = {path: Static(initial.get(path), values[path]) for path in kept}
        leaves, statics = self._split(values)
        return ResolvedSettings(
            leaves, statics, InitialValues(initial, initial_saved), put_back, changes
        )

    def _require_declared(self, notes: Notes, where: str) -> None:
        paths = []
        for path in map(parse, notes.undeclared):
            is_named = settings.declared_role(self._router, path) is not None
            if not is_named and not any_covers(self._plan.accept, path):
                paths.append(path)
        if paths:
            raise StateError(
                f"Training had changed these values when {where} was saved, and the schema does "
                f"not say whether they are state:{listing(notes.undeclared, 8)}\n"
                + settings.how_to_declare(paths),
                notes.undeclared,
            )

    def _saved(self, initial_scalars: Mapping[Path, Any], loaded: Values) -> Iterator[_Setting]:
        """Yields the loaded scalars that are compared."""
        sources = {load.wanted.path: load.source.leaf.path for load in self._plan.loads}
        initial = self._terms.initial
        for number, value in loaded.items():
            leaf = self._leaves[number]
            if not (settings.is_compared(leaf) or settings.is_unsaved_option(leaf)):
                continue
            stored, source = settings.plain(value), sources.get(leaf.path, leaf.path)
            code = initial.saved.get(leaf.path, initial.unsaved.get(leaf.path))
            # If no initial value was recorded, assume that a known setting still had its first
            # value, and that training has changed any other scalar.
            recorded = initial_scalars.get(source, stored if leaf.setting else code)
            if recorded is not None:
                yield _Setting(leaf.path, recorded, stored, code, is_leaf=True)

    def _unsaved(self, stored: Mapping[Path, Static]) -> Iterator[_Setting]:
        """Yields the stored values that the target does not hold in a saved leaf."""
        request, initial = self._plan.request, self._terms.initial.unsaved
        for old_path, static in stored.items():
            path = moved(old_path, request.all_edits)
            if path is None or (path not in initial and self._finder.at(path) is not None):
                continue  # It was dropped, or has become a leaf or a module.
            is_leaf = path in self._numbers
            if is_leaf or settings.declared_role(self._router, path) is not Role.EPHEMERAL:
                yield _Setting(path, static.initial, static.value, initial.get(path), is_leaf)

    def _has_new_value(self, setting: _Setting) -> bool:
        """Returns whether the code gives a compared setting a value that was never stored."""
        if settings.declared_role(self._router, setting.path) is Role.AUX:
            return False
        if setting.is_same(setting.code, setting.initial):
            return False
        if setting.is_same(setting.code, setting.value):
            return False
        return not self._is_unknown(setting)

    def _changed_by_code(self, candidates: Iterable[_Setting]) -> dict[Path, _Setting]:
        changed = {}
        for setting in candidates:
            has_place = setting.is_leaf or self._finder.at(setting.path[:-1]) is not None
            if not has_place or self._has_new_value(setting):
                changed[setting.path] = setting
        if not changed or self._target.factory is None:
            return changed
        # A value that the factory never gives twice, such as the time, is no choice of the code.
        again = settings.initial_values(self._target.rebuilt(), self._leaves)
        code = {**again.saved, **again.unsaved}
        return {path: x for path, x in changed.items() if are_equal(code.get(path), x.code)}

    def _is_unknown(self, setting: _Setting) -> bool:
        """Returns whether the target fails to show the value that the factory gives."""
        return self._terms.initial.is_trained or (setting.is_leaf and setting.code is None)

    def _is_target_trained(self, setting: _Setting) -> bool:
        """Returns whether the target may be trained, and so cannot show the initial value."""
        is_saved_state = self._target.factory is None and setting.is_same(
            setting.code, setting.value
        )
        return is_saved_state or self._is_unknown(setting)

    def _is_saved(self, path: Path) -> bool:
        return (
            path in self._numbers and self._leaves[self._numbers[path]].role is not Role.EPHEMERAL
        )

    def _split(self, values: Mapping[Path, Any]) -> tuple[Values, dict[Path, Any]]:
        """Sorts the values to set into leaves and static values."""
        leaves: Values = {}
        statics = {}
        for path, value in values.items():
            number = self._numbers.get(path)
            if number is not None:
                slot = self._target.flat.slots[number]
                leaves[number] = settings.as_leaf(value, self._leaves[number], slot)
            elif self._finder.at(path[:-1]) is not None:
                statics[path] = value
        return self._target.place(leaves), statics
