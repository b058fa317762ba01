"""Where the training loop stands."""

from collections.abc import Callable, Iterator

from schemagen.errors import warn


class Loop:
    def __init__(self) -> None:
        self.position = 0  # The last step that was resumed from, yielded or offered.
        self.unsaved: int | None = None  # The last step that was offered, if it was not due.
        self._last: int | None = None  # Where `until` ends, while it runs.
        self._unoffered = 0  # How many steps `until` has yielded since the last offer.
        self._dropped: int | None = None  # A step that a loop took, and left without an offer.
        self._has_warned_of_dropped = False

    @property
    def step(self) -> int | None:
        """The step that `until` has yielded, inside it."""
        return None if self._last is None else self.position

    @property
    def is_at_end(self) -> bool:
        return self.position == self._last

    def until(self, last: int, is_preempted: Callable[[], bool]) -> Iterator[int]:
        """It reads `position` anew each time, since a rollback moves that."""
        self._warn_of_dropped()
        try:
            while self.position < last and not is_preempted():
                self.position += 1
                self._last = last
                self._unoffered += 1
                yield self.position
                if self._unoffered:
                    self.unsaved = self.position
        except GeneratorExit:
            if self._unoffered == 1:  # A loop that offers only some steps shows nothing.
                self._dropped = self.position
            raise
        finally:
            self._last = None

    def go_on_from(self, step: int) -> None:
        self.position = step
        self.unsaved = self._dropped = None
        self._unoffered = 0

    def record_offer(self, step: int, *, is_saved: bool) -> None:
        self.unsaved = None if is_saved else step
        self._dropped = None
        self._unoffered = 0
        if self._last is None:
            self.position = step

    def warn_of_unsaved(self) -> None:
        step, self.unsaved = self.unsaved, None
        if step is not None:
            warn(
                f"The manager is closed, and its last step, {step}, was not due or not offered, "
                "and so is not saved. Call `save` at each step of `manager.until(n)`, or pass "
                "`force=True` at the last one."
            )

    def _warn_of_dropped(self) -> None:
        step, self._dropped = self._dropped, None
        if step is not None and not self._has_warned_of_dropped:
            self._has_warned_of_dropped = True
            warn(
                f"The loop before took step {step} from `until` and never offered it to `save`, so "
                "it may have been skipped. Write `zip(batches, manager.until(n))`, with the "
                "batches first, and `break` only after `save`."
            )
