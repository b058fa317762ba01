"""Reads and checks the header of a safetensors file, or the index of several.

The safetensors library opens only local files, copies whole tensors and gives no offsets, so the
header is parsed here. A pickle is never opened.
"""

import json
import math
import posixpath
import re
from typing import NamedTuple

from schemagen.errors import DamageError, StorageError, UsageError, listing, summarize
from schemagen.plan import dtypes
from schemagen.storage.files import StoragePath
from schemagen.storage.run import LFS_POINTER
from schemagen.threads import map_ahead
from schemagen.weights.mapping.matching import Form

DTYPES = {
    **{f"{x[0].upper()}{bits}": f"{x}{bits}" for x in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # Such a tensor can be skipped, but not read.
_BITS = {code: dtypes.BITS[name] for code, name in DTYPES.items()} | _PACKED_BITS

_LENGTH_BYTES = 8  # A file starts with the length of its header.
_FIRST_READ_BYTES = 1 << 16  # Most headers fit, and then cost one request.
_MAX_JSON_BYTES = 100 << 20
_PARALLEL_HEADERS = 16
_PICKLE_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")


class StoredTensor(NamedTuple):
    """A tensor, and the bytes of a file that hold it."""

    form: Form
    file: StoragePath
    start: int
    stop: int


def file_size(file: StoragePath) -> int | None:
    """Returns the size of a file in bytes, or None if there is no such file."""
    found = file.walk().get("")
    if found is not None:
        return found.size
    if file.is_link():
        raise StorageError(f"{file} is a link to no file. Is its disk mounted?")
    return None


def pickle_error(file: StoragePath) -> UsageError:
    """Returns the error that refuses a file of pickled weights."""
    return UsageError(
        f"{file} is a pickle, which can run any code and is never loaded. "
        "Convert it to safetensors first."
    )


def read_header(file: StoragePath, size: int) -> dict[str, StoredTensor]:
    """Returns the tensors of a safetensors file of `size` bytes, by name."""
    opening = file.require(_FIRST_READ_BYTES)
    _refuse_stand_ins(file, opening)
    try:
        data_start = _end_of_header(opening, size)
        if data_start > len(opening):
            opening += file.read_range(len(opening), data_start)
        tensors = _parse_header(opening[_LENGTH_BYTES:data_start], file, data_start)
        _require_end_to_end(tensors, data_start, size)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{file} is truncated, or is no safetensors file: {error}") from None
    return tensors


def read_index(index: StoragePath) -> dict[str, str]:
    """Returns the name of the shard that holds each tensor of an index."""
    data = index.require(_MAX_JSON_BYTES + 1)
    _refuse_stand_ins(index, data)
    if len(data) > _MAX_JSON_BYTES:
        raise DamageError(f"{index} is over {_MAX_JSON_BYTES >> 20} MiB, too large for an index.")
    try:
        weight_map = dict(json.loads(data)["weight_map"])
        shards = {name: posixpath.normpath(shard) for name, shard in weight_map.items()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(f"{index} is no index with a weight_map: {summarize(error)}") from None
    for shard in set(weight_map.values()):
        if shard.startswith("/") or ".." in shard.split("/") or "\\" in shard:
            raise DamageError(f"{index} names {shard!r}, which lies outside its folder.")
    return shards


def read_shards(index: StoragePath) -> dict[str, StoredTensor]:
    """Returns the tensors of all the shards that an index names, from their headers."""
    shard_of = read_index(index)
    shards = list(dict.fromkeys(shard_of.values()))

    def read_shard(shard: str) -> dict[str, StoredTensor]:
        file = index.parent / shard
        size = file_size(file)
        if size is None:
            raise DamageError(f"{index} names the shard {shard!r}, which is missing.")
        return read_header(file, size)

    threads = _PARALLEL_HEADERS if index.is_remote else 0
    tensors = {}
    for shard, header in zip(shards, map_ahead(read_shard, shards, threads), strict=True):
        for name, tensor in header.items():
            if shard_of.get(name, shard) == shard:
                tensors[name] = tensor
    lacking = [f"{name} in {shard}" for name, shard in shard_of.items() if name not in tensors]
    if lacking:
        raise DamageError(f"{index} lists tensors that its shards lack:{listing(lacking)}", lacking)
    return tensors


def _refuse_stand_ins(file: StoragePath, opening: bytes) -> None:
    """Raises if a file's first bytes show it to be a Git LFS pointer or a pickle."""
    if opening.startswith(LFS_POINTER):
        raise DamageError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    has_header = opening.startswith(b"{", _LENGTH_BYTES)
    if not has_header and _PICKLE_START.match(opening):
        raise pickle_error(file)


def _end_of_header(opening: bytes, size: int) -> int:
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > _MAX_JSON_BYTES:
        raise ValueError(f"its header is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB")
    if _LENGTH_BYTES + length > size:
        raise ValueError("it ends within its header")
    return _LENGTH_BYTES + length


def _parse_header(text: bytes, file: StoragePath, data_start: int) -> dict[str, StoredTensor]:
    header = json.loads(text.decode())
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        try:
            name.encode()  # Raises for a lone surrogate, which JSON allows but nothing can print.
            tensors[name] = _parse_entry(entry, file, data_start)
        except ValueError as error:
            raise ValueError(f"the entry {name[:200]!r} is malformed: {error}") from None
    return tensors


def _parse_entry(entry: object, file: StoragePath, data_start: int) -> StoredTensor:
    if not isinstance(entry, dict):
        raise ValueError("it is no JSON object")
    code = entry.get("dtype")
    if not isinstance(code, str) or code not in _BITS:
        raise ValueError(f"its dtype {code!r:.40} is unknown")
    shape = _sizes(entry.get("shape"), "shape")
    if len(shape) > dtypes.MAX_AXES or dtypes.is_too_large(shape):
        raise ValueError("its shape is larger than any array's")
    offsets = _sizes(entry.get("data_offsets"), "data_offsets")
    if len(offsets) != 2:
        raise ValueError("its data_offsets are no pair")
    start, stop = offsets
    if math.prod(shape) * _BITS[code] != (stop - start) * 8:
        raise ValueError(f"{dtypes.describe(shape, code)} does not take {stop - start} bytes")
    form = Form(shape, DTYPES.get(code, code))
    return StoredTensor(form, file, data_start + start, data_start + stop)


def _sizes(value: object, field: str) -> tuple[int, ...]:
    if isinstance(value, list) and all(type(x) is int and 0 <= x < 2**63 for x in value):
        return tuple(value)
    raise ValueError(f"{field!r} is no list of sizes")


def _require_end_to_end(tensors: dict[str, StoredTensor], data_start: int, size: int) -> None:
    """Raises unless the tensors fill the file with no overlap or gap, as the format requires."""
    end = data_start
    for name in sorted(tensors, key=lambda name: (tensors[name].start, tensors[name].stop)):
        if tensors[name].start != end:
            raise ValueError(f"{name[:200]!r} overlaps the tensor before it, or leaves a gap")
        end = tensors[name].stop
    if end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {end:,}")
