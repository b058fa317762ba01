"""Opens the folder of a PEFT adapter, names its tensors, and reads and makes its config."""

import json
import logging
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from schemagen.errors import CheckpointNotFoundError, DamageError, StorageError, UsageError, listing
from schemagen.storage.files import Directory, StoragePath
from schemagen.weights.published import headers, hub, names
from schemagen.weights.published.headers import StoredTensor
from schemagen.weights.published.sources import locate_weights

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"
_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8

# Any other setting is refused if it is switched on, so a new feature of PEFT is never ignored.
_UNDERSTOOD = {
    "alpha_pattern",
    "exclude_modules",
    "fan_in_fan_out",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "r",
    "rank_pattern",
    "target_modules",
    "use_rslora",
}
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
}
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to initialise, such as PiSSA, also change the base's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class AdapterKeys(NamedTuple):
    """The names of a module's two tensors, which are (rank, in) and (out, rank)."""

    a: str
    b: str


class LoraScaling(NamedTuple):
    """The rank of a module's factors, and the number that multiplies their product."""

    rank: int
    scale: float


def keys_of(module: str, *, is_embedding: bool) -> AdapterKeys:
    """Returns the names under which PEFT stores a module's two factors."""
    prefix = f"base_model.model.{module}"
    if is_embedding:
        return AdapterKeys(f"{prefix}.lora_embedding_A", f"{prefix}.lora_embedding_B")
    return AdapterKeys(f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight")


def name_in_base(name: str) -> str:
    """Returns the base model's name for a tensor that PEFT saved whole with an adapter."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


class StoredAdapter(NamedTuple):
    """A PEFT adapter in storage: its config, and where its tensors lie."""

    file: StoragePath  # The config's file.
    config: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    def scaling_of(self, module: str) -> LoraScaling:
        """Returns the rank and scale that the config gives a module."""
        rank = self._setting(module, "r", "rank_pattern", _DEFAULT_RANK)
        alpha = self._setting(module, "lora_alpha", "alpha_pattern", _DEFAULT_ALPHA)
        if not isinstance(rank, int) or rank < 1:
            raise DamageError(f"{self.file} is damaged: {rank} is no rank.")
        if self.config.get("use_rslora"):
            return LoraScaling(rank, alpha / math.sqrt(rank))
        return LoraScaling(rank, alpha / rank)

    def surely_targets(self, module: str) -> bool:
        """Returns whether the config targets a module, or False if it has any exclusions.

        A module without factors is an error only if this is True. Otherwise it is left unadapted.
        """
        if self.config.get("exclude_modules") or self.config.get("layers_to_transform") is not None:
            return False
        targets = self.config.get("target_modules") or []
        if isinstance(targets, str):
            return self._matches(targets, module)
        return any(f".{module}".endswith(f".{target}") for target in targets)

    def _setting(self, module: str, key: str, pattern_key: str, default: int) -> float:
        """Returns a module's number from the first pattern that matches it, or else from `key`."""
        value = self.config.get(key, default)
        for pattern, override in (self.config.get(pattern_key) or {}).items():
            if self._matches(rf"(.*\.)?({pattern})", module):
                value = override
                break
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**63:
            raise DamageError(f"{self.file} is damaged: its {key} is {value!r:.40}, not a number.")
        return value

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise DamageError(f"{self.file} has the invalid pattern {pattern!r}: {error}") from None


def open_adapter(source: Directory) -> StoredAdapter:
    """Opens a PEFT adapter by reading its config and header, but no tensor."""
    if hub.is_on_hub(source):
        folder = hub.download(source, [CONFIG, WEIGHTS])
    else:
        folder = locate_weights(source)
    entries = folder.list() or {}
    if WEIGHTS not in entries and _PICKLED_WEIGHTS in entries:
        raise headers.pickle_error(folder / _PICKLED_WEIGHTS)
    if WEIGHTS not in entries or CONFIG not in entries:
        raise CheckpointNotFoundError(
            f"There is no adapter at {source}. One is a folder with {CONFIG} and {WEIGHTS}."
        )
    config = (folder / CONFIG).read_json()
    _require_types(config, folder / CONFIG)
    _require_plain_lora(config, source)
    size = headers.file_size(folder / WEIGHTS) or 0
    return StoredAdapter(folder / CONFIG, config, headers.read_header(folder / WEIGHTS, size))


def _require_types(config: Mapping[str, Any], file: StoragePath) -> None:
    expected: dict[str, tuple[type, ...]] = {
        "rank_pattern": (dict,),
        "alpha_pattern": (dict,),
        "target_modules": (list, str),
        "use_rslora": (bool,),
        "fan_in_fan_out": (bool,),
    }
    for key, types in expected.items():
        value = config.get(key)
        if value is not None and not isinstance(value, types):
            raise DamageError(f"{file} is damaged: its {key} is {value!r:.40}.")


def _require_plain_lora(config: Mapping[str, Any], source: Directory) -> None:
    features = []
    for key, value in config.items():
        if not value or key in _UNDERSTOOD or key in _WITHOUT_EFFECT:
            continue
        if value not in _ALLOWED_VALUES.get(key, ()):
            features.append(f"{key}: {json.dumps(value):.80}")
    if features:
        raise UsageError(
            f"The adapter {source} has settings beyond plain LoRA, which cannot be read. Merge it "
            "with PEFT's `merge_and_unload` and import the result, or remove a setting that has "
            f"no effect from {CONFIG}:{listing(features)}"
        )


def make_config(
    modules: Mapping[str, LoraScaling], base: Directory | None, *, fan_in_fan_out: bool
) -> dict[str, object]:
    """Returns the contents of adapter_config.json for an adapter of `modules`."""
    usual = max(modules.values())  # The largest rank, as a server reserves memory by `r`.
    ranks = {}
    alphas = {}
    for module, scaling in modules.items():
        if scaling != usual:
            ranks[module] = scaling.rank
            alphas[module] = _alpha(scaling)
    return {
        "peft_type": "LORA",
        **_base_model(base),
        **_auto_mapping(base),
        "r": usual.rank,
        "lora_alpha": _alpha(usual),
        "fan_in_fan_out": fan_in_fan_out,
        "target_modules": list(modules),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
    }


def _alpha(scaling: LoraScaling) -> float:
    alpha = scaling.scale * scaling.rank
    if alpha.is_integer():
        return int(alpha)
    return alpha


def _base_model(base: Directory | None) -> dict[str, str]:
    """Returns the settings that name the base, unless its path is specific to this machine."""
    if base is None:
        return {}
    if not hub.is_on_hub(base):
        name = os.fspath(base)
        names_this_machine = name.startswith(("/", "~", "..", "file:"))
        return {} if names_this_machine else {"base_model_name_or_path": name}
    address = hub.parse(str(base))
    if address.revision:
        return {"base_model_name_or_path": address.repo, "revision": address.revision}
    return {"base_model_name_or_path": address.repo}


def _auto_mapping(base: Directory | None) -> dict[str, object]:
    """Returns the setting that names the base's class. Only `AutoPeftModel` needs it."""
    if base is None:
        return {}
    try:
        config = (_folder_of(base) / names.CONFIG).read_json()
    except (CheckpointNotFoundError, DamageError, StorageError) as error:
        logging.getLogger("schemagen").info("The adapter names no class for its base. %s", error)
        return {}
    match config.get("architectures"):
        case [str(name), *_]:
            return {"auto_mapping": {"base_model_class": name, "parent_library": "transformers"}}
    return {}


def _folder_of(base: Directory) -> StoragePath:
    if hub.is_on_hub(base):
        return hub.download_files(base, [])
    place = locate_weights(base)
    return place.parent if names.is_weight_file(place.name) else place
