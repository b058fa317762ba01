"""News that any host may raise, and that costs nothing until one does."""

import contextlib
import threading

from schemagen.errors import StorageError
from schemagen.hosts.alarm import Alarm
from schemagen.hosts.channel import Channel


class Notice:
    """Once any host has raised it, `is_due` turns true at the same call on all of them."""

    def __init__(self, channel: Channel) -> None:
        self._service = channel.service
        self._key = f"{channel.name}/news"
        self.is_posted_here = False
        self._alarm = Alarm(channel)
        self._listener = None
        if self._service.hosts > 1:
            self._listener = threading.Thread(
                target=self._listen, name="schemagen-news", daemon=True
            )
            self._listener.start()

    def post(self) -> None:
        self.is_posted_here = True
        if self._listener is not None:
            self._service.publish(self._key, True)

    def is_due(self) -> bool:
        if self._listener is None:
            return self.is_posted_here
        if self.is_posted_here:  # Do not run ahead of our own news.
            self._listener.join()
        return self._alarm.tick()

    def close(self) -> None:
        """Ends it for all hosts: one that has closed makes no more calls to act at."""
        if self._listener is not None:
            self._service.publish(self._key, False)
            self._listener.join()

    def forget(self) -> None:
        """On one host, once all have closed it."""
        if self._listener is not None:
            self._service.forget(self._key.removesuffix("news"))

    def _listen(self) -> None:
        with contextlib.suppress(StorageError):  # The coordinator is gone, and JAX ends the job.
            if self._service.wait(self._key, forever=True):
                self._alarm.set()
