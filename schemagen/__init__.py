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
    Preempted,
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
from schemagen.plan.edits import Accept, Add, Cast, Drop, Edit, Rename, Resize, Stack, Unstack
from schemagen.plan.mappings import Convert, Lora, Pad, Skip, Tensor

if TYPE_CHECKING:
    from schemagen.checkpoint.restore.options import Base as Base
    from schemagen.checkpoint.restore.results import Report as Report
    from schemagen.checkpoint.restore.results import Restored as Restored
    from schemagen.checkpoint.step_info import StepInfo as StepInfo
    from schemagen.run.manager import Manager as Manager
    from schemagen.schema.declaration import (
        Aux,
        Ephemeral,
        Extra,
        Frozen,
        Options,
        OptState,
        Params,
        Schema,
        Step,
    )
    from schemagen.tools.evaluation import add_metrics as add_metrics
    from schemagen.tools.evaluation import load as load
    from schemagen.tools.pruning import Pruned as Pruned
    from schemagen.tools.pruning import prune as prune
    from schemagen.tools.runs import follow as follow
    from schemagen.tools.runs import steps as steps
    from schemagen.tools.sharing.averaging import average as average
    from schemagen.tools.sharing.copying import copy as copy
    from schemagen.tools.statistics import LeafStatistics as LeafStatistics
    from schemagen.tools.statistics import statistics as statistics

# The runtime's names are left out, so that `from schemagen import *` in a schema imports no JAX.
__all__ = [
    "Accept",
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
    "Extra",
    "Frozen",
    "Lora",
    "MismatchError",
    "OptState",
    "Options",
    "Pad",
    "Params",
    "Preempted",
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

_RUNTIME = {
    "Base": "checkpoint.restore.options",
    "LeafStatistics": "tools.statistics",
    "Manager": "run.manager",
    "Pruned": "tools.pruning",
    "Report": "checkpoint.restore.results",
    "Restored": "checkpoint.restore.results",
    "StepInfo": "checkpoint.step_info",
    "add_metrics": "tools.evaluation",
    "average": "tools.sharing.averaging",
    "copy": "tools.sharing.copying",
    "follow": "tools.runs",
    "load": "tools.evaluation",
    "prune": "tools.pruning",
    "statistics": "tools.statistics",
    "steps": "tools.runs",
}


def __dir__() -> list[str]:
    return sorted([*__all__, *_RUNTIME])


if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

    def __getattr__(name: str) -> object:
        if name in _RUNTIME:
            return getattr(importlib.import_module(f"schemagen.{_RUNTIME[name]}"), name)
        if name in __all__:
            return getattr(importlib.import_module("schemagen.schema.declaration"), name)
        raise AttributeError(f"module 'schemagen' has no attribute {name!r}", name=name)
