"""Single values: their type's name, their bits on the host, and the way back to the device."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import NDArray

from schemagen.core import dtypes
from schemagen.core.dtypes import Shape

Array = NDArray[Any]
Region = tuple[tuple[int, int], ...]  # Start and stop, for each axis.
Pieces = Mapping[Region, Array]  # This host's distinct shards. A key's words are a last axis.

OPAQUE = "object"  # The dtype of what is no array.

# JAX's CPU backend adopts a buffer of this alignment without copying it.
_ALIGNMENT = 64
_WORTH_ALIGNING = 1 << 16


def describe(value: Any) -> tuple[Shape, str]:
    if isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return tuple(value.shape), _dtype_name(value.dtype)
    if isinstance(value, bool | int | float):
        return (), "bool" if isinstance(value, bool) else "int" if isinstance(
            value, int
        ) else "float"
    return (), OPAQUE


@functools.cache
def _dtype_name(dtype: Any) -> str:
    name = str(dtype)
    return name if name in dtypes.BITS or dtypes.is_key(name) else OPAQUE


def numpy_dtype(name: str) -> np.dtype[Any]:
    if dtypes.is_key(name):
        return np.dtype(np.uint32)
    return jnp.dtype(dtypes.PYTHON_SCALARS.get(name, name))


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and dtypes.is_key(_dtype_name(value.dtype))


def whole(shape: Shape) -> Region:
    return tuple((0, size) for size in shape)


def to_region(index: tuple[slice, ...] | None, shape: Shape) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=False))


def to_index(region: Region) -> tuple[Any, ...]:
    return (*(slice(*bounds) for bounds in region), ...)


def local_regions(shape: Shape, sharding: jax.sharding.Sharding | None) -> list[Region]:
    if sharding is None or sharding.is_fully_replicated:
        return [whole(shape)]
    indices = sharding.addressable_devices_indices_map(shape).values()
    return list(dict.fromkeys(to_region(index, shape) for index in indices))


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def empty_like_all(arrays: Sequence[Array]) -> list[Array]:
    """Cut from one allocation, which gets huge pages and so is much quicker to fill."""
    sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)
    *starts, total = itertools.accumulate(sizes, initial=0)
    buffer = empty((total,), np.dtype(np.uint8))
    return [
        buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]


def local_shards(value: Any) -> dict[Region, Any]:
    """This host's distinct shards, wherever they are; `np.asarray` fetches one."""
    data = jax.random.key_data(value) if is_key(value) else value
    if not isinstance(data, jax.Array) or is_host_local(data):
        return {whole(np.shape(value)): data}
    return {to_region(s.index, value.shape): s.data for s in reversed(data.addressable_shards)}


def is_host_local(array: jax.Array) -> bool:
    """Whether each of several hosts has an array of its own, in place of one global array."""
    return jax.process_count() > 1 and array.is_fully_addressable


def to_device(
    pieces: Pieces, shape: Shape, sharding: jax.sharding.Sharding | None, key_dtype: Any = None
) -> jax.Array:
    """An array from this host's pieces. Without a sharding it is uncommitted, as a new one is."""
    sample = next(iter(pieces.values()))
    if sharding is None:
        data = jax.device_put(sample)
    else:
        data = jax.make_array_from_callback(
            shape + sample.shape[len(shape) :],
            sharding,
            lambda index: pieces[to_region(index, shape)],
        )
    array: jax.Array = (
        data if key_dtype is None else jax.random.wrap_key_data(data, dtype=key_dtype)
    )
    return array


def place(value: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """Moves a whole array to `sharding`, unless it is there already."""
    if sharding is None or not isinstance(value, jax.Array):
        return value
    if value.committed and value.sharding == sharding:
        return value
    if sharding.is_fully_addressable or not value.is_fully_addressable:
        return jax.device_put(value, sharding)
    # From one host to many, `device_put` is a collective. Each host cuts out its own shards.
    data = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    pieces = {region: data[to_index(region)] for region in local_regions(value.shape, sharding)}
    return to_device(pieces, value.shape, sharding, value.dtype if is_key(value) else None)


def weaken(array: jax.Array) -> jax.Array:
    """Gives back a weak type. Without it `scale * x` would promote a bfloat16 `x` to float32."""
    if array.dtype not in map(jax.dtypes.canonicalize_dtype, (int, float, complex)):
        return array
    sharding, plain = array.sharding, array
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        auto = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        plain = jax.device_put(array, sharding.update(mesh=auto))
    with jax.set_mesh(None):
        weak: jax.Array = _overwrite_weak_zeros(plain)
    return jax.device_put(weak, sharding) if array.committed else weak


@jax.jit
def _overwrite_weak_zeros(array: jax.Array) -> jax.Array:
    return jnp.full(array.shape, np.zeros((), array.dtype).item()).at[...].set(array)


def convert(piece: Array, dtype: np.dtype[Any], lossy: bool) -> Array:
    """Converts a piece. Raises OverflowError if a value does not survive, rounding aside."""
    if piece.dtype == dtype:
        return piece
    if piece.dtype == np.uint8 and str(dtype) in dtypes.STORED_AS_BYTES and not lossy:
        return piece.view(dtype)
    wide = piece.astype(np.float64) if piece.dtype.kind == "V" else piece
    with np.errstate(all="ignore"):
        converted = wide.astype(dtype)
        if np.iscomplexobj(wide) and not np.iscomplexobj(converted):
            kept = wide.imag == 0
        elif jnp.issubdtype(dtype, jnp.inexact):
            kept = np.isfinite(converted) | ~np.isfinite(wide)
        elif jnp.issubdtype(dtype, jnp.integer) and wide.dtype.kind != "b":
            bits, signed = dtypes.BITS[str(dtype)], jnp.issubdtype(dtype, jnp.signedinteger)
            lowest = -(2 ** (bits - 1)) if signed else 0
            kept = (wide >= lowest) & (wide < lowest + 2**bits)
        else:
            return converted
    if not np.all(kept):
        raise OverflowError(f"the value {wide[~kept].flat[0]} does not fit {dtype}")
    return converted
