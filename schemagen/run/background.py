"""Runs one save at a time on a thread, and sees to it that no failure goes unheard."""

import atexit
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable

from schemagen import hosts

_unsettled: set["Background"] = set()


class Background:
    def __init__(self) -> None:
        self._channel = hosts.main.fork()
        self._process = os.getpid()
        self._thread: threading.Thread | None = None
        # Not `Thread.join`: before Python 3.13, one that was interrupted never waits again.
        self._ended = threading.Event()
        self._alarm: hosts.Alarm | None = None
        self._error: Exception | None = None

    def start(self, job: Callable[[hosts.Channel], None]) -> None:
        alarm = self._alarm = hosts.Alarm(self._channel.fork())
        ended = self._ended = threading.Event()

        def run() -> None:
            try:
                job(self._channel)
                _unsettled.discard(self)
            except Exception as error:
                self._error = error
                alarm.set()
            finally:
                ended.set()
            if multiprocessing.parent_process() is not None:
                self._outlast_main_thread()

        thread = threading.Thread(target=run, name="schemagen-save")
        _unsettled.add(self)
        thread.start()
        self._thread = thread

    def _outlast_main_thread(self) -> None:
        """A child of `multiprocessing` runs no exit handler, but it does wait for its threads."""
        while self._error is not None:
            if not threading.main_thread().is_alive():
                _exit_if_a_save_failed()
            time.sleep(0.05)

    @property
    def is_running(self) -> bool:
        return self._thread is not None and not self._ended.is_set()

    def has_failed(self) -> bool:
        """Does not wait. It turns true at the same call on every host."""
        return self._alarm is not None and self._alarm.tick()

    def join(self) -> None:
        """A forked child has no such thread to wait for."""
        is_running = self._thread not in (None, threading.current_thread())
        if is_running and self._process == os.getpid():
            self._ended.wait()

    def wait(self) -> None:
        """Waits for the save in flight, and raises its error, once."""
        self.join()
        error = self._error
        self._error = self._thread = self._alarm = None
        _unsettled.discard(self)
        if error is not None:
            raise error


def join_all() -> None:
    """Waits for this process's saves in flight. A failure stays with its manager."""
    for background in list(_unsettled):
        background.join()


@atexit.register
def _exit_if_a_save_failed() -> None:
    failed = False
    for background in list(_unsettled):
        try:
            background.wait()
        except (Exception, KeyboardInterrupt) as error:
            cause = str(error) or "Interrupted."
            print(f"schemagen: the last save failed. {cause}", file=sys.stderr)
            failed = True
    if failed:  # An exit handler has no other way to change the exit code.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_unsettled.clear)  # The parent answers for its own saves.
