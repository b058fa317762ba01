"""Hears signals outside the main thread, where Python lets nobody install a handler.

`faulthandler` may be registered from any thread. At the signal, it writes to our pipe.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Sequence


class Relay:
    def __init__(self, numbers: Sequence[int], hear: Callable[[int], None]) -> None:
        self._writers: dict[int, int] = {}
        for number in numbers:
            reader, self._writers[number] = os.pipe()
            has_handler = callable(signal.getsignal(number))
            faulthandler.register(number, self._writers[number], False, chain=has_handler)
            arguments = (reader, number, hear)
            threading.Thread(target=_listen, args=arguments, daemon=True).start()

    def unregister(self) -> None:
        for number in self._writers:
            faulthandler.unregister(number)

    def close(self) -> None:
        self.unregister()
        while self._writers:
            os.close(self._writers.popitem()[1])


def _listen(reader: int, number: int, hear: Callable[[int], None]) -> None:
    with open(reader, "rb", buffering=0) as pipe:
        if pipe.read(1):
            hear(number)
        pipe.read()
