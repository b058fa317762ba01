"""Leaves logging for the program to configure."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def without_root_handler() -> Iterator[None]:
    """For calls that log through absl, which gives the root logger a handler if it has none."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
