"""The commands that work on a project's schemas: `build`, `lock`, `lint` and `breaking`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence

from schemagen.cli import CLEAN
from schemagen.cli.common import print_json, project_of, report
from schemagen.errors import RoutingError, StateError, count
from schemagen.plan.spec import NNX_ANCESTRY
from schemagen.schema.checks.breaking import breaking
from schemagen.schema.checks.findings import RULES, Finding
from schemagen.schema.checks.lint import lint, unknown_config, unknown_types
from schemagen.schema.checks.subject import Subject, load_all, merge_findings
from schemagen.schema.compiler.emit import FileChange, pending_changes, read_text
from schemagen.schema.compiler.load import LoadedSchema
from schemagen.schema.compiler.project import Project, ProjectError
from schemagen.schema.locks import encode_locks, has_only_an_older_format


def run_build(arguments: Namespace) -> int:
    """Generates a module from each schema, or with `--check` reports the stale ones."""
    project = project_of(arguments)
    with project.importable():
        schemas, findings = load_all(project)
        for schema in schemas:
            if _names_a_custom_type(schema):  # Only then is its lock worth reading.
                subject = Subject(schema)
                findings += subject.without_ignored(unknown_types(subject))
        changes = [] if findings else pending_changes(project, schemas)
    # An empty folder of schemas is no error while the modules of deleted schemas must be removed.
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
        if any(name not in NNX_ANCESTRY for name in collection.types):
            return True
    return False


def _apply(changes: Sequence[FileChange], project: Project) -> str:
    """Writes or removes each file, and returns a line of text about each."""
    lines = []
    for change in changes:
        change.apply()
        verb = "Removed" if change.new is None else "Wrote"
        lines.append(f"{verb} {project.relative(change.file)}")
    return "\n".join(lines)


def run_lock(arguments: Namespace) -> int:
    """Traces each schema's factory and writes its lock, or with `--check` reports stale locks."""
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
        for schema, outcome in zip(traceable, _trace_all(traceable), strict=True):
            if isinstance(outcome, list):
                findings += outcome
                continue
            old = read_text(schema.lock_file)
            if old == outcome:
                continue
            changes.append(FileChange(schema.lock_file, old, outcome))

    done = []
    for change in changes:
        name = project.relative(change.file)
        if arguments.check and has_only_an_older_format(change.old or "", change.new or ""):
            done.append(
                f"{name} is true, but its format is too old to hold the optimizer's classes. Run "
                "`schemagen lock`, so that `breaking` checks them too."
            )
        elif arguments.check:
            message = "the lock differs from the code; run `schemagen lock`"
            if '"config_from"' in (change.new or ""):
                message += ". List a default that is never the same twice in `may_change`"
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


def _trace_all(schemas: Sequence[LoadedSchema]) -> list[str | list[Finding]]:
    if not schemas:
        return []
    from schemagen.tools.tracing_factories import flags_kept  # It imports JAX.

    with flags_kept() as flags:
        return [lock_text(schema, flags) for schema in schemas]


def lock_text(schema: LoadedSchema, flags: Mapping[str, object]) -> str | list[Finding]:
    """Returns the text of a schema's lock, or the findings that prevent one."""
    from schemagen.tools.tracing_factories import DefaultsError, trace_lock

    subject = Subject(schema)
    unknown = subject.without_ignored([*unknown_types(subject), *unknown_config(subject)])
    if unknown:
        return unknown

    locks = {}
    faults: dict[str, list[Finding]] = {}
    for variant, factory in schema.factories.items():
        faults[variant] = []
        try:
            locks[variant] = trace_lock(schema.spec, factory, schema.options.config, flags)
        except DefaultsError as error:
            message, _, details = str(error).partition("\n")
            return [subject.at("options", "invalid-config", message)._replace(details=details)]
        except RoutingError as error:
            message, _, details = str(error).partition("\n")
            rule = "ambiguous-leaf" if error.has_ties else "unrouted-leaf"
            faults[variant].append(subject.at("", rule, message)._replace(details=details))
        except StateError as error:
            raise ProjectError(f"{schema.file.name}: {error}") from None
    return merge_findings(faults) or encode_locks(locks)


def run_lint(arguments: Namespace) -> int:
    """Checks the schemas, their locks and the generated code, or lists the rules."""
    if arguments.list_rules:
        _print_rules(arguments.format)
        return CLEAN
    project = project_of(arguments)
    project.require_schemas()
    files = project.schema_files()
    success = f"Checked {count(len(files), 'schema')}."
    unlocked = [file.stem for file in files if not file.with_suffix(".lock").exists()]
    if unlocked:
        success += f" Without a factory, the leaves of {', '.join(unlocked)} were not checked."
    return report(lint(project), project, arguments, success)


def _print_rules(output_format: str) -> None:
    if output_format == "json":
        print_json({name: rule._asdict() for name, rule in RULES.items()})
        return
    for name, rule in RULES.items():
        print(f"{name:<26}{rule.severity:<9}{rule.verb:<10}{rule.purpose}")


def run_breaking(arguments: Namespace) -> int:
    """Reports the changes that keep checkpoints from the git ref `--against` from restoring."""
    project = project_of(arguments)
    findings = breaking(project, arguments.against, arguments.retire)
    return report(findings, project, arguments, f"No breaking change since {arguments.against}.")
