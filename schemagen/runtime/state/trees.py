"""The on-disk tree of a state: with values, and abstract. One function encodes both."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from schemagen.core import dtypes, layouts
from schemagen.core.errors import StateError, listing
from schemagen.core.inventory import Leaf
from schemagen.core.paths import spell
from schemagen.core.spec import Role
from schemagen.runtime.arrays import values
from schemagen.runtime.state.kinds import Flat, Slot
from schemagen.runtime.state.survey import Survey
from schemagen.runtime.state.target import Target, on_host


def disk_dtype(leaf: Leaf, layout: str) -> str | None:
    """The type that holds the leaf's bits on disk. None for a key that stays typed."""
    if dtypes.is_key(leaf.dtype):
        # Key data suits every Orbax manager, but MaxText and Linen expect their keys typed.
        return None if layouts.named(layout).typed_keys else "uint32"
    if leaf.role is Role.STEP and leaf.dtype == "uint32" and layouts.named(layout).one_model:
        return "int32"
    return dtypes.PYTHON_SCALARS.get(leaf.dtype) or dtypes.raw_form((), leaf.dtype)[1]


def build(survey: Survey, value_of: Callable[[int, Leaf], Any]) -> Any:
    require_writable(survey)
    leaves = enumerate(survey.inventory.leaves)
    return jax.tree.map({n: value_of(n, x) for n, x in leaves if x.disk}.get, survey.skeleton)


def require_writable(survey: Survey) -> None:
    if survey.skeleton is None:
        raise StateError(
            'Layout "linen" needs the live optimizer, since an nnx.State has lost its empty '
            "states. Pass the modules themselves, or a function that builds them."
        )


def require_concrete(slots: Sequence[Slot], leaves: Sequence[Leaf]) -> None:
    faults = []
    for slot, leaf in zip(slots, leaves, strict=True):
        if leaf.role is Role.EPHEMERAL:
            continue
        if isinstance(slot.value, jax.ShapeDtypeStruct | jax.core.Tracer):
            faults.append(f"{spell(leaf.path)} is abstract")
        elif isinstance(slot.value, jax.Array) and slot.value.is_deleted():
            faults.append(f"{spell(leaf.path)} was donated or deleted")
    if faults:
        raise StateError(f"These leaves have no value to save:{listing(faults)}", faults)


def concrete_tree(flat: Flat, survey: Survey) -> Any:
    return build(survey, lambda n, x: _encode(flat.slots[n].value, x, survey.inventory.layout))


def abstract_tree(target: Target, survey: Survey) -> Any:
    layout = survey.inventory.layout

    def abstract(number: int, leaf: Leaf) -> jax.ShapeDtypeStruct:
        slot = target.flat.slots[number]
        name = disk_dtype(leaf, layout)
        if name is None:
            form = jax.ShapeDtypeStruct(leaf.shape, slot.value.dtype)
        elif dtypes.is_key(leaf.dtype):
            form = jax.eval_shape(
                jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, slot.value.dtype)
            )
        elif layouts.named(layout).own_tree and leaf.dtype in dtypes.PYTHON_SCALARS:
            form = jax.eval_shape(lambda: jax.numpy.asarray(slot.value))  # As `jit` makes it.
        else:
            form = jax.ShapeDtypeStruct(leaf.shape, values.numpy_dtype(name))
        # Given a sharding, Orbax would narrow a 64-bit value to 32 bits in silence.
        sharding = None if on_host(form) else target.sharding(slot) or replicated(target.mesh)
        return jax.ShapeDtypeStruct(form.shape, form.dtype, sharding=sharding)

    return build(survey, abstract)


def replicated(mesh: Mesh | None) -> Sharding:
    if mesh is None and jax.process_count() == 1:
        device: Sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return device
    return NamedSharding(mesh or Mesh(jax.devices(), ("devices",)), PartitionSpec())


def _encode(value: Any, leaf: Leaf, layout: str) -> Any:
    name = disk_dtype(leaf, layout)
    if name is None:
        return value
    if dtypes.is_key(leaf.dtype):
        return jax.random.key_data(value)
    if not isinstance(value, jax.Array):
        return np.array(value).view(values.numpy_dtype(name))
    if name == leaf.dtype:
        return value
    shards = values.local_shards(value).items()
    pieces = {region: np.array(shard).view(values.numpy_dtype(name)) for region, shard in shards}
    return values.to_device(pieces, leaf.shape, value.sharding if value.committed else None)
