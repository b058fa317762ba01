"""A manager's saves: one at a time in the background, each announced once it is committed."""

import functools
import weakref
from collections.abc import Callable

from schemagen.core.errors import UsageError
from schemagen.core.history import History
from schemagen.core.inventory import Inventory
from schemagen.runtime import hosts
from schemagen.runtime.arrays.regions import Arena
from schemagen.runtime.hosts import memory
from schemagen.runtime.manager.background import Background
from schemagen.runtime.manager.schedule import Due
from schemagen.runtime.manager.storage import Storage
from schemagen.runtime.save import snapshot
from schemagen.runtime.save.saver import Offer, Saver
from schemagen.runtime.save.write import Save
from schemagen.runtime.store.steps import StepInfo

OnCommit = Callable[[StepInfo], object]


def require_callback(on_commit: object) -> None:
    if on_commit is not None and not callable(on_commit):
        raise UsageError(f"`on_commit` is a function that takes a StepInfo, not {on_commit!r}.")


class Saving:
    def __init__(
        self, saver: Saver, storage: Storage, host_memory: int | None, on_commit: OnCommit | None
    ) -> None:
        self.saver = saver
        self._storage = storage
        budget = memory.default_budget(hosts.main)
        self._host_memory = host_memory or budget
        self._on_commit = on_commit
        self._arena = Arena()
        self._background = Background()
        self._in_flight: Save | None = None
        self._unannounced: Save | None = None
        weakref.finalize(self, self._background.join)

    def start(self, offer: Offer, history: History, due: Due) -> None:
        """Call `wait` first."""
        pending = self.saver.prepare(offer, history, self._storage.shardings)
        destinations = self._storage.destinations(due)
        save = Save(pending, destinations, arena=self._arena, host_memory=self._host_memory)
        self._background.start(functools.partial(self._storage.finish, save, due))
        self._in_flight = self._unannounced = save

    def has_failed(self) -> bool:
        return self._background.has_failed()

    def wait(self) -> History | None:
        """The run's history with the save in flight, if there was one. A failure is raised once."""
        try:
            self._background.wait()
        except Exception:
            self._in_flight = None
            raise
        save, self._in_flight = self._in_flight, None
        return None if save is None else save.history

    def announce(self) -> None:
        """Calls `on_commit` if a step has been committed since the last time. It does not wait."""
        if self._on_commit is None or self._unannounced is None:
            return
        committed = self._unannounced.committed
        if committed is not None:
            self._unannounced = None
            self._on_commit(committed)

    def prepare_memory(self, inventory: Inventory) -> None:
        snapshot.prepare(self._arena, inventory, self._host_memory)

    def release_memory(self) -> None:
        self._arena.release()
