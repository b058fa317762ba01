"""Runs one save at a time on a thread, and sees to it that no failure goes unheard."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from schemagen.runtime import hosts

_unsettled: set["Background"] = set()


class Background:
    def __init__(self) -> None:
        self._channel = hosts.main.fork()
        self._thread: threading.Thread | None = None
        self._alarm: hosts.Alarm | None = None
        self._error: Exception | None = None

    def start(self, job: Callable[[hosts.Channel], None]) -> None:
        alarm = self._alarm = hosts.Alarm(self._channel.fork().name)

        def run() -> None:
            try:
                job(self._channel)
            except Exception as error:
                self._error = error
                alarm.set()
            else:
                _unsettled.discard(self)

        _unsettled.add(self)
        self._thread = threading.Thread(target=run, name="schemagen-save")
        self._thread.start()

    def has_failed(self) -> bool:
        """Does not wait. It turns true at the same call on every host."""
        return self._alarm is not None and self._alarm.tick()

    def join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def wait(self) -> None:
        """Waits for the save in flight, and raises its error, once."""
        self.join()
        error, self._error, self._thread, self._alarm = self._error, None, None, None
        _unsettled.discard(self)
        if error is not None:
            raise error


@atexit.register
def _exit_if_a_save_failed() -> None:
    failed = False
    for background in list(_unsettled):
        try:
            background.wait()
        except Exception as error:
            print(f"schemagen: the last save failed. {error}", file=sys.stderr)
            failed = True
    if failed:  # An exit handler has no other way to change the exit code.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
