"""Runs a trainer for `check-resume`. An attempt lasts from a start to an exit or a kill."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from schemagen.checkpoint import journal
from schemagen.checkpoint.journal import Event, EventKind, Journal, Stop
from schemagen.errors import SchemagenError
from schemagen.storage.names import step_number

_DYING_SECONDS = 30.0  # A killed process may take a while to give back an accelerator.


@contextlib.contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str], output: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `command` in a session of its own, and kills all its processes when the block ends."""
    with output.open("ab") as file:
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        _kill_session(process.pid)
        process.wait()


def _kill_session(session: int) -> None:
    _kill_group(session)  # The leader first, so that a launcher starts nothing anew.
    deadline = time.monotonic() + _DYING_SECONDS
    while time.monotonic() < deadline:
        groups = _live_groups(session)
        if not groups:
            return
        for group in groups:
            _kill_group(group)
        time.sleep(0.01)


def _kill_group(group: int) -> None:
    # macOS refuses a signal to a group that has only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _live_groups(session: int) -> set[int]:
    """Returns the session's process groups, on Linux. A launcher like `timeout` makes its own."""
    groups = set()
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if os.getsid(int(folder.name)) != session:
                continue
            after_name = (folder / "stat").read_bytes().rpartition(b")")[2]
        except OSError:
            continue  # It has ended meanwhile.
        state, _parent, group = after_name.split()[:3]
        if state != b"Z":
            groups.add(int(group))
    return groups


PLACEHOLDER = "{run}"

_POLL_SECONDS = 0.01
_PROGRESS_SECONDS = 10.0
_TAIL_BYTES = 8000
_TAIL_LINES = 20


class NoVerdictError(SchemagenError):
    """The check cannot tell whether the trainer resumes exactly."""


@dataclass(frozen=True)
class Attempt:
    """What one start of the trainer did, up to its exit or its kill."""

    events: list[Event]  # Each run goes by the name that the user knows, such as `{run}/ema`.
    other_runs: list[str]  # Those that lie outside `{run}`, and are not compared.
    last_on_disk: dict[str, int]  # For each run, the last begun save whose folder is on disk.
    was_killed: bool  # Whether the check itself killed it, at the chosen step.
    failure: str | None  # What went wrong, with the end of the output. None if nothing did.

    @property
    def commits(self) -> list[Event]:
        return [event for event in self.events if event.kind == EventKind.COMMIT]

    def require_success(self) -> None:
        """Raises NoVerdictError if the command failed or timed out."""
        if self.failure is not None:
            raise NoVerdictError(self.failure)


class Trainer:
    """The user's command. `{run}` is the same path in every attempt, since a save may record it."""

    def __init__(
        self, command: Sequence[str], scratch: Path, timeout: float, say: Callable[[str], None]
    ) -> None:
        self._scratch = scratch
        self.folder = scratch / "run"
        self._command = [word.replace(PLACEHOLDER, str(self.folder)) for word in command]
        self._timeout = timeout
        self._say = say
        self._is_interrupted = False

    def interrupt(self, *_: object) -> None:
        """Handles a signal by ending the check at its next poll, so that clean-up can finish."""
        self._is_interrupted = True

    def run_attempt(
        self, name: str, stop: Stop | None = None, look: Callable[[], None] = lambda: None
    ) -> Attempt:
        """Runs the command once, until it exits or has committed the step in `stop`.

        It calls `look` at each poll, for as long as the trainer's journal (the log that schemagen
        keeps of its saves and restores) is empty.
        """
        self._require_uninterrupted()
        self.folder.mkdir(exist_ok=True)
        record = Journal(self._scratch / "journals" / name)
        record.folder.mkdir(parents=True)
        output = self._scratch / f"{name}.log"
        # What a killed trainer has printed must not be lost in a buffer.
        variables = {journal.VARIABLE: str(record.folder), "PYTHONUNBUFFERED": "1"}
        with contextlib.ExitStack() as stack:
            if stop is not None:
                path = str(self.folder) + stop.run.removeprefix(PLACEHOLDER)
                stack.enter_context(record.stopping_at(Stop(path, stop.step)))
            try:
                process = stack.enter_context(running(self._command, variables, output))
            except OSError as error:
                raise NoVerdictError(f"The command could not be started. {error}") from None
            problem = self._wait(process.poll, record, look)
        failure = None
        if problem is not None:
            failure = f"In the {name} attempt, the command {problem} {_tail(output)}"
        return self._read(record, failure)

    def move_folder(self, name: str) -> None:
        """Renames `{run}` to `name`, so that the next attempt finds it empty."""
        if self.folder.exists():
            self.folder.rename(self.folder_of(name))

    def folder_of(self, name: str) -> Path:
        """Returns where the runs of the attempt `name` lie, once they have been moved."""
        return self._scratch / name

    def _wait(
        self, exit_code: Callable[[], int | None], record: Journal, look: Callable[[], None]
    ) -> str | None:
        """Returns what went wrong, if anything did."""
        start = last_report = time.monotonic()
        while not record.has_stopped():
            self._require_uninterrupted()
            code = exit_code()
            if record.is_empty():
                look()
            if code is not None:
                return _describe_exit(code)
            now = time.monotonic()
            if now - start > self._timeout:
                return f"did not end within {self._timeout:g} s. Train less, or raise `--timeout`."
            if now - last_report > _PROGRESS_SECONDS:
                last_report = now
                self._say(f"  {now - start:.0f} s: {_describe_progress(record)}")
            time.sleep(_POLL_SECONDS)
        return None

    def _require_uninterrupted(self) -> None:
        if self._is_interrupted:
            raise NoVerdictError("The check was interrupted.")

    def _read(self, record: Journal, failure: str | None) -> Attempt:
        events, other_runs, last_on_disk = [], set(), {}
        for event in record.events():
            if Path(event.run).is_relative_to(self.folder):
                name = PLACEHOLDER + event.run.removeprefix(str(self.folder))
                events.append(event._replace(run=name))
                if event.kind == EventKind.ATTEMPT and _lies_in_place(event):
                    last_on_disk[name] = event.step
            elif event.kind == EventKind.COMMIT:
                other_runs.add(event.run)
        return Attempt(events, sorted(other_runs), last_on_disk, record.has_stopped(), failure)


def _lies_in_place(save: Event) -> bool:
    """Returns whether a begun save has its folder. `EventKind.ATTEMPT` is the start of a save."""
    return any(step_number(step.name) == save.step for step in Path(save.run).glob("*"))


def _describe_exit(code: int) -> str | None:
    if code == 0:
        return None
    if code < 0:
        return f"was ended by signal {-code}."
    return f"failed with exit code {code}."


def _describe_progress(record: Journal) -> str:
    steps = [event.step for event in record.events() if event.kind == EventKind.COMMIT]
    if not steps:
        return "no checkpoint is saved yet"
    return f"step {steps[-1]} is saved"


def _tail(output: Path) -> str:
    with output.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    if not lines:
        return "It printed nothing."
    return "\n  ".join(["Its output ends with:", *lines[-_TAIL_LINES:]])
