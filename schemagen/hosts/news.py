"""Three ways in which one host tells the others of an event, such as a signal or a failure."""

import contextlib
import itertools
import threading

from schemagen.errors import StorageError
from schemagen.hosts.channel import Channel


class Alarm:
    """A flag that turns true at the same `tick` on every host, no matter when each sets it.

    A host that acted at once would leave the others waiting in the next training step.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._calls = 0
        self._due: int | None = None  # The count of calls at which it goes off. None until set.

    def tick(self) -> bool:
        """Counts a call, and returns whether the alarm has gone off."""
        with self._lock:
            self._calls += 1
            return self._due is not None and self._calls >= self._due

    def set(self) -> None:
        """Agrees with the other hosts on the `tick` at which the alarm goes off.

        Every host must call it, from a thread that does not call `tick`.
        """
        with self._lock:
            self._due = self._channel.agree(lambda: self._calls, lambda calls: max(calls) + 1)


class Notice:
    """An event that any host may post, and that falls due at the same call on all hosts."""

    def __init__(self, channel: Channel) -> None:
        self._service = channel.service
        self._key = f"{channel.name}/news"
        self.is_posted_here = False
        self._alarm = Alarm(channel)
        self._listener = None  # A single host needs none.
        if self._service.hosts > 1:
            self._listener = threading.Thread(
                target=self._listen, name="schemagen-news", daemon=True
            )
            self._listener.start()

    def post(self) -> None:
        """Tells all hosts that the event has happened on this one."""
        self.is_posted_here = True
        if self._listener is not None:
            self._service.publish(self._key, True)

    def is_due(self) -> bool:
        """Counts a call, and returns whether all hosts should now act on the event."""
        if self._listener is None:
            return self.is_posted_here
        if self.is_posted_here:  # Wait until the hosts have agreed on when to act.
            self._listener.join()
        return self._alarm.tick()

    def close(self) -> None:
        """Stops the listening on all hosts, since this one will make no more calls to `is_due`."""
        if self._listener is not None:
            self._service.publish(self._key, False)
            self._listener.join()

    def forget(self) -> None:
        """Deletes the notice's keys from the store. One host calls it, once all have closed it."""
        if self._listener is not None:
            self._service.forget(self._key.removesuffix("news"))

    def _listen(self) -> None:
        with contextlib.suppress(StorageError):  # The coordinator is gone, and JAX ends the job.
            if self._service.wait(self._key, forever=True):  # True from `post`, False from `close`.
                self._alarm.set()


class RollCall:
    """A check that all hosts have the same news at the same call.

    *News* is any true value passed to `is_shared`, such as the names of the metrics at a step. A
    host without news does not wait, because its listening thread replies to those that have some.

    Attributes:
        differs: whether the hosts have had different news. No later call is compared then.
    """

    def __init__(self, channel: Channel) -> None:
        self.differs = False
        self._channel = channel
        self._changed = threading.Condition()
        self._calls = 0
        self._news: dict[int, object] = {}  # By call.
        self._rounds = 0  # How many comparisons have ended in agreement.
        self._is_closed = False
        self._listener = threading.Thread(target=self._listen, name="schemagen-news", daemon=True)
        self._listener.start()

    def is_shared(self, news: object) -> bool:
        """Counts a call, and returns whether every host has the same `news` at this call.

        Without news it returns False at once. With news it waits for the other hosts.
        """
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
        """Stops the listening threads of all hosts."""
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
                if call is None or not self._answer(call):  # `close` publishes None.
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
