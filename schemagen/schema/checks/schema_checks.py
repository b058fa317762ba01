"""Lint rules on what a schema declares."""

import itertools
from collections.abc import Iterator

from schemagen.errors import did_you_mean
from schemagen.plan import layouts
from schemagen.plan.paths import covers, overlap
from schemagen.plan.routing import Router, Selector
from schemagen.plan.spec import MODEL, Role, describe_selector
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.rules import RULES
from schemagen.schema.checks.subject import Subject
from schemagen.schema.compiler.typenames import why_unknown

_OPTIMIZER_ROLES = (Role.OPT_STATE, Role.STEP)


def unknown_types(subject: Subject) -> Iterator[Finding]:
    for collection in subject.spec.collections:
        for name in collection.types:
            # The lock vouches for a type whose package is not installed where CI lints.
            reason = why_unknown(name, vouched=name not in subject.new_types)
            if reason:
                yield subject.at(collection.name, "unknown-type", reason)


def unknown_rules(subject: Subject) -> Iterator[Finding]:
    for name in subject.schema.options.ignore:
        if name not in RULES:
            hint = did_you_mean(name, RULES) or "; see `schemagen lint --list-rules`"
            yield subject.at("options", "unknown-rule", f"there is no rule {name!r}{hint}")


def clashing_selectors(subject: Subject) -> Iterator[Finding]:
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
    """What both select, if neither they nor a third selector decide who gets it."""
    router = subject.router
    if first.collection == second.collection:
        return None
    both = _intersection(router, first, second)
    if both is None:
        return None
    # An optimizer holds only its own types, so `Params("nnx.Param")` never meets it.
    in_optimizer = _selects_an_optimizer(first) or _selects_an_optimizer(second)
    if in_optimizer and both.type and "nnx.OptState" not in router.lineage.get(both.type, ()):
        return None
    for winner in router.selectors:
        is_narrowest = router.within(winner, first) and router.within(winner, second)
        if is_narrowest and router.within(both, winner):
            return None
    # A lock shows whether the tie is real today, and `lock` refuses it once it becomes so.
    if subject.is_routed and not _has_tied_leaf(subject, both):
        return None
    return both


def _intersection(router: Router, first: Selector, second: Selector) -> Selector | None:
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


def ephemeral_catch_all(subject: Subject) -> Iterator[Finding]:
    for selector in subject.router.selectors:
        if selector.collection.role is Role.EPHEMERAL and _catches_all(subject.router, selector):
            message = (
                f"{selector} would lose any new Variable in silence; name the types, as in "
                'Ephemeral("nnx.Cache"), and let Aux catch the rest'
            )
            yield subject.at(selector.collection.name, "ephemeral-catch-all", message)


def _catches_all(router: Router, selector: Selector) -> bool:
    """Whether it takes every type, in a place where state that matters may be added."""
    if selector.type not in (None, "nnx.Variable"):
        return False
    if selector.prefix in ((), ("*",), MODEL):
        return True
    saved = [other for other in router.selectors if other.collection.role.saved]
    return any(covers(selector.prefix, other.prefix) for other in saved)


def optimizer_without_step(subject: Subject) -> Iterator[Finding]:
    optimizers = subject.spec.with_role(Role.OPT_STATE)
    if optimizers and not subject.spec.with_role(Role.STEP):
        message = 'nothing says which step a resume is at; add `step: Step = Step(under="...")`'
        yield subject.at(optimizers[0].name, "optimizer-without-step", message)


def layout_cannot_hold(subject: Subject) -> Iterator[Finding]:
    obstacle = layouts.named(subject.spec.layout).obstacle(subject.spec)
    if obstacle:
        yield subject.at("options", "layout-cannot-hold", obstacle)


def migration_gaps(subject: Subject) -> Iterator[Finding]:
    spec = subject.spec
    for version in spec.migration_gaps():
        message = f"no migration leads to version {version}; add `{version}: [...]`, even if empty"
        yield subject.at("options", "migration-gap", message)
    for version in spec.migrations:
        if not 2 <= version <= spec.version:
            message = f"migration {version} would never run, as the version is {spec.version}"
            yield subject.at("options", "migration-gap", message)


CHECKS = (
    unknown_types,
    unknown_rules,
    clashing_selectors,
    ephemeral_catch_all,
    optimizer_without_step,
    layout_cannot_hold,
    migration_gaps,
)
