"""Declare a training state once; get save and restore functions that cannot diverge.

Names load on first use, so importing this package costs neither Pydantic nor JAX.
"""

import importlib
from typing import TYPE_CHECKING

from schemagen.core.edits import Add, Cast, Drop, Edit, Rename, Stack, Unstack
from schemagen.core.errors import (
    CheckpointNotFoundError,
    DamageError,
    MismatchError,
    RoutingError,
    SchemaError,
    SchemagenError,
    SchemagenWarning,
    StateError,
    StepError,
    StorageError,
    UsageError,
    VersionError,
)

if TYPE_CHECKING:
    from schemagen.runtime import Base, Manager, Report, Restored
    from schemagen.schema import Aux, Ephemeral, Frozen, Options, OptState, Params, Schema, Step

__all__ = [
    "Add",
    "Aux",
    "Base",
    "Cast",
    "CheckpointNotFoundError",
    "DamageError",
    "Drop",
    "Edit",
    "Ephemeral",
    "Frozen",
    "Manager",
    "MismatchError",
    "OptState",
    "Options",
    "Params",
    "Rename",
    "Report",
    "Restored",
    "RoutingError",
    "Schema",
    "SchemaError",
    "SchemagenError",
    "SchemagenWarning",
    "Stack",
    "StateError",
    "Step",
    "StepError",
    "StorageError",
    "Unstack",
    "UsageError",
    "VersionError",
]

if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

    def __getattr__(name: str) -> object:
        if name in ("Base", "Manager", "Report", "Restored"):
            return getattr(importlib.import_module("schemagen.runtime"), name)
        if name in __all__:
            return getattr(importlib.import_module("schemagen.schema"), name)
        raise AttributeError(f"module 'schemagen' has no attribute {name!r}", name=name)
