"""Where the training loop stands."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from schemagen.errors import UsageError

_END = object()


class Loop:
    def __init__(self) -> None:
        self.position = 0  # The last step that was resumed from, yielded or offered.
        self.unsaved: int | None = None  # The last step that was trained, unless it is saved.
        self.is_in_doubt = False  # Whether a step was yielded, and may or may not be trained.
        self.last: int | None = None  # Where the latest `until` ends.
        self._is_running = False
        self._counted: int | None = None  # The state's own count, if `position` cannot be right.
        self._loops = 0

    @property
    def step(self) -> int | None:
        """The step that `until` has yielded, inside it."""
        return self.position if self._is_running else None

    @property
    def is_at_end(self) -> bool:
        return self._is_running and self.position == self.last

    def start_at(self, start: int | None, last: int) -> None:
        """`start` may stay in the script once the run has passed it."""
        if start is not None and self.is_in_doubt and start >= self.position - 1:
            self.position, self.is_in_doubt = start, False
        if start is not None:
            self.position, self._counted = max(self.position, start), None
        if self._counted is not None:
            raise UsageError(
                f"The checkpoint is numbered {self.position}, but its Step is {self._counted}, so "
                "`until` cannot tell where the run stands. Say so, as in "
                f"`until({last}, start={self._counted})`."
            )

    def count(
        self, last: int, batches: Iterable[Any] | None, before_step: Callable[[], None]
    ) -> Iterator[Any]:
        """It reads `position` anew each time, since a rollback moves that."""
        self._loops = number = self._loops + 1
        self.last = last
        stream = None
        try:
            while self.position < last:
                before_step()
                batch = None
                if batches is not None:
                    stream = iter(batches) if stream is None else stream
                    batch = next(stream, _END)
                if batch is _END:
                    return
                self.position += 1
                self._is_running = self.is_in_doubt = True
                yield self.position if batches is None else (self.position, batch)
                if self.is_in_doubt:  # The body has run, without a call of `save`.
                    self.unsaved, self.is_in_doubt = self.position, False
        finally:
            if number == self._loops:
                self._is_running = False

    def go_on_from(self, step: int, counted: int | None = None) -> None:
        self.position, self._counted = step, counted
        self.unsaved, self.is_in_doubt = None, False

    def record_offer(self, step: int, *, is_saved: bool) -> None:
        self.unsaved = None if is_saved else step
        self.is_in_doubt = False
        if not self._is_running:
            self.position, self._counted = step, None
