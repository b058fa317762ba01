"""Three ways in which one host tells the others of an event, such as a signal or a failure."""

import contextlib
import itertools
import threading

from schemagen.errors import StorageError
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


class RollCall:
    """Compares the hosts' news at one call. A thread answers for a host that has none.

    Attributes:
        differs: whether the hosts have had different news. No later call is compared then.
    """

    def __init__(self, channel: Channel) -> None:
        self.differs = False
        self._channel = channel
        self._changed = threading.Condition()
        self._calls = 0
        self._news: dict[int, object] = {}  # By call.
        self._rounds = 0  # How many are settled.
        self._is_closed = False
        self._listener = threading.Thread(target=self._listen, name="schemagen-news", daemon=True)
        self._listener.start()

    def is_shared(self, news: object) -> bool:
        """Counts a call. Given any `news`, it waits to hear whether every host has the same."""
        with self._changed:
            self._calls += 1
            self._changed.notify_all()
            if not news or self.differs:
                return False
            self._news[self._calls] = news
            call, asked = self._calls, self._rounds
        self._channel.service.publish(self._key(asked), call)
        with self._changed:
            self._changed.wait_for(lambda: self._rounds > asked or self.differs)
            return not self.differs

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._channel.service.publish(self._key(self._rounds), None)

    def _key(self, number: int) -> str:
        return f"{self._channel.name}/asked/{number}"

    def _listen(self) -> None:
        with contextlib.suppress(StorageError):  # The coordinator is gone, and JAX ends the job.
            for number in itertools.count():
                call = self._channel.service.wait(self._key(number), forever=True)
                if call is None or not self._answer(call):
                    break
        with self._changed:
            self.differs = True
            self._changed.notify_all()

    def _answer(self, call: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._calls >= call or self._is_closed)
            own = self._news.pop(call, None)
        is_same = self._channel.agree(lambda: own, lambda each: each.count(each[0]) == len(each))
        with self._changed:
            self._rounds += is_same
            self._changed.notify_all()
        return is_same
