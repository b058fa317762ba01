"""`schemagen show SCHEMA|CHECKPOINT`. It prints one document, as JSON or as text."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from schemagen.checks.findings import printable
from schemagen.cli import CLEAN
from schemagen.cli._output import print_json
from schemagen.cli._shared import find_schema, project_of
from schemagen.cli._show_checkpoint import show_checkpoint
from schemagen.cli._tables import Page, group_leaves, tree
from schemagen.core.errors import CheckpointNotFoundError, did_you_mean

if TYPE_CHECKING:
    from schemagen.checks.subject import Subject


def run(arguments: Namespace) -> int:
    project, name = project_of(arguments), arguments.subject
    subject = find_schema(project, name)
    if subject is not None:
        page = _show_schema(subject, arguments.leaves)
    elif "://" in name or Path(name).expanduser().exists():
        page = show_checkpoint(name, arguments.leaves)
    else:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise CheckpointNotFoundError(f"{name!r} is neither a schema nor a directory{hint}")
    if arguments.format == "json":
        print_json(page.document)
    else:
        print("\n".join(map(printable, page.lines)))
    return CLEAN


def _show_schema(subject: "Subject", with_leaves: bool) -> Page:
    spec = subject.spec
    groups = group_leaves(subject.leaves, with_leaves, spec.collections)
    document = {
        "schema": spec.name,
        "version": spec.version,
        "layout": spec.layout,
        "collections": groups,
    }
    lines = [f"Schema {spec.name}, version {spec.version}, layout {spec.layout}"]
    if subject.lock is None:
        lines += [f"  {collection}" for collection in spec.collections]
        lines.append("Name a factory and run `schemagen lock` to see its leaves.")
        return Page(document, lines)
    lines += tree(groups)
    reason = subject.outdated_leaves()
    if reason:
        lines.append(f"The lock is stale: {reason}.")
    return Page(document, lines)
