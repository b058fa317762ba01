"""Keeps Python's cycle collector out of work that makes many small objects and drops few."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """One full collection walks all of JAX, and takes longer than flattening a large state."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
