"""Lint rules on the leaves that a lock lists."""

from collections.abc import Iterator

from schemagen.plan import layouts
from schemagen.plan.inventory import step_faults
from schemagen.plan.layouts.base import collisions
from schemagen.plan.moments import moment_trees
from schemagen.plan.paths import covers, spell
from schemagen.plan.spec import Role
from schemagen.plan.vartypes import BARE_ARRAY, is_a
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.subject import Subject


def lock_is_usable(subject: Subject) -> Iterator[Finding]:
    if subject.lock_error:
        yield subject.at_lock("unreadable-lock", subject.lock_error)
        return
    reason = subject.outdated_leaves() or subject.outdated_history()
    if reason:
        yield subject.at_lock("stale-lock", f"{reason}; run `schemagen lock`")


def lost_leaves(subject: Subject) -> Iterator[Finding]:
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


def dropped_leaves(subject: Subject) -> Iterator[Finding]:
    faults = []
    for leaf in subject.leaves:
        if leaf.is_dropped:
            faults.append((leaf, f"{spell(leaf.path)} {subject.router.why_dropped(leaf)}"))
    return subject.at_leaves("unsaved-leaf", faults)


def unclaimed_leaves(subject: Subject) -> Iterator[Finding]:
    """A TrainState's leaf is saved even if no collection claims it, or two do."""
    if not subject.lock or layouts.named(subject.lock.inventory.layout) is not layouts.TRAIN_STATE:
        return
    faults = []
    for leaf in subject.leaves:
        if not leaf.is_dropped and len(subject.router.claims(leaf.path, leaf.type)) != 1:
            cause = subject.router.diagnose(leaf.path, leaf.type)
            faults.append((leaf, f"{cause}, so it is saved in {leaf.collection!r}"))
    yield from subject.at_leaves("unclaimed-leaf", faults)


def unused_selectors(subject: Subject) -> Iterator[Finding]:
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
        names_static = subject.lock is not None and spell(selector.prefix) in subject.lock.statics
        if not is_used and not names_static:
            message = f"{selector} matches no leaf"
            yield subject.at(selector.collection.name, "unused-selector", message)


def state_that_resets(subject: Subject) -> Iterator[Finding]:
    # Frozen is fine: a teacher may hold both, and its checksums prove that they never changed.
    ephemeral = [leaf for leaf in subject.leaves if leaf.role is Role.EPHEMERAL]
    rules = {"nnx.RngState": "rng-not-saved", "nnx.BatchStat": "batch-stats-not-saved"}
    for type_name, rule in rules.items():
        faults = []
        for leaf in ephemeral:
            if leaf.collection and is_a(subject.router.lineage, leaf.type, type_name):
                message = (
                    f"{spell(leaf.path)} is in {leaf.collection!r}, so a resume would reset it"
                )
                faults.append((leaf, message))
        yield from subject.at_leaves(rule, faults)


def trained_but_not_saved(subject: Subject) -> Iterator[Finding]:
    unsaved = {}
    for leaf in subject.leaves:
        if leaf.role and leaf.collection and not leaf.role.saved:
            unsaved[leaf.path] = leaf
    # Finding moments is slow. It is needless unless one has the name of an unsaved leaf.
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
                    f"{spell(leaf.path)} has the moment {spell(moment.path)}, but is in "
                    f"{leaf.collection!r}; save it, or train with `wrt=filters.params`"
                )
    yield from subject.at_leaves("trained-but-not-saved", faults.items())


def bare_arrays(subject: Subject) -> Iterator[Finding]:
    mend = "is a bare array, which `nnx.eval_shape` loses; wrap it in nnx.Variable or nnx.data"
    faults = []
    for leaf in subject.leaves:
        if leaf.type == BARE_ARRAY:
            faults.append((leaf, f"{spell(leaf.path)} {mend}"))
    return subject.at_leaves("bare-array", faults)


def unstorable_leaves(subject: Subject) -> Iterator[Finding]:
    yield from subject.at_leaves("colliding-disk-paths", collisions(subject.leaves))
    yield from subject.at_leaves("step-not-integer-scalar", step_faults(subject.leaves))


CHECKS = (
    lock_is_usable,
    lost_leaves,
    dropped_leaves,
    unclaimed_leaves,
    unused_selectors,
    state_that_resets,
    trained_but_not_saved,
    bare_arrays,
    unstorable_leaves,
)
