"""Looks a Variable type up in source code, since importing its module would import JAX."""

import ast
import keyword
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from schemagen.core.errors import did_you_mean
from schemagen.core.vartypes import NNX_LINEAGE


def split_type(name: str) -> tuple[str, str]:
    """The module to import, and the attribute path within it."""
    parts = name.split(".")
    depth = max(len(_find_modules(parts[:-1])), 1)
    # Beyond what can be found here, go by convention: a capital starts the name of a class.
    while depth < len(parts) - 1 and not parts[depth][:1].isupper():
        depth += 1
    return ".".join(parts[:depth]), ".".join(parts[depth:])


def why_unknown(name: str, vouched: bool = False) -> str | None:
    """The reason why `name` is no type, or None. Call this within `project.importable()`.

    A type that is `vouched` for may lie in a package that is not installed.
    """
    if name in NNX_LINEAGE:
        return None
    parts = name.split(".")
    unknown = f"unknown type {name!r}"
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        hint = "; a path goes in `under=`" if "/" in name else did_you_mean(name, NNX_LINEAGE)
        return unknown + hint
    if len(parts) == 1 or parts[0] == "nnx":
        hint = did_you_mean(f"nnx.{parts[-1]}", NNX_LINEAGE)
        return unknown + (hint or '; write "nnx.Param" or "my.module.Counter"')

    module, attribute = split_type(name)
    found = _find_modules(module.split("."))
    if vouched and not found:
        return None
    if len(found) <= module.count("."):
        return f"{unknown}: there is no module {module!r}{did_you_mean(name, NNX_LINEAGE)}"
    defined = _top_level_names(found[-1])
    if defined is None or attribute.partition(".")[0] in defined:
        return None
    choices = [f"{module}.{each}" for each in defined]
    hint = did_you_mean(attribute, defined) and did_you_mean(name, choices)
    return f"{unknown}: {module} does not define it{hint}"


def _find_modules(parts: list[str]) -> list[ModuleSpec]:
    """As many packages and modules along `parts` as exist, without running any."""
    found: list[ModuleSpec] = []
    for part in parts:
        if not found:  # Any finder may know a top-level name: that of an editable install, say.
            specs = (finder.find_spec(part, None) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        else:
            spec = PathFinder.find_spec(part, list(found[-1].submodule_search_locations or ()))
        if spec is None:
            break
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        found.append(spec)
    return found


def _top_level_names(spec: ModuleSpec) -> set[str] | None:
    """None if the source does not tell."""
    if spec.origin is None:
        return set()
    try:
        names = set(_bound_names(ast.parse(Path(spec.origin).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return None
    return None if names & {"*", "__getattr__"} else names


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
