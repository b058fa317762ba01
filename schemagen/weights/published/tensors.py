"""Reads the elements of one published tensor, and multiplies FP8 codes by their scales.

*Codes* are the stored values of a quantised weight. Each block of them has one scale.
"""

import math
from typing import Any

import numpy as np

from schemagen.arrays import encodings
from schemagen.arrays.regions import Array
from schemagen.errors import StorageError, UsageError
from schemagen.weights.published import Published
from schemagen.weights.published.headers import DTYPES, StoredTensor
from schemagen.weights.published.sources import Scaling


def read_tensor(name: str, tensor: StoredTensor) -> Array:
    """Reads a whole tensor as it is stored, without applying any scales.

    A local file is memory-mapped, and its pages are released with the array.
    """
    shape = tensor.form.shape
    return _read_stored(name, tensor, 0, math.prod(shape)).reshape(shape)


def read_logical(files: Published, name: str) -> Array:
    """Reads a whole tensor, with FP8 codes multiplied out if `files.scaled` lists it."""
    shape = files.tensors[name].form.shape
    return read_elements(files, name, 0, math.prod(shape)).reshape(shape)


def read_elements(files: Published, name: str, start: int, stop: int) -> Array:
    """Reads a range of a flattened tensor, multiplied out if `files.scaled` lists it."""
    tensor = files.tensors[name]
    if name not in files.scaled:
        return _read_stored(name, tensor, start, stop)
    if start == stop:
        return np.empty(0, np.float32)
    width = tensor.form.shape[-1]
    rows = range(start // width, math.ceil(stop / width))
    values = _multiply_rows(name, tensor, files.scaled[name], rows)
    origin = rows.start * width
    return values.reshape(-1)[start - origin : stop - origin]


def _multiply_rows(name: str, tensor: StoredTensor, scaling: Scaling, rows: range) -> Array:
    """Returns some rows of FP8 codes times their scales. All axes but the last count as rows."""
    *outer_shape, width = tensor.form.shape
    *outer_block, block_width = scaling.block
    codes = _read_stored(name, tensor, rows.start * width, rows.stop * width)
    # Looking a byte up is several times as fast as converting it.
    value_of_byte = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
    values: Array = value_of_byte[codes.view(np.uint8)].reshape(len(rows), width)

    positions = np.unravel_index(np.arange(rows.start, rows.stop), outer_shape)
    blocks = tuple(index // edge for index, edge in zip(positions, outer_block, strict=True))
    scales_of_rows = _read_scales(scaling)[blocks]
    for number, column in enumerate(range(0, width, block_width)):
        values[:, column : column + block_width] *= scales_of_rows[:, number, np.newaxis]
    return values


def _read_scales(scaling: Scaling) -> Array:
    scales = read_tensor(scaling.name, scaling.tensor)
    if scales.dtype == np.uint8:  # An exponent: `s` means `2 ** (s - 127)`.
        scales = scales.view(encodings.numpy_dtype("float8_e8m0fnu"))
    if scales.size == 1:
        scales = scales.reshape((1,) * len(scaling.block))
    return scales.astype(np.float32, copy=False)


def _read_stored(name: str, tensor: StoredTensor, start: int, stop: int) -> Array:
    dtype = _numpy_dtype(name, tensor)
    if start == stop:
        return np.empty(0, dtype)
    first_byte = tensor.start + start * dtype.itemsize
    size = (stop - start) * dtype.itemsize
    data = tensor.file.read_range(first_byte, first_byte + size)
    if len(data) != size:
        raise StorageError(f"{tensor.file} became shorter while it was read.")
    return np.frombuffer(data, dtype)


def _numpy_dtype(name: str, tensor: StoredTensor) -> np.dtype[Any]:
    dtype = tensor.form.dtype
    if dtype not in DTYPES.values():
        raise UsageError(f"The tensor {name} has the packed type {dtype}, which cannot be read.")
    return encodings.numpy_dtype(dtype)
