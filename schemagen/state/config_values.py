"""Turns a user's config into plain JSON values, which are the same in every process."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import json
import os
import re
import sys
import types
import uuid
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from schemagen import hosts
from schemagen.arrays import encodings
from schemagen.errors import ConfigError, UsageError, listing
from schemagen.fields import MAX_INTEGER_BITS, Json
from schemagen.history.configs import Config
from schemagen.plan import masking
from schemagen.plan.comparison import MAY_CHANGE_ADVICE, display, parse_keys
from schemagen.plan.masking import MASK, Secrets
from schemagen.plan.metadata import JAX_FLAGS
from schemagen.plan.paths import Path, any_covers, format_path, parse_patterns, quote
from schemagen.plan.spec import Spec

MAX_DEPTH = 50
MAX_VALUES = 100_000
MAX_CHARACTERS = 1 << 22

# Types that JSON lacks, and whose `str` describes a value in full.
_PRINTABLE = (
    *(bytes, complex, slice, np.dtype, decimal.Decimal, fractions.Fraction, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_ENVIRONMENT = re.compile(r"\$\{\s*(oc\.)?env\s*:")
_UNRESOLVABLE = "${schemagen.unresolvable:}"


def read_config(
    config: object, spec: Spec, may_change: Iterable[str] | None = (), *, strict: bool = True
) -> Config:
    """Converts a user's config to JSON values, with its secrets masked.

    If `strict`, it refuses a value that no resume could compare, such as a lambda, unless
    `may_change` covers it. `config` is None if the user passed none.
    """
    unguarded = parse_patterns(spec.may_change) + parse_keys(may_change, "may_change")
    converter = _Converter(Secrets.of(spec))
    plain = converter.convert(config, ())
    if not isinstance(plain, dict | None):
        raise UsageError(
            "`config` is a mapping, dataclass, Pydantic model, argparse.Namespace, ConfigDict or "
            f"OmegaConf, not a {type(config).__name__}."
        )
    opaque = {key: x for key, x in converter.opaque.items() if not any_covers(unguarded, key)}
    if opaque and strict:
        lines = [f"{format_path(key)}: {kind}" for key, kind in opaque.items()]
        keys = ", ".join(quote(format_path(key)) for key in list(opaque)[:8])
        raise UsageError(
            "A resume could not tell whether these values of the config have changed, since they "
            f"are not plain data and cannot be imported by name:{listing(lines, 8)}\nPut the "
            "numbers that they are made from in the config instead, or use `functools.partial`. "
            f"To leave them unguarded, pass `may_change=[{keys}]` to `open_manager`.",
            lines,
        )
    flags: dict[Path, str] = {(name,): str(value) for name, value in jax_flags().items()}
    secrets = dataclasses.replace(converter.secrets, digested=frozenset(converter.from_environment))
    return Config(secrets.mask(plain), flags | converter.classes, unguarded, secrets)


def jax_flags() -> dict[str, object]:
    """Returns the present value of each JAX flag that changes what a program computes."""
    return {name: getattr(jax.config, name) for name in JAX_FLAGS}


def require_same_on_all_hosts(config: Config) -> None:
    """Raises if any host's config differs from host 0's. All hosts must call it together."""
    if hosts.main.service.hosts == 1:
        return
    values, names = hosts.main.on_host_0(
        lambda: (config.secrets.conceal(config.values, masking.salt_for(None)), config.names)
    )

    def check() -> None:
        host = hosts.main.service.host
        if (values is None) != (config.values is None):
            raise ConfigError(f"Of hosts 0 and {host}, only one passes `config=`.")
        problems = []
        for key, first, own in config.changes_since(values, names):
            problems.append(
                f"{format_path(key)}: {display(first)} on host 0, {display(own)} on {host}"
            )
        if problems:
            raise ConfigError(
                f"Hosts 0 and {host} have different configs:{listing(problems)}\n"
                + MAY_CHANGE_ADVICE,
                problems,
            )

    hosts.main.each(check)


class _Converter:
    """A converter of one config to JSON, which also notes what JSON cannot express."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self.classes: dict[Path, str] = {}
        self.opaque: dict[Path, str] = {}  # A description of each value that is not plain data.
        self.from_environment: set[Path] = set()
        self._open: set[int] = set()  # The ids of the containers that are being converted.
        self._values = 0
        self._characters = 0

    def convert(self, value: Any, key: Path) -> Any:
        """Returns the JSON form of `value`, which lies at `key` in the config."""
        self._count(1, key)
        if isinstance(value, _Hidden):
            if value.is_secret and not any_covers(self.secrets.exempt, key):
                return MASK
            self.from_environment.add(key)
            value = value.value
        if _is_instance(value, "omegaconf", "Container"):
            value = _read_omegaconf(value)
        elif isinstance(value, jax.Array | np.ndarray | np.generic):
            value = self._array(value, key)
        text = _text_of(value)
        if text is not None:
            return self._text(text)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return _number(value, key)
        if id(value) in self._open:
            raise UsageError(f"The config is cyclic: {format_path(key)} holds what it lies in.")
        self._open.add(id(value))
        plain = self._container(value, key)
        self._open.remove(id(value))
        return plain

    def _container(self, value: Any, key: Path) -> Any:
        if _is_instance(value, "pydantic", "RootModel"):
            return self.convert(value.root, key)
        fields = _fields_of_record(value)
        if fields is not None and key:  # The class of the whole config, at `()`, is not recorded.
            self.classes[key] = type(value).__name__
        if fields is None:
            fields = _fields_of_mapping(value)
        if fields is not None:
            return self._section(fields, key)
        if isinstance(value, Set):
            items = [self.convert(item, key) for item in value]
            return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
        if isinstance(value, list | tuple | range | jax.sharding.PartitionSpec):
            return [self.convert(item, (*key, str(index))) for index, item in enumerate(value)]
        self.opaque[key] = _name_of(value) or f"<{type(value).__qualname__}>"
        return self.opaque[key]

    def _section(self, fields: Iterable[tuple[Any, Any]], key: Path) -> Json:
        section = {}
        for name, value in fields:
            plain = self.convert(name, key)
            text = plain if isinstance(plain, str) else json.dumps(plain)
            if text in section:
                shown = masking.mask_urls(format_path((*key, text)))
                raise UsageError(f"The config has two keys that read {shown!r}.")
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
            where = format_path(key[:1]) or "a key"
            raise UsageError(f"The config is nested more than {MAX_DEPTH} deep at {where!r}.")


def _number(value: int | float, key: Path) -> int | float:
    if isinstance(value, float):
        return float(value)
    if value.bit_length() > MAX_INTEGER_BITS:
        raise UsageError(
            f"The config's {format_path(key)} has more than {MAX_INTEGER_BITS:,} bits."
        )
    return int(value)


def _text_of(value: Any) -> str | None:
    """Returns the text that stands for a value in the stored config, or None if it has none."""
    if isinstance(value, enum.Enum):
        return value.name or str(value.value)  # A flag with no bit set has no name.
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (str, *_PRINTABLE)) or _is_instance(value, "pydantic", "AnyUrl"):
        return str(value)
    if hasattr(type(value), "get_secret_value"):
        return MASK
    if isinstance(value, type) and isinstance(getattr(value, "dtype", None), np.dtype):
        return str(jnp.dtype(value))
    return _name_of(value) if callable(value) and _can_be_imported(value) else None


def _name_of(value: Any) -> str | None:
    """Returns the name of a function or a class, without its module, which upgrades may move."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else None


def _can_be_imported(value: Any) -> bool:
    """Returns whether a value can be found by its name, which a closure or a lambda cannot."""
    found = sys.modules.get(getattr(value, "__module__", ""))
    for part in (_name_of(value) or "").split("."):
        found = getattr(found, part, None)
    return found is value or (isinstance(value, types.MethodType) and found == value)


def _fields_of_record(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Returns the fields of a named tuple, dataclass or Pydantic model, and otherwise None."""
    is_private = any(re.match("_[^_]", part) for part in type(value).__module__.split("."))
    if callable(value) and is_private:
        # A library may later turn its private class into a function, so its fields are not stored.
        return None
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return list(value._asdict().items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names]
    if _is_instance(value, "pydantic", "BaseModel"):
        return list(value)
    return None


def _fields_of_mapping(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping) or _is_instance(value, "ml_collections", "ConfigDict"):
        return list(value.items())
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value).items()
    if isinstance(value, functools.partial):
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    return None


def _is_instance(value: object, package: str, name: str) -> bool:
    """Checks a value's type without importing the optional package that defines it.

    If the program has not imported the package, no value can have that type.
    """
    module = sys.modules.get(package)
    return module is not None and isinstance(value, getattr(module, name))


class _Hidden(NamedTuple):
    """A value that an OmegaConf takes from a secret key, or else from the environment."""

    value: Any
    is_secret: bool


def _read_omegaconf(config: Any) -> Any:
    """Converts an OmegaConf to plain dicts and lists, with the interpolations resolved.

    An interpolation can reach a secret or the environment in too many ways to follow by name. So
    the config is cloned with those values made unresolvable, and whatever then fails to resolve
    has come from one of them. In `{"password": "x", "url": "db/${password}"}`, `url` fails in the
    clone without secrets, so it comes back as a `_Hidden` with `is_secret`.
    """
    try:
        return _resolve(config, _clone(config, secrets=True), _clone(config, secrets=False))
    except RecursionError:
        raise UsageError("The config is cyclic, or nested too deeply.") from None


def _clone(config: Any, *, secrets: bool) -> Any:
    """Copies an OmegaConf with its secrets, or else its environment lookups, made unresolvable.

    The whole config around a section is copied, since an interpolation may reach outside it.
    """
    from omegaconf import OmegaConf, errors

    try:
        parent = OmegaConf.select(config, "..", throw_on_resolution_failure=False)
    except errors.ConfigKeyError:  # OmegaConf 2.3 raises this at the root.
        parent = None
    if parent is not None and parent is not config:
        for key, written in _written_items(parent).items():
            if isinstance(written, dict | list | tuple) and parent[key] is config:
                return _clone(parent, secrets=secrets)[key]

    def spoil(written: Any, is_secret: bool) -> Any:
        if isinstance(written, dict):
            names = {key for key in written if masking.is_secret_name(str(key))}
            return {key: spoil(x, is_secret or key in names) for key, x in written.items()}
        if isinstance(written, list | tuple):
            return [spoil(item, is_secret) for item in written]
        if isinstance(written, str) and (is_secret if secrets else _ENVIRONMENT.search(written)):
            return _UNRESOLVABLE
        return written

    written = OmegaConf.to_container(config, resolve=False)
    return OmegaConf.create(spoil(written, False), flags={"allow_objects": True})


def _resolve(config: Any, *clones: Any) -> Any:
    items = _written_items(config)
    resolved = {key: _resolve_item(config, clones, key, x) for key, x in items.items()}
    return resolved if isinstance(config, Mapping) else list(resolved.values())


def _resolve_item(config: Any, clones: tuple[Any, ...], key: Any, written: Any) -> Any:
    """Resolves one item, and wraps it in `_Hidden` if one of the `clones` cannot resolve it."""
    from omegaconf.errors import OmegaConfBaseException

    is_interpolation = isinstance(written, str) and "${" in written
    if not (is_interpolation or isinstance(written, dict | list | tuple)):
        return written
    try:
        value = config[key]
    except OmegaConfBaseException:
        # The trainer cannot resolve it either, so its unresolved text is stored.
        return _Hidden(written, is_secret=False) if _ENVIRONMENT.search(written) else written
    inner = []
    for clone in clones:
        try:
            inner.append(clone[key])
        except (OmegaConfBaseException, LookupError):
            return _Hidden(value, is_secret=clone is clones[0])
    return _resolve(value, *inner) if _is_instance(value, "omegaconf", "Container") else value


def _written_items(config: Any) -> dict[Any, Any]:
    """Returns the items of an OmegaConf as they were written, with interpolations unresolved."""
    written = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    return written if isinstance(written, dict) else dict(enumerate(written or ()))
