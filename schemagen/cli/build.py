"""`schemagen build [--check]`."""

from argparse import Namespace

from schemagen.checks.findings import Finding
from schemagen.checks.schema_checks import unknown_types
from schemagen.checks.subject import Subject, load_all
from schemagen.cli._shared import project_of, report
from schemagen.compiler.output import pending_changes
from schemagen.core.errors import count
from schemagen.core.vartypes import NNX_LINEAGE


def run(arguments: Namespace) -> int:
    project = project_of(arguments)
    with project.importable():
        schemas, findings = load_all(project)
        for schema in schemas:
            # Only a type from outside Flax is worth reading the lock for.
            if any(t not in NNX_LINEAGE for c in schema.spec.collections for t in c.types):
                subject = Subject(schema)
                findings += subject.without_ignored(unknown_types(subject))
        changes = [] if findings else pending_changes(project, schemas)
    if not changes or not project.schemas.is_dir():
        project.require_schemas()

    for change in changes:
        if change.foreign or arguments.check:
            diff = "" if change.foreign else change.diff(project.relative(change.file))
            findings.append(Finding(change.file, 1, "stale-generated", change.cause, diff))
    done = []
    for change in [] if findings else changes:
        change.apply()
        done.append(
            f"{'Removed' if change.new is None else 'Wrote'} {project.relative(change.file)}"
        )
    return report(
        findings,
        project,
        arguments,
        "\n".join(done) or f"{count(len(schemas), 'module')} up to date.",
    )
