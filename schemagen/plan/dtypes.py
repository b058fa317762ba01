"""Element types as strings: NumPy's names, `key<impl>` for PRNG keys, and Python's numbers."""

import math

Shape = tuple[int, ...]

BITS = {
    "bool": 8,
    **{f"int{bits}": bits for bits in (2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": bits for bits in (2, 4, 8, 16, 32, 64)},
    "float4_e2m1fn": 4,
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
    **dict.fromkeys(("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"), 8),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 8),
    **dict.fromkeys(("bfloat16", "float16"), 16),
    "float32": 32,
    "float64": 64,
    "complex64": 64,
    "complex128": 128,
}
PYTHON_SCALARS = {"int": "int64", "float": "float64", "complex": "complex128"}
OPAQUE = "object"  # The dtype of a value that no array can hold.

MAX_AXES = 64  # NumPy's limit.
MAX_ELEMENTS = 2**48  # The limit for one stored array.

_KEY_WORDS = {"key<fry>": 2, "key<rbg>": 4, "key<urbg>": 4}
# TensorStore has no type for these, so their bits travel as bytes.
STORED_AS_BYTES = frozenset({"uint2", "uint4", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3"})


def is_key(dtype: str) -> bool:
    """Returns whether `dtype` is that of a typed PRNG key."""
    return dtype.startswith("key<")


def is_integer(dtype: str) -> bool:
    """Returns whether `dtype` is a signed, an unsigned or a Python integer."""
    return dtype.startswith(("int", "uint"))


def is_floating(dtype: str) -> bool:
    """Returns whether `dtype` is a real floating-point type of any width."""
    return dtype.startswith(("float", "bfloat"))


def is_inexact(dtype: str) -> bool:
    """Returns whether `dtype` is a floating-point type, real or complex."""
    return is_floating(dtype) or dtype.startswith("complex")


def interchangeable(stored: str, wanted: str) -> bool:
    """Returns whether a `stored` value may be restored as `wanted` without a `Cast`.

    A Python number has no width until `jit` gives it one, so it matches several dtypes.
    """
    if stored == "float":
        return wanted in ("float", "float32", "float64")
    if "complex" in (stored, wanted):
        return stored.startswith("complex") and wanted.startswith("complex")
    if wanted == "float":
        return is_floating(stored)
    if "int" in (stored, wanted):
        return is_integer(stored) and is_integer(wanted)
    return stored == wanted


def raw_form(shape: Shape, dtype: str) -> tuple[Shape, str]:
    """Returns the shape and dtype of the plain array that holds the same bits.

    A `key<fry>` of shape (3,) is a `uint32` of shape (3, 2).
    """
    if dtype in _KEY_WORDS:
        return (*shape, _KEY_WORDS[dtype]), "uint32"
    if dtype in STORED_AS_BYTES:
        return shape, "uint8"
    return shape, dtype


def byte_size(shape: Shape, dtype: str) -> int:
    """Returns the size of an array in bytes, counting at least one byte for each element."""
    shape, dtype = raw_form(shape, dtype)
    bits = BITS.get(PYTHON_SCALARS.get(dtype, dtype), 64)
    return math.prod(shape) * max(bits // 8, 1)


def is_too_large(shape: Shape) -> bool:
    """Returns whether a shape has more than `MAX_ELEMENTS` elements.

    Axes of size zero are left out of the product, since NumPy refuses even an empty array if its
    other axes are too large.
    """
    return math.prod(filter(None, shape)) > MAX_ELEMENTS


def describe(shape: Shape, dtype: str) -> str:
    """Returns a dtype and a shape as text, such as `float32[2, 3]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def widens(stored: str, wanted: str) -> bool:
    """Returns whether `wanted` is a wider dtype that holds every value of `stored` exactly."""
    if stored not in BITS or wanted not in BITS or BITS[wanted] <= BITS[stored]:
        return False
    if is_integer(stored) and is_integer(wanted):
        return stored.startswith("uint") or not wanted.startswith("uint")
    if stored == "float8_e8m0fnu" and wanted == "float16":  # Its exponent has more bits.
        return False
    return is_floating(stored) and wanted in ("bfloat16", "float16", "float32", "float64")
