"""Settles each small value that may be a setting or state: is it the step's, or the code's?"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from schemagen.errors import ConfigError, listing, warn
from schemagen.history.configs import Change, accept_advice, display
from schemagen.history.settings import Setting, Settings, Side, are_close, choose, moved
from schemagen.plan.paths import Path, any_covers, covers, spell
from schemagen.plan.planner import Plan
from schemagen.plan.spec import Role
from schemagen.state import containers, settings
from schemagen.state.flat import Values
from schemagen.state.settings import Initial
from schemagen.state.survey import Rules
from schemagen.state.target import Target


class Terms(NamedTuple):
    """Of a resume."""

    initial: Initial
    accept: tuple[Path, ...]
    accepts_config: bool  # Whether this start accepts a change of the config.


@dataclass
class Settled:
    values: Values  # Those that were loaded, and the settings.
    statics: dict[Path, Any] = field(default_factory=dict)  # To be assigned.
    settings: dict[Path, Setting] = field(default_factory=dict)  # For the next step.
    changes: list[Change] = field(default_factory=list)  # That the code has made.


class Settler:
    """It does not touch the target."""

    def __init__(
        self, rules: Rules, target: Target, plan: Plan, stored: Settings | None, where: str
    ) -> None:
        self._spec, self._target, self._where = rules.spec, target, where
        self._leaves = target.survey(rules).inventory.leaves
        self._numbers = {self._leaves[n].path: n for n in settings.watched(self._leaves)}
        request = plan.request
        was_saved = {leaf.path for leaf in request.stored.leaves}
        unsaved = {path: x for path, x in (stored or {}).items() if path not in was_saved}
        self._unsaved = moved(unsaved, request.migrations + request.edits)
        self._stored = dict(self._unsaved)
        for load in plan.loads:
            if stored and load.source.leaf.path in stored and not load.source.parts:
                self._stored[load.wanted.path] = stored[load.source.leaf.path]

    def for_reading(self, loaded: Values) -> Settled:
        """What training has changed is the step's, and so is every saved leaf."""
        settled = Settled(self._without_modes(loaded))
        known = [n for n in self._numbers.values() if n in loaded and self._leaves[n].setting]
        overridden = []
        for number, code in settings.of_target(self._target, known).items():
            leaf, stored = self._leaves[number], self._as_stored(number, loaded)
            if leaf.role is Role.EPHEMERAL:
                del settled.values[number]
            elif choose(stored, code, may_follow_code=False) is not Side.STEP:
                overridden.append(f"{spell(leaf.path)}: {_values(stored, code)}")
        if overridden:
            warn(f"{self._where} has its own values of these settings:{listing(overridden, 8)}")
        for path, stored in self._unsaved.items():
            if stored.is_trained and self._has_place(path):
                self._put(settled, path, stored.value)
        return settled

    def for_resuming(self, loaded: Values, terms: Terms) -> Settled:
        settled = Settled(self._without_modes(loaded))
        initial = dict(terms.initial.values)
        if terms.initial.is_trained:  # Then the step knows better what the factory gives.
            initial |= {path: stored.initial for path, stored in self._stored.items()}
        refused = {}
        for path in initial | self._unsaved.keys():
            code, number = initial.get(path), self._numbers.get(path, -1)
            stored = self._stored.get(path, Setting(code, code))
            if number in loaded:
                stored = self._as_stored(number, loaded)
            if terms.initial.is_live and are_close(code, stored.value):
                code = stored.initial  # It may be the very state that was saved.
            side = self._side(path, stored, code, number in loaded, terms)
            if side is Side.NEITHER:
                refused[path] = f"{spell(path)}: {_values(stored, code)}"
            elif side is Side.CODE:
                settled.changes.append(Change(path, stored.value, code))
                self._take(settled, path, Setting(code, code))
            elif number in loaded:
                settled.settings[path] = Setting(code, code)
            else:
                self._take(
                    settled, path, Setting(code, stored.value if stored.is_trained else code)
                )
        if refused:
            raise self._refusal(dict(sorted(refused.items())))
        return settled

    def _side(self, path: Path, stored: Setting, code: Any, is_loaded: bool, terms: Terms) -> Side:
        side = choose(stored, code, may_follow_code=terms.accepts_config or not is_loaded)
        if is_loaded and path not in self._stored and side is not Side.STEP:
            # Nothing says who has changed it, so only a known setting is suspect.
            side = Side.NEITHER if self._leaves[self._numbers[path]].setting else Side.STEP
        if stored.is_trained and not self._has_place(path):
            side = Side.NEITHER
        if side is Side.STEP or (self._is_named_state(path) and self._has_place(path)):
            return Side.STEP
        return Side.CODE if any_covers(terms.accept, path) else side

    def _as_stored(self, number: int, loaded: Values) -> Setting:
        value = settings.plain(loaded[number])
        recorded = self._stored.get(self._leaves[number].path)
        return Setting(recorded.initial if recorded else value, value)

    def _is_named_state(self, path: Path) -> bool:
        prefixes = self._spec.prefixes_of(Role.AUX)
        return any(len(prefix) == len(path) and covers(prefix, path) for prefix in prefixes)

    def _has_place(self, path: Path) -> bool:
        if path in self._numbers:
            return True
        return containers.Finder(self._target.flat.root).at(path[:-1]) is not None

    def _without_modes(self, loaded: Values) -> Values:
        return {n: value for n, value in loaded.items() if not settings.is_mode(self._leaves[n])}

    def _take(self, settled: Settled, path: Path, setting: Setting) -> None:
        if setting != (None, None):
            settled.settings[path] = setting
        self._put(settled, path, setting.value)

    def _put(self, settled: Settled, path: Path, value: Any) -> None:
        number = self._numbers.get(path)
        if number is None:
            settled.statics[path] = value
        elif value is not None:
            leaf = settings.as_leaf(value, self._leaves[number], self._target.flat.slots[number])
            settled.values |= self._target.place({number: leaf})

    def _refusal(self, lines: Mapping[Path, str]) -> ConfigError:
        problems = list(lines.values())
        return ConfigError(
            f"The code has other values than {self._where}:{listing(problems)}\n"
            f"{accept_advice(list(lines))} To keep a stored value, give its whole path to an "
            "`Aux(under=...)` in the schema.",
            problems,
        )


def _values(stored: Setting, code: Any) -> str:
    text = f"{display(stored.value)} there, {display(code)} now"
    if are_close(stored.initial, stored.value):
        return text
    return f"{text}, and {display(stored.initial)} before training changed it"
