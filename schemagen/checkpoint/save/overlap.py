"""Writes one batch beside the one before it, so that storage has work while a batch is synced."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

BATCHES_IN_MEMORY = 3  # Two are written while a third is fetched.


class _Write(NamedTuple):
    block: contextlib.ExitStack  # Closing it awaits the write.
    nbytes: int


class Overlap:
    def __init__(self, first: contextlib.ExitStack, second: contextlib.ExitStack) -> None:
        self._idle = [first, second]
        self._running: collections.deque[_Write] = collections.deque()

    def drain_to(self, nbytes: int) -> None:
        """Awaits the older writes, until the rest hold no more than this."""
        while self._running and sum(write.nbytes for write in self._running) > nbytes:
            self._await_oldest()

    def start(self, write: contextlib.AbstractContextManager[None], nbytes: int) -> None:
        """`write` is one such as `Draft.writing`."""
        if not self._idle:
            self._await_oldest()
        block = self._idle.pop()
        block.enter_context(write)
        self._running.append(_Write(block, nbytes))

    def _await_oldest(self) -> None:
        block = self._running.popleft().block
        block.close()
        self._idle.append(block)


@contextlib.contextmanager
def overlapping() -> Iterator[Overlap]:
    """All writes are awaited when the block ends."""
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        yield Overlap(first, second)
