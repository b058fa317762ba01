"""The target that a manager keeps for its later restores."""

import weakref
from collections.abc import Callable, Set
from typing import Any

import jax
from jax.sharding import Mesh

from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path
from schemagen.state.flat import Flat
from schemagen.state.target import Target


class KeptTarget:
    def __init__(self, given: object, mesh: Mesh | None, opened: Target) -> None:
        self.is_a_state = opened.factory is None
        # A trace is worth keeping for the restore to come. A state may change until then.
        self._unused = None if self.is_a_state else opened
        self._mesh, self._default_mesh = mesh, opened.mesh
        self._get: Callable[[], object] = lambda: given
        self._is_released = False

    def open(self) -> Target:
        unused, self._unused = self._unused, None
        return unused or Target(self._get(), self._mesh, default_mesh=self._default_mesh)

    def release(self, inventory: Inventory, current: object, but: Set[Path] = frozenset()) -> None:
        """Lets go of the target's saved arrays once training has gone on with another state.

        They still serve as initial values for as long as somebody else keeps them.
        """
        self._unused = None
        if not self.is_a_state or self._is_released or current is self._get():
            return
        self._is_released = True
        flat = Flat(self._get())
        if flat.kind.objects:  # Modules are changed in place, so there is only one state.
            return
        if len(flat.slots) != len(inventory.leaves):  # It has been changed since it was given.
            return
        values = [slot.value for slot in flat.slots]
        references = {}
        for number, (leaf, value) in enumerate(zip(inventory.leaves, values, strict=True)):
            if leaf.is_written and leaf.path not in but and isinstance(value, jax.Array):
                references[number] = weakref.ref(value)
                values[number] = _abstract(value)
        self._get = _Refilled(Flat(flat.rebuild(values, in_place=False)), references)


class _Refilled:
    def __init__(self, abstract: Flat, references: dict[int, Any]) -> None:
        self._abstract = abstract
        self._references = references

    def __call__(self) -> object:
        values = [slot.value for slot in self._abstract.slots]
        for number, reference in self._references.items():
            array = reference()
            if array is not None and not array.is_deleted():
                values[number] = array
        return self._abstract.rebuild(values, in_place=False)


def _abstract(array: jax.Array) -> jax.ShapeDtypeStruct:
    sharding = array.sharding if array.committed else None
    weak_type = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=weak_type)
