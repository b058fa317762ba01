"""Removes old steps, and what killed writers left."""

import contextlib
import re

from etils import epath

from schemagen.core.errors import summarize, warn
from schemagen.core.paths import is_index
from schemagen.runtime.store.listing import folders
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.storage import STAGING_SUFFIX

_STAGING = re.compile(rf"([0-9]{{1,18}}){re.escape(STAGING_SUFFIX)}(-[0-9a-f]+)?")


def discard(folder: epath.Path) -> None:
    """Its writer and the next one may both be at it. What stays is removed after a later commit."""
    with contextlib.suppress(OSError):
        folder.rmtree()


def tidy(run: Run, committed: int, keep: int | None) -> None:
    try:
        steps = run.list_steps().committed
        older = sorted(n for n, path in steps.items() if n <= committed and is_index(path.name))
        for number in older[:-keep] if keep else ():
            discard(run.commits.retire(steps[number]))
        for folder in folders(run.path):
            if (match := _STAGING.fullmatch(folder.name)) and int(match[1]) <= committed:
                discard(folder)
    except Exception as error:  # The new step is safe, so this is no failed save.
        warn(f"Could not remove old checkpoints from {run.path}. {summarize(error)}")
