"""Renders each schema as a Python module, and brings the generated folder up to date.

The same schema always gives the same bytes.
"""

import difflib
import functools
import itertools
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from schemagen.plan.paths import quote
from schemagen.plan.spec import ABI, NNX_ANCESTRY, Collection, ExtraSpec, Role, Spec
from schemagen.schema.compiler.literals import value_source
from schemagen.schema.compiler.load import LoadedSchema, split_type
from schemagen.schema.compiler.project import Project

if TYPE_CHECKING:
    import jinja2


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["quote"] = quote
    environment.filters["one_line"] = _one_line
    environment.filters["tuple_literal"] = _tuple_literal
    environment.filters["source"] = value_source
    environment.tests["fitting"] = _fits
    return environment


def render(template: str, **values: object) -> str:
    """Renders one of the Jinja templates in `templates/` with the given values."""
    return _environment().get_template(template).render(values)


def emit(schema: LoadedSchema, header: str) -> str:
    """Returns the source code of a schema's generated module, with `header` as its first line."""
    spec = schema.spec
    locations = {name: split_type(name) for name in _custom_types(spec)}
    modules = sorted({location.module for location in locations.values()})
    aliases = {module: f"_module{number}" for number, module in enumerate(modules)}
    classes = {}
    for name, location in locations.items():
        classes[name] = f"{aliases[location.module]}.{location.attribute}"
    return render(
        "module.py.jinja",
        header=header,
        abi=ABI,
        spec=spec,
        docstring=_module_docstring(spec, schema.doc),
        notes=_function_notes(spec),
        aliases=aliases,
        classes=classes,
        type_modules=sorted(schema.type_modules),
    )


def _custom_types(spec: Spec) -> list[str]:
    """Returns the Variable types that the schema names, other than Flax's own."""
    names: set[str] = set()
    for collection in spec.collections:
        names.update(collection.types)
    return sorted(names - NNX_ANCESTRY.keys())


def _fits(line: str) -> bool:
    """Returns whether a code formatter is sure to leave this line unwrapped.

    A line with non-ASCII characters never counts as fitting, since they may be double width.
    """
    return line.isascii() and len(line) <= WIDTH


def _one_line(collection: Collection) -> str:
    """Returns the source code that constructs `collection`, on one line."""
    arguments = [quote(collection.name), f"Role.{collection.role.name}"]
    if collection.types:
        arguments.append(f"types={_tuple_literal(collection.types)}")
    if collection.under:
        arguments.append(f"under={_tuple_literal(collection.under)}")
    if collection.of is not None:
        arguments.append(f"of={quote(collection.of)}")
    if not collection.warm_start:
        arguments.append("warm_start=False")
    return f"Collection({', '.join(arguments)})"


def _tuple_literal(texts: tuple[str, ...]) -> str:
    if len(texts) == 1:
        return f"({quote(texts[0])},)"
    return f"({', '.join(map(quote, texts))})"


WIDTH = 88  # The default line length of Black and Ruff, which generated code keeps to.

_SAVED = {Role.EPHEMERAL: "no", Role.FROZEN: "checksums"}


class FunctionNotes(NamedTuple):
    """The schema-specific paragraphs in the docstrings of the generated functions."""

    save: str
    restore: str
    abstract_partition: str
    open_manager: str


def _function_notes(spec: Spec) -> FunctionNotes:
    saved = _names([collection for collection in spec.collections if collection.role.saved])
    frozen = _names(spec.with_role(Role.FROZEN))
    dropped = _names(spec.with_role(Role.EPHEMERAL))
    save = f"It keeps {saved}."
    restore = f"It reads {saved}."
    abstract = f"It holds {saved}."
    if spec.extras:
        extras = _names(spec.extras)
        save += f" Its extras are {extras}."
        restore += f" Its extras are {extras}."
    if frozen:
        save += f" Of {frozen} it keeps only the checksums."
        restore += f" The values of {frozen} must match the stored checksums."
        abstract += f" It has no place for {frozen}."
    if dropped:
        save += f" It drops {dropped}."
        restore += f" The target supplies {dropped}."
        abstract += f" It leaves out {dropped}."
    manager = save.replace("It keeps", "Each checkpoint keeps")
    return FunctionNotes(*map(_paragraph, (save, restore, abstract, manager)))


def _module_docstring(spec: Spec, description: str) -> str:
    """Returns the generated module's docstring, escaped and without its quotes.

    It holds the schema's own description and a table of the collections.
    """
    if not description:
        description = f"Saves and restores the state of schema {spec.name}."
    lines = []
    for line in description.split("\n"):
        lines += _wrap(line, WIDTH - len('"""'))
    lines += ["", f"Schema version {spec.version}, layout {spec.layout}.", "", *_table(spec)]
    body = "\n".join(_escape(line.rstrip()) for line in lines)
    body = body.replace('"""', r"\"\"\"")
    if body.startswith('"'):  # Escaped, so that it does not run into the opening quotes.
        return "\\" + body
    return body


def _names(fields: Sequence[Collection | ExtraSpec]) -> str:
    names = [field.name for field in fields]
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


class FileChange(NamedTuple):
    """A pending write or deletion of one file.

    `old` is the present text, or None if the file is missing. `new` is the wanted text, or None if
    the file should be deleted.
    """

    file: Path
    old: str | None
    new: str | None
    foreign: bool = False  # Whether the existing file was not generated by schemagen.

    @property
    def cause(self) -> str:
        """A message that says why the file is out of date, and what to do."""
        if self.foreign:
            return "this file is in the way, and schemagen did not generate it; move it"
        if self.new is None:
            return "its schema is gone; run `schemagen build`"
        state = "missing" if self.old is None else "stale or edited by hand"
        return f"this file is {state}; run `schemagen build`"

    def diff(self, name: str) -> str:
        """Returns the change as a unified diff that calls the file `name`."""
        before = (self.old or "").splitlines(keepends=True)
        after = (self.new or "").splitlines(keepends=True)
        return "".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}"))

    def apply(self) -> None:
        """Deletes the file, or writes its new text atomically."""
        if self.new is None:
            self.file.unlink()
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        draft = self.file.with_name(f".{self.file.name}.{os.getpid()}.tmp")
        try:
            draft.write_bytes(self.new.encode())
            draft.replace(self.file)
        finally:
            draft.unlink(missing_ok=True)


def read_text(file: Path) -> str | None:
    """Returns a file's text, or None if the file is missing.

    Line ends and a byte order mark are normalized, so that what an editor or a checkout did to them
    does not count as a change.
    """
    if not file.exists():
        return None
    text = file.read_bytes().decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    return text.rstrip("\n") + "\n"


def _header(name: str) -> str:
    """Returns the comment that marks a file as generated.

    The comment names the file, so that a user's copy under another name is never deleted.
    """
    if name == "__init__.py":
        return "# Generated by schemagen. Do not edit."
    return f"# Generated by schemagen from the schema {name}. Do not edit."


def _is_ours(file: Path, text: str) -> bool:
    return _header(file.name) in text.split("\n", 20)[:20]  # A licence may have been put on top.


def pending_changes(project: Project, schemas: Sequence[LoadedSchema]) -> list[FileChange]:
    """Returns the changes that would bring the generated folder up to date.

    Call this within `project.importable()`.
    """
    changes = []
    for schema in schemas:
        file = project.generated / schema.file.name
        old = read_text(file)
        new = emit(schema, _header(file.name))
        if old != new:
            foreign = old is not None and not _is_ours(file, old)
            changes.append(FileChange(file, old, new, foreign))

    package = project.generated / "__init__.py"
    if schemas and not package.exists() and project.generated != project.root:
        changes.append(FileChange(package, None, _header(package.name) + "\n"))
    return changes + _orphans(project)


def _orphans(project: Project) -> list[FileChange]:
    """Returns a deletion for each generated module whose schema is gone."""
    current = {file.name for file in project.schema_files()} | {"__init__.py"}
    orphans = []
    for file in sorted(project.generated.glob("*.py")):
        if file.name in current or not file.is_file():
            continue
        old = read_text(file)
        if old is not None and _is_ours(file, old):
            orphans.append(FileChange(file, old, None))
    return orphans
