"""JAX's key paths as paths."""

from collections.abc import Sequence
from typing import Any

import jax

from schemagen.plan.paths import Path


def key_name(entry: Any) -> Any:
    """The key, index or attribute name in an entry of a JAX key path."""
    match entry:
        case jax.tree_util.SequenceKey():
            return entry.idx
        case jax.tree_util.GetAttrKey():
            return entry.name
        case _:
            return entry.key


def to_path(key_path: Sequence[Any]) -> Path:
    return tuple(str(key_name(entry)) for entry in key_path)
