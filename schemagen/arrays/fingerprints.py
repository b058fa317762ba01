"""Tells whether two shards are equal, without moving either off its device."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from schemagen.arrays.encodings import plain
from schemagen.arrays.placement import HOST_MEMORY
from schemagen.arrays.regions import Region, to_region
from schemagen.plan import dtypes
from schemagen.threads import batches

Fingerprints = dict[Region, list[int]]  # One for each of this host's copies of the region.

K = TypeVar("K")

_AT_ONCE = 16  # Arrays of one shape in a call. Each call takes time, and so does compiling more.
_GOLDEN = 0x9E3779B1


class _Launch(NamedTuple):
    """One call of the program. It keeps no array of the state alive."""

    keys: list[Any]
    regions: list[Region]  # Of each device.
    results: jax.Array  # A row for each device, and a column for each array.


def is_on_devices(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.sharding.memory_kind not in HOST_MEMORY


def start(arrays: Mapping[K, jax.Array]) -> Callable[[], dict[K, Fingerprints]]:
    """Returns what waits for them. A device reads a shard before a step to which it is donated."""
    with jax.set_mesh(None):
        alike: dict[object, dict[K, jax.Array]] = defaultdict(dict)
        for key, array in arrays.items():
            alike[array.sharding, array.shape, array.dtype][key] = array
        launches = []
        for group in alike.values():
            for keys in batches(group, lambda key: 1, _AT_ONCE):
                launches.append(_launch({key: group[key] for key in keys}))
    return functools.partial(_wait, launches)


def _launch(alike: Mapping[Any, jax.Array]) -> _Launch:
    first = next(iter(alike.values()))
    shards = first.addressable_shards
    sharding, fingerprint_each = _program(tuple(shard.device for shard in shards))
    # Seen as copies of one array, the shards need one program, whatever their own mesh.
    copies = []
    for array in alike.values():
        pieces = [shard.data for shard in plain(array).addressable_shards]
        copies.append(jax.make_array_from_single_device_arrays(pieces[0].shape, sharding, pieces))
    regions = [to_region(shard.index, first.shape) for shard in shards]
    return _Launch(list(alike), regions, fingerprint_each(copies))


def _wait(launches: Sequence[_Launch]) -> dict[Any, Fingerprints]:
    found: dict[Any, Fingerprints] = defaultdict(dict)
    for keys, regions, results in launches:
        for region, row in zip(regions, np.asarray(results).tolist(), strict=True):
            for key, result in zip(keys, row, strict=True):
                found[key].setdefault(region, []).append(result)
    return dict(found)


@functools.lru_cache(64)
def _program(devices: tuple[Any, ...]) -> tuple[NamedSharding, Callable[..., jax.Array]]:
    """It runs on this host's devices alone, and is compiled once for each shape and dtype."""
    mesh = Mesh(devices, ("devices",))
    fingerprint_once = jax.jit(fingerprint)  # So that it is traced once.
    on_each = jax.shard_map(
        lambda shards: jnp.stack([fingerprint_once(shard) for shard in shards])[None],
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
