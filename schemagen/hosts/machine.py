"""Which processes run on the same machine."""

import functools
import os
import socket
from pathlib import Path

_START_TIME_FIELD = 19


@functools.cache
def kernel_id() -> str:
    """Equal for all processes of a machine, in any container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def process_space() -> str:
    """Equal for processes that can see each other's ids, which two containers cannot."""
    try:
        return f"{kernel_id()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return kernel_id()


def start_time(process: int) -> str:
    """It tells a process from an earlier one with its id, as in a container that has restarted."""
    try:
        status = Path(f"/proc/{process}/stat").read_text()
    except OSError:
        return ""
    fields_after_name = status.rpartition(")")[2].split()
    return fields_after_name[_START_TIME_FIELD]
