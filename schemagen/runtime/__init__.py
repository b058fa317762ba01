"""What generated modules call. Users meet its names through `schemagen`."""

from schemagen.checkpoint.restore.base import Base
from schemagen.checkpoint.restore.results import Restored
from schemagen.errors import VersionError
from schemagen.plan.spec import ABI, Collection, Role, Spec
from schemagen.run.manager import Manager
from schemagen.runtime.compiled import Compiled

__all__ = ["Base", "Collection", "Compiled", "Manager", "Restored", "Role", "Spec", "require_abi"]


def require_abi(abi: int) -> None:
    """Refuses a module that was generated for another runtime."""
    if abi == ABI:
        return
    mend = "Run `schemagen build` again." if abi < ABI else "Upgrade schemagen."
    raise VersionError(
        f"This module was generated for ABI {abi}, but this schemagen has ABI {ABI}. {mend}"
    )
