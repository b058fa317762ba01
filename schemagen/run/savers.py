"""Runs saves: in the background for a manager, and on the caller's thread for a plain `save`.

Each tier has one save under way at most, so that every failure is reported.
"""

import atexit
import multiprocessing
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from typing import NamedTuple

from schemagen import hosts
from schemagen.arrays.placement import transfers_allowed
from schemagen.checkpoint import record
from schemagen.checkpoint.save import snapshot
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.checkpoint.save.saver import Saver, SaveRequest
from schemagen.checkpoint.save.snapshot import Arena
from schemagen.checkpoint.save.staging import Destination
from schemagen.checkpoint.save.write import Save
from schemagen.checkpoint.step_info import StepInfo
from schemagen.history import changes, lineage
from schemagen.history.changes import History
from schemagen.hosts.machine import default_budget
from schemagen.interpreter import gc_paused, interrupts_deferred
from schemagen.plan.inventory import Inventory
from schemagen.plan.masking import Secrets
from schemagen.run.commit_hooks import RunHooks, watched
from schemagen.run.state import Due
from schemagen.run.tiers import Tier, Tiers
from schemagen.state.config_values import read_config, require_same_on_all_hosts
from schemagen.storage.files import Directory
from schemagen.storage.run import Run

# The saves of this process that are under way, or whose failure has not been reported.
_unsettled: set[futures.Future[None]] = set()
_writing = threading.local()  # On the thread of a save, it has that save's future.


class Finished(NamedTuple):
    """The outcome of one save. It may have been committed, and yet have an error."""

    tier: Due  # Names the tier: exactly one of its flags is set.
    history: History | None  # With the new checkpoint in it, if that is committed.
    error: BaseException | None


class AsyncSaver:
    """The saver of one tier, with its own thread and host memory. All hosts call it together."""

    def __init__(self, tier: Tier, name: Due, host_memory: int) -> None:
        self.name = name
        self.arena = Arena()
        self.host_memory = host_memory
        self.save: Save | None = None  # The latest one.
        self._tier = tier
        self._channel = hosts.main.fork()
        self.future: futures.Future[None] | None = None  # None once `finish` has reported it.
        self._alarm: hosts.Alarm | None = None

    def start(self, pending: PendingSave, *, warns: bool) -> futures.Future[None]:
        """Takes the values and starts the write. The save before must be finished."""
        save = Save(
            replace(pending),  # A save takes the values out of it.
            self._tier.destination(),
            self._tier.hooks(pending.history.lineage, is_final=pending.notes.is_final),
            arena=self.arena,
            host_memory=self.host_memory,
        )
        future: futures.Future[None] = futures.Future()
        alarm = hosts.Alarm(self._channel.fork())
        arguments = (save, self._tier, self._channel, warns, alarm, future)
        _unsettled.add(future)
        threading.Thread(target=_write, args=arguments, name="schemagen-save").start()
        self.save, self.future, self._alarm = save, future, alarm
        return future

    @property
    def is_writing(self) -> bool:
        """Whether a save is in flight."""
        return self.future is not None and not self.future.done()

    def has_failed(self) -> bool:
        """Returns whether the save in flight has failed. All hosts learn it at the same call."""
        return self._alarm is not None and self._alarm.tick()

    def finish(self) -> Finished | None:
        """Waits for the save in flight and returns its outcome once. Later calls return None."""
        if self.future is None or self.save is None:
            return None
        _join(self.future)
        future, self.future, self._alarm = self.future, None, None
        _unsettled.discard(future)
        history = self.save.history if self.save.is_committed else None
        return Finished(self.name, history, future.exception() if future.done() else None)


def _write(
    save: Save,
    tier: Tier,
    channel: hosts.Channel,
    warns: bool,
    alarm: hosts.Alarm,
    future: futures.Future[None],
) -> None:
    """Writes and commits a save on its own thread, and puts the outcome in `future`."""
    _writing.future = future
    try:
        with transfers_allowed():
            save.finish(channel, warns=warns)
        tier.note_commit(save.step)
        save.require_equal_copies()
    except Exception as error:
        try:
            alarm.set()
        finally:
            future.set_exception(error)
    else:
        future.set_result(None)
        _unsettled.discard(future)
    # A child of `multiprocessing` runs no exit handler, but it does wait for its threads. So this
    # thread stays, to report a failure that nobody has collected when the main thread ends.
    while multiprocessing.parent_process() is not None and future in _unsettled:
        if not threading.main_thread().is_alive():
            _exit_if_a_save_failed()
        time.sleep(0.05)


def _join(future: futures.Future[None]) -> None:
    """Waits for a save, unless it belongs to the parent process or runs on this very thread."""
    if future in _unsettled and getattr(_writing, "future", None) is not future:
        future.exception()


def _join_savers(savers: list[AsyncSaver]) -> None:
    for saver in savers:
        if saver.future is not None:
            _join(saver.future)


def join_all() -> None:
    """Waits for this process's saves in flight. A failure stays with its manager."""
    for future in list(_unsettled):
        _join(future)


@atexit.register
def _exit_if_a_save_failed() -> None:
    try:
        errors = [str(future.exception()) for future in list(_unsettled) if future.exception()]
    except KeyboardInterrupt:
        errors = ["Interrupted."]
    for error in errors:
        print(f"schemagen: the last save failed. {error}", file=sys.stderr)
    if errors:  # An exit handler has no other way to change the exit code.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_unsettled.clear)  # The parent answers for its own saves.


class Savers:
    """A manager's savers, one for each tier."""

    def __init__(self, tiers: Tiers, host_memory: int | None) -> None:
        budget = default_budget(hosts.main)
        share = max((host_memory or budget) // len(tiers.all), 1)
        # The persistent tier comes first: a checkpoint that it refuses is saved nowhere.
        self.persistent = AsyncSaver(tiers.persistent, Due(persistent=True), share)
        self._all = [self.persistent]
        if tiers.local is not None:
            self._all.append(AsyncSaver(tiers.local, Due(local=True), share))
        self._newest = self.persistent  # The next save carries this one's history on.
        self._announced: StepInfo | None = None
        weakref.finalize(self, _join_savers, self._all)  # A manager may be dropped without `close`.

    def start(self, pending: PendingSave, due: Due) -> None:
        """Starts a save to each tier that is due."""
        savers = self._of(due)
        for saver in savers:
            saver.start(pending, warns=saver is savers[-1])
            self._newest = saver

    def has_failed(self) -> bool:
        """Returns whether a save in flight has failed. Call it once for each call of `save`."""
        alarms = [saver.has_failed() for saver in self._all]  # Each must count this call.
        return any(alarms)

    def finish(self, before: Due | None = None) -> Iterator[Finished]:
        """Waits for saves in flight, and yields their outcomes.

        Given `before`, it waits only for those that must end before a save to these tiers.
        """
        for saver in [self._newest, *(self._all if before is None else self._of(before))]:
            finished = saver.finish()
            if finished is not None:
                yield finished

    def take_committed(self) -> StepInfo | None:
        """Returns the checkpoint that host 0 has committed since the last call. It never waits."""
        committed = self.persistent.save.committed if self.persistent.save else None
        if committed is None or committed is self._announced:
            return None
        self._announced = committed
        return committed

    def prepare_memory(self, inventory: Inventory) -> None:
        """Readies the host memory into which each tier's next save copies the state."""
        for saver in self._all:
            snapshot.prepare(saver.arena, inventory, saver.host_memory)

    def release_memory(self) -> None:
        """Frees the host memory that the savers keep between saves."""
        for saver in self._all:
            saver.arena.release()

    def _of(self, due: Due) -> list[AsyncSaver]:
        wanted = (Due(persistent=due.persistent), Due(local=due.local))
        return [saver for saver in self._all if saver.name in wanted]


def save_step(
    saver: Saver,
    directory: Directory,
    request: SaveRequest,
    config: object,
    compress: bool,
    commit_file: bool,
) -> None:
    """Saves one checkpoint without a manager, and returns once it is committed."""
    spec = saver.rules.spec
    run = hosts.main.each(lambda: Run(directory, commit_file, spec.step_name))
    plain = hosts.main.each(lambda: read_config(config, spec, strict=False))
    require_same_on_all_hosts(plain)

    def go_on() -> History:
        history = record.history_without_resume(run, Secrets.of(spec))
        history = changes.under_config(history, plain, is_accepted=False)
        ids = lineage.with_next_step(
            history.lineage, request.step, record.new_id(), is_durable=True
        )
        return replace(history, lineage=ids)

    join_all()  # A last save may come while a manager's is still in flight.
    history = hosts.main.only_on_host_0(go_on) or History()  # Only host 0's is ever stored.
    pending = saver.prepare(request, history, run)
    destination = Destination(run, pending.survey.layout, compress)
    hooks = watched(RunHooks(run, history.lineage), run, request.step)
    host_memory = default_budget(hosts.main)
    with interrupts_deferred(), gc_paused():
        save = Save(pending, destination, hooks, arena=None, host_memory=host_memory)
        save.finish(hosts.main)
    save.require_equal_copies()
    if pending.refusal is not None:
        raise pending.refusal
