"""Where the training loop stands."""

from collections.abc import Callable, Iterator

from schemagen.errors import UsageError


class Loop:
    def __init__(self) -> None:
        self.position = 0  # The last step that was resumed from, yielded or offered.
        self.unsaved: int | None = None  # The last step that was trained, unless it is saved.
        self._last: int | None = None  # Where `until` ends, while it runs.
        self._is_offered = True  # Whether `save` has had the step that `until` yielded last.
        self._offers_all = True
        self._counted: int | None = None  # The state's own count, if `position` cannot be right.
        self._loops = 0

    @property
    def step(self) -> int | None:
        """The step that `until` has yielded, inside it."""
        return None if self._last is None else self.position

    @property
    def is_at_end(self) -> bool:
        return self.position == self._last

    def until(self, last: int, start: int | None, ends: Callable[[], bool]) -> Iterator[int]:
        if start is not None:  # It may stay in the script once the run has passed it.
            self.position, self._counted = max(self.position, start), None
        if self._counted is not None:
            raise UsageError(
                f"The checkpoint is numbered {self.position}, but its Step is {self._counted}, so "
                "`until` cannot tell where the run stands. Say so, as in "
                f"`until({last}, start={self._counted})`."
            )
        return self._count(last, ends)

    def _count(self, last: int, ends: Callable[[], bool]) -> Iterator[int]:
        """It reads `position` anew each time, since a rollback moves that."""
        if self._offers_all and not self._is_offered:  # `zip` has taken it, and dropped it.
            self.position, self._is_offered = self.position - 1, True
        self._loops = number = self._loops + 1
        try:
            while self.position < last and not ends():
                self.position += 1
                self._last, self._is_offered = last, False
                yield self.position
                if not self._is_offered:
                    self.unsaved, self._offers_all = self.position, False
        finally:
            if number == self._loops:
                self._last = None

    def go_on_from(self, step: int, counted: int | None = None) -> None:
        self.position, self._counted = step, counted
        self.unsaved, self._is_offered = None, True

    def record_offer(self, step: int, *, is_saved: bool) -> None:
        self.unsaved = None if is_saved else step
        self._is_offered = True
        if self._last is None:
            self.position, self._counted = step, None
