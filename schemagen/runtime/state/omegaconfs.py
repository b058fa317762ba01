"""Reads an OmegaConf, whose interpolations may reach into the environment."""

import re
import sys
from collections.abc import Iterator
from typing import Any

_ENVIRONMENT = re.compile(r"\$\{\s*(oc\.)?env\s*:")


def is_config(value: object) -> bool:
    module = sys.modules.get("omegaconf")
    return module is not None and bool(module.OmegaConf.is_config(value))


def to_container(config: Any) -> Any:
    """Interpolations are resolved, except those that would bring in an environment variable."""
    written = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    return _resolve(config, written, _secret_names(written))


def _resolve(config: Any, written: Any, secret_names: set[str]) -> Any:
    errors = sys.modules["omegaconf"].errors
    for key, value in _items(written):
        if isinstance(value, dict | list):
            _resolve(config[key], value, secret_names)
        elif _is_interpolation(value) and not _is_secret(value, secret_names):
            try:
                written[key] = config[key]
            except errors.OmegaConfBaseException:
                continue  # The trainer cannot read it either, so its text is all there is.
    return written


def _secret_names(written: Any) -> set[str]:
    """The keys whose values come from the environment, directly or through other such keys."""
    interpolations = list(_interpolations(written))
    names: set[str] = set()
    while True:
        found = {name for name, text in interpolations if _is_secret(text, names)}
        if found == names:
            return names
        names = found


def _interpolations(written: Any, list_name: str = "") -> Iterator[tuple[str, str]]:
    """Each with the name of its key, or of the list that it is in."""
    for key, value in _items(written):
        name = list_name if isinstance(written, list) else str(key)
        if isinstance(value, dict | list):
            yield from _interpolations(value, name)
        elif _is_interpolation(value):
            yield name, value


def _is_secret(text: str, secret_names: set[str]) -> bool:
    if _ENVIRONMENT.search(text):
        return True
    return not secret_names.isdisjoint(re.findall(r"[\w-]+", text))


def _is_interpolation(value: object) -> bool:
    return isinstance(value, str) and "${" in value


def _items(written: Any) -> list[tuple[Any, Any]]:
    if isinstance(written, dict):
        return list(written.items())
    return list(enumerate(written or ()))
