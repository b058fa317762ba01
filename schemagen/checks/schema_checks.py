"""Lint rules on what a schema declares."""

import itertools
from collections.abc import Iterator

from schemagen.checks.findings import Finding
from schemagen.checks.rules import RULES
from schemagen.checks.subject import Subject
from schemagen.compiler.typenames import why_unknown
from schemagen.core import layouts
from schemagen.core.errors import did_you_mean
from schemagen.core.paths import covers, overlap
from schemagen.core.routing import Selector
from schemagen.core.spec import MODEL, Role, describe_selector

_OPTIMIZER_ROLES = (Role.OPT_STATE, Role.STEP)


def unknown_types(subject: Subject) -> Iterator[Finding]:
    for collection in subject.spec.collections:
        for name in collection.types:
            # The lock vouches for a type whose package is not installed where CI lints.
            if reason := why_unknown(name, vouched=name not in subject.new_types):
                yield subject.at(collection.name, "unknown-type", reason)


def unknown_rules(subject: Subject) -> Iterator[Finding]:
    for name in subject.schema.options.ignore:
        if name not in RULES:
            hint = did_you_mean(name, RULES) or "; see `schemagen lint --list-rules`"
            yield subject.at("options", "unknown-rule", f"there is no rule {name!r}{hint}")


def clashing_selectors(subject: Subject) -> Iterator[Finding]:
    for first, second in itertools.combinations(subject.router.selectors, 2):
        later = max(first.collection.name, second.collection.name, key=subject.schema.line_of)
        if (first.type, first.prefix) == (second.type, second.prefix):
            yield subject.at(later, "duplicate-selector", f"{first} and {second} are the same")
        elif first.collection != second.collection and (both := _crossing(subject, first, second)):
            shared = describe_selector(both.type, both.prefix)
            message = f"neither {first} nor {second} wins for {shared}; make one that narrow"
            yield subject.at(later, "crossing-selectors", message)


def _crossing(subject: Subject, first: Selector, second: Selector) -> Selector | None:
    """What both select, if neither they nor a third selector decide who gets it."""
    router = subject.router
    if not overlap(first.prefix, second.prefix):
        return None
    if router.has_type(first.type, second):
        type_name = first.type
    elif router.has_type(second.type, first):
        type_name = second.type
    else:
        return None
    # An optimizer holds only its own types, so `Params("nnx.Param")` never meets it.
    in_optimizer = any(
        s.collection.role in _OPTIMIZER_ROLES and not s.type for s in (first, second)
    )
    if in_optimizer and type_name and "nnx.OptState" not in router.lineage.get(type_name, ()):
        return None
    pairs = itertools.zip_longest(first.prefix, second.prefix, fillvalue="*")
    both = Selector(
        first.collection, type_name, tuple(b if "*" in a and b != "*" else a for a, b in pairs)
    )
    decided = any(
        router.within(both, s) and router.within(s, first) and router.within(s, second)
        for s in router.selectors
    )
    if decided:
        return None
    # A lock shows whether the tie is real today, and `lock` refuses it once it becomes so.
    tied = (x for x in subject.leaves if x.role is None and covers(both.prefix, x.path))
    return (
        both if not subject.is_routed or any(router.has_type(x.type, both) for x in tied) else None
    )


def ephemeral_catch_all(subject: Subject) -> Iterator[Finding]:
    selectors = subject.router.selectors
    for selector in selectors:
        if selector.collection.role is Role.EPHEMERAL and selector.type in (None, "nnx.Variable"):
            holds_saved = any(
                other.collection.role.saved
                and subject.router.within(other._replace(type=selector.type), selector)
                for other in selectors
            )
            if holds_saved or selector.prefix in ((), ("*",), MODEL):
                yield subject.at(
                    selector.collection.name,
                    "ephemeral-catch-all",
                    f"{selector} would lose any new Variable in silence; name the types, as in "
                    'Ephemeral("nnx.Cache"), and let Aux catch the rest',
                )


def optimizer_without_step(subject: Subject) -> Iterator[Finding]:
    if not subject.spec.with_role(Role.STEP):
        for collection in subject.spec.with_role(Role.OPT_STATE)[:1]:
            message = 'nothing says which step a resume is at; add `step: Step = Step(under="...")`'
            yield subject.at(collection.name, "optimizer-without-step", message)


def layout_cannot_hold(subject: Subject) -> Iterator[Finding]:
    if obstacle := layouts.named(subject.spec.layout).obstacle(subject.spec):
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
