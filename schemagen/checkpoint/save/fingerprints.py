"""Compares arrays where they lie, on their devices, by fingerprints of their shards.

A save uses them to check the copies of a replicated leaf, and to notice a changed Frozen leaf.

A host compares its own copies by itself. Hosts compare theirs through a leaf's *balance*, which
takes 8 bytes. Each of the n hosts that hold a region adds a hash of its copy, and the first of them
also subtracts n times its own hash. If the copies are equal, the hosts' balances add up to zero.
With three hosts whose hashes are a, b and c, the balances are a - 3a, b and c.
"""

import functools
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from schemagen.arrays import encodings, placement, regions
from schemagen.arrays.checksums import Sums, checksum_in_place
from schemagen.arrays.encodings import plain
from schemagen.arrays.placement import HOST_MEMORY
from schemagen.arrays.regions import Array, Region, to_region
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.threads import batches

Fingerprints = dict[Region, list[int]]  # One for each of this host's copies of the region.

K = TypeVar("K")

_AT_ONCE = 16  # Arrays per call. Fewer would need more calls, and more would compile slowly.
_GOLDEN = 0x9E3779B1


class _Launch(NamedTuple):
    """One running call of the fingerprint program. It keeps no array of the state alive."""

    keys: list[Any]
    regions: list[Region]  # The region that each device holds.
    results: jax.Array  # A row for each device, and a column for each array.


def _is_on_devices(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.sharding.memory_kind not in HOST_MEMORY


def start_fingerprints(arrays: Mapping[K, jax.Array]) -> Callable[[], dict[K, Fingerprints]]:
    """Starts to fingerprint the arrays, and returns a function that waits for the results.

    The arrays may be donated at once, since a device reads each shard before it runs the next
    training step.
    """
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
    for keys, shard_regions, results in launches:
        for region, row in zip(shard_regions, np.asarray(results).tolist(), strict=True):
            for key, result in zip(keys, row, strict=True):
                found[key].setdefault(region, []).append(result)
    return dict(found)


@functools.lru_cache(64)
def _program(devices: tuple[Any, ...]) -> tuple[NamedSharding, Callable[..., jax.Array]]:
    """Returns the sharding and the jitted function that fingerprint a shard on each device.

    The function runs on this host's devices alone, and is compiled once for each shape and dtype.
    """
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
    """Returns a 32-bit hash of a shard.

    A change to a single word always changes it, and any other change almost surely does.
    """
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
    """Returns each element's row-major index. Flattening the shard instead would copy it."""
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


class Evidence(NamedTuple):
    """One host's findings on whether the copies of each leaf are equal, by the leaf's index."""

    unequal: set[int]  # The leaves whose copies differ within this host.
    balances: Array  # uint64, so that additions wrap around.


def unequal_leaves(hosts: Sequence[Evidence]) -> set[int]:
    """Returns the indices of the leaves whose copies differ within a host or between hosts."""
    balances = np.sum([evidence.balances for evidence in hosts], axis=0, dtype=np.uint64)
    return set(np.flatnonzero(balances).tolist()).union(*(each.unequal for each in hosts))


class Comparison:
    """A running comparison of the copies of replicated leaves.

    Once it is constructed, the state may change. It keeps none of the state's arrays alive.
    """

    def __init__(self, leaves: Sequence[Leaf], values: Mapping[int, Any]) -> None:
        self._leaves = leaves
        self._shardings: dict[int, Sharding | None] = {}
        on_devices = {}
        self._found: dict[int, Fingerprints] = {}
        for number, value in values.items():
            if not _has_copies(value):
                continue
            sharding = self._shardings[number] = placement.global_sharding(value)
            # Only a global array is surely on devices on every host, so that all hash it alike.
            if sharding is not None and _is_on_devices(value):
                on_devices[number] = value
            else:
                self._found[number] = _on_the_host(value)
        self._wait = start_fingerprints(on_devices)

    def evidence(self) -> Evidence:
        """Waits for the devices, and returns this host's findings."""
        found = self._found | self._wait()
        evidence = Evidence(set(), np.zeros(len(self._leaves), np.uint64))
        for number, by_region in found.items():
            if any(len(set(copies)) > 1 for copies in by_region.values()):
                evidence.unequal.add(number)
            evidence.balances[number] = self._balance(number, by_region)
        return evidence

    def _balance(self, number: int, by_region: Fingerprints) -> int:
        shape = self._leaves[number].shape
        holders = placement.holders(self._shardings[number], shape, len(shape))
        balance = 0
        for region, copies in by_region.items():
            # Hash the fingerprint, or one that is too large could cancel one that is too small.
            digest = hashlib.blake2b(repr((region, copies[0])).encode(), digest_size=8).digest()
            is_first = holders[region][0] == jax.process_index()
            balance += int.from_bytes(digest) * (1 - is_first * len(holders[region]))
        return balance % 2**64


def _has_copies(value: Any) -> bool:
    sharding = placement.global_sharding(value)
    if sharding is None:
        return bool(jax.process_count() > 1)
    shards = placement.holders(sharding, value.shape, value.ndim)
    return bool(sharding.num_devices > len(shards))


def _on_the_host(value: Any) -> Fingerprints:
    shape = np.shape(value)
    data = encodings.plain(value)
    if isinstance(data, jax.Array) and (
        data.is_fully_replicated or not placement.is_host_local(data)
    ):
        copies = [
            (regions.to_region(each.index, shape), each.data) for each in data.addressable_shards
        ]
    else:
        copies = [(regions.whole(shape), data)]
    found: Fingerprints = {}
    for region, copy in copies:
        piece = encodings.canonical(placement.to_host(copy))
        found.setdefault(region, []).append(zlib.crc32(piece.tobytes()))
    return found


class _Known(NamedTuple):
    """A Frozen leaf's checksum shares, with the fingerprints that it had when they were summed."""

    sums: Sums
    fingerprints: Fingerprints


class FrozenSums:
    """A cache of this host's shares of the Frozen leaves' checksums, from one save to the next."""

    def __init__(self) -> None:
        self._known: dict[Path, _Known] = {}

    def of(self, values: Mapping[Path, Any]) -> dict[Path, Sums]:
        """Returns each value's shares, summing again only where the fingerprints have changed."""
        # Identity is no test: an array that shares its memory with NumPy can change in place.
        on_devices = {path: x for path, x in values.items() if _is_on_devices(x)}
        wait = start_fingerprints(on_devices)
        current = wait()
        sums = {}
        for path, known in self._known.items():
            if known.fingerprints == current.get(path):
                sums[path] = known.sums
        sums |= sum_up({path: value for path, value in values.items() if path not in sums})
        self._known = {path: _Known(sums[path], current[path]) for path in current}
        return sums


def sum_up(values: Mapping[Path, Any]) -> dict[Path, Sums]:
    """Returns this host's shares of the checksum of each value, by path."""
    if not values:
        return {}
    sums = checksum_in_place(dict(enumerate(values.values())))
    return dict(zip(values, sums.values(), strict=True))
