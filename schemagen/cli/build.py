"""`schemagen build [--check]`."""

from argparse import Namespace
from collections.abc import Sequence

from schemagen.cli._shared import project_of, report
from schemagen.errors import count
from schemagen.plan.vartypes import NNX_LINEAGE
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.schema_checks import unknown_types
from schemagen.schema.checks.subject import Subject, load_all
from schemagen.schema.compiler.load import LoadedSchema
from schemagen.schema.compiler.output import Change, pending_changes
from schemagen.schema.compiler.project import Project


def run(arguments: Namespace) -> int:
    project = project_of(arguments)
    with project.importable():
        schemas, findings = load_all(project)
        for schema in schemas:
            if _names_a_custom_type(schema):  # Only then is its lock worth reading.
                subject = Subject(schema)
                findings += subject.without_ignored(unknown_types(subject))
        changes = [] if findings else pending_changes(project, schemas)
    if not changes or not project.schemas.is_dir():
        project.require_schemas()

    for change in changes:
        if change.foreign:
            findings.append(Finding(change.file, 1, "stale-generated", change.cause))
        elif arguments.check:
            diff = change.diff(project.relative(change.file))
            findings.append(Finding(change.file, 1, "stale-generated", change.cause, diff))
    summary = f"{count(len(schemas), 'module')} up to date."
    if changes and not findings:
        summary = _apply(changes, project)
    return report(findings, project, arguments, summary)


def _names_a_custom_type(schema: LoadedSchema) -> bool:
    for collection in schema.spec.collections:
        if any(name not in NNX_LINEAGE for name in collection.types):
            return True
    return False


def _apply(changes: Sequence[Change], project: Project) -> str:
    """Returns what it did."""
    lines = []
    for change in changes:
        change.apply()
        verb = "Removed" if change.new is None else "Wrote"
        lines.append(f"{verb} {project.relative(change.file)}")
    return "\n".join(lines)
