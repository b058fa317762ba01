"""Restores from one origin: plan, read, check, and only then touch the target."""

import time
from collections.abc import Iterable, Set
from dataclasses import replace
from typing import Any

from etils import epath

from schemagen.core.documents import Manifest, Notes
from schemagen.core.edits import Edit, not_yet_applied
from schemagen.core.errors import UsageError, did_you_mean, log
from schemagen.core.explain import mismatch_error
from schemagen.core.inventory import Inventory
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Plan, Request
from schemagen.core.resolve import resolve
from schemagen.core.spec import Role
from schemagen.runtime import hosts
from schemagen.runtime.arrays import gc_pause
from schemagen.runtime.hosts import interrupts
from schemagen.runtime.restore import base as bases
from schemagen.runtime.restore.base import Base
from schemagen.runtime.restore.loading import load
from schemagen.runtime.restore.origins import Origin
from schemagen.runtime.restore.results import Report, Restored, warn_of_gaps
from schemagen.runtime.state.deriving import derive
from schemagen.runtime.state.extras import Extras, Resumption, validate
from schemagen.runtime.state.flat import Values
from schemagen.runtime.state.steps import counted_steps
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.names import step_number


class Restore:
    """One target and one set of options, which may be tried on several origins."""

    def __init__(
        self,
        rules: Rules,
        target: Target,
        *,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        start: Directory | Base | None = None,
        edits_apply_once: bool = False,
    ) -> None:
        self._edits_apply_once = edits_apply_once
        self.rules, self.target = rules, target
        self.wanted = target.survey(rules).inventory
        self.only = _validate_only(only, rules)
        self.edits = bases.validate_edits(edits)
        self.extras = validate(extras)
        self.inventory: Inventory | None = None  # Of the origin that was restored.
        self.applied = tuple(map(repr, self.edits))  # The edits that the state descends from.
        self.holder = ""  # See `Notes`.
        self.start = start if start is None or isinstance(start, Base) else Base(start)
        self.base = base if base is None or isinstance(base, Base) else Base(base)
        if base is not None and not rules.spec.with_role(Role.FROZEN):
            raise UsageError(
                f"`base=` fills Frozen leaves, and schema {rules.spec.name!r} has none."
            )

    def run(self, origin: Origin, event: str = "Restored") -> Restored[Any]:
        with gc_pause.paused():
            return self._run(origin, event)

    def _run(self, origin: Origin, event: str) -> Restored[Any]:
        start, path = time.perf_counter(), origin.copy.place if origin.copy else None
        applied, holder = origin.manifest.notes.applied, origin.manifest.notes.holder
        edits = not_yet_applied(self.edits, applied) if self._edits_apply_once else self.edits
        plan = hosts.main.each(lambda: self._plan(origin, edits))
        resumption = hosts.main.each(lambda: Resumption(origin.manifest.extras, self.extras, path))
        found, _ = load(origin, plan, self.target)
        step = self._step(found)
        if path is not None:  # A tree in memory has no checksums, so Frozen leaves go unchecked.
            if plan.frozen:
                fallback = Base((path.parent / holder).url) if holder else self.start
                found |= bases.frozen_values(plan, self.target, self.base, fallback, origin.name)
            found |= bases.unrequested_values(plan, self.target, origin.name)
        found = self._complete(found)
        warn_of_gaps(plan, origin.name, resumption.unclaimed if self.only is None else [])
        with interrupts.deferred():  # A live target changes wholly or not at all.
            hosts.main.each(resumption.apply)
            state = self.target.finish(found)
        self.inventory, self.applied = origin.manifest.inventory, (*applied, *map(repr, edits))
        holds_frozen = any(x.wanted.role is Role.FROZEN for x in plan.loads) and self.base is None
        self.holder = path.name if path and holds_frozen else holder
        if step is None:
            step = (path and step_number(path.name)) or 0
        log(event, step, origin.name, sum(load.wanted.byte_size for load in plan.loads), start)
        changes = (plan.initialized, plan.ignored, plan.migrated, plan.cast)
        return Restored(
            state,
            step,
            epath.Path(path.url) if path else None,
            resumption.values,
            Report(*(tuple(map(spell, paths)) for paths in changes)),
        )

    def initialize(self) -> Restored[Any]:
        """The state of a run that has no checkpoint yet."""
        leaves = self.wanted.persistent().leaves
        frozen = {x.path: None for x in leaves if x.role is Role.FROZEN and self.base is not None}
        self._require_values(self.wanted, frozen.keys())
        found: Values = {}
        if self.base is not None and frozen:
            found, _ = bases.load_base(self.base, self.rules.spec, self.wanted, self.target, frozen)
            bases.warn_of_unused(self.base, self.rules.spec, self.wanted)
        loaded = {self.wanted.leaves[number].path for number in found}
        report = Report(initialized=tuple(spell(x.path) for x in leaves if x.path not in loaded))
        found = self._complete(found)
        step = self._step(found) or 0
        return Restored(self.target.finish(found), step, None, dict(self.extras), report)

    def warm_start(self, start: Base) -> Restored[Any]:
        """The state of a run that has no checkpoint yet, with the weights of another."""
        other = Restore(self.rules, self.target, only=start.only, base=self.base)
        skipped = {Role.EPHEMERAL, *([Role.FROZEN] if self.base else [])}

        def read(origin: Origin) -> Restored[Any]:
            if start.only is None:  # A mapping says itself which leaves it fills.
                left = skipped | ({Role.OPT_STATE, Role.STEP} if origin.part is None else set())
                other.only = frozenset(
                    x.collection for x in other.wanted.leaves if x.role not in left
                )
            # The other run's data position, step and history of edits are not this run's.
            manifest = Manifest(
                origin.manifest.inventory, notes=Notes(holder=origin.manifest.notes.holder)
            )
            return other.run(origin._replace(manifest=manifest), "Warm start from")

        restored = bases.read_base(start, self.rules.spec, self.wanted, read)
        steps = {spell(leaf.path) for leaf in self.wanted.leaves if leaf.role is Role.STEP}
        counts = steps.difference(restored.report.initialized)
        return replace(restored, step=restored.step if counts else 0, extras=dict(self.extras))

    def _plan(self, origin: Origin, edits: tuple[Edit, ...]) -> Plan:
        stored, has_base = origin.manifest.inventory, self.base is not None
        request = Request(self.rules.spec, stored, self.wanted, origin.edits + edits, self.only)
        plan = resolve(replace(request, part=origin.part, has_base=has_base))
        if plan.problems:
            raise mismatch_error(plan, origin.name)
        filled = {x.wanted.path for x in plan.loads if not x.resized}
        filled |= set(plan.frozen if self.base else ())
        self._require_values(plan.request.wanted, filled)
        return plan

    def _require_values(self, wanted: Inventory, filled: Set[Path]) -> None:
        self.target.require_values([n for n, x in enumerate(wanted.leaves) if x.path not in filled])

    def _complete(self, found: Values) -> Values:
        """Adds the initial value of every other slot, as it follows from the loaded weights."""
        spec, leaves = self.rules.spec, self.wanted.leaves
        found |= hosts.main.each(lambda: derive(self.target, spec, leaves, found))
        missing = [number for number in range(len(self.wanted.leaves)) if number not in found]
        return found | hosts.main.each(lambda: self.target.initial(missing))

    def _step(self, found: Values) -> int | None:
        steps = (n for n in found if self.wanted.leaves[n].role is Role.STEP)
        return next((counted_steps(self.wanted.leaves[n], found[n]) for n in steps), None)


def _validate_only(only: Iterable[str] | None, rules: Rules) -> frozenset[str] | None:
    if only is None:
        return None
    names = frozenset([only] if isinstance(only, str) else only)
    known = [c.name for c in rules.spec.collections if c.role is not Role.EPHEMERAL]
    for name in sorted(map(str, names.difference(known))):
        hint = did_you_mean(name, known) or f"; choose from {', '.join(known)}"
        raise UsageError(f"`only` names {name!r}, which is no stored collection{hint}")
    if not names:
        raise UsageError("`only` is empty, so nothing would be restored.")
    return names
