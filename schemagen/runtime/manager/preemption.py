"""Turns SIGTERM on any host into a save at the same step on all of them."""

import atexit
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any

import jax

from schemagen.core.errors import StorageError, warn
from schemagen.runtime import hosts

_LISTEN_MS, _PAUSE_SECONDS = 60_000, 0.1

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_displaced: Any = signal.SIG_DFL


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    for watch in list(_watches):
        watch.notify()
    if callable(_displaced):
        _displaced(number, frame)
    elif not _watches:  # A manager was dropped without `close`, so nobody would act.
        signal.signal(number, _displaced)
        signal.raise_signal(number)


@atexit.register
def _stop_listening() -> None:
    for watch in list(_watches):
        watch.close()


class Watch:
    """Listens for SIGTERM while a manager is open.

    JAX's own service is not used: it needs `jax.distributed` and a call at every consecutive
    step, and it shares its one counter with any Orbax manager in the process.
    """

    def __init__(self, name: str) -> None:
        global _displaced
        self._name = name
        self._signalled = self._closed = False
        self._alarm: hosts.Alarm | None = None
        if jax.process_count() > 1:
            self._alarm = hosts.Alarm(name)
            self._listener = threading.Thread(
                target=self._listen, name="schemagen-sigterm", daemon=True
            )
            self._listener.start()
        if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
            if threading.current_thread() is threading.main_thread():
                _displaced = signal.signal(signal.SIGTERM, _on_sigterm) or signal.SIG_DFL
            else:
                warn("The manager was opened outside the main thread, so it cannot catch SIGTERM.")
        _watches.add(self)

    def notify(self) -> None:
        self._signalled = True
        if self._alarm is not None:
            self._wake(range(jax.process_count()))

    def is_due(self) -> bool:
        """Call once per `save`. Costs no communication until a signal has come."""
        if self._alarm is None:
            return self._signalled
        if self._signalled:  # Do not run ahead of our own news.
            self._listener.join()
        return self._alarm.tick()

    def close(self) -> None:
        self._closed = True
        _watches.discard(self)
        in_main = threading.current_thread() is threading.main_thread()
        if not _watches and in_main and signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, _displaced)
        if self._alarm is not None:
            self._alarm.resign()
            self._wake([jax.process_index()])
            self._listener.join()

    def _wake(self, listeners: range | list[int]) -> None:
        for host in listeners:
            hosts.publish(f"{self._name}/wake/{host}", None)

    def _listen(self) -> None:
        while not self._closed:
            try:
                hosts.await_value(f"{self._name}/wake/{jax.process_index()}", _LISTEN_MS)
            except StorageError:  # No news yet.
                time.sleep(_PAUSE_SECONDS)
            else:
                if self._alarm is not None and not self._closed:
                    self._alarm.set()
                return
