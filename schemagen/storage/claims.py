"""A claim: the file that says which writer owns the folder of an unfinished checkpoint.

While it writes, a writer listens on a socket that is named after its claim and its run. The
system closes that socket when the writer dies, so other local processes can tell if it lives.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import socket
import time
from dataclasses import asdict, dataclass, field

from schemagen.hosts.machine import socket_space
from schemagen.storage import names
from schemagen.storage.files import StoragePath

_LEASE_SECONDS = 3600  # A writer that has changed no file for this long counts as dead.
_MAX_BYTES = 4096

_abandoned: set[str] = set()  # The tokens of this process's saves that failed.
inherited: set[str] = set()  # The tokens of live claims that this process found on resuming.
_sockets: dict[str, socket.socket] = {}  # By token.


@dataclass(frozen=True)
class Claim:
    """The contents of a claim file: who the writer is, and what it is doing to the folder."""

    token: str = field(default_factory=lambda: secrets.token_hex(8))
    machine: str = field(default_factory=socket_space)  # "" if no socket can show that it lives.
    is_first: bool = False  # Whether the run had no committed checkpoint.
    is_final: bool = False  # Whether the save answers a preemption.
    is_deleting: bool = False
    moving_to: str = ""  # The name under which the checkpoint is being set aside, or else "".

    def encode(self) -> bytes:
        """Returns the bytes of the claim file."""
        return json.dumps(asdict(self)).encode()

    @property
    def is_from_here(self) -> bool:
        """Whether this process can observe if the writer lives."""
        return bool(self.machine) and self.machine == socket_space()

    def hold(self, step: StoragePath) -> None:
        """Opens the socket that shows this process to be writing `step`. `release` closes it."""
        if self.is_from_here:
            listener = _sockets[self.token] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            listener.bind(self._address(step))

    def is_dead(self, step: StoragePath) -> bool:
        """Returns whether the writer has given up, has died, or has let its lease expire."""
        if self.token in _abandoned:
            return True
        if self.is_from_here:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                if probe.connect_ex(self._address(step)) != 0:
                    return True
        return has_expired(step)

    def _address(self, step: StoragePath) -> str:
        """Returns the name of the writer's abstract socket, which differs for a copy of the run."""
        name = json.dumps([self.token, step.parent.real_url])
        return "\0schemagen-" + hashlib.sha256(name.encode()).hexdigest()[:32]


def release(token: str) -> None:
    """Closes the socket that shows the writer of this claim to be alive."""
    listener = _sockets.pop(token, None)
    if listener is not None:
        listener.close()


def abandon(token: str) -> None:
    """Releases the claim of a failed save, so that this process treats its writer as dead."""
    _abandoned.add(token)
    release(token)


def _release_all() -> None:
    for token in list(_sockets):
        release(token)


# A forked data worker may outlive its trainer, whose sockets would then still show it as alive.
os.register_at_fork(after_in_child=_release_all)


def has_expired(folder: StoragePath) -> bool:
    """Returns whether no file in the folder has changed for the length of a lease."""
    newest = max((file.time for file in folder.walk().values()), default=0)
    return time.time() - newest > _LEASE_SECONDS


def read_claim(step: StoragePath, file: str = names.CLAIM) -> Claim | None:
    """Returns the claim in a folder, or None if there is no whole one."""
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        stored = json.loads((step / file).read(_MAX_BYTES) or b"")
        known = [each.name for each in dataclasses.fields(Claim) if each.name in stored]
        claim = Claim(**{name: stored[name] for name in ("token", "machine", *known)})
        aside = names.ASIDE.fullmatch(claim.moving_to)
        moves_this_step = aside is not None and aside[1] == step.name
        if isinstance(claim.token, str) and (moves_this_step or not claim.moving_to):
            return claim
    return None
