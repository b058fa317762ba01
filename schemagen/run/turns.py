"""A manager's calls take turns, whichever thread, callback or signal handler makes them."""

import contextlib
import threading
from collections.abc import Iterator

from schemagen.errors import UsageError


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: str | None = None  # The name of the call whose turn it is.
        self._is_in_callback = False

    @contextlib.contextmanager
    def take(self, call: str, *, only_reads: bool = False) -> Iterator[None]:
        """A call from inside another is refused, unless it `only_reads` and a callback makes it."""
        with self._lock:
            outer, in_callback = self._running, self._is_in_callback
            if outer is not None and not (only_reads and in_callback):
                raise UsageError(
                    f"`{call}` was called inside the manager's `{outer}`, as from a signal handler "
                    "or from `on_commit`. Set a flag there, and make the call in the loop. To save "
                    "on a signal, name it in `signals=`."
                )
            try:
                self._running, self._is_in_callback = call, False
                yield
            finally:
                self._running, self._is_in_callback = outer, in_callback

    @contextlib.contextmanager
    def callback(self) -> Iterator[None]:
        before, self._is_in_callback = self._is_in_callback, True
        try:
            yield
        finally:
            self._is_in_callback = before
