"""The journal of a trainer's reads and saves, which `schemagen check-resume` follows.

The command names the journal's folder in an environment variable. The journal has a copy of each
manifest, so that retention may delete the checkpoints themselves.
"""

import contextlib
import enum
import fcntl
import json
import os
import signal
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from schemagen.checkpoint.manifest import Manifest, decode_manifest, encode_manifest
from schemagen.storage.files import StoragePath

VARIABLE = "SCHEMAGEN_JOURNAL"


class EventKind(enum.StrEnum):
    """What a trainer did with a checkpoint."""

    READ = "read"
    ATTEMPT = "attempt"  # A save has begun, and may yet be refused.
    COMMIT = "commit"


class Event(NamedTuple):
    """One line of the journal."""

    kind: str
    run: str  # A real path, or a URL.
    step: int = 0  # A read records none.
    manifest_file: str = ""  # Only a commit has one.

    def manifest(self) -> Manifest:
        """Reads the journal's copy of the manifest that this event committed."""
        document = json.loads(Path(self.manifest_file).read_bytes())
        return decode_manifest(document, self.manifest_file)


class Stop(NamedTuple):
    """The point at which to kill a trainer: its first commit to `run` at or after `step`."""

    run: str
    step: int


class Journal:
    """The folder through which one trainer and `check-resume` communicate."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events = folder / "events.jsonl"
        self._stop = folder / "stop.json"
        self._stopped = folder / "stopped"

    def events(self) -> list[Event]:
        """Returns the events so far, leaving out a line that is still being written."""
        if not self._events.exists():
            return []
        whole_lines = self._events.read_text().split("\n")[:-1]
        return [Event(*json.loads(line)) for line in whole_lines]

    def is_empty(self) -> bool:
        """Returns whether the trainer has recorded no event yet."""
        return not self._events.exists()

    def append(self, event: Event) -> None:
        with self._events.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def copy(self, manifest: Manifest) -> Path:
        """Stores a copy of a manifest in the journal, and returns its file."""
        file = self.folder / f"{uuid.uuid4().hex}.json"
        file.write_text(json.dumps(encode_manifest(manifest)))
        return file

    @contextlib.contextmanager
    def stopping_at(self, stop: Stop) -> Iterator[None]:
        """Makes a trainer that reaches `stop` wait there for as long as the block runs."""
        self._stop.write_text(json.dumps(stop))
        with self._stop.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def has_stopped(self) -> bool:
        """Returns whether the trainer has reached the stop."""
        return self._stopped.exists()

    def stop_if_due(self, commit: Event) -> None:
        """Waits to be killed if this commit has reached the stop, and otherwise returns."""
        if not self._stop.exists():
            return
        with self._stop.open() as file:
            stop = Stop(*json.load(file))
            if commit.run != stop.run or commit.step < stop.step:
                return
            self._stopped.touch()
            fcntl.flock(file, fcntl.LOCK_SH)
        # The lock is free, so `check-resume` has died or its kill has missed. Do the kill here.
        os.kill(os.getpid(), signal.SIGKILL)


def is_under_check_resume() -> bool:
    """Returns whether this process runs under `check-resume`."""
    return _current() is not None


def note_read(step: StoragePath) -> None:
    """Records that a checkpoint is being read, if this process keeps a journal."""
    journal = _current()
    if journal is not None:
        journal.append(Event(EventKind.READ, step.parent.real_url))


def note_attempt(run: StoragePath, step: int) -> None:
    """Records that a save has begun, if this process keeps a journal."""
    journal = _current()
    if journal is not None:
        journal.append(Event(EventKind.ATTEMPT, run.real_url, step))


def note_commit(run: StoragePath, step: int, manifest: Manifest) -> None:
    """Records a commit, if this process keeps a journal.

    It never returns at the step at which `check-resume` kills the trainer.
    """
    journal = _current()
    if journal is None:
        return
    commit = Event(EventKind.COMMIT, run.real_url, step, str(journal.copy(manifest)))
    journal.append(commit)
    journal.stop_if_due(commit)


def _current() -> Journal | None:
    folder = os.environ.get(VARIABLE)
    if not folder:
        return None
    return Journal(Path(folder))
