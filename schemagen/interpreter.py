"""Context managers that pause Python's collector, defer Ctrl-C and protect the root logger."""

import contextlib
import gc
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Turns the garbage collector off for the block.

    One full collection walks all of JAX, and takes longer than flattening a large state.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Defers the first Ctrl-C until the block ends. A second one takes effect at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            held.clear()
            handler(number, frame)
        else:
            held.append(frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held[0])


@contextlib.contextmanager
def without_root_handler() -> Iterator[None]:
    """Keeps absl from adding a handler to the root logger during the block.

    absl adds one when it logs and the root logger has none.
    """
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
