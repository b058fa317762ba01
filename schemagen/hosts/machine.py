"""Finds which processes share a machine, and how much of its memory a save may hold."""

import collections
import functools
import os
import socket
from pathlib import Path
from typing import NamedTuple

from schemagen.hosts.channel import Channel


@functools.cache
def _kernel_id() -> str:
    """Returns an id that is equal for all processes of a machine, even across containers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def socket_space() -> str:
    """Returns a text that is equal for processes which share their abstract sockets.

    It is empty on a system that has none.
    """
    try:
        return f"{_kernel_id()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""


_FRACTION = 4  # A save takes a quarter. The rest is for the trainer and its data.


class Limit(NamedTuple):
    """The memory of a machine, or of a cgroup on it."""

    owner: str  # Equal for the processes that share it.
    nbytes: int


@functools.cache
def default_budget(channel: Channel) -> int:
    """Returns how many bytes of memory a save may hold on this host. All hosts must call it.

    Each host gets an equal share of every limit that it is under, and a save gets a part of that.
    With two hosts on a machine of 64 GiB, and no lower limit, a save may hold 8 GiB on each.
    """
    own = memory_limits()
    sharers = channel.agree(lambda: own, _count_sharers)
    return min(limit.nbytes // sharers[limit.owner] for limit in own) // _FRACTION


def _count_sharers(hosts: list[list[Limit]]) -> dict[str, int]:
    sharers = collections.Counter[str]()
    for own in hosts:
        sharers.update(limit.owner for limit in own)
    return sharers


def memory_limits(root: Path = Path("/")) -> list[Limit]:
    """Returns the memory of this machine, and the limit of each cgroup that holds this process."""
    machine = _kernel_id()
    found = [Limit(machine, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))]
    for file in _limit_files(root):
        text = _read(file).strip()
        if text.isdecimal():  # Else it is "max", or that level has no such file.
            found.append(Limit(f"{machine} {file.parent.stat().st_ino}", int(text)))
    return found


def _limit_files(root: Path) -> list[Path]:
    """Returns the files with the memory limits of this process's cgroup and of those above it."""
    files = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # Version 2 of cgroups names none.
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # Version 1.
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        files += [mount / level / name for level in (own, *own.parents)]
    return files


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
