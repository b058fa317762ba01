"""Finds the numbers that a function or an object was made from, such as a schedule's rate.

It leaves out what may differ between two starts of one script: addresses, paths and secrets.
"""

import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from schemagen.arrays import encodings
from schemagen.fields import Json
from schemagen.history.masking import is_secret_name
from schemagen.history.traits import Trait

_MAX_VALUES = 1000
_MAX_DEPTH = 32
_WORD = re.compile(r"[A-Za-z_]{1,16}")  # Such as "cosine". No path, id or token looks like that.


def of_class(kind: type) -> Trait:
    return Trait(_versions([kind.__module__]), {"": kind.__name__})


def of_value(value: object, skipped: Set[int]) -> Trait:
    """`skipped` has the ids of objects that are compared elsewhere."""
    search = _Search(skipped)
    search.visit("", value, frozenset(), 0)
    return Trait(f"{sys.version_info[:2]} {_versions(search.modules)}", search.values)


def arguments_of(value: object) -> list[str]:
    """The parameters of its class."""
    try:
        parameters = inspect.signature(type(value)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind < each.VAR_KEYWORD]


def _versions(modules: Iterable[str]) -> str:
    packages = sorted({module.partition(".")[0] for module in modules})
    versions = [(name, getattr(sys.modules.get(name), "__version__", None)) for name in packages]
    return ", ".join(f"{name} {version}" for name, version in versions if version)


class _Search:
    def __init__(self, skipped: Set[int]) -> None:
        self.values: Json = {}
        self.modules: set[str] = set()
        self._open = set(skipped)
        self._visits = 0

    def visit(self, name: str, item: Any, used: Set[str], depth: int) -> None:
        """`used` has the names that the enclosing function mentions."""
        self._visits += 1
        if self._visits > _MAX_VALUES or depth > _MAX_DEPTH or id(item) in self._open:
            return
        plain = _plain(item, name.rpartition(".")[2])
        if plain is not None:
            self.values[name] = plain
            return
        if isinstance(item, types.FunctionType):
            self.modules.add(item.__module__ or "")
            self.values[f"{name}.function"] = item.__name__
            used = _names_in(item.__code__)
        elif isinstance(item, types.MethodType):
            used = _names_in(getattr(item.__func__, "__code__", None))
        self._open.add(id(item))
        for key, part in _parts(item, used):
            self.visit(f"{name}.{key}", part, used, depth + 1)
        self._open.remove(id(item))


def _plain(item: Any, name: str) -> Any:
    if isinstance(item, jax.Array | np.ndarray | np.generic):
        return _of_array(item)
    if isinstance(item, float):
        return float(item)
    if isinstance(item, int) and abs(item) < 2**63:
        return item if isinstance(item, bool) else int(item)
    if isinstance(item, str) and _WORD.fullmatch(item) and not is_secret_name(name):
        return str(item)
    return None


def _of_array(array: Any) -> Any:
    if array.dtype == object or array.size > _MAX_VALUES:
        return str(array.shape)
    if not getattr(array, "is_fully_addressable", True):
        return str(array.shape)
    values = np.asarray(encodings.plain(array))
    if values.size == 1 and jax.numpy.issubdtype(values.dtype, jax.numpy.floating):
        return float(values.item())
    return hashlib.sha256(values.tobytes()).hexdigest()[:12]


def _names_in(code: types.CodeType | None) -> set[str]:
    if code is None:
        return set()
    return {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}


def _parts(item: Any, used: Set[str]) -> Iterable[tuple[object, Any]]:
    if isinstance(item, types.FunctionType):
        return _parts_of_function(item)
    if isinstance(item, types.MethodType):
        return [("self", item.__self__)]
    if isinstance(item, functools.partial):
        return [("func", item.func), *enumerate(item.args), *item.keywords.items()]
    if isinstance(item, list | tuple):
        return enumerate(item[:_MAX_VALUES])
    if isinstance(item, Mapping):  # A function that holds all the flags depends on few of them.
        return [(key, item[key]) for key in item if _is_used_key(key, used)]
    if isinstance(item, type | types.ModuleType):
        return []
    attributes = getattr(item, "__dict__", {})
    names = used or arguments_of(item)
    return [(name, attributes[name]) for name in sorted(names) if name in attributes]


def _is_used_key(key: object, used: Set[str]) -> bool:
    if isinstance(key, str):
        return key in used or "items" in used
    return isinstance(key, int | float)


def _parts_of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
    if function.__name__ == "<lambda>":  # It has no name to tell it by.
        yield "defaults", function.__defaults__
        yield "constants", [each for each in code.co_consts if isinstance(each, int | float)]
