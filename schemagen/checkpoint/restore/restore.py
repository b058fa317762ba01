"""Restores from one origin: plan, read, check, and only then touch the target."""

import copy
import time
from collections.abc import Set
from dataclasses import replace
from typing import Any, NamedTuple

from etils import epath

from schemagen import hosts
from schemagen.arrays import gc_pause
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore import base as bases
from schemagen.checkpoint.restore.base import Base
from schemagen.checkpoint.restore.frozen import FrozenLoader, FrozenValues
from schemagen.checkpoint.restore.loading import load
from schemagen.checkpoint.restore.options import RestoreOptions
from schemagen.checkpoint.restore.origins import Origin
from schemagen.checkpoint.restore.overrides import warn_of_overrides
from schemagen.checkpoint.restore.results import Report, Restored, warn_of_gaps
from schemagen.errors import MismatchError, UsageError, listing, log
from schemagen.history import changes as history
from schemagen.history.changes import History
from schemagen.hosts import interrupts
from schemagen.plan.edits import Edit, not_yet_applied
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, any_covers, parse, parse_patterns, spell
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role, Spec
from schemagen.state.counts import counted_steps
from schemagen.state.deriving import derive
from schemagen.state.extras import Resumption
from schemagen.state.flat import Values
from schemagen.state.survey import Rules
from schemagen.state.target import Target
from schemagen.storage.names import ASIDE, step_number


class Outcome(NamedTuple):
    restored: Restored[Any]
    history: History  # Of the run, if it goes on from this state.


class _Planned(NamedTuple):
    plan: Plan
    edits: tuple[Edit, ...]  # Those of the caller that it applies.


class Restore:
    """One target and one set of options, which may be tried on several origins."""

    def __init__(self, rules: Rules, target: Target, options: RestoreOptions) -> None:
        self.rules = rules
        self.target = target
        self.options = options
        self.wanted = target.survey(rules).inventory
        self._frozen = FrozenLoader(rules.spec, self.wanted, target)

    def run(self, origin: Origin, event: str = "Restored") -> Outcome:
        with gc_pause.paused():
            return self._run(origin, event)

    def initialize(self) -> Outcome:
        """The state of a run that has no checkpoint yet."""
        spec, base = self.rules.spec, self.options.base
        if not spec.with_role(Role.FROZEN):
            self._refuse_base()
        frozen: dict[Path, None] = {}
        if base is not None:
            frozen = {leaf.path: None for leaf in self.wanted.with_role(Role.FROZEN)}
        self._require_values(self.wanted, frozen.keys())
        found: Values = {}
        record = None
        if base is not None and frozen:
            found, _, record = self._frozen.from_base(frozen, base)
            bases.warn_of_unused(base, spec, self.wanted)
            warn_of_overrides(self.target, self.wanted, found, "The base")

        loaded = {self.wanted.leaves[number].path for number in found}
        rest = [leaf.path for leaf in self.wanted.persistent().leaves if leaf.path not in loaded]
        found = self._complete(found)
        restored = Restored(
            state=self.target.finish(found),
            step=self._step(found) or 0,
            path=None,
            extras=dict(self.options.extras),
            report=Report(initialized=tuple(map(spell, rest))),
            number=0,
        )
        return Outcome(restored, history.after_start(self.options.edits, record))

    def warm_start(self, start: Base) -> Outcome:
        """The state of a run that has no checkpoint yet, with the weights of another."""
        options = RestoreOptions.parse(self.rules.spec, only=start.only, base=self.options.base)

        def read(origin: Origin) -> Outcome:
            only = options.only or self._warm_collections(is_mapped=origin.part is not None)
            other = Restore(self.rules, self.target, replace(options, only=only))
            # The other run's data position, step and edits are not this run's.
            theirs = origin.manifest.history
            whereabouts = History(holders=theirs.holders, base=theirs.base)
            manifest = Manifest(origin.manifest.inventory, history=whereabouts)
            outcome = other.run(origin._replace(manifest=manifest), "Warm start from")
            record = outcome.history.base
            if outcome.history.holders:  # Frozen values came from the other run itself.
                record = bases.record_of(origin)
            return Outcome(outcome.restored, history.after_start(self.options.edits, record))

        outcome = bases.read_base(start, self.rules.spec, self.wanted, read)
        restored = outcome.restored.updated(extras=dict(self.options.extras), number=0)
        counters = {spell(leaf.path) for leaf in self.wanted.with_role(Role.STEP)}
        if counters.issubset(restored.report.initialized):
            restored = restored.updated(step=0)
        return outcome._replace(restored=restored)

    def _run(self, origin: Origin, event: str) -> Outcome:
        start, manifest, options = time.perf_counter(), origin.manifest, self.options
        place = origin.copy.place if origin.copy else None
        masked = history.with_secrets_masked(manifest.history, self.rules.spec.secret_rule)
        manifest = replace(manifest, history=masked)
        if options.guard is not None:
            _require_no_drift(manifest, self.rules.spec, origin.name)
            options.guard.require_unchanged(manifest.history.config, origin.name)
        plan, edits = hosts.main.each(lambda: self._plan(origin))
        resumption = hosts.main.each(lambda: Resumption(manifest.extras, options.extras, place))

        found, _ = load(origin, plan, self.target)
        frozen = self._frozen_values(plan, origin)
        step = self._step(found)
        found = found | frozen.values
        warn_of_overrides(self.target, self.wanted, found, origin.name)
        found = self._complete(found)
        warn_of_gaps(plan, origin.name, resumption.unclaimed if options.only is None else [])
        if options.guard is not None:
            options.guard.warn_of_unmatched(manifest.history.config, origin.name)
        state = self._hand_over(found, resumption)

        name = place.name if place else ""
        number = _saved_under(name, step)
        log(event, number, origin.name, sum(each.wanted.byte_size for each in plan.loads), start)
        restored = Restored(
            state=state,
            step=number if step is None else step,
            path=epath.Path(place.url) if place else None,
            extras=resumption.values,
            report=Report.of(plan),
            number=number,
            config=copy.deepcopy(manifest.history.config),
        )
        stored = manifest.history_after(name, number)
        resumed = history.after_resume(
            stored, plan, edits=edits, holders=frozen.holders, base=frozen.base
        )
        return Outcome(restored, resumed)

    def _plan(self, origin: Origin) -> _Planned:
        edits = self.options.edits
        if self.options.edits_apply_once:
            edits = not_yet_applied(edits, origin.manifest.history.applied)
        plan = self._resolve(origin, edits)
        if plan.problems and edits != self.options.edits:
            # The same edit is due again if a later one has undone it, as in freezing twice.
            again = self._resolve(origin, self.options.edits)
            if not again.problems:
                plan, edits = again, self.options.edits
        # A script that has unfrozen its base goes on passing it at each restart.
        had_base = bool(plan.frozen) or origin.manifest.history.base is not None
        if not (had_base or self.rules.spec.with_role(Role.FROZEN)):
            self._refuse_base()
        if plan.problems:
            raise mismatch_error(plan, origin.name)
        if self.options.is_resume:
            _require_holdable(plan, origin.name, has_edits=bool(edits))
        filled = {each.wanted.path for each in plan.loads if not each.resized}
        if origin.copy is not None:
            filled |= plan.frozen.keys()
        self._require_values(plan.request.wanted, filled)
        return _Planned(plan, edits)

    def _resolve(self, origin: Origin, edits: tuple[Edit, ...]) -> Plan:
        request = Request(
            self.rules.spec,
            origin.manifest.inventory,
            self.wanted,
            origin.edits + edits,
            only=self.options.only,
            part=origin.part,
            has_base=self.options.base is not None,
        )
        return resolve(request)

    def _frozen_values(self, plan: Plan, origin: Origin) -> FrozenValues:
        frozen, options = FrozenValues(), self.options
        if origin.copy is None:  # A tree in memory has no checksums to hold them against.
            return frozen
        run = options.run or origin.copy.place.parent
        if plan.frozen:
            frozen = self._frozen.load(plan.frozen, origin, run, options.base, options.init_from)
        self._frozen.add_unrequested(plan, origin, run, frozen)
        return frozen

    def _hand_over(self, found: Values, resumption: Resumption) -> Any:
        """A live target and the iterators change wholly or not at all."""
        with interrupts.deferred():
            try:
                hosts.main.each(resumption.apply)
            except MismatchError:
                resumption.undo()  # The one that failed may be another host's.
                raise
            return self.target.finish(found)

    def _warm_collections(self, *, is_mapped: bool) -> frozenset[str]:
        skipped = {Role.EPHEMERAL}
        if self.options.base is not None:
            skipped.add(Role.FROZEN)
        if not is_mapped:  # A mapping says itself which leaves it fills.
            skipped |= {Role.OPT_STATE, Role.STEP}
        return frozenset(leaf.collection for leaf in self.wanted.leaves if leaf.role not in skipped)

    def _refuse_base(self) -> None:
        if self.options.base is not None:
            name = self.rules.spec.name
            raise UsageError(f"`base=` fills Frozen leaves, and schema {name!r} has none.")

    def _require_values(self, wanted: Inventory, filled: Set[Path]) -> None:
        unfilled = [number for number, leaf in enumerate(wanted.leaves) if leaf.path not in filled]
        self.target.require_values(unfilled)

    def _complete(self, found: Values) -> Values:
        """Adds the initial value of every other slot, as it follows from the loaded weights."""
        spec, leaves = self.rules.spec, self.wanted.leaves
        found |= hosts.main.each(lambda: derive(self.target, spec, leaves, found))
        missing = [number for number in range(len(leaves)) if number not in found]
        return found | hosts.main.each(lambda: self.target.initial(missing))

    def _step(self, found: Values) -> int | None:
        for number, value in found.items():
            leaf = self.wanted.leaves[number]
            if leaf.role is Role.STEP:
                return counted_steps(leaf, value)
        return None


def _require_no_drift(manifest: Manifest, spec: Spec, where: str) -> None:
    allowed = parse_patterns(spec.may_drift)
    drifted = [path for path in manifest.notes.drifted if not any_covers(allowed, parse(path))]
    if drifted:
        raise MismatchError(
            f"The copies of these leaves differed between devices, and {where} has only the first. "
            "If that will do, list them in the schema's `Options(may_drift=[...])`. Otherwise mend "
            f"the cause, and roll back to an earlier step:{listing(drifted)}",
            drifted,
        )


def _saved_under(name: str, counted: int | None) -> int:
    """A checkpoint whose name has no number has only its Step to tell."""
    aside = ASIDE.fullmatch(name)
    number = step_number(aside[1] if aside else name)
    if number is not None:
        return number
    return counted or 0


def _require_holdable(plan: Plan, where: str, *, has_edits: bool) -> None:
    """Later steps will read a newly Frozen leaf from this one, with the migrations alone."""
    unholdable = []
    for each in plan.loads:
        is_remade = each.resized or (has_edits and bool(each.source.parts))
        if is_remade and each.wanted.role is Role.FROZEN:
            unholdable.append(spell(each.wanted.path))
    if unholdable:
        raise MismatchError(
            f"These leaves of {where} would be reshaped and Frozen at once, so no step would hold "
            "their values. Save one step with the edits, and freeze them then:"
            + listing(unholdable),
            unholdable,
        )
