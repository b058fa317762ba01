"""The two ways to commit a step: by a rename, and by a marker where nothing can be renamed."""

import contextlib
import itertools
import secrets
from typing import Protocol

from etils import epath

from schemagen.core.errors import DamageError, StepError
from schemagen.runtime.store import storage
from schemagen.runtime.store.listing import is_checkpoint
from schemagen.runtime.store.storage import COMMIT_MARKER, STAGING_SUFFIX, STEP_METADATA


class Commits(Protocol):
    is_atomic: bool  # Whether a step appears whole.

    def claim(self, step: epath.Path) -> epath.Path:
        """Creates the folder that this writer alone fills."""

    def commit(self, staging: epath.Path, step: epath.Path) -> None: ...

    def is_committed(self, step: epath.Path) -> bool: ...

    def retire(self, step: epath.Path) -> epath.Path:
        """Stops it being a step, so that a kill leaves no half of one. Returns what to delete."""


class Marker(Commits):
    is_atomic = False

    def claim(self, step: epath.Path) -> epath.Path:
        try:
            step.mkdir()
        except FileExistsError:
            raise StepError(f"{step} is unfinished: another job has begun to write it.") from None
        return step

    def commit(self, staging: epath.Path, step: epath.Path) -> None:
        (staging / COMMIT_MARKER).write_text("Checkpoint commit was successful")

    def is_committed(self, step: epath.Path) -> bool:
        return bool((step / COMMIT_MARKER).exists())

    def retire(self, step: epath.Path) -> epath.Path:
        (step / COMMIT_MARKER).unlink()
        return step


class Rename(Commits):
    is_atomic = True

    def claim(self, step: epath.Path) -> epath.Path:
        if step.exists():
            step.rmdir()
        return Marker().claim(_staging(step))

    def commit(self, staging: epath.Path, step: epath.Path) -> None:
        Marker().commit(staging, step)
        staging.rename(step)

    def is_committed(self, step: epath.Path) -> bool:
        if Marker().is_committed(step):
            return True
        # Older Orbax wrote no marker where it could rename.
        if not (step / STEP_METADATA).exists():
            return is_checkpoint(step)
        with contextlib.suppress(DamageError):
            return storage.read_json(step / STEP_METADATA).get("commit_timestamp_nsecs") is not None
        return True

    def retire(self, step: epath.Path) -> epath.Path:
        step.rename(staging := _staging(step))
        return staging


def _staging(step: epath.Path) -> epath.Path:
    return step.parent / f"{step.name}{STAGING_SUFFIX}-{secrets.token_hex(4)}"


def set_aside(step: epath.Path) -> str:
    names = (f"{step.name}.damaged{number or ''}" for number in itertools.count())
    aside = next(name for name in names if not (step.parent / name).exists())
    with storage.writing(f"set {step} aside"):
        step.rename(step.parent / aside)
    return aside
