"""News that all hosts act on at the same call."""

import threading

from schemagen.hosts.channel import Channel


class Alarm:
    """Goes off at the same call on every host, although each hears the news at its own time.

    A host that acted at once would leave the others waiting in the next training step.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._calls = 0
        self._due: int | None = None

    def tick(self) -> bool:
        """Counts a call, and returns whether the alarm has gone off."""
        with self._lock:
            self._calls += 1
            return self._due is not None and self._calls >= self._due

    def set(self) -> None:
        """Each host calls this, from a thread that does not call `tick`."""
        with self._lock:
            self._due = self._channel.agree(lambda: self._calls, lambda calls: max(calls) + 1)
