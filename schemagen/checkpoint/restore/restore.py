"""Restores a state: it plans, reads and checks, and only then changes the target."""

import copy
import functools
import time
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

from etils import epath

from schemagen import hosts
from schemagen.arrays import placement
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.base import read_whole
from schemagen.checkpoint.readers.trees import TreeReader
from schemagen.checkpoint.restore.frozen_loader import FrozenLoader
from schemagen.checkpoint.restore.loading import load
from schemagen.checkpoint.restore.options import (
    Base,
    RestoreOptions,
    WeightsReader,
    read_base,
    record_of,
    will_last,
)
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.restore.results import Report, Restored, warn_of_gaps
from schemagen.checkpoint.restore.settings import (
    ResumeTerms,
    SettingsResolver,
)
from schemagen.errors import MismatchError, StateError, UsageError, log
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.history.frozen import FrozenLocations, after_restore
from schemagen.history.retention import Best, as_choice
from schemagen.interpreter import gc_paused, interrupts_deferred
from schemagen.plan.comparison import are_equal
from schemagen.plan.explain import refusal_of
from schemagen.plan.inventory import Inventory, Metadata
from schemagen.plan.masking import Secrets
from schemagen.plan.metadata import extra_leaf
from schemagen.plan.paths import EXTRAS, Path, format_path
from schemagen.plan.planner import Plan, Request
from schemagen.plan.recount import find_recount
from schemagen.plan.resolve import resolve_skipping
from schemagen.plan.spec import Role
from schemagen.state import generators, settings, statics
from schemagen.state.deriving import derive
from schemagen.state.extras import ExtrasRestore, has_state
from schemagen.state.flat import Values
from schemagen.state.metrics import counted_steps
from schemagen.state.settings import InitialValues
from schemagen.state.survey import Rules
from schemagen.state.tagged import carried
from schemagen.state.target import Target
from schemagen.storage.files import Directory
from schemagen.storage.names import saved_under
from schemagen.storage.run import Run


class Outcome(NamedTuple):
    """A restored state, with what the manager needs to continue a run from it."""

    restored: Restored[Any]
    history: History  # The run's history, if it goes on from this state.
    stored: History  # The history as the checkpoint stores it.
    metrics: frozenset[str] = frozenset()  # The names of the checkpoint's metrics.
    # The state's Step, if it shows that the number of another writer's checkpoint is not its step.
    conflicting_count: int | None = None
    initial: InitialValues | None = None  # The settings' initial values, after a resume.


class Restore:
    """A restore into one target with one set of options, which may be tried on several origins."""

    def __init__(
        self, rules: Rules, target: Target, options: RestoreOptions, weights: WeightsReader
    ) -> None:
        self.rules = rules
        self.target = target
        self.options = options
        self.weights = weights
        self.wanted = target.survey(rules).inventory
        self._frozen = FrozenLoader(rules.spec, self.wanted, target, weights)

    def run(
        self, origin: Origin, event: str = "Restored", terms: ResumeTerms | None = None
    ) -> Outcome:
        """Restores `origin` into the target, and logs that as `event`.

        A resume passes `terms`. The settings and the extras are then checked too.
        """
        with gc_paused(), placement.transfers_allowed():
            return self._run(origin, event, terms)

    def initialize(self) -> Outcome:
        """Returns the initial state of a new run, with the leaves that its base provides."""
        spec, base = self.rules.spec, self.options.base
        if not spec.with_role(Role.FROZEN):
            self._refuse_base()
        frozen: dict[Path, None] = {}
        if base is not None and hosts.main.each(lambda: self._gives_trained_leaves(base)):
            without_base = replace(self.options, base=None)
            return self._with_options(without_base).warm_start(base)
        if base is not None:
            frozen = {leaf.path: None for leaf in self.wanted.with_role(Role.FROZEN)}
        self._require_values(self.wanted, frozen.keys())
        found: Values = {}
        locations = FrozenLocations()
        if base is not None and frozen:
            found, _, record, borrowed = self._frozen.from_base(frozen, base)
            locations = FrozenLocations({}, record, frozenset(frozen.keys() - borrowed))

        loaded = {self.wanted.leaves[number].path for number in found}
        rest = [leaf.path for leaf in self.wanted.persistent().leaves if leaf.path not in loaded]
        found = self._complete(found)
        restored = Restored(
            state=self.target.finish(found),
            path=None,
            extras=dict(self.options.extras),
            report=Report(initialized=tuple(map(format_path, rest))),
            number=0,
            _counted=self._step(found),
        )
        return Outcome(restored, changes.after_start(self.options.edits, locations), History())

    def warm_start(self, start: Base) -> Outcome:
        """Returns the initial state of a new run, with the weights of `start`."""
        options = RestoreOptions.parse(self.rules.spec, only=start.only, base=self.options.base)

        def read(origin: Origin) -> Outcome:
            only = options.only or self._warm_collections(is_mapped=origin.only_leaves is not None)
            own = frozenset() if origin.only_leaves is not None else self._of_this_run()
            other = self._with_options(replace(options, only=only, unread=own))
            # The other run's data position, step and edits are not this run's.
            theirs = History(
                frozen=origin.manifest.history.frozen,
                item_handlers=origin.manifest.history.item_handlers,
            )
            manifest = Manifest(
                origin.manifest.inventory, history=theirs, thinned=origin.manifest.thinned
            )
            outcome = other.run(origin._replace(manifest=manifest), "Warm start from")
            found = outcome.history.frozen
            if found.holders:  # Those values came from the other run itself.
                is_lasting = hosts.main.on_host_0(lambda: will_last(start, origin))
                unstored = found.unstored.union(() if is_lasting else found.holders)
                found = FrozenLocations({}, record_of(origin), unstored)
            history = changes.after_start(self.options.edits, found)
            history = replace(history, origin=record_of(origin))
            return Outcome(outcome.restored, history, History())

        outcome = read_base(start, self.rules.spec, self.wanted, read, self.weights)
        restored = replace(outcome.restored, extras=dict(self.options.extras), number=0)
        counters = {format_path(leaf.path) for leaf in self.wanted.with_role(Role.STEP)}
        if counters.issubset(restored.report.initialized):
            restored = replace(restored, _counted=None)
        return outcome._replace(restored=restored)

    def fork(self, start: Base, read: Callable[[Origin], Outcome]) -> Outcome:
        """Returns the state of a new run that continues from another run's checkpoint."""
        if start.only is not None or hosts.main.on_host_0(
            lambda: self.weights.needs_mapping(start)
        ):
            raise UsageError(
                "A fork takes a whole checkpoint of a run. For weights, use `init_from=`."
            )

        def go_on(origin: Origin) -> Outcome:
            outcome = read(origin)
            history = changes.after_fork(outcome.history, record_of(origin))
            return outcome._replace(history=history, stored=History())

        return read_base(start, self.rules.spec, self.wanted, go_on, self.weights)

    def _with_options(self, options: RestoreOptions) -> "Restore":
        return Restore(self.rules, self.target, options, self.weights)

    def _of_this_run(self) -> frozenset[Path]:
        """Returns the paths of the leaves that a warm start leaves at the new run's values."""
        cold = {each.name for each in self.rules.spec.collections if not each.warm_start}
        paths = set()
        for leaf in self.wanted.leaves:
            is_own = leaf.is_random or leaf.setting or leaf.collection in cold
            if is_own and leaf.role is not Role.FROZEN:
                paths.add(leaf.path)
        return frozenset(paths)

    def _run(self, origin: Origin, event: str, terms: ResumeTerms | None) -> Outcome:
        start, manifest = time.perf_counter(), origin.manifest
        spec, options = self.rules.spec, self.options
        place = origin.copy.place if origin.copy else None
        masked = changes.with_secrets_masked(manifest.history, Secrets.of(spec))
        manifest = replace(manifest, history=masked)
        plan = hosts.main.each(lambda: self._plan(origin._replace(manifest=manifest), terms))
        manifest = _without_extras_of_state(manifest, plan)

        stored_names = {path[-1]: leaf.path[-1] for path, leaf in plan.stored_in(EXTRAS).items()}
        extras = {name: manifest.extras[old] for name, old in stored_names.items()}

        def check() -> ExtrasRestore:
            resumption = ExtrasRestore(extras, options.extras, place, stored_names)
            if terms is not None:
                resumption.require_all_claimed(origin.name)
            return resumption

        resumption = hosts.main.each(check)
        found, _ = load(origin, plan, self.target)
        frozen_values, locations = self._frozen_values(plan, origin)
        step = self._step(found)
        settled = None
        if terms is not None:
            settler = SettingsResolver(self.rules, self.target, plan, terms)
            settled = hosts.main.each(lambda: settler.settle(manifest, found, origin.name))
        values = self._without_modes_and_ephemeral(found) | frozen_values
        values = self._complete(values | (settled.leaves if settled else {}))
        warn_of_gaps(plan, origin.name)
        state = self._hand_over(values, settled.statics if settled else {}, resumption)
        self._set_seeds(plan, manifest.notes.seeds)

        name = place.name if place else ""
        number = saved_under(name)
        if number is None:  # A checkpoint whose name has no number is numbered by its Step.
            number = max(spec.step_after(step or 0), 0)
        log(event, number, origin.name, sum(each.wanted.byte_size for each in plan.loads), start)
        restored = Restored(
            state=state,
            path=epath.Path(place.url) if place else None,
            extras=resumption.values,
            report=Report.of(plan),
            number=number,
            _counted=number + 1 - spec.counts_from if step is None else step,
            config=copy.deepcopy(manifest.history.config),
        )
        stored = manifest.history_after(name, number)
        locations = after_restore(locations, plan, name)
        edits = plan.request.edits[len(origin.edits) :]
        resumed = changes.after_resume(stored, plan, edits=edits, frozen=locations)
        resumed = changes.with_extras(changes.with_edited_config(resumed, plan), carried(extras))
        if settled is not None:
            resumed = replace(
                resumed, statics=settled.put_back, initial_scalars=settled.initial.saved
            )
            resumed = changes.with_changes(resumed, settled.changes, is_accepted=True)
        conflicting_count = None
        if manifest.inventory.is_foreign and step is not None and step > 0:
            # It was saved without a number, or by code that counts its steps from 0.
            is_misnumbered = number < spec.counts_from or step == number + 1
            if is_misnumbered and spec.step_after(step) != number:
                conflicting_count = step
        metrics = frozenset(manifest.notes.metrics)
        initial = settled.initial if settled else None
        return Outcome(restored, resumed, stored, metrics, conflicting_count, initial)

    def _without_modes_and_ephemeral(self, loaded: Values) -> Values:
        """Leaves out loaded train/eval modes, and Ephemeral leaves that another writer stored."""
        leaves = self.wanted.leaves
        return {
            number: value
            for number, value in loaded.items()
            if leaves[number].role is not Role.EPHEMERAL and not settings.is_mode(leaves[number])
        }

    def _set_seeds(self, plan: Plan, seeds: Mapping[Path, str]) -> None:
        """Sets the stored seeds on the target's generators, which the restored state shares."""
        if not seeds:
            return
        sources = {each.wanted.path: each.source.leaf.path for each in plan.loads}
        for slot, leaf in zip(self.target.flat.slots, plan.request.wanted.leaves, strict=True):
            if sources.get(leaf.path) in seeds:
                generators.set_seeds(slot.leaf, seeds[sources[leaf.path]])

    def _plan(self, origin: Origin, terms: ResumeTerms | None) -> Plan:
        spec = self.rules.spec
        if terms is not None:
            origin.manifest.require_unthinned(None, origin.name)
        stored = origin.manifest.for_planning(spec, self.wanted, is_resume=terms is not None)
        wanted = replace(self.wanted, metadata=self._wanted_metadata(origin, terms))
        request = Request(
            spec,
            _without_extras(stored, self.options.fresh),
            _without_extras(wanted, self.options.fresh),
            origin.edits + self.options.edits,
            only=self.options.only,
            only_leaves=origin.only_leaves,
            unread=self.options.unread,
            has_base=self.options.base is not None,
        )
        if terms is not None:
            may_change, secrets = terms.config.may_change, terms.config.secrets
            request = replace(request, accept=terms.accept, may_change=may_change, secrets=secrets)
        applied = origin.manifest.history.applied if self.options.is_resume else ()
        plan = resolve_skipping(request, applied)
        # A script that has unfrozen its weights still passes `base=`, so allow that if it had one.
        had_base = bool(plan.frozen) or origin.manifest.history.frozen.base is not None
        if not (had_base or self.rules.spec.with_role(Role.FROZEN)):
            self._refuse_base()
        if plan.problems:
            raise refusal_of(plan, origin.name, _unequal_copies(plan, origin))
        read = {leaf.path for each in plan.loads for leaf in each.source.stored()}
        origin.manifest.require_unthinned(read, origin.name)
        filled = {each.wanted.path for each in plan.loads if not each.resized}
        if origin.copy is not None:
            filled |= plan.frozen.keys()
        self._require_values(plan.request.wanted, filled)
        return plan

    def _wanted_metadata(self, origin: Origin, terms: ResumeTerms | None) -> Metadata:
        """Describes the job's config, the extras that were passed, and the target's containers."""
        metadata = terms.config.metadata if terms else Metadata()
        if origin.copy is not None:
            given = self.options.extras
            extras = [extra_leaf(name, is_iterator=has_state(given[name])) for name in given]
            metadata = metadata._replace(extras=tuple(extras))
        # The search for containers takes time, so skip it if the checkpoint has recorded none.
        notes, flat = origin.manifest.notes, self.target.flat
        if notes.classes:
            classes = statics.optimizer_classes(flat, self.wanted.leaves)
            metadata = metadata._replace(names={**metadata.names, **classes})
        if notes.orders:
            metadata = metadata._replace(orders=statics.orders(flat))
        return metadata

    def _frozen_values(self, plan: Plan, origin: Origin) -> tuple[Values, FrozenLocations]:
        if origin.copy is None or not plan.frozen:  # A tree in memory has no checksums.
            return {}, FrozenLocations(base=origin.manifest.history.frozen.base)
        is_local = origin.copy.replica is not None
        run = self.options.run if is_local and self.options.run else origin.copy.place.parent
        return self._frozen.load(
            plan.frozen, origin, run, self.options.base, self.options.init_from
        )

    def _gives_trained_leaves(self, base: Base) -> bool:
        if not self.weights.needs_mapping(base):
            return False
        return self.weights.gives_trained_leaves(base, self.rules.spec, self.wanted)

    def _hand_over(
        self, values: Values, wanted: Mapping[Path, Any], resumption: ExtrasRestore
    ) -> Any:
        """Puts the values into the target and restores the iterators, wholly or not at all."""
        with interrupts_deferred():
            try:
                hosts.main.each(resumption.apply)
            except MismatchError:
                resumption.undo()  # Another host's iterator may have failed, after ours were set.
                raise
            present = statics.find(self.target.flat) if wanted else {}
            differing = {
                path: x for path, x in wanted.items() if not are_equal(present.get(path), x)
            }
            state = self.target.finish(values)
            return statics.assign_all(state, differing)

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


def _without_extras(inventory: Inventory, names: Set[str]) -> Inventory:
    extras = inventory.metadata.extras
    if extras is None:
        return inventory
    others = tuple(leaf for leaf in extras if leaf.path[-1] not in names)
    return replace(inventory, metadata=inventory.metadata._replace(extras=others))


def _without_extras_of_state(manifest: Manifest, plan: Plan) -> Manifest:
    """Removes from the extras another writer's plain items that were loaded into the state."""
    item_handlers = dict(manifest.history.item_handlers)
    items = {leaf.disk[0] for each in plan.loads for leaf in each.source.stored() if leaf.disk}
    loaded = {name for name in items & item_handlers.keys() if item_handlers[name].kind == "plain"}
    if not loaded or manifest.inventory.has_checksums:
        return manifest
    item_handlers |= {name: item_handlers[name]._replace(kind="other") for name in loaded}
    extras = {name: extra for name, extra in manifest.extras.items() if name not in loaded}
    return replace(
        manifest, extras=extras, history=replace(manifest.history, item_handlers=item_handlers)
    )


def _unequal_copies(failed: Plan, origin: Origin) -> list[Path] | None:
    """Returns the leaves whose copies differ in a state that was saved as a stack of copies.

    It returns None if the plan failed for another reason, or the checkpoint is on local disks.
    """
    recount = find_recount(failed)
    if recount is None or (origin.copy is not None and origin.copy.replica is not None):
        return None
    stacked = [source.leaf for source in failed.sources.values() if not source.parts]
    stacked = [x for x in stacked if x.disk and x.shape[:1] == (recount.copies.stored,)]
    unequal = []
    for leaf, array in read_whole(origin.name, origin.open(), stacked):
        if len({copy.tobytes() for copy in array}) > 1:
            unequal.append(leaf.path)
    return unequal


def restore_step(
    directory: Directory, step: int | Best | None, prepare: Callable[[], Restore]
) -> Restored[Any]:
    """Finds a checkpoint in `directory`, and restores it with the `Restore` from `prepare`."""
    # Prepared only once a checkpoint is found, so that a mistyped path costs no tracing.
    restore = functools.cache(lambda: hosts.main.each(prepare))
    run, choice = hosts.main.each(lambda: (Run(directory), as_choice(step)))

    with gc_paused():
        return read_step(run, choice, lambda origin: restore().run(origin).restored)


def restore_tree(rules: Rules, tree: object, target: object, weights: WeightsReader) -> Any:
    """Returns the state that results from restoring a tree in memory into `target`."""
    reader = TreeReader(tree)
    if not reader.arrays:
        raise StateError("The tree holds no arrays. Pass what your manager restored.")
    # The tree was restored against `abstract_partition(target, mesh=...)`, so take its mesh.
    shardings = [getattr(array, "sharding", None) for array in reader.arrays.values()]
    opened = Target(target, default_mesh=placement.first_mesh(shardings))
    origin = Origin("The tree", reader.manifest, lambda: reader)
    return Restore(rules, opened, RestoreOptions(), weights).run(origin).restored.state
