"""The program's own code inside a manager: `on_commit`, signal handlers and other threads."""

import contextlib
import threading
from collections.abc import Iterator

from schemagen import hosts
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import UsageError
from schemagen.run.options import OnCommit


class ReentrancyGuard:
    """Runs the calls of one manager one at a time, and refuses a call from inside another."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: str | None = None  # The name of the call that is under way.
        self._is_in_callback = False

    @contextlib.contextmanager
    def enter(self, call: str, *, only_reads: bool = False) -> Iterator[None]:
        """Guards one call. A callback may make it if it `only_reads`."""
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


class CommitCallback:
    """Calls `on_commit` on host 0, and has all hosts hear if it raises."""

    def __init__(self, on_commit: OnCommit | None, guard: ReentrancyGuard) -> None:
        self._on_commit = on_commit
        self._guard = guard
        self._error: Exception | None = None
        is_called = hosts.main.first(lambda: on_commit is not None)
        self._must_share = is_called and hosts.main.service.hosts > 1

    def call(self, committed: StepInfo | None) -> None:
        """Calls it. On several hosts an error waits, or the others would hang in training."""
        if committed is None or self._on_commit is None:
            return
        try:
            with self._guard.callback():
                self._on_commit(committed)
        except Exception as error:
            if not self._must_share:
                raise
            self._error = self._error or error

    def raise_on_all_hosts(self) -> None:
        """Raises an error that has waited. All hosts call it together."""
        if not self._must_share:
            return
        error, self._error = self._error, None

        def fail() -> None:
            if error is not None:
                raise error

        try:
            hosts.main.first(fail)
        except Exception as shared:
            raise (error or shared) from None
