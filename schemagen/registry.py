"""The one way from the heart of schemagen to `adopt` and `weights`: the formats that it can read.

Names load on first use, so a job that has only its own checkpoints imports few of them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from schemagen.adopt.linen import LINEN as LINEN
    from schemagen.adopt.maxtext import MAXTEXT as MAXTEXT
    from schemagen.adopt.msgpack import describe as describe_msgpack
    from schemagen.adopt.msgpack import read_tree as read_msgpack
    from schemagen.adopt.orbax_trees import describe as describe_orbax
    from schemagen.adopt.recognise import Reading as Reading
    from schemagen.adopt.recognise import as_nnx_twin as as_nnx_twin
    from schemagen.adopt.recognise import as_own_tree as as_own_tree
    from schemagen.adopt.recognise import readings as readings
    from schemagen.weights.importing import gives_trained_leaves as gives_trained_leaves
    from schemagen.weights.importing import open_origin as open_published
    from schemagen.weights.published.sources import is_published as is_published

_HOMES = {
    "LINEN": "adopt.linen:LINEN",
    "MAXTEXT": "adopt.maxtext:MAXTEXT",
    "Reading": "adopt.recognise:Reading",
    "as_nnx_twin": "adopt.recognise:as_nnx_twin",
    "as_own_tree": "adopt.recognise:as_own_tree",
    "describe_msgpack": "adopt.msgpack:describe",
    "describe_orbax": "adopt.orbax_trees:describe",
    "gives_trained_leaves": "weights.importing:gives_trained_leaves",
    "is_published": "weights.published.sources:is_published",
    "open_published": "weights.importing:open_origin",
    "read_msgpack": "adopt.msgpack:read_tree",
    "readings": "adopt.recognise:readings",
}

__all__ = ["describe_msgpack", "describe_orbax", "open_published", "read_msgpack"]

if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)
        module, _, attribute = _HOMES[name].partition(":")
        return getattr(importlib.import_module(f"schemagen.{module}"), attribute)
