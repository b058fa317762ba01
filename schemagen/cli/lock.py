"""`schemagen lock [--check]`."""

import contextlib
import sys
from argparse import Namespace

from schemagen.cli._shared import project_of, report
from schemagen.errors import RoutingError, StateError, count
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.schema_checks import unknown_types
from schemagen.schema.checks.subject import Subject, load_all
from schemagen.schema.checks.variants import merge_findings
from schemagen.schema.compiler.load import LoadedSchema
from schemagen.schema.compiler.output import Change, read_text
from schemagen.schema.compiler.project import ProjectError
from schemagen.schema.locks import encode_locks


def run(arguments: Namespace) -> int:
    project = project_of(arguments)
    project.require_schemas()
    changes = []
    # What a factory prints must not end up among the findings.
    with (
        project.importable(),
        contextlib.chdir(project.root),
        contextlib.redirect_stdout(sys.stderr),
    ):
        schemas, findings = load_all(project)
        traceable = [schema for schema in schemas if schema.options.factory]
        if not traceable and not findings:
            raise ProjectError(
                'No schema has a factory to trace. Set Options(factory="module:function").'
            )
        for schema in traceable:
            outcome = _trace(schema)
            if isinstance(outcome, list):
                findings += outcome
                continue
            old = read_text(schema.lock_file)
            if old == outcome:
                continue
            changes.append(Change(schema.lock_file, old, outcome))

    done = []
    for change in changes:
        name = project.relative(change.file)
        if arguments.check:
            message = "the lock differs from the state; run `schemagen lock`"
            findings.append(Finding(change.file, 1, "stale-lock", message, change.diff(name)))
        elif not findings:
            change.apply()
            done.append(f"Wrote {name}")
    if not done:
        done.append(f"{count(len(traceable), 'lock')} up to date.")
    for schema in schemas:
        if not schema.options.factory:
            done.append(f"Skipped {schema.spec.name}, which names no factory.")
    return report(findings, project, arguments, "\n".join(done))


def _trace(schema: LoadedSchema) -> str | list[Finding]:
    """The text of the lock, or why there can be none."""
    subject = Subject(schema)
    unknown = subject.without_ignored(unknown_types(subject))
    if unknown:
        return unknown

    # This imports JAX, now that the cheap checks have passed.
    from schemagen.tools.tracing_factories import trace_lock

    locks = {}
    faults: dict[str, list[Finding]] = {}
    for variant, factory in schema.factories.items():
        faults[variant] = []
        try:
            locks[variant] = trace_lock(schema.spec, factory)
        except RoutingError as error:
            message, _, details = str(error).partition("\n")
            rule = "ambiguous-leaf" if error.has_ties else "unrouted-leaf"
            faults[variant].append(subject.at("", rule, message)._replace(details=details))
        except StateError as error:
            raise ProjectError(f"{schema.file.name}: {error}") from None
    return merge_findings(faults) or encode_locks(locks)
