"""Tells quantised tensors from plain ones, by their names, their types and the config.

A quantised weight is stored as *codes*, which mean nothing without their scales. FP8 codes with
a scale for each block are *multiplied out*: read as codes times scales. Any other codes are read
only if the mapping gives their scales leaves too.
"""

import json
import math
from collections.abc import Mapping, Set
from typing import NamedTuple

from schemagen.errors import DamageError, MismatchError, listing, summarize
from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.weights.mapping.resolution import Resolution
from schemagen.weights.published.names import CONFIG
from schemagen.weights.published.sources import Published, Scaling

_USUAL_BLOCK = 128
_MAX_CONFIG_BYTES = 100 << 20
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_CODES = (*_FP8, "int8", "uint8", "int16", "uint16", "int32", "uint32", "F4", "F6_E2M3", "F6_E3M2")


class _Spelling(NamedTuple):
    """The suffixes that one method adds to a common stem, to name codes and their scales."""

    method: str | None  # None if several methods use these suffixes.
    codes: str
    scales: tuple[str, ...]  # With zero points, and whatever else gives the codes their meaning.


_SPELLINGS = (
    _Spelling("GPTQ or AWQ", "qweight", ("scales", "qzeros", "g_idx")),
    _Spelling("bitsandbytes", "", (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")),
    _Spelling("bitsandbytes", "weight", ("SCB",)),
    _Spelling("MXFP4", "blocks", ("scales",)),
    _Spelling("compressed-tensors", "_packed", ("_scale", "_zero_point", "_global_scale")),
    _Spelling("Quanto", "._data", ("._scale", "._shift")),
    _Spelling("HQQ", "W_q", ("scale", "zero")),
    _Spelling(None, "", ("_scale_inv", "_scale", "_scale_2", "_scales", "_zero_point", ".scale")),
    _Spelling(None, "weight", ("scale", "scales", "biases", "zero_point", "scale_weight")),
)


class Quantized(NamedTuple):
    """The quantisation method of one tensor of codes, and the names of its scales."""

    method: str
    scales: tuple[str, ...]


class _Config(NamedTuple):
    """The method and block size in a model's `quantization_config`."""

    method: str | None = None  # None if there is no such config.
    block: Shape | None = None  # None if it gives none, so that the shapes must tell.


class _UnreadableError(Exception):
    """The reason why some codes cannot be multiplied out."""


def find_quantized(files: Published) -> dict[str, Quantized]:
    """Returns the method and scales of each tensor of codes, without reading any file."""
    found = {}
    for name, tensor in files.tensors.items():
        if tensor.form.dtype not in _CODES:
            continue
        method = None
        scales = []
        for spelling in _SPELLINGS:
            present = _scales_of(name, spelling, files)
            if present:
                method = method or spelling.method
                scales += present
        if tensor.form.dtype in _FP8:
            method = method or "FP8"
        if scales:
            found[name] = Quantized(method or f"{tensor.form.dtype} with scales", tuple(scales))
    return found


def logical_tensors(files: Published, resolution: Resolution | None = None) -> Published:
    """Returns the tensors as a mapping sees them, with FP8 codes standing for their products.

    If the mapping has no leaf for the scales of some FP8 codes, or there is no mapping, the codes
    become a float32 tensor, which `scaled` lists, and their scales are removed from `tensors`.
    Codes that cannot be multiplied out raise a MismatchError that names the quantisation.
    """
    if resolution is None:
        resolution = Resolution(entries=(), leaves=())
    quantized = find_quantized(files)
    config = _read_config(files, is_needed=bool(quantized))
    if not quantized and config.method is None:
        return files

    paired = resolution.by_tensor().keys()
    scaled = {}
    problems = _codes_without_scales(files, quantized, config, paired)
    for name, codes in quantized.items():
        if paired >= set(codes.scales):
            continue
        try:
            scaled[name] = _scaling(files, name, codes, config)
        except _UnreadableError as error:
            if not _is_left_out(name, resolution, paired):
                problems.append(f"{name}, with {' and '.join(codes.scales)}: {error}")
    # The config says that the weights are quantised, but no name shows which are the scales.
    if not quantized and config.method != "fp8":
        unpaired = [name for name in files.tensors if name not in paired]
        problems += [f"{name} has no leaf, and may be a scale" for name in unpaired]
    if problems:
        raise _refusal(files, quantized, config, problems)

    used = {scaling.name for scaling in scaled.values()}
    tensors = {name: tensor for name, tensor in files.tensors.items() if name not in used}
    return Published(files.folder, tensors, scaled)


def _scales_of(name: str, spelling: _Spelling, files: Published) -> list[str]:
    if not name.endswith(spelling.codes):
        return []
    stem = name.removesuffix(spelling.codes)
    return [stem + ending for ending in spelling.scales if stem + ending in files.tensors]


def _is_left_out(name: str, resolution: Resolution, paired: Set[str]) -> bool:
    """Returns whether the mapping skips some codes, and does not ask for their weight either."""
    module, dot, _ = name.rpartition(".")
    return resolution.skip_of(name) is not None and f"{module}{dot}weight" not in paired


def _codes_without_scales(
    files: Published, quantized: Mapping[str, Quantized], config: _Config, paired: Set[str]
) -> list[str]:
    """Returns a problem for each mapped FP8 tensor of a quantised source that has no scales.

    That happens when one shard is read alone, for example.
    """
    if config.method is None and paired >= _all_scales(quantized):
        return []
    known = quantized.keys() | _all_scales(quantized)
    problems = []
    for name, tensor in files.tensors.items():
        if tensor.form.dtype in _FP8 and name in paired and name not in known:
            problems.append(f"{name} holds FP8 codes, but the files have no {name}_scale_inv")
    return problems


def _all_scales(quantized: Mapping[str, Quantized]) -> set[str]:
    scales: set[str] = set()
    for codes in quantized.values():
        scales.update(codes.scales)
    return scales


def _refusal(
    files: Published, quantized: Mapping[str, Quantized], config: _Config, problems: list[str]
) -> MismatchError:
    method = config.method or ", ".join(sorted({codes.method for codes in quantized.values()}))
    return MismatchError(
        f"{files.folder} is quantised ({method}), and only FP8 with block scales can be multiplied "
        "out. Use the model's unquantised release, or pair the codes and their scales with leaves "
        f"of their own:{listing(problems, 8)}",
        problems,
    )


def _scaling(files: Published, name: str, codes: Quantized, config: _Config) -> Scaling:
    """Returns the block scales of some FP8 codes, or raises _UnreadableError."""
    form = files.tensors[name].form
    if form.dtype not in _FP8 or config.method not in (None, "fp8") or len(codes.scales) > 1:
        raise _UnreadableError("the codes mean nothing alone")
    (scale_name,) = codes.scales
    scales = files.tensors[scale_name]
    # `_scale_inv` means multiply. Scales of another name might be divisors, so they need a config.
    if config.block is None and not scale_name.endswith("_scale_inv"):
        raise _UnreadableError(f"no {CONFIG} gives a weight_block_size")
    if not dtypes.is_floating(scales.form.dtype) and scales.form.dtype != "uint8":
        raise _UnreadableError(f"the scales are {scales.form.dtype}")

    grid = scales.form.shape
    if math.prod(grid) == 1:
        grid = (1,) * len(form.shape)
    if len(grid) != len(form.shape) or len(grid) < 2:
        raise _UnreadableError(f"{list(grid)} scales are no blocks of {list(form.shape)} codes")
    if config.block is None:
        return Scaling(scale_name, scales, tuple(map(_evident_block, form.shape, grid)))
    block = (1,) * (len(grid) - 2) + config.block  # Each of several experts has its own scales.
    needed = [math.ceil(size / edge) for size, edge in zip(form.shape, block, strict=True)]
    if list(grid) != needed:
        raise _UnreadableError(
            f"blocks of {list(config.block)} need {needed} scales, not {list(scales.form.shape)}"
        )
    return Scaling(scale_name, scales, block)


def _evident_block(size: int, blocks: int) -> int:
    """Returns the edge of a block from the shapes alone, or raises if they leave it open.

    Two blocks over 200 rows, for example, could have an edge of 100 or of 128.
    """
    if blocks == size:
        return 1
    if blocks == 1:
        return max(size, 1)
    if blocks * _USUAL_BLOCK == size:
        return _USUAL_BLOCK
    raise _UnreadableError(
        f"the shapes do not tell the size of a block; put the model's {CONFIG} beside the weights"
    )


def _read_config(files: Published, is_needed: bool) -> _Config:
    file = files.folder / CONFIG
    data = file.read(_MAX_CONFIG_BYTES)
    if data is None:
        return _Config()
    try:
        return _parse_config(json.loads(data))
    except (ValueError, RecursionError) as error:
        if not is_needed:  # Beside plain weights, it may be any program's file.
            return _Config()
        raise DamageError(
            f"{file} must say how the weights are quantised, but is malformed: {summarize(error)}"
        ) from None


def _parse_config(config: object) -> _Config:
    if not isinstance(config, dict):
        raise ValueError("it is no JSON object")
    settings = config.get("quantization_config")
    if settings is None and isinstance(config.get("text_config"), dict):
        return _parse_config(config["text_config"])
    if not settings:
        return _Config()
    if not isinstance(settings, dict):
        raise ValueError("its quantization_config is no JSON object")
    method = str(settings.get("quant_method", "an unnamed method")).lower()
    block = settings.get("weight_block_size")
    if block is None:
        return _Config(method)
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(edge) is int and 0 < edge < 2**31 for edge in block):
        raise ValueError("its weight_block_size is no pair of sizes")
    return _Config(method, tuple(block))
