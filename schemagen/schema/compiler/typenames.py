"""Looks a type or a function up in source code, since importing its module would import JAX."""

import ast
import keyword
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from schemagen.errors import did_you_mean
from schemagen.plan.vartypes import NNX_LINEAGE


class TypeLocation(NamedTuple):
    module: str  # What to import.
    attribute: str  # The dotted path within it.


def split_type(name: str) -> TypeLocation:
    parts = name.split(".")
    depth = max(len(_find_modules(parts[:-1])), 1)
    # Beyond what can be found here, go by convention: a capital starts the name of a class.
    while depth < len(parts) - 1 and not parts[depth][:1].isupper():
        depth += 1
    return TypeLocation(".".join(parts[:depth]), ".".join(parts[depth:]))


def why_unknown(name: str, vouched: bool = False) -> str | None:
    """The reason why `name` is no type, or None. Call this within `project.importable()`.

    A type that is `vouched` for may lie in a package that is not installed.
    """
    if name in NNX_LINEAGE:
        return None
    parts = name.split(".")
    unknown = f"unknown type {name!r}"
    if "/" in name:
        return f"{unknown}; a path goes in `under=`"
    if not all(is_python_name(part) for part in parts):
        return unknown + did_you_mean(name, NNX_LINEAGE)
    if len(parts) == 1 or parts[0] == "nnx":
        hint = did_you_mean(f"nnx.{parts[-1]}", NNX_LINEAGE)
        return unknown + (hint or '; write "nnx.Param" or "my.module.Counter"')

    module, attribute = split_type(name)
    module_parts = module.split(".")
    found = _find_modules(module_parts)
    if vouched and not found:
        return None
    if len(found) < len(module_parts):
        return f"{unknown}: there is no module {module!r}{did_you_mean(name, NNX_LINEAGE)}"
    defined = _top_level_names(found[-1])
    if defined is None or attribute.partition(".")[0] in defined:
        return None
    hint = ""
    if did_you_mean(attribute, defined):  # With the module in front, any two names look alike.
        hint = did_you_mean(name, [f"{module}.{each}" for each in defined])
    return f"{unknown}: {module} does not define it{hint}"


def why_no_function(name: str) -> str | None:
    """The reason why "module:function" names nothing, or None. It needs `project.importable()`."""
    module, _, function = name.partition(":")
    parts = module.split(".")
    found = _find_modules(parts)
    if len(found) < len(parts):
        return f"there is no module {module!r}"
    defined = _top_level_names(found[-1])
    if defined is None or function in defined:
        return None
    return f"{module} does not define {function}{did_you_mean(function, defined)}"


def is_python_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _find_modules(parts: list[str]) -> list[ModuleSpec]:
    """As many packages and modules along `parts` as exist, without running any."""
    found: list[ModuleSpec] = []
    for part in parts:
        if found:
            spec = PathFinder.find_spec(part, list(found[-1].submodule_search_locations or ()))
        else:
            spec = _find_top_level(part)
        if spec is None:
            break
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        found.append(spec)
    return found


def _find_top_level(name: str) -> ModuleSpec | None:
    """Any finder may know a top-level name: that of an editable install, say."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None)
        if spec is not None:
            return spec
    return None


def _top_level_names(spec: ModuleSpec) -> set[str] | None:
    """None if the source does not tell."""
    if spec.origin is None:
        return set()
    try:
        names = set(_bound_names(ast.parse(Path(spec.origin).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return None
    if "*" in names or "__getattr__" in names:
        return None
    return names


def _bound_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.ClassDef() | ast.FunctionDef():
                yield child.name
            case ast.alias():
                yield child.asname or child.name
            case ast.Name(ctx=ast.Store()):
                yield child.id
            case _:
                yield from _bound_names(child)
