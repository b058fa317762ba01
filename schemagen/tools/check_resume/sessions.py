"""Runs a command in a session of its own, so that all of its processes can be killed."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_DYING_SECONDS = 30.0  # A killed process may take a while to give back an accelerator.


@contextlib.contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str], output: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """When the block ends, whatever is left of the command gets SIGKILL."""
    with output.open("ab") as file:
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        _kill_session(process.pid)
        process.wait()


def _kill_session(session: int) -> None:
    _kill_group(session)  # The leader first, so that a launcher starts nothing anew.
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline:
        groups = _live_groups(session)
        if not groups:
            return
        for group in groups:
            _kill_group(group)
        time.sleep(0.01)


def _kill_group(group: int) -> None:
    # macOS refuses a signal to a group that has only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _live_groups(session: int) -> set[int]:
    """A launcher such as `timeout` makes groups of its own. Only Linux lists them."""
    groups = set()
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if os.getsid(int(folder.name)) != session:
                continue
            after_name = (folder / "stat").read_bytes().rpartition(b")")[2]
        except OSError:
            continue  # It has ended meanwhile.
        state, _parent, group = after_name.split()[:3]
        if state != b"Z":
            groups.add(int(group))
    return groups
