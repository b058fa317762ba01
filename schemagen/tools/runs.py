"""Lists the checkpoints of a run, says why each is kept, and waits for new ones.

Nothing here writes, or imports JAX.
"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from schemagen.checkpoint.record import manifest_of
from schemagen.checkpoint.step_info import (
    READERS,
    StepInfo,
    list_steps,
    read_commit_time,
    read_info,
)
from schemagen.errors import UsageError, warn
from schemagen.history.changes import History
from schemagen.history.retention import Policy, RetentionFacts, as_step, retain
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import Directory
from schemagen.storage.listing import StepFolder
from schemagen.storage.run import Run
from schemagen.threads import map_ahead
from schemagen.tools.sweeps import size_on_disk

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def steps(directory: Directory) -> list[StepInfo]:
    """Lists the committed checkpoints of a run.

    Args:
        directory: the run. One that does not exist yet has no checkpoints.

    Returns:
        The checkpoints in order, each with its `step`, `path`, `time`, `nbytes` and `metrics`.

    Raises:
        StorageError: the storage is out of reach.

    >>> job.save("runs/listed", make_state(), step=7, metrics={"loss": 0.5})
    >>> [(info.step, info.metrics) for info in steps("runs/listed")]
    [(7, {'loss': 0.5})]
    """
    return list_steps(Run(directory))


def follow(
    directory: Directory, *, after: int | None = None, timeout: float | None = None
) -> Iterator[int]:
    """Waits for a run's checkpoints and yields their steps, for an evaluator to consume.

    Args:
        directory: the run, which need not exist yet.
        after: the last step that you have handled. The default is to begin with the first.
        timeout: end when no checkpoint has come for this many seconds. The default is never.

    Yields:
        The step of each committed checkpoint once, in order. After a rollback, it goes on with the
        checkpoints that are saved anew, so a step may come again. It warns of a checkpoint that was
        deleted before it could be yielded.

    Raises:
        StorageError: the storage is out of reach.

    >>> job.save("runs/followed", make_state(), step=7)
    >>> list(follow("runs/followed", timeout=0))
    [7]
    """
    if timeout is None:
        timeout = math.inf
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"`timeout` is a number of seconds, not {timeout!r}.")
    follower = _Follower(Run(directory))
    if after is not None:
        follower.skip_through(as_step(after))
    return _wait_for_steps(follower, timeout)


def _wait_for_steps(follower: "_Follower", timeout: float) -> Iterator[int]:
    """Polls the run with growing pauses, and yields new steps until none comes for `timeout`."""
    deadline = time.monotonic() + timeout
    pause = _FIRST_PAUSE
    while True:
        is_last_look = time.monotonic() >= deadline
        new = follower.look()
        if new:
            for number in follower.take(new):
                yield number
                deadline = time.monotonic() + timeout
                pause = _FIRST_PAUSE
            continue
        if is_last_look:
            return
        time.sleep(max(0, min(pause, deadline - time.monotonic())))
        pause = min(2 * pause, _LONGEST_PAUSE)


class _Position(NamedTuple):
    """The step and commit time of the last checkpoint that `follow` has handled."""

    number: int
    commit_time: float


class _Follower:
    """The state of `follow`, which tells a run's new checkpoints from its old ones.

    Steps only grow until a checkpoint is set aside. From then on a step may come again, so a
    checkpoint is also new if it was committed later than the last one that was handled. If 10, 20
    and 30 were yielded and the run rolls back to 10, the new 20 is yielded too, and 10 is not.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._last = _Position(-1, 0)  # Here and below, step -1 means none.
        self._after = -1  # Steps up to this one are skipped, unless the run is rolled back.
        self._set_aside: set[str] = set()
        self._has_gone_back = False
        # The latest step when following began. Up to it, only a step in `_seen` can be missed.
        self._began_at: int | None = None  # None until the run is first listed.
        self._seen: set[int] = set()
        self._commit_times: dict[str, float] = {}  # Cleared when a checkpoint is set aside.

    def skip_through(self, after: int) -> None:
        """Marks the checkpoints up to step `after` as handled.

        It lists the run at once, since a rollback may come before the first call of `look`.
        """
        entries = self._run.entries()
        self._set_aside = _set_aside_in(entries)
        self._after = self._began_at = after
        for found in self._run.scan(entries):
            if found.is_committed and found.number <= after:
                self._last = _Position(found.number, self._commit_time(found))
                break
        if self._last.number == after:
            return
        # The checkpoint at `after` may have been set aside since.
        for name in self._set_aside:
            if names.step_number(name.rpartition(".")[0]) == after:
                self._note_going_back()
                commit_time = read_commit_time(self._run.place / name)
                if self._last.number != after or commit_time > self._last.commit_time:
                    self._last = _Position(after, commit_time)

    def look(self) -> list[StepFolder]:
        """Lists the run, and returns its new checkpoints, oldest first."""
        entries = self._run.entries()
        set_aside = _set_aside_in(entries)
        if set_aside - self._set_aside:
            self._note_going_back()
        self._set_aside = set_aside

        lowest = 0 if self._has_gone_back else self._last.number + 1
        new = []
        for found in self._run.scan(entries, lowest):
            if not found.is_committed:
                continue
            if not self._is_new(found):
                break
            new.append(found)
        self._seen = {found.number for found in new}
        if self._began_at is None:
            self._began_at = max(self._seen, default=-1)
        return new[::-1]

    def take(self, new: list[StepFolder]) -> Iterator[int]:
        """Yields the step of each checkpoint in `new` that is still committed.

        It lists the run again before each one, since the caller may spend long on the previous one.
        """
        for found in new:
            commit_time = self._commit_time(found)
            entries = self._run.entries()
            if _set_aside_in(entries) - self._set_aside:
                return  # The run was rolled back. The next `look` finds what is new.
            is_folder = entries.get(found.place.name, True)
            if self._run.commits.status(found.place, is_folder) is not found.status:
                continue
            self._warn_of_missed(found)
            self._last = _Position(found.number, commit_time)
            if found.number > self._after:
                yield found.number

    def _warn_of_missed(self, found: StepFolder) -> None:
        """Warns of the ancestors of `found` that were deleted before they could be yielded."""
        assert self._began_at is not None
        dealt_with = max(self._last.number, self._after)
        manifest = manifest_of(found)
        missed = []
        for number, _ in manifest.history.lineage.links if manifest else ():
            was_awaited = number in self._seen or number > self._began_at
            if was_awaited and dealt_with < number < found.number:
                missed.append(str(number))
        if missed:
            warn(
                f"`follow` has missed these checkpoints of {self._run.place}, which were deleted "
                f"first: {', '.join(missed)}. Raise the trainer's `keep` or `keep_unscored`."
            )

    def _note_going_back(self) -> None:
        self._has_gone_back = True
        self._after = -1
        self._commit_times.clear()

    def _is_new(self, found: StepFolder) -> bool:
        if found.number > self._last.number:
            return True
        return self._commit_time(found) > self._last.commit_time

    def _commit_time(self, found: StepFolder) -> float:
        name = found.place.name
        if name not in self._commit_times:
            self._commit_times[name] = read_commit_time(found.place)
        return self._commit_times[name]


def _set_aside_in(entries: Entries) -> set[str]:
    return {name for name in entries if names.is_committed_and_set_aside(name)}


class Row(NamedTuple):
    """One checkpoint in the overview of a run, with the reasons to keep it."""

    info: StepInfo
    facts: RetentionFacts
    nbytes: int  # The size of its files.
    reasons: list[str]  # Empty for a checkpoint that is due for deletion.


class Overview(NamedTuple):
    """The contents of a run: its checkpoints, and its unfinished and set-aside folders."""

    steps: list[Row]
    unfinished: list[str]
    set_aside: dict[str, int]  # The size of each folder's files, by its name.


def overview(run: Run, history: History) -> Overview:
    """Lists a run's folders, and says why each checkpoint is kept.

    `history` is that of the latest checkpoint, and supplies the retention policy.
    """
    entries = run.entries()
    found = list(run.scan(entries))
    committed = [step for step in reversed(found) if step.is_committed]
    rows = [row for row in map_ahead(_read_row, committed, READERS) if row is not None]
    kept = retain([row.facts for row in rows], history.policy or Policy(), history.former_policies)
    unfinished = [step.place.name for step in found if not step.is_committed]
    unfinished += [name for name in entries if names.STAGING.fullmatch(name)]
    aside = sorted(filter(names.ASIDE.fullmatch, entries))
    return Overview(
        steps=[row._replace(reasons=kept.get(row.facts.step, [])) for row in rows],
        unfinished=sorted(unfinished),
        set_aside={name: size_on_disk(run.place / name) for name in aside},
    )


def _read_row(found: StepFolder) -> Row | None:
    described = read_info(found)
    if described is None:
        return None
    info, manifest = described
    if manifest is None:  # Its `StepInfo` has the size of its files already.
        return Row(info, RetentionFacts(found.number, {}, None, is_ours=False), info.nbytes, [])
    nbytes = sum(file.size for file in found.place.walk().values())
    return Row(info, manifest.facts(found.number), nbytes, [])
