"""Tells whether two shards are equal, without moving either off its device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from schemagen.arrays.encodings import plain
from schemagen.arrays.placement import HOST_MEMORY
from schemagen.arrays.regions import Region, to_region
from schemagen.plan import dtypes

Fingerprints = dict[Region, list[int]]  # One for each of this host's copies of the region.

_GOLDEN = 0x9E3779B1


class Started(NamedTuple):
    """Fingerprints that the devices are computing. It keeps the array itself not alive."""

    regions: list[Region]  # Of each device.
    results: jax.Array

    def wait(self) -> Fingerprints:
        found: Fingerprints = {}
        for region, result in zip(self.regions, np.asarray(self.results).tolist(), strict=True):
            found.setdefault(region, []).append(result)
        return found


def is_on_devices(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.sharding.memory_kind not in HOST_MEMORY


def start(array: jax.Array) -> Started:
    """It does not wait. A device reads its shard before any later step to which that is donated."""
    with jax.set_mesh(None):
        shards = plain(array).addressable_shards
        sharding, fingerprint_each = _program(tuple(shard.device for shard in shards))
        # Seen as copies of one array, the shards need one program, whatever their own mesh.
        pieces = [shard.data for shard in shards]
        copies = jax.make_array_from_single_device_arrays(pieces[0].shape, sharding, pieces)
        results = fingerprint_each(copies)
    return Started([to_region(shard.index, array.shape) for shard in shards], results)


@functools.lru_cache(64)
def _program(devices: tuple[Any, ...]) -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """It runs on this host's devices alone, and is compiled once for each shape and dtype."""
    mesh = Mesh(devices, ("devices",))
    on_each = jax.shard_map(
        lambda shard: fingerprint(shard)[None],
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec("devices"),
        check_vma=False,
    )
    return NamedSharding(mesh, PartitionSpec()), jax.jit(on_each)


def fingerprint(shard: jax.Array) -> jax.Array:
    """32 bits, which any change to one word changes, and any other change all but surely."""
    if jnp.iscomplexobj(shard):
        return fingerprint(shard.real) + jnp.uint32(_GOLDEN) * fingerprint(shard.imag)
    words = _words(shard)
    positions = _positions(words.shape)
    mixed = words + positions * jnp.uint32(_GOLDEN)
    # MurmurHash3's last step. In a plain sum, two flipped signs would cancel.
    mixed = (mixed ^ (mixed >> 16)) * jnp.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 13)) * jnp.uint32(0xC2B2AE35)
    # With two operands, XLA's CPU backend fuses the sum too, and so needs no copy of the shard.
    zero, axes = jnp.uint32(0), tuple(range(words.ndim))
    sums = jax.lax.reduce((mixed ^ (mixed >> 16), positions), (zero, zero), _add_pairs, axes)
    total: jax.Array = sums[0] + sums[1]
    return total


def _add_pairs(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    return first[0] + second[0], first[1] + second[1]


def _positions(shape: dtypes.Shape) -> jax.Array:
    """Of each element in row-major order. Flattening the shard instead would copy it."""
    positions = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        along_axis = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        positions = positions * jnp.uint32(size % 2**32) + along_axis
    return positions


def _words(shard: jax.Array) -> jax.Array:
    bits = dtypes.BITS[str(shard.dtype)]
    if bits < 8 or shard.dtype == jnp.bool_:
        return _words(shard.astype(jnp.float32))
    return jax.lax.bitcast_convert_type(shard, f"uint{min(bits, 32)}").astype(jnp.uint32)
