"""Declare a training state once; get save and restore functions that cannot diverge.

Names load on first use, so importing this package costs neither Pydantic nor JAX.
"""

import importlib
from typing import TYPE_CHECKING

from schemagen.errors import (
    CheckpointNotFoundError,
    ConfigError,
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
from schemagen.history.retention import Best
from schemagen.plan.edits import Add, Cast, Drop, Edit, Rename, Resize, Stack, Unstack
from schemagen.plan.mapping.entries import Convert, Lora, Pad, Skip, Tensor

if TYPE_CHECKING:
    from schemagen.runtime import Base as Base
    from schemagen.runtime import Manager as Manager
    from schemagen.runtime import Pruned as Pruned
    from schemagen.runtime import Report as Report
    from schemagen.runtime import Restored as Restored
    from schemagen.runtime import StepInfo as StepInfo
    from schemagen.runtime import add_metrics as add_metrics
    from schemagen.runtime import average as average
    from schemagen.runtime import copy as copy
    from schemagen.runtime import follow as follow
    from schemagen.runtime import load as load
    from schemagen.runtime import prune as prune
    from schemagen.runtime import steps as steps
    from schemagen.schema.declaration import (
        Aux,
        Ephemeral,
        Frozen,
        Options,
        OptState,
        Params,
        Schema,
        Step,
    )

# Without the runtime's names, so that `from schemagen import *` in a schema imports no JAX.
__all__ = [
    "Add",
    "Aux",
    "Best",
    "Cast",
    "CheckpointNotFoundError",
    "ConfigError",
    "Convert",
    "DamageError",
    "Drop",
    "Edit",
    "Ephemeral",
    "Frozen",
    "Lora",
    "MismatchError",
    "OptState",
    "Options",
    "Pad",
    "Params",
    "Rename",
    "Resize",
    "RoutingError",
    "Schema",
    "SchemaError",
    "SchemagenError",
    "SchemagenWarning",
    "Skip",
    "Stack",
    "StateError",
    "Step",
    "StepError",
    "StorageError",
    "Tensor",
    "Unstack",
    "UsageError",
    "VersionError",
]

_RUNTIME = (
    "Base",
    "Manager",
    "Pruned",
    "Report",
    "Restored",
    "StepInfo",
    "add_metrics",
    "average",
    "copy",
    "follow",
    "load",
    "prune",
    "steps",
)


def __dir__() -> list[str]:
    return sorted([*__all__, *_RUNTIME])


if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

    def __getattr__(name: str) -> object:
        if name in _RUNTIME:
            return getattr(importlib.import_module("schemagen.runtime"), name)
        if name in __all__:
            return getattr(importlib.import_module("schemagen.schema.declaration"), name)
        raise AttributeError(f"module 'schemagen' has no attribute {name!r}", name=name)
