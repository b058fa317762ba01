"""Turns SIGTERM on any host into a save at the same step on all of them."""

import atexit
import ctypes
import os
import signal
import threading
import weakref
from types import FrameType
from typing import Any, NamedTuple

from schemagen.core.errors import warn
from schemagen.runtime import hosts

# JAX installs its handler in C++, where only Python's C API can see it and put it back.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Handler(NamedTuple):
    python: Any = signal.SIG_DFL
    native: int | None = None


_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_displaced = _Handler()
_forking = threading.local()


class Watch:
    """Listens for SIGTERM while a manager is open.

    JAX's own service is not used: it needs `jax.distributed` and a call at every consecutive
    step, and it shares its one counter with any Orbax manager in the process.
    """

    def __init__(self) -> None:
        global _displaced
        self.notice = hosts.Notice(hosts.main.fork())
        self._process = os.getpid()
        _watches.add(self)
        if _is_installed():
            return
        if threading.current_thread() is not threading.main_thread():
            warn("The manager was opened outside the main thread, so it cannot catch SIGTERM.")
            return
        python = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        _displaced = _Handler(python, _get_handler(signal.SIGTERM))
        signal.signal(signal.SIGTERM, _on_sigterm)

    def close(self, answered: bool) -> None:
        """A signal that no save has `answered` goes to whoever would have had it."""
        if self._process != os.getpid():
            return
        if set(_watches) <= {self} and threading.current_thread() is threading.main_thread():
            _give_back()
        _watches.discard(self)
        self.notice.close()
        is_owed = self.notice.is_posted_here and not (answered or callable(_displaced.python))
        if is_owed and not _watches:
            os.kill(self._process, signal.SIGTERM)


def _is_installed() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _give_back() -> None:
    if _is_installed():
        signal.signal(signal.SIGTERM, _displaced.python)
        _set_handler(signal.SIGTERM, _displaced.native)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    for watch in list(_watches):
        watch.notice.post()
    if callable(_displaced.python):
        _displaced.python(number, frame)
    elif not _watches:  # A manager was dropped without `close`, so nobody would act.
        _give_back()
        signal.raise_signal(number)


@atexit.register
def _stop_listening() -> None:
    for watch in list(_watches):
        watch.close(answered=True)


def _before_fork() -> None:
    # A child that is terminated before it has dropped our handler would swallow the signal.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A data worker saves nothing, so SIGTERM must end it."""
    _watches.clear()
    if _is_installed():
        signal.signal(signal.SIGTERM, _displaced.python)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
