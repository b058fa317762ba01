"""Lint rules that hold each mapping against the lock."""

from collections.abc import Iterator

from schemagen.plan.mapping.entries import Convert
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.subject import Subject
from schemagen.schema.compiler.typenames import why_no_function
from schemagen.weights.mapping.resolution import describe_unmapped, resolve_mapping


def mappings_fit(subject: Subject) -> Iterator[Finding]:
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


def functions_exist(subject: Subject) -> Iterator[Finding]:
    for name, entries in subject.spec.mappings.items():
        converts = [entry for entry in entries if isinstance(entry, Convert)]
        for entry in converts:
            for function in (entry.to_leaf, entry.to_tensor):
                reason = why_no_function(function)
                if reason:
                    message = f"mapping {name!r}: {entry}: {reason}"
                    yield subject.at("options", "unknown-function", message)


CHECKS = (mappings_fit, functions_exist)
