"""Lint rules on the leaves that a lock lists."""

from collections.abc import Iterator

from schemagen.checks.findings import Finding
from schemagen.checks.subject import Subject
from schemagen.core import layouts
from schemagen.core.inventory import Leaf, step_faults
from schemagen.core.layouts.base import collisions
from schemagen.core.moments import moment_trees
from schemagen.core.paths import covers, spell
from schemagen.core.spec import Role
from schemagen.core.vartypes import BARE_ARRAY, is_a


def lock_is_usable(subject: Subject) -> Iterator[Finding]:
    if subject.lock_error:
        yield subject.at_lock("unreadable-lock", subject.lock_error)
    elif reason := subject.outdated_leaves() or subject.outdated_history():
        yield subject.at_lock("stale-lock", f"{reason}; run `schemagen lock`")


def lost_leaves(subject: Subject) -> Iterator[Finding]:
    router = subject.router
    lost: dict[str, list[tuple[Leaf, str]]] = {"unrouted-leaf": [], "ambiguous-leaf": []}
    for leaf in subject.leaves:
        if leaf.role is None:
            rule = "ambiguous-leaf" if router.claims(leaf.path, leaf.type) else "unrouted-leaf"
            mend = router.mend(leaf.path, leaf.type)
            lost[rule].append((leaf, f"{router.diagnose(leaf.path, leaf.type)}; add `{mend}`"))
    for rule, faults in lost.items():
        yield from subject.at_leaves(rule, faults)


def unsaved_leaves(subject: Subject) -> Iterator[Finding]:
    router, leaves = subject.router, subject.leaves
    dropped = ((x, f"{spell(x.path)} {router.why_dropped(x)}") for x in leaves if x.is_dropped)
    yield from subject.at_leaves("unsaved-leaf", dropped)
    if subject.lock and layouts.named(subject.lock.inventory.layout) is layouts.TRAIN_STATE:
        unclaimed = (
            (x, f"{router.diagnose(x.path, x.type)}, so it is saved in {x.collection!r}")
            for x in leaves
            if not x.is_dropped and len(router.claims(x.path, x.type)) != 1
        )
        yield from subject.at_leaves("unclaimed-leaf", unclaimed)


def unused_selectors(subject: Subject) -> Iterator[Finding]:
    if not subject.is_routed:
        return
    depth = max(len(selector.prefix) for selector in subject.router.selectors)
    kinds = {(leaf.path[:depth], leaf.type) for leaf in subject.leaves}
    for selector in subject.router.selectors:
        types = {type_name for path, type_name in kinds if covers(selector.prefix, path)}
        # Caches and sown values may appear only once the model has been called.
        lenient = selector.collection.role is Role.EPHEMERAL
        if not any(lenient or subject.router.has_type(name, selector) for name in types):
            yield subject.at(
                selector.collection.name, "unused-selector", f"{selector} matches no leaf"
            )


def unsaved_state(subject: Subject) -> Iterator[Finding]:
    unsaved = [
        leaf for leaf in subject.leaves if leaf.role and leaf.collection and not leaf.role.saved
    ]

    def of_type(name: str, *roles: Role) -> Iterator[tuple[Leaf, str]]:
        for leaf in unsaved:
            if leaf.role in roles and is_a(subject.router.lineage, leaf.type, name):
                yield (
                    leaf,
                    f"{spell(leaf.path)} is in {leaf.collection!r}, so a resume would reset it",
                )

    # A frozen teacher may hold both, and its checksums then prove that they never changed.
    yield from subject.at_leaves("rng-not-saved", of_type("nnx.RngState", Role.EPHEMERAL))
    yield from subject.at_leaves("batch-stats-not-saved", of_type("nnx.BatchStat", Role.EPHEMERAL))

    by_path = {leaf.path: leaf for leaf in unsaved}
    trained = {}
    names = {leaf.path[-1:] for leaf in unsaved}
    suspect = any(x.role is Role.OPT_STATE and x.path[-1:] in names for x in subject.leaves)
    for tree in moment_trees(subject.leaves, subject.spec) if suspect else ():
        for moment in tree.moments:
            owners = tree.owners(moment)
            if all(owner in by_path for owner in owners):
                leaf = by_path[owners[0]]
                trained[leaf] = (
                    f"{spell(leaf.path)} has the moment {spell(moment.path)}, but is in "
                    f"{leaf.collection!r}; save it, or train with `wrt=filters.params`"
                )
    yield from subject.at_leaves("trained-but-not-saved", trained.items())


def bare_arrays(subject: Subject) -> Iterator[Finding]:
    mend = "is a bare array, which `nnx.eval_shape` loses; wrap it in nnx.Variable or nnx.data"
    bare = ((x, f"{spell(x.path)} {mend}") for x in subject.leaves if x.type == BARE_ARRAY)
    return subject.at_leaves("bare-array", bare)


def unstorable_leaves(subject: Subject) -> Iterator[Finding]:
    yield from subject.at_leaves("colliding-disk-paths", collisions(subject.leaves))
    yield from subject.at_leaves("step-not-integer-scalar", step_faults(subject.leaves))


CHECKS = (
    lock_is_usable,
    lost_leaves,
    unsaved_leaves,
    unused_selectors,
    unsaved_state,
    bare_arrays,
    unstorable_leaves,
)
