"""A claim: the file that says which writer owns the folder of an unfinished step."""

import contextlib
import json
import os
import secrets
import time
from dataclasses import asdict, dataclass, field

from schemagen.hosts.machine import process_space, start_time
from schemagen.storage import names
from schemagen.storage.files import Place

_LEASE_SECONDS = 3600  # A writer that has changed no file for this long counts as dead.
_MAX_BYTES = 4096

abandoned: set[str] = set()  # The tokens of this process's saves that failed.


@dataclass(frozen=True)
class Claim:
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    machine: str = field(default_factory=process_space)
    process: int = field(default_factory=os.getpid)
    started: str = field(default_factory=lambda: start_time(os.getpid()))
    is_first: bool = False  # Whether the run had no committed step.
    is_deleting: bool = False
    moving_to: str = ""  # The name under which the step is being set aside.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def is_from_here(self) -> bool:
        return self.machine == process_space()

    def is_dead(self, step: Place) -> bool:
        if self.token in abandoned:
            return True
        if self.is_from_here and not self._runs():
            return True
        return has_expired(step)

    def _runs(self) -> bool:
        if not _exists(self.process):
            return False
        started = start_time(self.process)
        return not (started and self.started) or started == self.started


def has_expired(folder: Place) -> bool:
    newest = max((file.time for file in folder.walk().values()), default=0)
    return time.time() - newest > _LEASE_SECONDS


def read_claim(step: Place) -> Claim | None:
    """None also for one that its writer was killed in the middle of."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        stored = json.loads((step / names.CLAIM).read(_MAX_BYTES) or b"")
        claim = Claim(**{"started": ""} | stored)  # An older claim lacks that.
        aside = names.ASIDE.fullmatch(claim.moving_to)
        moves_this_step = aside is not None and aside[1] == step.name
        if type(claim.process) is int and (moves_this_step or not claim.moving_to):
            return claim
    return None


def _exists(process: int) -> bool:
    try:
        os.kill(process, 0)  # Signal 0 only asks.
    except ProcessLookupError:
        return False
    except (PermissionError, OverflowError):
        pass
    return True
