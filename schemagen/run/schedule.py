"""When a step is due."""

import math
import time
from typing import NamedTuple

from schemagen import hosts
from schemagen.errors import UsageError
from schemagen.history.retention import require_positive
from schemagen.run.options import ManagerOptions


class Due(NamedTuple):
    """In which tiers."""

    durable: bool
    local: bool

    @property
    def anywhere(self) -> bool:
        return self.durable or self.local


class LastStep(NamedTuple):
    """The step that the manager last saved, or resumed from."""

    number: int
    is_durable: bool  # Whether the persistent tier has it.


class Schedule:
    """A call that is not due reads no device, and waits for no other host."""

    def __init__(self, options: ManagerOptions) -> None:
        every, every_seconds = options.get("every"), options.get("every_seconds")
        local_every = options.get("local_every", 1)
        self._has_local = options.get("local_directory") is not None
        self._waits_for_idle = every == "idle"
        if every is None and every_seconds is None:
            every = 1
        if isinstance(every, str) and not self._waits_for_idle:
            raise UsageError(f'`every` is a number of steps or "idle", not {every!r}.')
        if every is not None and not self._waits_for_idle:
            require_positive(every=every)
        require_positive(local_every=local_every)
        if every_seconds is not None and not _is_positive(every_seconds):
            raise UsageError(f"`every_seconds` must be a number above 0, not {every_seconds!r}.")
        self._every = None if isinstance(every, str) else every
        self._seconds = 0 if self._waits_for_idle else every_seconds
        self._local_every = local_every
        self._deadline = math.inf
        self._timer: hosts.Notice | None = None
        self._is_overdue = False
        self.last: LastStep | None = None

    def go_on_from(self, last: LastStep | None, *, is_overdue: bool) -> None:
        """After a resume or a start. If a durable save `is_overdue`, the next step is due."""
        self.last = last
        self._is_overdue = is_overdue
        self.restart_clock()

    def record_save(self, step: int, due: Due) -> None:
        self.last = LastStep(step, due.durable)
        if due.durable:
            self._is_overdue = False
            self.restart_clock()

    def restart_clock(self) -> None:
        """All hosts call it, after a round of agreement. Only host 0's clock counts."""
        if self._seconds is None:
            return
        spent = self._timer
        self.close()
        self._timer = hosts.Notice(hosts.main.fork())
        if spent is not None:
            hosts.main.first(spent.forget)
        if hosts.main.service.host == 0:
            self._deadline = time.monotonic() + self._seconds

    def tick(self, *, is_writing: bool) -> bool:
        """Whether the clock calls for a save. Call it once for each call of `save`."""
        if self._timer is None:
            return False
        is_time = time.monotonic() >= self._deadline and not (self._waits_for_idle and is_writing)
        if is_time and not self._timer.is_posted_here:
            self._timer.post()
        return self._timer.is_due()

    def due(self, step: int, *, forced: bool, is_time: bool = False) -> Due:
        if self.last is not None and step == self.last.number:
            return Due(durable=forced and not self.last.is_durable, local=False)
        is_multiple = self._every is not None and step % self._every == 0
        durable = forced or is_time or is_multiple or self._is_overdue
        # A save follows the history of the one before, which the local tier is quick to give.
        local = durable or step % self._local_every == 0
        return Due(durable=durable, local=self._has_local and local)

    def has_passed(self, step: int) -> bool:
        return self.last is not None and step <= self.last.number

    def close(self) -> None:
        if self._timer is not None:
            self._timer.close()


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and not isinstance(number, bool) and number > 0
