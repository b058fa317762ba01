"""Helpers that several commands share: finding the project and its schemas, printing results."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from schemagen.cli import CLEAN, FINDINGS
from schemagen.errors import DamageError, SchemaError, UsageError, count, did_you_mean
from schemagen.fields import Json
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import format_path, sort_key
from schemagen.plan.spec import Collection
from schemagen.schema.checks.findings import FORMATS, Finding
from schemagen.schema.compiler.project import Project, ProjectError, find_project, project_at
from schemagen.schema.locks import UNNAMED

if TYPE_CHECKING:
    from schemagen.schema.checks.subject import Subject


def project_of(arguments: Namespace) -> Project:
    """Returns the project that `--project` names, or else the nearest at or above this folder."""
    if arguments.project is None:
        return find_project(Path.cwd())
    root = Path(arguments.project).expanduser().resolve()
    if not root.is_dir():
        raise UsageError(f"--project names {arguments.project}, which is not a folder.")
    return project_at(root)


def report(
    findings: Sequence[Finding], project: Project, arguments: Namespace, success: str
) -> int:
    """Prints the findings and returns the exit code.

    Only findings go to standard output. If none is an error, `success` goes to standard error.
    """
    text = FORMATS[arguments.format](findings, project)
    if text:
        print(text)
    if any(finding.severity == "error" for finding in findings):
        return FINDINGS
    print(success, file=sys.stderr)
    return CLEAN


def _schema_file(project: Project, name: str) -> Path | None:
    """Finds a schema by its name, or by the path of its file or its lock, and does not load it."""
    given = None
    if name.endswith((".py", ".lock")):
        given = Path(name).resolve().with_suffix(".py")
    for file in project.schema_files():
        if file.stem == name or file == given:
            return file
    return None


def find_schema(project: Project, name: str) -> "Subject | None":
    """Loads a schema by its name or the path of its file or lock. Returns None if there is none."""
    file = _schema_file(project, name)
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
    """Loads a schema as `find_schema` does, and raises a UsageError if there is none."""
    subject = find_schema(project, name)
    if subject is None:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise UsageError(f"There is no schema {name!r} in {project.schemas}{hint}")
    return subject


def split_list(text: str) -> list[str]:
    """Splits the value of a comma-separated option, such as `--only params,aux`."""
    words = [word.strip() for word in text.split(",")]
    return [word for word in words if word]


def candidates(subject: "Subject", name: str | None) -> "list[Subject]":
    """Returns the schema's variants, or only the one that `--variant` names.

    It raises if a named variant among them is not locked.
    """
    variants = subject.variants()
    schema = subject.spec.name
    if subject.variant == UNNAMED:
        if name is not None:
            raise UsageError(f"Schema {schema!r} has no variants, so leave out --variant.")
        return variants
    if name is not None:
        known = ", ".join(each.variant for each in variants)
        variants = [each for each in variants if each.variant == name]
        if not variants:
            raise UsageError(f"Schema {schema!r} has no variant {name!r}; choose from {known}.")
    for each in variants:
        if each.lock is None:
            raise ProjectError(
                f"The variant {each.variant} of {schema!r} is not locked. Run `schemagen lock`."
            )
    return variants


def print_json(document: object) -> None:
    """Prints `document` as strict JSON, in which NaN and infinity become strings."""
    strict = json.loads(json.dumps(document), parse_constant=str)
    print(json.dumps(strict, indent=2))


class Page(NamedTuple):
    """The output of `show` in both formats: a JSON document and lines of text."""

    document: Json
    lines: list[str]


class _Group(NamedTuple):
    """The heading under which a leaf is shown: its collection, or else its path's first key."""

    name: str
    role: str | None

    @classmethod
    def of(cls, leaf: Leaf) -> "_Group":
        if leaf.collection:
            return cls(leaf.collection, leaf.role.value if leaf.role else None)
        return cls(format_path(leaf.path[:1]) if leaf.disk else "(not routed)", None)


def group_leaves(
    leaves: Sequence[Leaf], with_leaves: bool, declared: Sequence[Collection] = ()
) -> list[Json]:
    """Returns a row for each collection, with its count of leaves and their size.

    A collection in `declared` gets a row even if it is empty.
    """
    groups: dict[_Group, list[Leaf]] = {_Group(each.name, each.role.value): [] for each in declared}
    for leaf in sorted(leaves, key=lambda leaf: sort_key(leaf.path)):
        groups.setdefault(_Group.of(leaf), []).append(leaf)
    rows = []
    for group, members in groups.items():
        nbytes = sum(leaf.byte_size for leaf in members)
        row: Json = {**group._asdict(), "count": len(members), "nbytes": nbytes}
        if with_leaves:
            row["leaves"] = {format_path(leaf.path): leaf.form for leaf in members}
        rows.append(row)
    return rows


def tree(groups: Sequence[Json]) -> list[str]:
    """Formats the rows of `group_leaves` as the lines of a tree."""
    labels = [_label(group) for group in groups]
    width = max(map(len, labels), default=0)
    lines = []
    for label, group in zip(labels, groups, strict=True):
        branch, stem = ("└──", "   ") if group is groups[-1] else ("├──", "│  ")
        leaves = count(group["count"], "leaf")
        lines.append(f"{branch} {label:<{width}}  {leaves:>14}  {size(group['nbytes']):>10}")
        lines += [f"{stem}   {path}  {form}" for path, form in group.get("leaves", {}).items()]
    return lines


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Formats rows of cells as lines with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def size(nbytes: int) -> str:
    """Formats a number of bytes in binary units, such as "1.5 GiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{min(nbytes, 1 << 200) / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def _label(group: Json) -> str:
    if group["role"] is None:
        return str(group["name"])
    return f"{group['name']} ({group['role']})"
