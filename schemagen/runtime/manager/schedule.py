"""When a step is due."""

import math
import time
from collections.abc import Iterable, Set
from typing import NamedTuple

from schemagen.core.errors import UsageError
from schemagen.core.retention import require_positive
from schemagen.runtime import hosts


class Due(NamedTuple):
    durable: bool
    local: bool


class Schedule:
    """A call that is not due reads no device, and waits for no other host."""

    def __init__(self, every: int | None, every_seconds: float | None, local_every: int) -> None:
        if every is None and every_seconds is None:
            every = 1
        require_positive(every=1 if every is None else every, local_every=local_every)
        is_number = isinstance(every_seconds, int | float) and not isinstance(every_seconds, bool)
        if every_seconds is not None and not (is_number and every_seconds > 0):
            raise UsageError(f"`every_seconds` must be a number above 0, not {every_seconds!r}.")
        self._every, self._seconds, self._local_every = every, every_seconds, local_every
        self._deadline = math.inf
        self._timer: hosts.Notice | None = None
        self.last: tuple[int, bool] | None = None  # A step, and whether its copy is persistent.
        self.measured: tuple[int, Set[str]] | None = None  # The last save, and its metrics.

    def restart_clock(self) -> None:
        """All hosts call it, after a round of agreement. Only host 0's clock counts."""
        if self._seconds is not None:
            spent = self._timer
            self.close()
            self._timer = hosts.Notice(hosts.main.fork())
            if spent is not None:
                hosts.main.first(spent.forget)
            if hosts.main.service.host == 0:
                self._deadline = time.monotonic() + self._seconds

    def tick(self) -> bool:
        """Whether the clock calls for a save. Call it once for each call of `save`."""
        if self._timer is None:
            return False
        if not self._timer.is_posted_here and time.monotonic() >= self._deadline:
            self._timer.post()
        return self._timer.is_due()

    def due(self, step: int, *, is_time: bool, forced: bool, has_local: bool) -> Due:
        if self.last is not None and step == self.last[0]:
            return Due(forced and not self.last[1], False)
        is_multiple = self._every is not None and step % self._every == 0
        return Due(forced or is_time or is_multiple, has_local and step % self._local_every == 0)

    def late_metrics(self, step: int, names: Iterable[str]) -> list[str]:
        """Those that come for a step which was just saved without them."""
        saved, known = self.measured or (None, ())
        return [name for name in names if name not in known] if step == saved else []

    def close(self) -> None:
        if self._timer is not None:
            self._timer.close()
