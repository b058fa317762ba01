"""What generated modules call. Users meet its names through `schemagen`."""

from schemagen.core.errors import VersionError
from schemagen.core.spec import ABI, Collection, Role, Spec
from schemagen.runtime.compiled import Compiled
from schemagen.runtime.manager.manager import Manager
from schemagen.runtime.restore.base import Base
from schemagen.runtime.restore.results import Report, Restored
from schemagen.runtime.store.steps import StepInfo
from schemagen.runtime.tools.reading import follow, load, steps

__all__ = [
    "Base",
    "Collection",
    "Compiled",
    "Manager",
    "Report",
    "Restored",
    "Role",
    "Spec",
    "StepInfo",
    "follow",
    "load",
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
