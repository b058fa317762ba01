"""Builds the tree that a state has on disk, with real or abstract values, or says why it cannot."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from schemagen.arrays import encodings, placement
from schemagen.errors import StateError, listing
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import collisions
from schemagen.plan.paths import format_path
from schemagen.plan.spec import Role
from schemagen.state.flat import Flat, Slot
from schemagen.state.survey import Survey
from schemagen.state.target import Target


def build(survey: Survey, value_of: Callable[[int, Leaf], Any]) -> Any:
    """Returns the on-disk tree, with `value_of(number, leaf)` for each leaf that is written."""
    require_writable(survey)
    values = {}
    for number, leaf in enumerate(survey.inventory.leaves):
        if leaf.disk:
            values[number] = value_of(number, leaf)
    return jax.tree.map(values.get, survey.skeleton)


def require_writable(survey: Survey) -> None:
    """Raises if the survey has no on-disk tree, as with an `nnx.State` in the Linen layout."""
    if survey.skeleton is None:
        raise StateError(
            'Layout "linen" needs the live optimizer, since an nnx.State has lost its empty '
            "states. Pass the modules themselves, or a function that builds them."
        )


def require_distinct_names(leaves: Sequence[Leaf]) -> None:
    """Raises if Orbax would store two leaves under one name."""
    faults = [text for _, text in collisions(leaves)]
    if faults:
        raise StateError(f"This state cannot be saved:{listing(faults)}", faults)


def require_concrete(slots: Sequence[Slot], leaves: Sequence[Leaf]) -> None:
    """Raises if a leaf that must be saved is abstract, donated or deleted."""
    faults = []
    for slot, leaf in zip(slots, leaves, strict=True):
        if leaf.role is Role.EPHEMERAL:
            continue
        if isinstance(slot.value, jax.core.Tracer):
            faults.append(
                f"{format_path(leaf.path)} is abstract; save outside `jit`, `scan` and `vmap`"
            )
        elif isinstance(slot.value, jax.ShapeDtypeStruct):
            faults.append(f"{format_path(leaf.path)} is abstract")
        elif isinstance(slot.value, jax.Array) and slot.value.is_deleted():
            faults.append(f"{format_path(leaf.path)} was donated or deleted")
    if faults:
        raise StateError(f"These leaves have no value to save:{listing(faults)}", faults)


def concrete_tree(flat: Flat, survey: Survey) -> Any:
    """Returns the on-disk tree with the state's values, each in the dtype that it is stored in."""
    require_distinct_names(survey.inventory.leaves)
    layout = survey.layout

    def encode(number: int, leaf: Leaf) -> Any:
        value = flat.slots[number].value
        dtype = encodings.disk_dtype(leaf, layout)
        if not isinstance(value, jax.Array):
            return encodings.canonical(np.array(value)).view(dtype)
        if encodings.is_key(value) or value.dtype == dtype:
            if layout.typed_keys:
                return value
            return encodings.plain(value)
        # It is stored as another dtype, so the bytes of each shard are reinterpreted on the host.
        pieces = {}
        for region, shard in placement.local_shards(value).items():
            pieces[region] = np.array(placement.to_host(shard)).view(dtype)
        sharding = value.sharding if value.committed else None
        return placement.to_device(pieces, leaf.shape, sharding)

    return build(survey, encode)


def abstract_tree(target: Target, survey: Survey) -> Any:
    """Returns the on-disk tree with a `ShapeDtypeStruct` for each array, for Orbax to restore."""
    layout = survey.layout

    def abstract(number: int, leaf: Leaf) -> jax.ShapeDtypeStruct:
        slot = target.flat.slots[number]
        form = jax.ShapeDtypeStruct(leaf.shape, encodings.disk_dtype(leaf, layout))
        if encodings.is_key(slot.value):
            form = jax.ShapeDtypeStruct(leaf.shape, slot.value.dtype)
            if not layout.typed_keys:
                form = jax.eval_shape(encodings.plain, form)
        elif layout.own_tree and leaf.dtype in dtypes.PYTHON_SCALARS:
            form = jax.eval_shape(lambda: jax.numpy.asarray(slot.value))  # As `jit` makes it.
        if placement.on_host(form):  # With a sharding, Orbax would silently narrow the dtype.
            return form
        sharding = target.sharding(number) or placement.replicated(target.mesh)
        return jax.ShapeDtypeStruct(form.shape, form.dtype, sharding=sharding)

    return build(survey, abstract)
