"""Brings the settings that an export copies into line with it."""

import json
import posixpath
from typing import Any

from schemagen.errors import DamageError
from schemagen.fields import Json, parse_json
from schemagen.history.masking import MASK, mask_local_paths
from schemagen.storage.files import Place

_DTYPE_KEYS = ("dtype", "torch_dtype")


def updated(file: Place, dtype: str | None = None, *, is_dequantized: bool = False) -> bytes:
    """Transformers would otherwise convert the weights back, or look for their scales."""
    data = file.require()
    try:
        original = dict(parse_json(data))
    except (ValueError, TypeError) as error:
        if dtype is None and not is_dequantized:
            return data
        raise DamageError(f"{file} is no JSON object: {error}") from None
    config = _updated(original, dtype, is_dequantized)
    if dtype is not None and not any(key in config for key in _DTYPE_KEYS):
        config["dtype"] = dtype
    return data if config == original else encode_json(config)


def dtype_in(file: Place) -> str | None:
    config = file.read_json()
    return config.get("dtype") or config.get("torch_dtype")


def _updated(original: Json, dtype: str | None, is_dequantized: bool) -> Json:
    config: Json = {}
    for key, value in original.items():
        if key == "quantization_config" and is_dequantized:
            continue
        if dtype is not None and key in _DTYPE_KEYS:
            value = dtype
        elif isinstance(value, dict):  # The config of a part, such as `text_config`.
            value = _updated(value, dtype, is_dequantized)
        elif key != "content" and _is_local_path(value):  # A token's `content` may look like one.
            value = posixpath.basename(value.rstrip("/"))
        config[key] = value
    return config


def _is_local_path(value: Any) -> bool:
    return (
        isinstance(value, str) and value.count("/") > 1 and mask_local_paths(value).startswith(MASK)
    )


def encode_json(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
