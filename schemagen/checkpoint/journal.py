"""The journal that a trainer keeps for `schemagen check-resume`, in the folder that it names.

It has a copy of each manifest, so that retention may delete the steps themselves.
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
    READ = "read"
    ATTEMPT = "attempt"  # A save has begun, and may yet be refused.
    COMMIT = "commit"


class Event(NamedTuple):
    kind: str
    run: str  # A real path, or a URL.
    step: int = 0  # A read records none.
    manifest_file: str = ""

    def manifest(self) -> Manifest:
        document = json.loads(Path(self.manifest_file).read_bytes())
        return decode_manifest(document, self.manifest_file)


class Stop(NamedTuple):
    """The trainer stops once it has committed this step of this run, or a later one."""

    run: str
    step: int


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events = folder / "events.jsonl"
        self._stop = folder / "stop.json"
        self._stopped = folder / "stopped"

    def events(self) -> list[Event]:
        if not self._events.exists():
            return []
        whole_lines = self._events.read_text().split("\n")[:-1]
        return [Event(*json.loads(line)) for line in whole_lines]

    def is_empty(self) -> bool:
        return not self._events.exists()

    def append(self, event: Event) -> None:
        with self._events.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def copy(self, manifest: Manifest) -> Path:
        file = self.folder / f"{uuid.uuid4().hex}.json"
        file.write_text(json.dumps(encode_manifest(manifest)))
        return file

    @contextlib.contextmanager
    def stopping_at(self, stop: Stop) -> Iterator[None]:
        """A trainer that reaches `stop` waits there while the block runs."""
        self._stop.write_text(json.dumps(stop))
        with self._stop.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def has_stopped(self) -> bool:
        return self._stopped.exists()

    def stop_if_due(self, commit: Event) -> None:
        if not self._stop.exists():
            return
        with self._stop.open() as file:
            stop = Stop(*json.load(file))
            if commit.run != stop.run or commit.step < stop.step:
                return
            self._stopped.touch()
            fcntl.flock(file, fcntl.LOCK_SH)
        # The kill has missed this process, or the tool has died. Nothing may be left waiting.
        os.kill(os.getpid(), signal.SIGKILL)


def is_kept() -> bool:
    """Whether this process runs under `check-resume`."""
    return _current() is not None


def note_read(step: StoragePath) -> None:
    journal = _current()
    if journal is not None:
        journal.append(Event(EventKind.READ, step.parent.real_url))


def note_attempt(run: StoragePath, step: int) -> None:
    journal = _current()
    if journal is not None:
        journal.append(Event(EventKind.ATTEMPT, run.real_url, step))


def note_commit(run: StoragePath, step: int, manifest: Manifest) -> None:
    """At the step that was chosen for the kill, it never returns."""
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
