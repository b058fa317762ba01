"""What generated modules call. Users meet its names through `schemagen`.

Names load on first use, so that listing the steps of a run imports no JAX.
"""

import importlib
from typing import TYPE_CHECKING

from schemagen.errors import VersionError
from schemagen.plan.spec import ABI, Collection, Role, Spec

if TYPE_CHECKING:
    from schemagen.checkpoint.restore.base import Base
    from schemagen.checkpoint.restore.results import Report, Restored
    from schemagen.checkpoint.step_info import StepInfo
    from schemagen.run.manager import Manager
    from schemagen.runtime.compiled import Compiled
    from schemagen.tools.metrics import add_metrics
    from schemagen.tools.pruning import Pruned, prune
    from schemagen.tools.reading import load
    from schemagen.tools.sharing.new_steps import average, copy
    from schemagen.tools.watching import follow, steps

_MODULE_OF = {
    "Base": "checkpoint.restore.base",
    "Compiled": "runtime.compiled",
    "Manager": "run.manager",
    "Pruned": "tools.pruning",
    "Report": "checkpoint.restore.results",
    "Restored": "checkpoint.restore.results",
    "StepInfo": "checkpoint.step_info",
    "add_metrics": "tools.metrics",
    "average": "tools.sharing.new_steps",
    "copy": "tools.sharing.new_steps",
    "follow": "tools.watching",
    "load": "tools.reading",
    "prune": "tools.pruning",
    "steps": "tools.watching",
}

__all__ = [
    "Base",
    "Collection",
    "Compiled",
    "Manager",
    "Pruned",
    "Report",
    "Restored",
    "Role",
    "Spec",
    "StepInfo",
    "add_metrics",
    "average",
    "copy",
    "follow",
    "load",
    "prune",
    "require_abi",
    "steps",
]


def require_abi(abi: int) -> None:
    """Refuses a module that was generated for another runtime."""
    if abi == ABI:
        return
    mend = "Run `schemagen build` again." if abi < ABI else "Upgrade schemagen."
    raise VersionError(
        f"This module was generated for ABI {abi}, but this schemagen has ABI {ABI}. {mend}"
    )


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)
        module = importlib.import_module(f"schemagen.{_MODULE_OF[name]}")
        return getattr(module, name)
