"""What several verbs need."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from schemagen.checks.findings import FORMATS, Finding
from schemagen.checks.subject import Subject
from schemagen.cli import CLEAN, FINDINGS
from schemagen.compiler.load import InvalidSchemaError, load_schema
from schemagen.compiler.project import Project, find_project, project_at
from schemagen.core.errors import DamageError, SchemaError, UsageError, did_you_mean


def project_of(arguments: Namespace) -> Project:
    if arguments.project is None:
        return find_project(Path.cwd())
    if not (root := Path(arguments.project).expanduser().resolve()).is_dir():
        raise UsageError(f"--project names {arguments.project}, which is no folder.")
    return project_at(root)


def print_json(document: object) -> None:
    """JSON has no NaN or infinity, so those become strings."""
    print(json.dumps(json.loads(json.dumps(document), parse_constant=str), indent=2))


def report(
    findings: Sequence[Finding], project: Project, arguments: Namespace, success: str
) -> int:
    """Findings go to standard output, and nothing else does."""
    if text := FORMATS[arguments.format](findings, project):
        print(text)
    if any(finding.severity == "error" for finding in findings):
        return FINDINGS
    print(success, file=sys.stderr)
    return CLEAN


def find_schema(project: Project, name: str) -> Subject | None:
    """By its name, or by the path of its file or its lock."""
    given = Path(name).resolve().with_suffix(".py") if name.endswith((".py", ".lock")) else None
    file = next((f for f in project.schema_files() if name == f.stem or f == given), None)
    if file is None:
        return None
    try:
        with project.importable():
            subject = Subject(load_schema(project, file))
    except InvalidSchemaError as error:
        raise SchemaError(f"{project.relative(error.file)}:{error.line}: {error}") from None
    if subject.lock_error:
        raise DamageError(f"{project.relative(subject.schema.lock_file)}: {subject.lock_error}.")
    return subject


def require_schema(project: Project, name: str) -> Subject:
    subject = find_schema(project, name)
    if subject is None:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise UsageError(f"There is no schema {name!r} in {project.schemas}{hint}")
    return subject
