"""Renders a schema as a Python module. The same schema always gives the same bytes."""

import functools
import itertools
import textwrap
from pathlib import Path

import jinja2

from schemagen.compiler.load import LoadedSchema
from schemagen.compiler.typenames import split_type
from schemagen.core.paths import quote
from schemagen.core.spec import ABI, Role, Spec
from schemagen.core.vartypes import NNX_LINEAGE

_WIDTH = 88
_SAVED = {Role.EPHEMERAL: "no", Role.FROZEN: "checksums"}


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["quote"] = quote
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def emit(schema: LoadedSchema, header: str) -> str:
    spec = schema.spec
    custom = sorted({t for c in spec.collections for t in c.types} - NNX_LINEAGE.keys())
    places = {name: split_type(name) for name in custom}
    modules = sorted({module for module, _ in places.values()})
    aliases = {module: f"_module{number}" for number, module in enumerate(modules)}
    classes = {name: f"{aliases[module]}.{inner}" for name, (module, inner) in places.items()}
    return render(
        "module.py.jinja",
        header=header,
        abi=ABI,
        spec=spec,
        docstring=_docstring(schema),
        aliases=aliases,
        classes=classes,
    )


def _docstring(schema: LoadedSchema) -> str:
    spec = schema.spec
    text = schema.doc or f"Saves and restores the state of schema {spec.name}."
    lines = [part for line in text.split("\n") for part in _wrap(line)]
    lines += ["", f"Schema version {spec.version}, layout {spec.layout}.", "", *_table(spec)]
    escaped = (
        "".join(c if c.isprintable() and c != "\\" else repr(c)[1:-1] for c in line.rstrip())
        for line in lines
    )
    body = "\n".join(escaped).replace('"""', r"\"\"\"")
    return f"\\{body}" if body.startswith('"') else body


def _wrap(line: str) -> list[str]:
    if len(line) <= _WIDTH - 3:
        return [line]
    return textwrap.wrap(line, _WIDTH - 3, break_long_words=False, break_on_hyphens=False)


def _table(spec: Spec) -> list[str]:
    rows = [["Collection", "Role", "Saved", "Types", "Under"]]
    for c in spec.collections:
        columns = [c.name], [c.role.value], [_SAVED.get(c.role, "yes")], c.types or ["any"]
        rows += map(list, itertools.zip_longest(*columns, c.under or ["the root"], fillvalue=""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]
