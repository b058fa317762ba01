"""Where the training loop stands."""

from collections.abc import Callable, Iterator

from schemagen.core.errors import warn


class Loop:
    def __init__(self) -> None:
        self.position = 0  # The last step that was resumed from, yielded or offered.
        self.unsaved: int | None = None  # The last step that was offered, if it was not due.
        self._last: int | None = None  # Where `until` ends, while it runs.

    @property
    def step(self) -> int | None:
        """The step that `until` has yielded, inside it."""
        return None if self._last is None else self.position

    @property
    def is_at_end(self) -> bool:
        return self.position == self._last

    def until(self, last: int, is_preempted: Callable[[], bool]) -> Iterator[int]:
        """It reads `position` anew each time, since a rollback moves that."""
        try:
            while self.position < last and not is_preempted():
                self.position += 1
                self._last = last
                yield self.position
        finally:
            self._last = None

    def go_on_from(self, step: int) -> None:
        self.position = step
        self.unsaved = None

    def record_offer(self, step: int, *, is_saved: bool) -> None:
        self.unsaved = None if is_saved else step
        if self._last is None:
            self.position = step

    def warn_of_unsaved(self) -> None:
        step, self.unsaved = self.unsaved, None
        if step is not None:
            warn(
                f"The manager is closed, and its last step, {step}, was not due and so is not "
                "saved. Loop with `manager.until(n)`, or pass `force=True` at the last step."
            )
