"""Marks a state as it is now, quickly, and without keeping its arrays alive.

A JAX array never changes. So if the same arrays are still there later, so are the same values.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from schemagen.state import containers, generators
from schemagen.state.nnx_types import is_module, is_variable

# NumPy's arrays do change, so they are copied, up to these limits.
_MAX_COPIES = 128
_MAX_COPIED_BYTES = 1 << 20


class _Words(NamedTuple):
    generator: Any
    words: bytes


class _Inside:
    """What a module holds. Finding that is slow, so it is done once."""

    def __init__(self, module: Any) -> None:
        self._attributes = []
        self._others = []
        variables = []
        for container in containers.walk(module):
            if is_module(container.item):
                self._attributes.append(vars(container.item).values())
            elif isinstance(container.item, list | dict):
                self._attributes.append(_view(container.item))
            for item in container.contents.values():
                if is_variable(item):
                    variables.append(item)
                elif isinstance(item, np.ndarray) or generators.is_generator(item):
                    self._others.append(item)
        self._getters = []
        for variable in variables:
            if isinstance(variable.get_raw_value(), jax.Array):
                self._getters.append(variable.get_raw_value)
            else:
                self._others.append(variable)

    def tokens(self) -> "_Tokens":
        arrays = list(map(weakref.ref, [get() for get in self._getters]))
        attributes = list(map(tuple, self._attributes))
        return _Tokens(arrays, attributes, _tokens(jax.tree.leaves(self._others)))


def _view(container: list[Any] | dict[Any, Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


class _Tokens(NamedTuple):
    arrays: list[Any]
    attributes: list[tuple[Any, ...]]
    others: list[Any]

    def are_same(self, other: "_Tokens") -> bool:
        pairs = [(self.arrays, other.arrays), (self.others, other.others)]
        pairs += zip(self.attributes, other.attributes, strict=True)  # type: ignore[arg-type]
        return all(len(a) == len(b) and all(map(_are_same, a, b)) for a, b in pairs)


class Mark(NamedTuple):
    treedef: Any
    leaves: list[Any]  # A token for each.
    modules: list[tuple["weakref.ref[_Inside]", _Tokens]]

    def state(self) -> Any:
        """The state as it was marked, or None if any of it is gone or has changed."""
        for reference, tokens in self.modules:
            inside = reference()
            if inside is None or not tokens.are_same(inside.tokens()):
                return None
            if any(_revive(token) is None for token in tokens.arrays):
                return None
        leaves = [_revive(token) for token in self.leaves]
        if any(leaf is None for leaf in leaves):
            return None
        return jax.tree.unflatten(self.treedef, leaves)


class Marker:
    def __init__(self) -> None:
        self._has_modules: bool | None = None
        self._insides: dict[int, _Inside] = {}  # By the id of the module, while that lives.
        self._misses = 0  # How many marks in a row have met a new module.

    def mark(self, state: Any) -> Mark | None:
        """None if that would be slow."""
        if isinstance(state, Mapping) and not is_module(state) and type(state) is not dict:
            state = dict(state) if jax.tree_util.all_leaves([state]) else state
        is_leaf = None if self._has_modules is False else is_module
        leaves, treedef = jax.tree.flatten(state, is_leaf=is_leaf)
        modules = list(filter(is_module, leaves)) if is_leaf else []
        self._has_modules = bool(modules)
        try:
            return Mark(treedef, _tokens(leaves), self._mark_modules(modules))
        except (OverflowError, TypeError):
            return None

    def _mark_modules(self, modules: Sequence[Any]) -> list[tuple[Any, _Tokens]]:
        new = [module for module in modules if id(module) not in self._insides]
        self._misses = self._misses + 1 if new else 0
        if self._misses > 2:
            raise OverflowError("the loop builds its modules anew at each step")
        for module in new:
            self._insides[id(module)] = _Inside(module)
            weakref.finalize(module, self._insides.pop, id(module), None)
        insides = [self._insides[id(module)] for module in modules]
        return [(weakref.ref(inside), inside.tokens()) for inside in insides]

    def forget(self) -> None:
        self._insides.clear()


@functools.cache
def _is_array(kind: type) -> bool:
    return issubclass(kind, jax.Array)


def _tokens(leaves: Sequence[Any]) -> list[Any]:
    """Raises OverflowError if there is too much to copy."""
    kinds = set(map(type, leaves))
    arrays = set(filter(_is_array, kinds))
    if arrays == kinds:
        return list(map(weakref.ref, leaves))
    others = [leaf for leaf in leaves if type(leaf) not in arrays]
    copied = [leaf.nbytes for leaf in others if isinstance(leaf, np.ndarray)]
    if len(copied) > _MAX_COPIES or sum(copied) > _MAX_COPIED_BYTES:
        raise OverflowError("too much lies in NumPy's arrays")
    return [weakref.ref(leaf) if type(leaf) in arrays else _token(leaf) for leaf in leaves]


def _token(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if generators.is_generator(leaf):
        return _Words(leaf, generators.to_words(leaf).tobytes())
    return weakref.ref(leaf) if is_module(leaf) else leaf


def _revive(token: Any) -> Any:
    if isinstance(token, _Words):
        return token.generator if token == _token(token.generator) else None
    leaf = token() if isinstance(token, weakref.ref) else token
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return None
    return leaf


def _are_same(first: Any, second: Any) -> bool:
    """Two weak references to one object are one reference."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    return first is second or (isinstance(first, _Words) and first == second)
