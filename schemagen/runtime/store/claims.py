"""A claim: the file by which one writer owns a step where nothing can be renamed."""

import contextlib
import json
import os
import secrets
import socket
import time
from dataclasses import asdict, dataclass, field

from schemagen.runtime.store import names
from schemagen.runtime.store.files import Place

_LEASE_SECONDS = 3600  # A writer that has changed no file for this long counts as dead.
_MAX_BYTES = 4096

abandoned: set[str] = set()  # The tokens of this process's saves that failed.


def _machine() -> str:
    """Two containers may share a host name, but not the space of their process ids."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


@dataclass(frozen=True)
class Claim:
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    machine: str = field(default_factory=_machine)
    process: int = field(default_factory=os.getpid)
    is_first: bool = False  # Whether the run had no committed step.
    is_deleting: bool = False
    moving_to: str = ""  # The name under which the step is being set aside.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def is_dead(self, step: Place) -> bool:
        if self.token in abandoned or (self.machine == _machine() and not _runs(self.process)):
            return True
        newest = max((file.time for file in step.walk().values()), default=0)
        return time.time() - newest > _LEASE_SECONDS


def read_claim(step: Place) -> Claim | None:
    """None also for one that its writer was killed in the middle of."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        claim = Claim(**json.loads((step / names.CLAIM).read(_MAX_BYTES) or b""))
        aside = names.ASIDE.fullmatch(claim.moving_to)
        if type(claim.process) is int and (
            not claim.moving_to or (aside and aside[1] == step.name)
        ):
            return claim
    return None


def _runs(process: int) -> bool:
    try:
        os.kill(process, 0)  # Signal 0 only asks.
    except ProcessLookupError:
        return False
    except (PermissionError, OverflowError):
        pass
    return True
