"""Turns a user's config into plain JSON values, which are the same in every process."""

import argparse
import dataclasses
import enum
import functools
import json
import os
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from schemagen import hosts
from schemagen.arrays import encodings
from schemagen.errors import UsageError, listing, warn
from schemagen.fields import MAX_INTEGER_BITS, Json
from schemagen.history import configs
from schemagen.history.changes import Config
from schemagen.history.masking import MASK, Secrets, mask_urls
from schemagen.history.traits import Trait
from schemagen.plan.paths import Path, any_covers, parse_pattern, spell, starts_with
from schemagen.plan.spec import Spec
from schemagen.state import closures, omegaconfs
from schemagen.state.leaves import is_function

MAX_DEPTH = 50
MAX_VALUES = 100_000
MAX_CHARACTERS = 1 << 22
_NO_CORRECTIONS = Secrets()
# Those that change what a program computes.
_JAX_FLAGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
)


def may_change(spec: Spec) -> tuple[Path, ...]:
    return tuple(map(parse_pattern, spec.may_change))


def agree_on_config(config: object, spec: Spec) -> Config:
    """All hosts call it, and get host 0's."""
    unguarded = may_change(spec)

    def choose(each: list[Config]) -> Config:
        configs.require_same_on_all_hosts([own.values for own in each], unguarded)
        return each[0]

    return hosts.main.agree(lambda: describe(config, unguarded, Secrets.of(spec)), choose)


def describe(
    config: object, unguarded: tuple[Path, ...] = (), secrets: Secrets = _NO_CORRECTIONS
) -> Config:
    flags: dict[Path, Trait] = {}
    for name in _JAX_FLAGS:
        flags[name,] = Trait(f"jax {jax.__version__}", {"": str(getattr(jax.config, name))})
    if config is None:
        return Config(None, flags)
    converter = _Converter(secrets)
    plain = converter.convert(config, ())
    if not isinstance(plain, dict):
        raise UsageError(
            "`config` is a mapping, dataclass, Pydantic model, argparse.Namespace, ConfigDict or "
            f"OmegaConf, not a {type(config).__name__}."
        )
    lines = []
    for key, kind in converter.opaque.items():
        if not any_covers(unguarded, key):
            lines.append(f"{spell(key)}: {kind}")
    if lines:
        warn(
            "These values of the config do not show what they were made from, so only their type "
            "is compared. Put those settings in the config, or list the key in the schema's "
            f"`may_change`:{listing(lines, 8)}"
        )
    return Config(secrets.mask(plain), flags | converter.traits)


class _Converter:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self.traits: dict[Path, Trait] = {}
        self.opaque: dict[Path, str] = {}  # The objects of which only the type can be told.
        self._open: set[int] = set()  # The ids of the containers that are being converted.
        self._values = 0
        self._characters = 0

    def convert(self, value: Any, key: Path) -> Any:
        self._count(1, key)
        if isinstance(value, omegaconfs.FromSecret):
            if not any_covers(self._secrets.exempt, key):
                return MASK
            value = value.value
        if omegaconfs.is_config(value):
            value = omegaconfs.to_container(value)
        elif isinstance(value, jax.Array | np.ndarray | np.generic):
            value = self._array(value, key)
        name = _name_of(value)
        if name is not None:
            if isinstance(value, types.FunctionType | types.MethodType):
                self.traits[key] = closures.of_value(value, self._open)
            return self._text(name)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return _number(value, key)
        if id(value) in self._open:
            raise UsageError(f"The config is cyclic: {spell(key)} holds what it lies in.")
        self._open.add(id(value))
        plain = self._container(value, key)
        self._open.remove(id(value))
        return plain

    def _container(self, value: Any, key: Path) -> Any:
        if _is_instance(value, "pydantic", "RootModel"):
            return self.convert(value.root, key)
        fields = _fields_of(value)
        if fields is not None:
            section = self._section(fields, key)
            self._note_class(value, key)
            return section
        if isinstance(value, Set):
            items = [self.convert(item, key) for item in value]
            return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
        if isinstance(value, list | tuple | range | jax.sharding.PartitionSpec):
            return [self.convert(item, (*key, str(index))) for index, item in enumerate(value)]
        self.traits[key] = closures.of_value(value, self._open - {id(value)})
        if not self.traits[key].values and closures.arguments_of(value):
            self.opaque[key] = type(value).__qualname__
        return f"<{type(value).__qualname__}>"

    def _note_class(self, value: Any, key: Path) -> None:
        is_named_tuple = isinstance(value, tuple)
        if is_named_tuple and all(map(callable, value)):  # An optax transformation is one thing.
            self.traits = {at: x for at, x in self.traits.items() if not starts_with(at, key)}
            self.traits[key] = closures.of_value(value, self._open - {id(value)})
        elif is_named_tuple or dataclasses.is_dataclass(value) or _is_pydantic(value):
            self.traits[key or configs.WHOLE] = closures.of_class(type(value))

    def _section(self, fields: Iterable[tuple[Any, Any]], key: Path) -> Json:
        section = {}
        for name, value in fields:
            plain = self.convert(name, key)
            text = plain if isinstance(plain, str) else json.dumps(plain)
            if text in section:
                raise UsageError(
                    f"The config has two keys that read {mask_urls(spell((*key, text)))!r}."
                )
            section[text] = self.convert(value, (*key, text))
        return section

    def _array(self, array: Any, key: Path) -> Any:
        self._count(array.size, key)
        self._values -= array.size  # Each element is counted again as it is converted.
        return np.asarray(encodings.plain(array)).tolist()

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise UsageError(f"The config has more than {MAX_CHARACTERS:,} characters of text.")
        return text

    def _count(self, values: int, key: Path) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise UsageError(f"The config has more than {MAX_VALUES:,} keys and values.")
        if len(self._open) > MAX_DEPTH:
            where = spell(key[:1]) or "a key"
            raise UsageError(f"The config is nested more than {MAX_DEPTH} deep at {where!r}.")


def _number(value: int | float, key: Path) -> int | float:
    if isinstance(value, float):
        return float(value)
    if value.bit_length() > MAX_INTEGER_BITS:
        raise UsageError(f"The config's {spell(key)} has more than {MAX_INTEGER_BITS:,} bits.")
    return int(value)


def _name_of(value: Any) -> str | None:
    """The text by which a value counts, if it has one. It holds no address and no module."""
    if isinstance(value, enum.Enum):
        return value.name or str(value.value)  # A flag with no bit set has no name.
    if isinstance(value, str):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | complex):
        return repr(value)
    if hasattr(type(value), "get_secret_value"):
        return MASK
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, type):
        is_dtype = isinstance(getattr(value, "dtype", None), np.dtype)  # As jnp.float32 is.
        return str(jnp.dtype(value)) if is_dtype else value.__qualname__
    if isinstance(value, functools.partial) or _fields_of(value) is not None:
        return None
    if is_function(value) or isinstance(value, np.ufunc | jnp.ufunc):
        return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", "function"))
    return None


def _fields_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The names and values in anything that has them."""
    if isinstance(value, Mapping) or _is_instance(value, "ml_collections", "ConfigDict"):
        return list(value.items())
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value).items()
    if isinstance(value, functools.partial):
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return list(value._asdict().items())
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names]
    if _is_pydantic(value):
        return list(value)
    return None


def _is_pydantic(value: Any) -> bool:
    return _is_instance(value, "pydantic", "BaseModel")


def _is_instance(value: object, package: str, name: str) -> bool:
    """Imports nothing: whoever has such a value has imported its package."""
    module = sys.modules.get(package)
    return module is not None and isinstance(value, getattr(module, name))
