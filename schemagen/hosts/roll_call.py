"""Finds out whether all hosts have news at the same call, although only those with news ask."""

import contextlib
import itertools
import threading

from schemagen.errors import StorageError
from schemagen.hosts.channel import Channel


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
