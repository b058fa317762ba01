"""What several verbs need. The compiler is imported only to load a schema."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from schemagen.cli import CLEAN, FINDINGS
from schemagen.errors import DamageError, SchemaError, UsageError, did_you_mean
from schemagen.schema.checks.findings import FORMATS, Finding
from schemagen.schema.compiler.project import Project, find_project, project_at

if TYPE_CHECKING:
    from schemagen.schema.checks.subject import Subject


def project_of(arguments: Namespace) -> Project:
    if arguments.project is None:
        return find_project(Path.cwd())
    root = Path(arguments.project).expanduser().resolve()
    if not root.is_dir():
        raise UsageError(f"--project names {arguments.project}, which is no folder.")
    return project_at(root)


def report(
    findings: Sequence[Finding], project: Project, arguments: Namespace, success: str
) -> int:
    """Findings go to standard output, and nothing else does."""
    text = FORMATS[arguments.format](findings, project)
    if text:
        print(text)
    if any(finding.severity == "error" for finding in findings):
        return FINDINGS
    print(success, file=sys.stderr)
    return CLEAN


def schema_file(project: Project, name: str) -> Path | None:
    """Finds a schema by its name, or by the path of its file or its lock, and does not load it."""
    given = None
    if name.endswith((".py", ".lock")):
        given = Path(name).resolve().with_suffix(".py")
    for file in project.schema_files():
        if file.stem == name or file == given:
            return file
    return None


def find_schema(project: Project, name: str) -> "Subject | None":
    """Loads the schema that `schema_file` finds."""
    file = schema_file(project, name)
    if file is None:
        return None

    from schemagen.schema.checks.subject import Subject
    from schemagen.schema.compiler.load import InvalidSchemaError, load_schema

    try:
        with project.importable():
            subject = Subject(load_schema(project, file))
    except InvalidSchemaError as error:
        raise SchemaError(f"{project.relative(error.file)}:{error.line}: {error}") from None
    if subject.lock_error:
        raise DamageError(f"{project.relative(subject.schema.lock_file)}: {subject.lock_error}.")
    return subject


def require_schema(project: Project, name: str) -> "Subject":
    subject = find_schema(project, name)
    if subject is None:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise UsageError(f"There is no schema {name!r} in {project.schemas}{hint}")
    return subject


def split_list(text: str) -> list[str]:
    """Of an option such as `--only params,aux`."""
    words = [word.strip() for word in text.split(",")]
    return [word for word in words if word]
