"""Work on many arrays at once."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = min(os.cpu_count() or 1, 16)
BYTES_IN_FLIGHT = 1 << 30


def map_ahead(
    work: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    size: Callable[[T], int] = lambda item: 0,
) -> Iterator[R]:
    """`map` on threads, never far ahead of its consumer in items or in bytes."""
    if not threads:  # As during exit, when Python starts no thread.
        yield from map(work, items)
        return
    pending: collections.deque[tuple[Future[R], int]] = collections.deque()
    with ThreadPoolExecutor(threads, "schemagen") as pool:
        try:
            for item in items:
                room = BYTES_IN_FLIGHT - (needed := size(item))
                while pending and (
                    len(pending) >= 2 * threads or sum(x for _, x in pending) > room
                ):
                    yield pending.popleft()[0].result()
                pending.append((pool.submit(work, item), needed))
            while pending:
                yield pending.popleft()[0].result()
        finally:
            pool.shutdown(cancel_futures=True)
