"""A progress bar for long reads and writes, which only a terminal shows."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Advance = Callable[[int], None]


@contextlib.contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Advance]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total_bytes)
        yield lambda size: bar.advance(task, size)
