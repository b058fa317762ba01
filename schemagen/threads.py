"""Helpers for work on many arrays: batches, threads, overlapped writes and a progress bar."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = min(os.cpu_count() or 1, 16)
BYTES_IN_FLIGHT = 1 << 30
_SECONDS_WITH_THE_GIL = 0.002


def batches(
    items: Iterable[T], size: Callable[[T], int], max_bytes: int, max_items: int | None = None
) -> Iterator[list[T]]:
    """Groups items in their order. A batch has up to `max_bytes`, or else a single item."""
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        item_bytes = size(item)
        is_full = len(batch) == max_items or batch_bytes + item_bytes > max_bytes
        if batch and is_full:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(item)
        batch_bytes += item_bytes
    if batch:
        yield batch


def sharing_the_gil(items: Iterable[T]) -> Iterator[T]:
    """Yields the items, and lets a waiting thread run every two milliseconds.

    A loop of short native calls drops the GIL and takes it back before any other thread wakes. So
    Python never makes it yield, and the training loop would wait until its end.
    """
    last_pause = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - last_pause > _SECONDS_WITH_THE_GIL:
            time.sleep(0.0001)
            last_pause = time.monotonic()


def map_ahead(
    work: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    size: Callable[[T], int] = lambda item: 0,
) -> Iterator[R]:
    """Yields `work(item)` for each item in order, computing ahead on threads, if any.

    It runs only a limited number of items and of bytes ahead of its consumer.
    """
    if not threads:
        yield from map(work, items)
        return
    pending: collections.deque[Future[R]] = collections.deque()
    pending_sizes: collections.deque[int] = collections.deque()

    def has_room(needed: int) -> bool:
        return len(pending) < 2 * threads and sum(pending_sizes) + needed <= BYTES_IN_FLIGHT

    with ThreadPoolExecutor(threads, "schemagen") as pool:
        try:
            for item in items:
                needed = size(item)
                while pending and not has_room(needed):
                    pending_sizes.popleft()
                    yield pending.popleft().result()
                pending.append(_submit(pool, work, item))
                pending_sizes.append(needed)
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _submit(pool: ThreadPoolExecutor, work: Callable[[T], R], item: T) -> Future[R]:
    """Starts the work, or does it here during exit, when Python starts no thread."""
    with contextlib.suppress(RuntimeError):
        return pool.submit(work, item)
    done: Future[R] = Future()
    done.set_result(work(item))
    return done


BATCHES_IN_MEMORY = 3  # Two are written while a third is fetched.


class _Write(NamedTuple):
    """A write that is in progress, and the bytes that it holds in memory."""

    block: contextlib.ExitStack  # Closing it awaits the write.
    nbytes: int


class OverlappedWrites:
    """A queue of up to two writes that run while the caller fetches the next batch."""

    def __init__(self, first: contextlib.ExitStack, second: contextlib.ExitStack) -> None:
        self._idle = [first, second]
        self._running: collections.deque[_Write] = collections.deque()

    def drain_to(self, nbytes: int) -> None:
        """Waits for the oldest writes, until the remaining ones hold at most `nbytes`."""
        while self._running and sum(write.nbytes for write in self._running) > nbytes:
            self._await_oldest()

    def start(self, write: contextlib.AbstractContextManager[None], nbytes: int) -> None:
        """Starts a write, after waiting for the oldest if two are running.

        `write` starts on entry and is awaited on exit, as `StagedCheckpoint.writing` is.
        """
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
def overlapping() -> Iterator[OverlappedWrites]:
    """Yields a queue for writes, and waits for all of them when the block ends."""
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        yield OverlappedWrites(first, second)


Advance = Callable[[int], None]


@contextlib.contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Advance]:
    """Yields a function that advances a progress bar by a number of bytes.

    The bar is shown only if stderr is a terminal.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total_bytes)
        yield lambda size: bar.advance(task, size)
