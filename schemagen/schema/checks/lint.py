"""Runs the lint rules over a project."""

from schemagen.schema.checks import lock_checks, mapping_checks, schema_checks
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.subject import Subject, load_all
from schemagen.schema.checks.variants import merge_findings
from schemagen.schema.compiler.output import pending_changes
from schemagen.schema.compiler.project import Project

_CHECKS = (*schema_checks.CHECKS, *lock_checks.CHECKS, *mapping_checks.CHECKS)


def lint(project: Project) -> list[Finding]:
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
    # A variant that the lock lacks has no leaves to check. The others say that the lock is stale.
    locked = [subject for subject in variants if subject.lock is not None]
    by_variant = {}
    for subject in locked or variants:
        findings = []
        for check in _CHECKS:
            findings += subject.without_ignored(check(subject))
        by_variant[subject.variant] = findings
    return merge_findings(by_variant)
