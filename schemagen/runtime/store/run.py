"""A run's directory: finds the step that is asked for, or says why there is none."""

import os
from collections.abc import Collection

from etils import epath

from schemagen.core.errors import (
    CheckpointNotFoundError,
    DamageError,
    StepError,
    UsageError,
)
from schemagen.runtime.store import storage
from schemagen.runtime.store.commits import Commits, Marker, Rename
from schemagen.runtime.store.listing import Listing, is_checkpoint, list_steps, step_number
from schemagen.runtime.store.storage import (
    STAGING_SUFFIX,
    STEP_METADATA,
)

Directory = str | os.PathLike[str]


def absolute(directory: Directory) -> epath.Path:
    """Orbax refuses relative paths. A URL passes through untouched."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise UsageError(f"A directory is a path or a gs:// URL, not {directory!r}.")
    text = os.fspath(directory)
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


class Run:
    def __init__(self, directory: Directory, commit_file: bool = False) -> None:
        self.path = absolute(directory)
        # Object stores cannot rename, so there a step is written in place and then marked.
        self.commits: Commits = (
            Marker() if commit_file or storage.is_remote(self.path) else Rename()
        )

    def list_steps(self) -> Listing:
        return list_steps(self.path, self.commits.is_committed)

    def require_never_committed(self) -> None:
        """Tells a first save that was cut short from a checkpoint that has lost its marker."""
        for step in self.list_steps().unfinished.values():
            try:
                metadata = storage.read_json(step / STEP_METADATA)
                suspect = metadata.get("commit_timestamp_nsecs") is not None
            except DamageError:
                suspect = self.commits.is_atomic and any(step.iterdir())
            if suspect:
                raise DamageError(
                    f"{step} is not a whole checkpoint, and {self.path} has no other. "
                    "To start from nothing, move it away."
                )

    def find(self, step: int | None) -> epath.Path:
        """The step to restore. The directory may be a step or a bare tree itself."""
        with storage.reading(self.path):
            single = self.path.is_dir() and is_checkpoint(self.path)
        if single:
            if step is not None and step != step_number(self.path):
                raise CheckpointNotFoundError(
                    f"{self.path} is one checkpoint, and not step {step}."
                )
            if STAGING_SUFFIX in self.path.name or not self.commits.is_committed(self.path):
                raise DamageError(f"{self.path} was never committed, so it may be half-written.")
            return self.path
        committed, unfinished = self.list_steps()
        return committed[self.choose(committed, unfinished, step)]

    def choose(
        self, committed: Collection[int], unfinished: Collection[int], step: int | None
    ) -> int:
        """`step`, or else the latest; raises unless it is committed."""
        chosen = max(committed, default=None) if step is None else step
        if chosen is not None and chosen in committed:
            return chosen
        if chosen in unfinished:
            raise DamageError(f"Step {chosen} in {self.path} was never committed.")
        raise self._not_found(sorted(committed), step)

    def _not_found(self, steps: list[int], step: int | None) -> CheckpointNotFoundError:
        if steps:
            latest = ", ".join(map(str, steps[-10:]))
            return CheckpointNotFoundError(
                f"{self.path} has no step {step}; its latest are {latest}."
            )
        if not self.path.is_dir():
            problem = "is a file" if self.path.exists() else "does not exist"
        elif names := sorted(entry.name for entry in self.path.iterdir()):
            problem = f"holds no committed step, only {', '.join(names[:5])}"
        else:
            problem = "is empty"
        return CheckpointNotFoundError(f"There is no checkpoint at {self.path}: it {problem}.")

    def require_run(self) -> None:
        with storage.reading(self.path):
            if self.path.exists() and (not self.path.is_dir() or is_checkpoint(self.path)):
                kind = "one checkpoint" if self.path.is_dir() else "a file"
                raise UsageError(f"{self.path} is {kind}; pass the directory that holds the steps.")

    def require_new(self, step: int) -> None:
        latest = max(committed := self.list_steps().committed, default=-1)
        if step in committed:
            raise StepError(f"Step {step} exists already in {self.path}, and is never overwritten.")
        if step < latest:
            raise StepError(
                f"Step {step} lies below the latest step in {self.path}, {latest}. To go back, "
                "move the later steps away or save to a new directory."
            )
