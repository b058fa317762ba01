"""Renders a schema as a Python module. The same schema always gives the same bytes."""

import functools
from pathlib import Path

import jinja2

from schemagen.plan.paths import quote
from schemagen.plan.spec import ABI, Collection, Spec
from schemagen.plan.vartypes import NNX_LINEAGE
from schemagen.schema.compiler import docstrings
from schemagen.schema.compiler.load import LoadedSchema
from schemagen.schema.compiler.typenames import split_type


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
    environment.filters["one_line"] = _one_line
    environment.filters["tuple_literal"] = _tuple_literal
    environment.tests["fitting"] = _fits
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def emit(schema: LoadedSchema, header: str) -> str:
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
        docstring=docstrings.module_docstring(spec, schema.doc),
        notes=docstrings.function_notes(spec),
        aliases=aliases,
        classes=classes,
    )


def _custom_types(spec: Spec) -> list[str]:
    """The Variable types that the schema names, other than Flax's own."""
    names: set[str] = set()
    for collection in spec.collections:
        names.update(collection.types)
    return sorted(names - NNX_LINEAGE.keys())


def _fits(line: str) -> bool:
    """Whether a formatter leaves this line whole. Beyond ASCII, a character may count double."""
    return line.isascii() and len(line) <= docstrings.WIDTH


def _one_line(collection: Collection) -> str:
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
