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
                pending.append(pool.submit(work, item))
                pending_sizes.append(needed)
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
