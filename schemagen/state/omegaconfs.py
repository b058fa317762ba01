"""Reads an OmegaConf, and finds the values that its interpolations take from a secret.

There are too many routes to follow by name. So a twin of the config is made in which no secret
resolves, and whatever then fails to resolve has come from one.
"""

import re
import sys
from dataclasses import dataclass
from typing import Any

from schemagen.errors import UsageError
from schemagen.history.masking import is_secret_name

_ENVIRONMENT = re.compile(r"\$\{\s*(oc\.)?env\s*:")
_UNRESOLVABLE = "${schemagen.secret:}"


@dataclass(frozen=True)
class FromSecret:
    """A value that comes from an environment variable, or from a secret key."""

    value: Any


def is_config(value: object) -> bool:
    module = sys.modules.get("omegaconf")
    return module is not None and bool(module.OmegaConf.is_config(value))


def to_container(config: Any) -> Any:
    """Plain dicts and lists, with the interpolations resolved."""
    try:
        return _resolve(config, _twin_of(config))
    except RecursionError:
        raise UsageError("The config is cyclic, or nested too deeply.") from None


def _twin_of(config: Any) -> Any:
    """An interpolation may reach outside a section, so the twin is made of the whole config."""
    from omegaconf import OmegaConf

    parent = OmegaConf.select(config, "..", throw_on_resolution_failure=False)
    if parent is not None and parent is not config:
        for key, written in _items(_as_written(parent)):
            if isinstance(written, dict | list | tuple) and parent[key] is config:
                return _twin_of(parent)[key]
    return OmegaConf.create(_without_secrets(_as_written(config)), flags={"allow_objects": True})


def _without_secrets(written: Any, is_secret: bool = False) -> Any:
    if isinstance(written, dict):
        return {
            key: _without_secrets(value, is_secret or is_secret_name(str(key)))
            for key, value in written.items()
        }
    if isinstance(written, list | tuple):
        return [_without_secrets(item, is_secret) for item in written]
    if isinstance(written, str) and (is_secret or _ENVIRONMENT.search(written)):
        return _UNRESOLVABLE
    return written


def _resolve(config: Any, twin: Any) -> Any:
    written = _as_written(config)
    resolved = {key: _resolve_item(config, twin, key, value) for key, value in _items(written)}
    return resolved if isinstance(written, dict) else list(resolved.values())


def _resolve_item(config: Any, twin: Any, key: Any, written: Any) -> Any:
    from omegaconf.errors import OmegaConfBaseException

    is_interpolation = isinstance(written, str) and "${" in written
    if not (is_interpolation or isinstance(written, dict | list | tuple)):
        return written
    try:
        value = config[key]
    except OmegaConfBaseException:
        # The trainer cannot read it either, so its text is all there is.
        return FromSecret(written) if _ENVIRONMENT.search(written) else written
    try:
        twin_value = twin[key]
    except (OmegaConfBaseException, LookupError):
        return FromSecret(value)
    return _resolve(value, twin_value) if is_config(value) else value


def _as_written(config: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def _items(written: Any) -> list[tuple[Any, Any]]:
    if isinstance(written, dict):
        return list(written.items())
    return list(enumerate(written or ()))
