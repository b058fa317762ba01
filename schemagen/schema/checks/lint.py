"""The lint rules on a schema's declaration, its lock and its mappings.

Each check takes a `Subject`, which is one variant of a schema with its lock, and yields findings.
`lint` runs every check, and also looks for stale generated modules.
"""

import itertools
from collections.abc import Iterator

from schemagen.errors import did_you_mean
from schemagen.plan import layouts
from schemagen.plan.inventory import step_faults
from schemagen.plan.layouts import collisions
from schemagen.plan.mappings import Convert
from schemagen.plan.moments import moment_trees
from schemagen.plan.paths import any_covers, covers, format_path, overlap, parse_patterns
from schemagen.plan.routing import Router, Selector
from schemagen.plan.spec import BARE_ARRAY, MODEL, Role, describe_selector, is_a
from schemagen.schema.checks.findings import RULES, Finding
from schemagen.schema.checks.subject import Subject, load_all, merge_findings
from schemagen.schema.compiler.emit import pending_changes
from schemagen.schema.compiler.load import why_no_function, why_unknown
from schemagen.schema.compiler.project import Project
from schemagen.weights.mapping.resolution import describe_unmapped, resolve_mapping

_OPTIMIZER_ROLES = (Role.OPT_STATE, Role.STEP)


def unknown_types(subject: Subject) -> Iterator[Finding]:
    """Yields a finding for each Variable type that a selector names and that cannot be found."""
    for collection in subject.spec.collections:
        for name in collection.types:
            # A type that the lock knows passes even if its package is not installed, as in CI.
            reason = why_unknown(name, vouched=name not in subject.new_types)
            if reason:
                yield subject.at(collection.name, "unknown-type", reason)


def unknown_config(subject: Subject) -> Iterator[Finding]:
    """Yields a finding if `Options(config=...)` names nothing, or no lock could hold it."""
    options = subject.schema.options
    if options.config is None:
        return
    reason = why_no_function(options.config)
    # As with types, one that the lock knows passes even if its package is not installed.
    is_locked = subject.lock is not None and subject.lock.config_from == options.config
    if reason and not (is_locked and reason.startswith("there is no module")):
        yield subject.at("options", "invalid-config", f"config={options.config!r}: {reason}")
    if not options.factory:
        message = 'only a lock can hold the config; also set `factory="module:function"`'
        yield subject.at("options", "invalid-config", message)


def _unknown_rules(subject: Subject) -> Iterator[Finding]:
    for name in subject.schema.options.ignore:
        if name not in RULES:
            hint = did_you_mean(name, RULES) or "; see `schemagen lint --list-rules`"
            yield subject.at("options", "unknown-rule", f"there is no rule {name!r}{hint}")


def _clashing_selectors(subject: Subject) -> Iterator[Finding]:
    for first, second in itertools.combinations(subject.router.selectors, 2):
        later = max(first.collection.name, second.collection.name, key=subject.schema.line_of)
        if first.type == second.type and first.prefix == second.prefix:
            yield subject.at(later, "duplicate-selector", f"{first} and {second} are the same")
            continue
        both = _crossing(subject, first, second)
        if both:
            shared = describe_selector(both.type, both.prefix)
            message = f"neither {first} nor {second} wins for {shared}; make one that narrow"
            yield subject.at(later, "crossing-selectors", message)


def _crossing(subject: Subject, first: Selector, second: Selector) -> Selector | None:
    """Returns a selector for the leaves on which two selectors tie, or None if there is no tie.

    They tie where both match, unless one of them or a third selector is narrow enough to win.
    `Params("nnx.Param")` and `Aux(under="model")` tie on the `nnx.Param`s under `model`.
    """
    router = subject.router
    if first.collection == second.collection:
        return None
    both = _intersection(router, first, second)
    if both is None:
        return None
    # An optimizer holds only its own types, so `Params("nnx.Param")` cannot tie with it.
    in_optimizer = _selects_an_optimizer(first) or _selects_an_optimizer(second)
    if in_optimizer and both.type and "nnx.OptState" not in router.ancestry.get(both.type, ()):
        return None
    for winner in router.selectors:
        is_narrowest = router.within(winner, first) and router.within(winner, second)
        if is_narrowest and router.within(both, winner):
            return None
    # Allow a tie that no leaf of the lock falls into. `schemagen lock` refuses it once one does.
    if subject.is_routed and not _has_tied_leaf(subject, both):
        return None
    return both


def _intersection(router: Router, first: Selector, second: Selector) -> Selector | None:
    """Returns a selector for what both selectors match, or None if they cannot overlap."""
    if not overlap(first.prefix, second.prefix):
        return None
    if router.has_type(first.type, second):
        type_name = first.type
    elif router.has_type(second.type, first):
        type_name = second.type
    else:
        return None
    prefix = []
    for segment, other in itertools.zip_longest(first.prefix, second.prefix, fillvalue="*"):
        if "*" in segment and other != "*":
            segment = other
        prefix.append(segment)
    return Selector(first.collection, type_name, tuple(prefix))


def _selects_an_optimizer(selector: Selector) -> bool:
    return selector.collection.role in _OPTIMIZER_ROLES and not selector.type


def _has_tied_leaf(subject: Subject, selector: Selector) -> bool:
    for leaf in subject.leaves:
        if leaf.role is not None:
            continue
        if covers(selector.prefix, leaf.path) and subject.router.has_type(leaf.type, selector):
            return True
    return False


def _ephemeral_catch_all(subject: Subject) -> Iterator[Finding]:
    for selector in subject.router.selectors:
        if selector.collection.role is Role.EPHEMERAL and _catches_all(subject.router, selector):
            message = (
                f"{selector} would lose any new Variable in silence; name the types, as in "
                'Ephemeral("nnx.Cache"), and let Aux catch the rest'
            )
            yield subject.at(selector.collection.name, "ephemeral-catch-all", message)


def _catches_all(router: Router, selector: Selector) -> bool:
    """Returns whether `selector` takes every type in a place where state to save may be added."""
    if selector.type not in (None, "nnx.Variable"):  # None selects any type.
        return False
    if selector.prefix in ((), ("*",), MODEL):
        return True
    saved = [other for other in router.selectors if other.collection.role.saved]
    return any(covers(selector.prefix, other.prefix) for other in saved)


def _optimizer_without_step(subject: Subject) -> Iterator[Finding]:
    optimizers = subject.spec.with_role(Role.OPT_STATE)
    if optimizers and not subject.spec.with_role(Role.STEP):
        message = 'nothing says which step a resume is at; add `step: Step = Step(under="...")`'
        yield subject.at(optimizers[0].name, "optimizer-without-step", message)


def _layout_cannot_hold(subject: Subject) -> Iterator[Finding]:
    obstacle = layouts.named(subject.spec.layout).obstacle(subject.spec)
    if obstacle:
        yield subject.at("options", "layout-cannot-hold", obstacle)


def migration_gaps(subject: Subject) -> Iterator[Finding]:
    """Yields a finding for each version without a migration, and each migration that never runs."""
    spec = subject.spec
    for version in spec.migration_gaps():
        message = f"no migration leads to version {version}; add `{version}: [...]`, even if empty"
        yield subject.at("options", "migration-gap", message)
    for version in spec.migrations:
        if not 2 <= version <= spec.version:
            message = f"migration {version} would never run, as the version is {spec.version}"
            yield subject.at("options", "migration-gap", message)


_SCHEMA_CHECKS = (
    unknown_types,
    unknown_config,
    _unknown_rules,
    _clashing_selectors,
    _ephemeral_catch_all,
    _optimizer_without_step,
    _layout_cannot_hold,
    migration_gaps,
)


def lock_is_usable(subject: Subject) -> Iterator[Finding]:
    """Yields a finding if the lock is unreadable, missing or out of date."""
    if subject.lock_error:
        yield subject.at_lock("unreadable-lock", subject.lock_error)
        return
    reason = subject.outdated_leaves() or subject.outdated_history()
    if reason:
        yield subject.at_lock("stale-lock", f"{reason}; run `schemagen lock`")


def lost_leaves(subject: Subject) -> Iterator[Finding]:
    """Yields a finding for each leaf of the lock that no collection claims, or that several do."""
    router = subject.router
    unrouted = []
    ambiguous = []
    for leaf in subject.leaves:
        if leaf.role is not None:
            continue
        mend = router.mend(leaf.path, leaf.type)
        message = f"{router.diagnose(leaf.path, leaf.type)}; add `{mend}`"
        if router.claims(leaf.path, leaf.type):
            ambiguous.append((leaf, message))
        else:
            unrouted.append((leaf, message))
    yield from subject.at_leaves("unrouted-leaf", unrouted)
    yield from subject.at_leaves("ambiguous-leaf", ambiguous)


def _dropped_leaves(subject: Subject) -> Iterator[Finding]:
    """Reports the leaves that go unsaved although the schema does not declare them Ephemeral."""
    faults = []
    for leaf in subject.leaves:
        if leaf.is_dropped:
            faults.append((leaf, f"{format_path(leaf.path)} {subject.router.why_dropped(leaf)}"))
    return subject.at_leaves("unsaved-leaf", faults)


def _unclaimed_leaves(subject: Subject) -> Iterator[Finding]:
    """Warns of a TrainState's leaves that no collection claims, or that several do.

    Such a leaf is saved anyway, so this is not an error.
    """
    if not subject.lock or layouts.named(subject.lock.inventory.layout) is not layouts.TRAIN_STATE:
        return
    faults = []
    for leaf in subject.leaves:
        if not leaf.is_dropped and len(subject.router.claims(leaf.path, leaf.type)) != 1:
            cause = subject.router.diagnose(leaf.path, leaf.type)
            faults.append((leaf, f"{cause}, so it is saved in {leaf.collection!r}"))
    yield from subject.at_leaves("unclaimed-leaf", faults)


def _unused_selectors(subject: Subject) -> Iterator[Finding]:
    if not subject.is_routed:
        return
    router = subject.router
    depth = max(len(selector.prefix) for selector in router.selectors)
    kinds = {(leaf.path[:depth], leaf.type) for leaf in subject.leaves}
    for selector in router.selectors:
        types = {type_name for path, type_name in kinds if covers(selector.prefix, path)}
        if selector.collection.role is Role.EPHEMERAL:
            # Any type will do, as caches and sown values may appear only once the model has run.
            is_used = bool(types)
        else:
            is_used = any(router.has_type(type_name, selector) for type_name in types)
        # A selector may name a static value, which the lock lists apart from the leaves.
        names_static = (
            subject.lock is not None and format_path(selector.prefix) in subject.lock.statics
        )
        if not is_used and not names_static:
            message = f"{selector} matches no leaf"
            yield subject.at(selector.collection.name, "unused-selector", message)


def _state_that_resets(subject: Subject) -> Iterator[Finding]:
    """Reports RNG streams and batch statistics that are Ephemeral, which a resume would reset."""
    # Frozen ones pass: a teacher model may hold them, and checksums prove that they never changed.
    ephemeral = [leaf for leaf in subject.leaves if leaf.role is Role.EPHEMERAL]
    rules = {"nnx.RngState": "rng-not-saved", "nnx.BatchStat": "batch-stats-not-saved"}
    for type_name, rule in rules.items():
        faults = []
        for leaf in ephemeral:
            if leaf.collection and is_a(subject.router.ancestry, leaf.type, type_name):
                message = (
                    f"{format_path(leaf.path)} is in {leaf.collection!r}, "
                    "so a resume would reset it"
                )
                faults.append((leaf, message))
        yield from subject.at_leaves(rule, faults)


def _trained_but_not_saved(subject: Subject) -> Iterator[Finding]:
    """Reports the leaves that have optimizer moments, and so are trained, but are not saved."""
    unsaved = {}
    for leaf in subject.leaves:
        # A leaf with the collection "" is dropped, which `_dropped_leaves` reports.
        if leaf.role and leaf.collection and not leaf.role.saved:
            unsaved[leaf.path] = leaf
    # Matching moments to leaves is slow, so skip it unless a moment is named like an unsaved leaf.
    names = {path[-1:] for path in unsaved}
    if not any(leaf.role is Role.OPT_STATE and leaf.path[-1:] in names for leaf in subject.leaves):
        return

    faults = {}
    for tree in moment_trees(subject.leaves, subject.spec):
        for moment in tree.moments:
            owners = tree.owners(moment)
            if all(owner in unsaved for owner in owners):
                leaf = unsaved[owners[0]]
                faults[leaf] = (
                    f"{format_path(leaf.path)} has the moment {format_path(moment.path)}, "
                    "but is in "
                    f"{leaf.collection!r}; save it, or train with `wrt=filters.params`"
                )
    yield from subject.at_leaves("trained-but-not-saved", faults.items())


def _frozen_in_items(subject: Subject) -> Iterator[Finding]:
    """Reports Frozen leaves under a declared item, in which new checkpoints do not store them."""
    roots = list(subject.spec.item_roots.values())
    beside = parse_patterns(subject.spec.beside)
    reported = set()
    if not roots:
        return
    for leaf in subject.leaves:
        is_in_item = any_covers(roots, leaf.path) and not any_covers(beside, leaf.path)
        if is_in_item and leaf.role is Role.FROZEN and leaf.collection not in reported:
            reported.add(leaf.collection)
            message = (
                f"{format_path(leaf.path)} is Frozen, so its item lacks it, and old code that "
                f"saves it could not restore. Make {leaf.collection!r} Params. If the old code "
                'never saves it, list it in `beside`, or add `ignore=["frozen-in-item"]`'
            )
            yield subject.at(leaf.collection, "frozen-in-item", message)


def _bare_arrays(subject: Subject) -> Iterator[Finding]:
    mend = "is a bare array, which `nnx.eval_shape` loses; wrap it in nnx.Variable or nnx.data"
    faults = []
    for leaf in subject.leaves:
        if leaf.type == BARE_ARRAY:
            faults.append((leaf, f"{format_path(leaf.path)} {mend}"))
    return subject.at_leaves("bare-array", faults)


def _unstorable_leaves(subject: Subject) -> Iterator[Finding]:
    yield from subject.at_leaves("colliding-disk-paths", collisions(subject.leaves))
    yield from subject.at_leaves("step-not-integer-scalar", step_faults(subject.leaves))


_LOCK_CHECKS = (
    lock_is_usable,
    lost_leaves,
    _dropped_leaves,
    _unclaimed_leaves,
    _unused_selectors,
    _state_that_resets,
    _trained_but_not_saved,
    _frozen_in_items,
    _bare_arrays,
    _unstorable_leaves,
)


def _mappings_fit(subject: Subject) -> Iterator[Finding]:
    for name, entries in subject.spec.mappings.items():
        label = f"mapping {name!r}"
        if subject.lock is None:
            if not subject.schema.options.factory:
                advice = "without a lock; set `factory` and run `schemagen lock`"
                yield subject.at("options", "unchecked-mapping", f"{label} is not checked {advice}")
            continue
        found = resolve_mapping(entries, subject.leaves)
        unmapped = ((leaf, f"{label}: {describe_unmapped(leaf)}") for leaf in found.unmapped)
        yield from subject.at_leaves("unmapped-leaf", unmapped)
        for misfit in found.misfits:
            yield subject.at("options", "mapping-does-not-fit", f"{label}: {misfit}")
        for entry in found.unused:
            yield subject.at("options", "unused-entry", f"{label}: {entry} matches no leaf")


def _functions_exist(subject: Subject) -> Iterator[Finding]:
    for name, entries in subject.spec.mappings.items():
        converts = [entry for entry in entries if isinstance(entry, Convert)]
        for entry in converts:
            for function in (entry.to_leaf, entry.to_tensor):
                reason = why_no_function(function)
                if reason:
                    message = f"mapping {name!r}: {entry}: {reason}"
                    yield subject.at("options", "unknown-function", message)


_MAPPING_CHECKS = (_mappings_fit, _functions_exist)


_CHECKS = (*_SCHEMA_CHECKS, *_LOCK_CHECKS, *_MAPPING_CHECKS)


def lint(project: Project) -> list[Finding]:
    """Returns the findings of every lint rule on the project's schemas and generated modules."""
    with project.importable():
        schemas, findings = load_all(project)
        subjects = {schema.file.name: Subject(schema) for schema in schemas}
        for subject in subjects.values():
            findings += _lint_variants(subject.variants())
        for change in pending_changes(project, schemas):
            stale = [Finding(change.file, 1, "stale-generated", change.cause)]
            if change.file.name in subjects:
                stale = subjects[change.file.name].without_ignored(stale)
            findings += stale
    return findings


def _lint_variants(variants: list[Subject]) -> list[Finding]:
    # Skip variants that the lock lacks: they have no leaves, and the rest report the stale lock.
    locked = [subject for subject in variants if subject.lock is not None]
    by_variant = {}
    for subject in locked or variants:
        findings = []
        for check in _CHECKS:
            findings += subject.without_ignored(check(subject))
        by_variant[subject.variant] = findings
    return merge_findings(by_variant)
