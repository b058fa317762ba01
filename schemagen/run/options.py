"""The options of a manager, its timer, and the guards around the program's own callbacks.

`Compiled.open_manager` says what each option means.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypedDict

from jax.sharding import Mesh

from schemagen import hosts
from schemagen.arrays.placement import transfers_allowed
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import UsageError, did_you_mean
from schemagen.history.retention import KEEP_UNSCORED, Best, Policy, require_positive
from schemagen.run.state import Schedule
from schemagen.storage.files import Directory

OnCommit = Callable[[StepInfo], object]


class ManagerOptions(TypedDict, total=False):
    """The keyword arguments of `open_manager`."""

    mesh: Mesh | None
    config: object
    may_change: Iterable[str] | None
    every: int | Literal["idle"] | None
    every_seconds: float | None
    keep: int | None
    keep_every: int | None
    keep_best: Best | Sequence[Best] | None
    keep_unscored: int
    thin: bool
    local_directory: Directory | None
    local_every: int
    compress: bool | None
    commit_file: bool
    host_memory: int | None
    signals: Iterable[str | int]
    on_commit: OnCommit | None


def check_options(options: ManagerOptions) -> None:
    """Refuses unknown options, and checks the values that no other part of the manager checks."""
    for name in options.keys() - ManagerOptions.__annotations__.keys():
        hint = did_you_mean(name, ManagerOptions.__annotations__)
        raise TypeError(f"open_manager() got an unexpected keyword argument {name!r}{hint}")
    on_commit = options.get("on_commit")
    if on_commit is not None and not callable(on_commit):
        raise UsageError(f"`on_commit` is a function that takes a StepInfo, not {on_commit!r}.")
    if options.get("host_memory") is not None:
        require_positive(host_memory=options["host_memory"])


def policy_of(options: ManagerOptions) -> Policy:
    """Returns the retention policy that the options describe."""
    policy = Policy.of(options.get("keep"), options.get("keep_every"), options.get("keep_best"))
    keep_unscored = options.get("keep_unscored", KEEP_UNSCORED)
    return replace(policy, keep_unscored=keep_unscored, thin=options.get("thin", False))


def schedule_of(options: ManagerOptions) -> Schedule:
    """Checks the options that make a step due by its number, and returns them as a schedule."""
    every, local_every = options.get("every"), options.get("local_every", 1)
    if every is None and options.get("every_seconds") is None:
        every = 1
    if isinstance(every, str) and every != "idle":
        raise UsageError(f'`every` is a number of steps or "idle", not {every!r}.')
    if not isinstance(every, str | None):
        require_positive(every=every)
    require_positive(local_every=local_every)
    return Schedule(
        every=None if isinstance(every, str) else every,
        keep_every=options.get("keep_every"),
        local_every=None if options.get("local_directory") is None else local_every,
    )


class Timer:
    """The clock for `every_seconds` and "idle", which makes the same step due on all hosts."""

    def __init__(self, options: ManagerOptions) -> None:
        seconds = options.get("every_seconds")
        if seconds is not None and not _is_positive(seconds):
            raise UsageError(f"`every_seconds` must be a number above 0, not {seconds!r}.")
        self._waits_for_idle = options.get("every") == "idle"
        self._seconds = 0 if self._waits_for_idle else seconds  # None turns the clock off.
        self._deadline = math.inf  # It stays so on every host but host 0.
        self._notice: hosts.Notice | None = None

    def restart(self) -> None:
        """Starts the clock anew. All hosts call it together, and only host 0's clock counts."""
        if self._seconds is None:
            return
        spent = self._notice
        self.close()
        self._notice = hosts.Notice(hosts.main.fork())
        if spent is not None:
            hosts.main.on_host_0(spent.forget)
        if hosts.main.service.host == 0:
            self._deadline = time.monotonic() + self._seconds

    def tick(self, *, is_writing: bool) -> bool:
        """Returns whether the clock calls for a save. Call it once for each call of `save`."""
        if self._notice is None:
            return False
        is_time = time.monotonic() >= self._deadline and not (self._waits_for_idle and is_writing)
        if is_time and not self._notice.is_posted_here:
            self._notice.post()
        return self._notice.is_due()

    def close(self) -> None:
        """Stops listening for host 0's clock."""
        if self._notice is not None:
            self._notice.close()


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and not isinstance(number, bool) and number > 0


class ReentrancyGuard:
    """A lock that runs a manager's calls one at a time, and refuses a call from inside another."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: str | None = None  # The name of the call that is under way.
        self._is_in_callback = False

    @contextlib.contextmanager
    def enter(self, call: str, *, only_reads: bool = False) -> Iterator[None]:
        """Guards one call, which may move arrays. A callback may make it if it `only_reads`."""
        with self._lock, transfers_allowed():
            outer, in_callback = self._running, self._is_in_callback
            if outer is not None and not (only_reads and in_callback):
                raise UsageError(
                    f"`{call}` was called inside the manager's `{outer}`, as from a signal handler "
                    "or from `on_commit`. Set a flag there, and make the call in the loop. To save "
                    "on a signal, name it in `signals=`."
                )
            try:
                self._running, self._is_in_callback = call, False
                yield
            finally:
                self._running, self._is_in_callback = outer, in_callback

    @contextlib.contextmanager
    def callback(self) -> Iterator[None]:
        """Marks the block as the program's callback, which may make calls that only read."""
        before, self._is_in_callback = self._is_in_callback, True
        try:
            yield
        finally:
            self._is_in_callback = before


class CommitCallback:
    """The program's `on_commit`, which runs on host 0 and whose errors reach all hosts."""

    def __init__(self, on_commit: OnCommit | None, guard: ReentrancyGuard) -> None:
        self._on_commit = on_commit
        self._guard = guard
        self._error: Exception | None = None
        is_called = hosts.main.on_host_0(lambda: on_commit is not None)
        self._must_share = is_called and hosts.main.service.hosts > 1

    def call(self, committed: StepInfo | None) -> None:
        """Calls `on_commit` with a newly committed checkpoint, if there is one.

        On several hosts an error is put off, or the other hosts would hang in training.
        """
        if committed is None or self._on_commit is None:
            return
        try:
            with self._guard.callback():
                self._on_commit(committed)
        except Exception as error:
            if not self._must_share:
                raise
            self._error = self._error or error

    def raise_on_all_hosts(self) -> None:
        """Raises the error that `call` put off. All hosts call it together."""
        if not self._must_share:
            return
        error, self._error = self._error, None

        def fail() -> None:
            if error is not None:
                raise error

        try:
            hosts.main.on_host_0(fail)
        except Exception as shared:
            raise (error or shared) from None
