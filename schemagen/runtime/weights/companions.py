"""The files beside published weights, such as the config and the tokenizer, for `like=`."""

import fnmatch
import json
from collections.abc import Iterable, Set
from typing import Any

from schemagen.core.errors import DamageError, listing, warn
from schemagen.runtime.store.files import Directory, Place
from schemagen.runtime.store.published import hub, names
from schemagen.runtime.store.published.sources import locate_weights

# The original's weights, in any format. A loader might prefer them to the export's.
_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "*.index.*.json",
    "*model*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt*",
    "*.h5",
    "*.keras",
    "*.msgpack",
    "*.onnx*",
    "*.gguf",
    "*.ot",
    "*.tflite",
    "*.mlmodel",
    "*.nemo",
    "openvino_model*",
    "adapter_config.json",
)
_FOLDERS_OF_WEIGHTS = ("onnx", "openvino", "coreml", "original")
_HIDDEN = ".*"
# What belongs to a single file of weights, which may lie among anything.
_USUAL = (
    "*_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*.tiktoken",
)
_MAX_BYTES = 1 << 30


class Companions:
    def __init__(self, source: Directory, folder: Place) -> None:
        """`folder` is where the weights of `source` lie."""
        self._source = source
        self.folder = folder
        if hub.is_on_hub(source):
            hub.download_others(source, but=[*_WEIGHTS, _HIDDEN])
            self._is_models_folder = True
        else:
            is_folder = locate_weights(source).list() is not None
            self._is_models_folder = is_folder or names.CONFIG in (folder.list() or {})

    def to_copy(self, present: Set[str]) -> list[str]:
        """The names of the files, but for those `present`. Warns of what cannot be copied."""
        files = []
        left = []
        for name, is_folder in sorted((self.folder.list() or {}).items()):
            if name in present or not self._belongs(name):
                continue
            if is_folder:
                if self._holds_settings(name):
                    left.append(f"{name}/")
            elif self._is_too_large(name):
                left.append(name)
            else:
                files.append(name)
        if left:
            warn(
                f"An export copies no subfolder of {self._source}, and no file over "
                f"{_MAX_BYTES >> 30} GiB. If the model needs these, copy them yourself:"
                + listing(left, 8)
            )
        return files

    def _belongs(self, name: str) -> bool:
        if matches(name.lower(), [*_WEIGHTS, _HIDDEN]):
            return False
        return self._is_models_folder or matches(name, _USUAL)

    def _holds_settings(self, subfolder: str) -> bool:
        if subfolder in _FOLDERS_OF_WEIGHTS:
            return False
        return any(matches(name, hub.SETTINGS) for name in (self.folder / subfolder).list() or {})

    def _is_too_large(self, name: str) -> bool:
        return any(file.size > _MAX_BYTES for file in (self.folder / name).walk().values())


def updated_config(file: Place, dtype: str | None, *, is_dequantized: bool) -> bytes:
    """Transformers would otherwise convert the weights back, or look for their scales."""
    data = file.require()
    if dtype is None and not is_dequantized:
        return data
    try:
        original = dict(json.loads(data))
    except (ValueError, TypeError, RecursionError) as error:
        raise DamageError(f"{file} is no JSON object: {error}") from None
    config = _updated(original, dtype, is_dequantized)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _updated(config["text_config"], dtype, is_dequantized)
    if config == original:
        return data
    return encode_json(config)


def _updated(original: dict[str, Any], dtype: str | None, is_dequantized: bool) -> dict[str, Any]:
    config = dict(original)
    for key in ("dtype", "torch_dtype"):
        if dtype and key in config:
            config[key] = dtype
    if is_dequantized:
        config.pop("quantization_config", None)
    return config


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def encode_json(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
