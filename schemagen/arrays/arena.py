"""The host buffer that a manager copies a state into."""

import mmap
import threading
import time
from collections.abc import Sequence

import numpy as np

from schemagen.arrays.regions import ALIGNMENT, Array, empty

_TOUCHED_AT_ONCE = 1 << 23


class Arena:
    """One allocation, used again and again: the first touch of a page costs more than a copy."""

    def __init__(self) -> None:
        self._buffer: Array = np.empty(0, np.uint8)
        self._untouched: Array = self._buffer  # The end of it, which a thread is to touch.
        self._lock = threading.Lock()

    def prepare(self, nbytes: int, arrays: int) -> None:
        """Touches its pages on a thread, so that the first use is as quick as the second."""
        if nbytes < _TOUCHED_AT_ONCE or self._buffer.size:
            return
        self._buffer = empty((nbytes + arrays * ALIGNMENT,), np.dtype(np.uint8))
        self._untouched = self._buffer
        threading.Thread(target=self._touch, name="schemagen-arena", daemon=True).start()

    def _touch(self) -> None:
        while self._untouched.size:
            with self._lock:
                self._untouched[: _TOUCHED_AT_ONCE : mmap.PAGESIZE] = 0
                self._untouched = self._untouched[_TOUCHED_AT_ONCE:]
            time.sleep(0)  # So that whoever waits for the lock gets it.

    def _stop_touching(self) -> None:
        with self._lock:
            self._untouched = np.empty(0, np.uint8)

    def empty_like_all(self, arrays: Sequence[Array]) -> list[Array]:
        """They take the place of those that the last call gave."""
        self._stop_touching()
        starts = []
        total = 0
        for array in arrays:
            starts.append(total)
            padding = -array.nbytes % ALIGNMENT
            total += array.nbytes + padding
        if total > self._buffer.size:
            self.release()
            self._buffer = empty((total,), np.dtype(np.uint8))
        views = []
        for start, array in zip(starts, arrays, strict=True):
            data = self._buffer[start : start + array.nbytes]
            views.append(data.view(array.dtype).reshape(array.shape))
        return views

    def release(self) -> None:
        """Without the lock, which a forked child would wait for in vain."""
        self._buffer = self._untouched = np.empty(0, np.uint8)
