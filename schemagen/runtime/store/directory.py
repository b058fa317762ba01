"""A run's directory: its steps, and how they are claimed, set aside and removed."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
from etils import epath

from schemagen.core.errors import (
    CheckpointNotFoundError,
    DamageError,
    StepError,
    StorageError,
    UsageError,
    summarize,
    warn,
)
from schemagen.core.paths import is_index
from schemagen.runtime.store import storage
from schemagen.runtime.store.storage import (
    COMMIT_MARKER,
    STAGING_SUFFIX,
    STEP_METADATA,
    TREE_METADATA,
)

Directory = str | os.PathLike[str]

_PREFIXED_STEP = re.compile(r"\w+_([0-9]{1,18})")
_STAGING = re.compile(rf"([0-9]{{1,18}}){re.escape(STAGING_SUFFIX)}(-[0-9a-f]+)?")


def absolute(directory: Directory) -> epath.Path:
    """Orbax refuses relative paths. A URL passes through untouched."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise UsageError(f"A directory is a path or a gs:// URL, not {directory!r}.")
    text = os.fspath(directory)
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


def is_tree(path: epath.Path) -> bool:
    return any((path / name).exists() for name in (TREE_METADATA, "manifest.ocdbt", "_sharding"))


def is_checkpoint(path: epath.Path) -> bool:
    """Whether it is one step or one bare tree, as opposed to a run."""
    if is_tree(path) or (path / STEP_METADATA).exists() or (path / COMMIT_MARKER).exists():
        return True
    return is_index(path.name) and any(
        is_tree(item) for item in _folders(path) if not is_index(item.name)
    )


def step_number(path: epath.Path) -> int | None:
    if is_index(path.name):
        return int(path.name)
    return int(match[1]) if (match := _PREFIXED_STEP.fullmatch(path.name)) else None


def _folders(path: epath.Path) -> list[epath.Path]:
    return [entry for entry in path.iterdir() if entry.is_dir()] if path.is_dir() else []


def _discard(staging: epath.Path) -> None:
    """Its writer and the next one may both be at it. What stays is removed after a later commit."""
    if not storage.is_remote(staging):
        shutil.rmtree(staging, ignore_errors=True)
        return
    with contextlib.suppress(OSError):
        staging.rmtree()


class Listing(NamedTuple):
    committed: dict[int, epath.Path]
    unfinished: dict[int, epath.Path]


class Run:
    def __init__(self, directory: Directory, commit_file: bool = False) -> None:
        self.path = absolute(directory)
        # Object stores cannot rename, so there a step is written in place and then marked.
        self.commit_file = commit_file or storage.is_remote(self.path)

    def list_steps(self) -> Listing:
        with storage.reading(self.path):
            folders = _folders(self.path)
            steps = [folder for folder in folders if is_index(folder.name)]
            # Orbax's `step_prefix`. Beside plain steps, `best_900` is somebody's copy.
            prefixed = [f for f in folders if _PREFIXED_STEP.fullmatch(f.name) and is_checkpoint(f)]
            listing = Listing({}, {})
            for folder in steps:
                side = listing.committed if self._is_committed(folder) else listing.unfinished
                side[int(folder.name)] = folder
            if not listing.committed:
                for folder in filter(self._is_committed, sorted(prefixed)):
                    listing.committed[step_number(folder) or 0] = folder
            return listing

    def _is_committed(self, step: epath.Path) -> bool:
        if (step / COMMIT_MARKER).exists():
            return True
        if self.commit_file:
            return False
        # Older Orbax wrote no marker where it could rename.
        if not (step / STEP_METADATA).exists():
            return is_checkpoint(step)
        try:
            return storage.read_json(step / STEP_METADATA).get("commit_timestamp_nsecs") is not None
        except DamageError:
            return True

    def require_never_committed(self) -> None:
        """Tells a first save that was cut short from a checkpoint that has lost its marker."""
        for step in self.list_steps().unfinished.values():
            try:
                metadata = storage.read_json(step / STEP_METADATA)
                suspect = metadata.get("commit_timestamp_nsecs") is not None
            except DamageError:
                suspect = not self.commit_file and any(step.iterdir())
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
            if STAGING_SUFFIX in self.path.name or not self._is_committed(self.path):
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

    def claim(self, step: int) -> str:
        """Creates the folder that this writer alone fills, and returns its name."""
        self.require_run()
        self.require_new(step)
        self.path.mkdir(parents=True, exist_ok=True)
        final = self.path / str(step)
        if final.exists():
            if any(final.iterdir()):
                raise StepError(
                    f"{final} is unfinished: another job is writing it, or one was killed doing "
                    "so. `restore_or_init` sets such a step aside."
                )
            if not self.commit_file:
                final.rmdir()
        staging = final if self.commit_file else self._staging_path(step)
        try:
            staging.mkdir()
        except FileExistsError:
            raise StepError(f"{final} is unfinished: another job has begun to write it.") from None
        return str(staging.name)

    @contextlib.contextmanager
    def discarding_on_error(self, staging: epath.Path, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            committed = self.commit_file and (staging / COMMIT_MARKER).exists()
            if jax.process_index() == 0 and not committed:
                _discard(staging)
            if isinstance(error, StorageError) and not self.commit_file:
                self.require_new(step)  # Another writer may have won, which says more.
            raise

    def _staging_path(self, step: int) -> epath.Path:
        return self.path / f"{step}{STAGING_SUFFIX}-{secrets.token_hex(4)}"

    def set_aside(self, step: epath.Path) -> str:
        names = (f"{step.name}.damaged{number or ''}" for number in itertools.count())
        aside = next(name for name in names if not (self.path / name).exists())
        with storage.writing(f"set {step} aside"):
            step.rename(self.path / aside)
        return aside

    def tidy(self, committed: int, keep: int | None) -> None:
        """After a commit: removes old steps, and what killed writers left of earlier ones."""
        try:
            steps = self.list_steps().committed
            older = sorted(n for n, path in steps.items() if n <= committed and is_index(path.name))
            for number in older[:-keep] if keep else ():
                self._remove(steps[number], number)
            for folder in _folders(self.path):
                if (match := _STAGING.fullmatch(folder.name)) and int(match[1]) <= committed:
                    _discard(folder)
        except Exception as error:  # The new step is safe, so this is no failed save.
            warn(f"Could not remove old checkpoints from {self.path}. {summarize(error)}")

    def _remove(self, step: epath.Path, number: int) -> None:
        """First stops it being a step, so that a kill leaves no half of one."""
        if self.commit_file:
            (step / COMMIT_MARKER).unlink()
            step.rmtree()
        else:
            step.rename(self._staging_path(number))
