"""Which processes run on the same machine."""

import functools
import os
import socket
from pathlib import Path


@functools.cache
def kernel_id() -> str:
    """Equal for all processes of a machine, in any container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def socket_space() -> str:
    """Returns a text that is equal for processes which share their abstract sockets.

    It is empty on a system that has none.
    """
    try:
        return f"{kernel_id()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""
