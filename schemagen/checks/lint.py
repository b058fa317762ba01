"""Runs the lint rules over a project."""

from schemagen.checks import lock_checks, mapping_checks, schema_checks
from schemagen.checks.findings import Finding
from schemagen.checks.subject import Subject, load_all
from schemagen.compiler.output import pending_changes
from schemagen.compiler.project import Project

_CHECKS = (*schema_checks.CHECKS, *lock_checks.CHECKS, *mapping_checks.CHECKS)


def lint(project: Project) -> list[Finding]:
    with project.importable():
        schemas, findings = load_all(project)
        subjects = {schema.file.name: Subject(schema) for schema in schemas}
        for subject in subjects.values():
            for check in _CHECKS:
                findings += subject.without_ignored(check(subject))
        for change in pending_changes(project, schemas):
            stale = [Finding(change.file, 1, "stale-generated", change.cause)]
            if change.file.name in subjects:
                stale = subjects[change.file.name].without_ignored(stale)
            findings += stale
    return findings
