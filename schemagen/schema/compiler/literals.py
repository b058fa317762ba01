"""Writes the default and the type of a declared extra as source code, for the generated module."""

import math
import types
import typing
from typing import Any, Literal

from schemagen.errors import SchemaError
from schemagen.plan.paths import quote

_MAX_DEPTH = 20
_INDENT = "    "
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    dict: ("{", "}"),
}
# The types that a checkpoint stores as they are. An iterator has none of them.
PLAIN_TYPES = (bool, int, float, str, bytes, types.NoneType, *_BRACKETS)


def value_source(value: object, depth: int = 0) -> str:
    """Returns an expression for a plain value, with one item on each line as a formatter has it.

    It raises SchemaError for any other value.
    """
    kind = type(value)
    if kind not in PLAIN_TYPES:
        raise SchemaError(
            f"a default is made of numbers, strings, None, lists, tuples, sets and dicts, and not "
            f"of a {kind.__name__}. Declare an iterator with `Extra()`, or use `default=None`"
        )
    if depth > _MAX_DEPTH:
        raise SchemaError(f"the default is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list | tuple | set | dict):
        return _container_source(value, depth)
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, bytes):
        return f'bytes.fromhex("{value.hex()}")'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value).replace("e+", "e")


def _container_source(value: Any, depth: int) -> str:
    if not value:
        return repr(value)
    items = [value_source(item, depth + 1) for item in value]
    if isinstance(value, dict):
        inner = [value_source(item, depth + 1) for item in value.values()]
        items = [f"{key}: {item}" for key, item in zip(items, inner, strict=True)]
    if isinstance(value, set):
        items.sort()
    if isinstance(value, tuple) and len(items) == 1 and "\n" not in items[0]:
        return f"({items[0]},)"
    opening, closing = _BRACKETS[type(value)]
    body = "".join(f"\n{item}," for item in items).replace("\n", f"\n{_INDENT}")
    return f"{opening}{body}\n{closing}"


def type_source(annotation: object, modules: set[str]) -> str:
    """Returns the source of a type, and adds the modules that it names to `modules`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return "Any"
    if annotation is None or annotation is types.NoneType:
        return "None"
    if annotation is ...:
        return "..."
    if origin is Literal:
        return f"Literal[{', '.join(map(value_source, arguments))}]"
    if origin is typing.Annotated:
        return type_source(arguments[0], modules)
    if origin is None:
        return _class_source(annotation, modules)
    inner = [type_source(argument, modules) for argument in arguments]
    if origin in (typing.Union, types.UnionType):
        return " | ".join(inner)
    outer = _class_source(origin, modules)
    return f"{outer}[{', '.join(inner)}]" if inner else outer


def _class_source(cls: object, modules: set[str]) -> str:
    if not isinstance(cls, type) or "<locals>" in cls.__qualname__:
        raise SchemaError(
            f"generated code cannot name the type {cls!r}. Write a class that can be imported, "
            "without quotes, or a bare `Extra`"
        )
    if cls.__module__ == "builtins":
        return cls.__qualname__
    modules.add(cls.__module__)
    return f"{cls.__module__}.{cls.__qualname__}"
