"""How each dtype is stored on disk, and conversions between dtypes.

Every encoding keeps the bits of its values. A *piece* is a NumPy array with one region of a leaf.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from schemagen.arrays.regions import Array
from schemagen.plan import dtypes
from schemagen.plan.dtypes import OPAQUE, Shape
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import Layout
from schemagen.plan.spec import Role


def describe(value: Any) -> tuple[Shape, str]:
    """Returns a value's shape and dtype name. A value that cannot be stored is `OPAQUE`."""
    if isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        return tuple(value.shape), _dtype_name(value.dtype)
    for kind in (bool, int, float, complex):
        if isinstance(value, kind):
            return (), kind.__name__
    return (), OPAQUE


@functools.cache
def _dtype_name(dtype: Any) -> str:
    name = str(dtype)
    return name if name in dtypes.BITS or dtypes.is_key(name) else OPAQUE


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns the NumPy dtype that holds a leaf's values on the host: uint32 for a PRNG key."""
    if dtypes.is_key(name):
        return np.dtype(np.uint32)
    return jnp.dtype(dtypes.PYTHON_SCALARS.get(name, name))


def is_key(value: Any) -> bool:
    """Returns whether a value is a typed PRNG key, or the abstract form of one."""
    return hasattr(value, "dtype") and dtypes.is_key(_dtype_name(value.dtype))


def plain(value: Any) -> Any:
    """Returns the key data of a typed PRNG key, and any other value unchanged."""
    return jax.random.key_data(value) if is_key(value) else value


@functools.cache
def key_words(dtype: Any) -> Shape:
    """Returns the trailing axes that the key data of this PRNG key dtype has."""
    return tuple(jax.eval_shape(plain, jax.ShapeDtypeStruct((), dtype)).shape)


def disk_dtype(leaf: Leaf, layout: Layout) -> np.dtype[Any]:
    """Returns the dtype in which a leaf is stored. Encoding a piece only views it as this dtype."""
    # The Linen and MaxText layouts store the step as an int32.
    if leaf.role is Role.STEP and leaf.dtype == "uint32" and layout.one_model:
        return np.dtype(np.int32)
    _, raw_dtype = dtypes.raw_form((), leaf.dtype)
    return numpy_dtype(raw_dtype)


def canonical(piece: Array) -> Array:
    """Returns the piece with every bool stored as 0 or 1, the only bytes that Orbax reads.

    A bool's byte may hold any number, as it does after `np.empty`.
    """
    if piece.dtype.kind != "b" or piece.view(np.uint8).max(initial=0) <= 1:
        return piece
    return np.asarray(piece.view(np.uint8) != 0)


def decode(piece: Array, leaf: Leaf) -> Array:
    """Returns a piece that was read from disk in the dtype of its leaf."""
    dtype = numpy_dtype(leaf.dtype)
    # Orbax's emergency manager holds a 64-bit host value as a pair of words.
    is_in_pairs = piece.ndim > len(leaf.shape) and not dtypes.is_key(leaf.dtype)
    if piece.dtype != dtype or is_in_pairs:
        piece = piece.reshape(-1).view(dtype).reshape(piece.shape[: len(leaf.shape)])
    mask = narrow_mask(dtype)
    if mask is not None:
        piece = np.asarray(piece.view(np.uint8) & mask).view(dtype)
    return piece


@functools.cache
def narrow_mask(dtype: np.dtype[np.generic]) -> int | None:
    """Returns the mask of the bits that a dtype of under 8 bits uses, or None for a wider one.

    Libraries fill the unused bits differently.
    """
    bits = dtypes.BITS.get(str(dtype), 8)
    return (1 << bits) - 1 if bits < 8 else None


def convert(piece: Array, dtype: np.dtype[Any], lossy: bool) -> Array:
    """Converts a piece. Raises OverflowError if a value does not survive, rounding aside.

    Unless `lossy`, uint8 is taken for the raw bytes of a dtype that is stored as bytes, and viewed.
    """
    if piece.dtype == dtype:
        return piece
    if piece.dtype == np.uint8 and str(dtype) in dtypes.STORED_AS_BYTES and not lossy:
        return piece.view(dtype)
    # Kind "V" marks JAX's extra dtypes, such as bfloat16. They are converted by way of float64.
    wide = piece.astype(np.float64) if piece.dtype.kind == "V" else piece
    with np.errstate(all="ignore"):
        converted = wide.astype(dtype)
        survives = _survives(wide, converted)
    if not np.all(survives):
        raise OverflowError(f"the value {wide[~survives].flat[0]} does not fit {dtype}")
    return converted


def _survives(before: Array, after: Array) -> Array:
    """Returns, for each element, whether a conversion did no more than round it."""
    dtype = after.dtype
    if np.iscomplexobj(before) and not np.iscomplexobj(after):
        return np.asarray(before.imag == 0)
    if jnp.issubdtype(dtype, jnp.inexact):
        did_not_overflow = np.isfinite(after) | np.isnan(before)
        return np.where(np.isinf(before), np.isinf(after), did_not_overflow)
    if jnp.issubdtype(dtype, jnp.integer) and before.dtype.kind != "b":
        bits = dtypes.BITS[str(dtype)]
        lowest = -(2 ** (bits - 1)) if jnp.issubdtype(dtype, jnp.signedinteger) else 0
        return np.asarray((before >= lowest) & (before < lowest + 2**bits))
    return np.asarray(True)
