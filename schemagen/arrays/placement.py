"""Where an array lies on a mesh and its replicas, and how it moves between host and devices."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from schemagen.arrays.encodings import is_key, plain
from schemagen.arrays.regions import (
    Array,
    Pieces,
    Region,
    local_regions,
    to_index,
    to_region,
    whole,
)
from schemagen.plan.dtypes import Shape

HOST_MEMORY = ("pinned_host", "unpinned_host")  # JAX's memory kinds that are not a device's own.


def on_host(value: Any) -> bool:
    """Returns whether a value belongs on the host rather than on a device.

    An abstract value belongs there if JAX would narrow its dtype, as it does float64 by default.
    """
    if isinstance(value, jax.ShapeDtypeStruct) and not is_key(value):
        return bool(jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype)
    return not isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_unreduced(value: Any) -> bool:
    """Returns whether an array's value is the sum of what its devices hold."""
    if isinstance(value, jax.core.Tracer):
        return False
    sharding = getattr(value, "sharding", None)
    return isinstance(sharding, NamedSharding) and bool(sharding.spec.unreduced)


def transfers_allowed() -> contextlib.AbstractContextManager[object]:
    """Returns a context that lifts JAX's transfer guard on this thread.

    The guard is for the training loop, and moving values is what a save or a restore is for.
    """
    return jax.transfer_guard("allow")


def replicated(mesh: Mesh | None) -> Sharding:
    """Returns the sharding that copies an array to every device of `mesh`.

    Without a mesh, a single host uses its first device, and several hosts use all devices.
    """
    if mesh is None and jax.process_count() == 1:
        device: Sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return device
    return NamedSharding(mesh or Mesh(jax.devices(), ("devices",)), PartitionSpec())


def local_shards(value: Any) -> dict[Region, Any]:
    """Returns this host's distinct shards by region, without moving them to the host."""
    data = plain(value)
    if not isinstance(data, jax.Array) or is_host_local(data):
        return {whole(np.shape(value)): data}
    if data.sharding.num_devices == 1 and data.is_fully_addressable:
        return {whole(value.shape): data}
    shards = {}
    for shard in reversed(data.addressable_shards):  # Reversed, so the first replica wins.
        shards[to_region(shard.index, value.shape)] = shard.data
    return shards


def new_handle(array: jax.Array) -> jax.Array:
    """Returns another array object over the same device memory.

    JAX caches a host copy on the object that is read. Reading a throwaway one lets that copy be
    freed.
    """
    shards = [array]
    if array.sharding.num_devices > 1:
        shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def to_host(value: Any) -> Array:
    """Returns a value as a NumPy array, without leaving a cached host copy on the original."""
    if isinstance(value, jax.Array):
        with transfers_allowed():  # The caller may be a thread of a pool.
            return np.asarray(new_handle(value))
    return np.asarray(value)


def is_host_local(array: jax.Array) -> bool:
    """Returns whether each of several hosts has its own array, instead of one global array."""
    return jax.process_count() > 1 and array.is_fully_addressable


def global_sharding(value: Any) -> Sharding | None:
    """Returns the sharding of a global array, or None if each host has its own value."""
    if isinstance(value, jax.Array) and not is_host_local(value):
        return value.sharding
    return None


def to_device(
    pieces: Pieces, shape: Shape, sharding: Sharding | None, key_dtype: Any = None
) -> jax.Array:
    """Builds a JAX array from this host's pieces.

    Without a sharding the array is not tied to a device, just as a newly created one is not. With
    `key_dtype`, the pieces are key data, and the result is a typed PRNG key.
    """
    sample = next(iter(pieces.values()))
    if sharding is None:
        data = jax.device_put(sample)
    else:
        data = jax.make_array_from_callback(
            shape + sample.shape[len(shape) :],
            sharding,
            lambda index: pieces[to_region(index, shape)],
        )
    if key_dtype is not None:
        data = jax.random.wrap_key_data(data, dtype=key_dtype)
    array: jax.Array = data
    return array


def place(value: Any, sharding: Sharding | None) -> Any:
    """Moves a whole array to `sharding`, unless it is there already."""
    if sharding is None or not isinstance(value, jax.Array):
        return value
    if value.committed and value.sharding == sharding:
        return value
    if sharding.is_fully_addressable or not value.is_fully_addressable:
        return jax.device_put(value, sharding)
    # From one host to many, `device_put` is a collective. So each host cuts out its own shards.
    data = to_host(plain(value))
    pieces = {region: data[to_index(region)] for region in local_regions(value.shape, sharding)}
    key_dtype = value.dtype if is_key(value) else None
    return to_device(pieces, value.shape, sharding, key_dtype)


def weaken(array: jax.Array) -> jax.Array:
    """Returns the array with a weak type, if its dtype can have one.

    Without it, `scale * x` would promote a bfloat16 `x` to float32 after a restore.
    """
    if array.dtype not in map(jax.dtypes.canonicalize_dtype, (int, float, complex)):
        return array
    sharding = array.sharding
    strong = array
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        auto = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        strong = jax.device_put(array, sharding.update(mesh=auto))
    with jax.set_mesh(None):
        weak: jax.Array = _overwrite_weak_zeros(strong)
    return jax.device_put(weak, sharding) if array.committed else weak


@jax.jit
def _overwrite_weak_zeros(array: jax.Array) -> jax.Array:
    python_zero = np.zeros((), array.dtype).item()
    return jnp.full(array.shape, python_zero).at[...].set(array)


@functools.lru_cache(4096)
def holders(sharding: Sharding | None, shape: Shape, rank: int) -> dict[Region, list[int]]:
    """Returns the hosts that hold each region of the first `rank` axes of an array.

    A `sharding` of None stands for a host value, which every host holds whole.
    """
    if sharding is None:
        return {whole(shape[:rank]): list(range(jax.process_count()))}
    found: dict[Region, set[int]] = {}
    device: Any
    for device, index in sharding.devices_indices_map(shape).items():
        found.setdefault(to_region(index, shape[:rank]), set()).add(device.process_index)
    return {region: sorted(hosts) for region, hosts in found.items()}


def first_mesh(shardings: Iterable[object]) -> Mesh | None:
    """Returns the first concrete mesh among these shardings, or None."""
    for sharding in shardings:
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return sharding.mesh
    return None


class Replica(NamedTuple):
    """One data-parallel replica: the devices at one index of the mesh's first axis."""

    mesh: Mesh
    number: int
    job_mesh: Mesh | None = None  # The job's own mesh, if `mesh` has its devices in another order.

    @property
    def hosts(self) -> frozenset[int]:
        return frozenset(device.process_index for device in self.mesh.devices[self.number].flat)


def replicas(mesh: Mesh) -> list[Replica]:
    """Splits a mesh into its replicas. As in Orbax, a mesh with one axis is one replica."""
    if mesh.devices.ndim == 1:
        mesh = Mesh(mesh.devices[None], ("replica of " + str(mesh.axis_names[0]), *mesh.axis_names))
    return [Replica(mesh, number) for number in range(len(mesh.devices))]


def as_written(present: list[Replica], positions: Sequence[list[int] | None]) -> list[Replica]:
    """Returns the replicas with each host at the mesh position that its local disk was saved from.

    Process indices may change between two starts. `positions` has, for each host, the places in
    the flattened mesh that its disk holds the shards of, or None if that is not known. For two
    hosts of one device each, `[[1], [0]]` swaps the devices, and `[[0], None]` changes nothing.
    """
    job_mesh = present[0].mesh
    devices = list(job_mesh.devices.flat)
    by_host: dict[int, list[Any]] = {}
    for device in devices:
        by_host.setdefault(device.process_index, []).append(device)
    moved: dict[int, Any] = {}
    for host, places in enumerate(positions):
        if places is not None and len(places) == len(by_host.get(host, ())):
            moved.update(zip(places, by_host.get(host, ()), strict=True))
    placed = set(moved.values())
    others = (device for device in devices if device not in placed)
    order = [moved.get(place) or next(others, None) for place in range(len(devices))]
    if order == devices or set(order) != set(devices):
        return present
    mesh = Mesh(np.array(order).reshape(job_mesh.devices.shape), job_mesh.axis_names)
    return [Replica(mesh, replica.number, job_mesh) for replica in present]
