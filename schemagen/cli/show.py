"""`schemagen show SCHEMA|CHECKPOINT`. It prints one document, as JSON or as text."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from schemagen.cli import CLEAN
from schemagen.cli._output import print_json
from schemagen.cli._shared import find_schema, project_of
from schemagen.cli._show_checkpoint import show_checkpoint
from schemagen.cli._tables import Page, group_leaves, tree
from schemagen.errors import CheckpointNotFoundError, did_you_mean, printable
from schemagen.fields import Json
from schemagen.schema.locks import UNNAMED

if TYPE_CHECKING:
    from schemagen.schema.checks.subject import Subject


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
    document: Json = {"schema": spec.name, "version": spec.version, "layout": spec.layout}
    lines = [f"Schema {spec.name}, version {spec.version}, layout {spec.layout}"]
    if subject.variant == UNNAMED:
        page = _show_variant(subject, with_leaves)
        return Page(document | page.document, lines + page.lines)

    document["variants"] = {}
    for variant in subject.variants():
        factory = subject.schema.factories[variant.variant]
        page = _show_variant(variant, with_leaves)
        document["variants"][variant.variant] = {"factory": factory, **page.document}
        lines += ["", f"Variant {variant.variant}, from {factory}", *page.lines]
    return Page(document, lines)


def _show_variant(subject: "Subject", with_leaves: bool) -> Page:
    collections = subject.spec.collections
    groups = group_leaves(subject.leaves, with_leaves, collections)
    if subject.lock is None:
        lines = [f"  {collection}" for collection in collections]
        lines.append("Name a factory and run `schemagen lock` to see its leaves.")
        return Page({"collections": groups}, lines)
    lines = tree(groups)
    reason = subject.outdated_leaves()
    if reason:
        lines.append(f"The lock is stale: {reason}.")
    return Page({"collections": groups}, lines)
