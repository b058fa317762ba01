"""Words the docstrings of a generated module: what its schema keeps, and what it drops."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from schemagen.plan.spec import Collection, Role, Spec

WIDTH = 88  # The formatters' default.

_SAVED = {Role.EPHEMERAL: "no", Role.FROZEN: "checksums"}


class FunctionNotes(NamedTuple):
    """For each function, the paragraph of its docstring that is particular to the schema."""

    save: str
    restore: str
    abstract_partition: str


def function_notes(spec: Spec) -> FunctionNotes:
    saved = _names([collection for collection in spec.collections if collection.role.saved])
    frozen = _names(spec.with_role(Role.FROZEN))
    dropped = _names(spec.with_role(Role.EPHEMERAL))
    save = f"It keeps {saved}."
    restore = f"It reads {saved}."
    abstract = f"It holds {saved}."
    if frozen:
        save += f" Of {frozen} it keeps only the checksums."
        restore += f" The values of {frozen} must match the step's checksums."
        abstract += f" It has no place for {frozen}."
    if dropped:
        save += f" It drops {dropped}."
        restore += f" The target supplies {dropped}."
        abstract += f" It leaves out {dropped}."
    return FunctionNotes(_paragraph(save), _paragraph(restore), _paragraph(abstract))


def module_docstring(spec: Spec, description: str) -> str:
    """The text between the quotes: the schema's own description, and a table of its collections."""
    if not description:
        description = f"Saves and restores the state of schema {spec.name}."
    lines = []
    for line in description.split("\n"):
        lines += _wrap(line, WIDTH - len('"""'))
    lines += ["", f"Schema version {spec.version}, layout {spec.layout}.", "", *_table(spec)]
    body = "\n".join(_escape(line.rstrip()) for line in lines)
    body = body.replace('"""', r"\"\"\"")
    if body.startswith('"'):
        return "\\" + body
    return body


def _names(collections: Sequence[Collection]) -> str:
    names = [collection.name for collection in collections]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _paragraph(text: str) -> str:
    indent = "    "
    return textwrap.indent("\n".join(_wrap(text, WIDTH - len(indent))), indent)


def _wrap(line: str, width: int) -> list[str]:
    if len(line) <= width:
        return [line]
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)


def _escape(line: str) -> str:
    escaped = ""
    for character in line:
        if character.isprintable() and character != "\\":
            escaped += character
        else:
            escaped += repr(character)[1:-1]
    return escaped


def _table(spec: Spec) -> list[str]:
    header = ("Collection", "Role", "Saved", "Types", "Under")
    rows: list[Sequence[str]] = []
    for collection in spec.collections:
        # Each further type or path takes a row of its own.
        rows += itertools.zip_longest(
            [collection.name],
            [collection.role.value],
            [_SAVED.get(collection.role, "yes")],
            collection.types or ["any"],
            collection.under or ["the root"],
            fillvalue="",
        )
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return ["  ".join(map(str.ljust, row, widths)) for row in (header, rule, *rows)]
