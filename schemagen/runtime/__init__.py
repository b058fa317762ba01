"""What generated modules call. Users meet its names through `schemagen`.

Names load on first use, so that listing the steps of a run imports no JAX.
"""

import importlib
from typing import TYPE_CHECKING

from schemagen.core.errors import VersionError
from schemagen.core.spec import ABI, Collection, Role, Spec

if TYPE_CHECKING:
    from schemagen.runtime.compiled import Compiled
    from schemagen.runtime.manager.manager import Manager
    from schemagen.runtime.restore.base import Base
    from schemagen.runtime.restore.results import Report, Restored
    from schemagen.runtime.sharing.steps import average, copy
    from schemagen.runtime.store.steps import StepInfo
    from schemagen.runtime.tools.pruning import Pruned, prune
    from schemagen.runtime.tools.reading import load
    from schemagen.runtime.tools.watching import follow, steps

_MODULE_OF = {
    "Base": "restore.base",
    "Compiled": "compiled",
    "Manager": "manager.manager",
    "Pruned": "tools.pruning",
    "Report": "restore.results",
    "Restored": "restore.results",
    "StepInfo": "store.steps",
    "average": "sharing.steps",
    "copy": "sharing.steps",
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
    "average",
    "copy",
    "follow",
    "load",
    "prune",
    "require_abi",
    "steps",
]


def require_abi(abi: int) -> None:
    """Refuses a module that was generated for a later runtime."""
    if not 1 <= abi <= ABI:
        raise VersionError(
            f"This module was generated for ABI {abi}, and the installed schemagen has ABI {ABI}. "
            "Upgrade schemagen, or run `schemagen build` again."
        )


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a mistyped name.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)
        module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
        return getattr(module, name)
