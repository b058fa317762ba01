"""A manager's saves: one at a time for each tier."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint.save import snapshot
from schemagen.checkpoint.save.pending import Pending
from schemagen.checkpoint.save.saver import Offer, Saver
from schemagen.checkpoint.save.write import Save
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import SchemagenError, StepError, UsageError
from schemagen.history import lineage
from schemagen.history.changes import History
from schemagen.hosts import memory
from schemagen.plan.inventory import Inventory
from schemagen.run.lane import Lane
from schemagen.run.places import Places
from schemagen.run.record import new_id
from schemagen.run.schedule import Due, LastStep


class _Newest(NamedTuple):
    """The save that was started last. The next one carries its history on."""

    lane: Lane
    save: Save


class Started(NamedTuple):
    history: History  # To go on from, if the save fails.
    due: Due
    metrics: Mapping[str, float]
    refusal: SchemagenError | None


class Saving:
    def __init__(self, saver: Saver, places: Places, host_memory: int | None) -> None:
        self.saver = saver
        self._places = places
        budget = memory.default_budget(hosts.main)
        share = max((host_memory or budget) // len(places.tiers), 1)
        self._persistent = Lane(places.persistent, share)
        # The persistent tier comes first: a step that it refuses is saved nowhere.
        self._lanes = [self._persistent]
        self._local: Lane | None = None
        if places.local is not None:
            self._local = Lane(places.local, share)
            self._lanes.append(self._local)
        self._newest: _Newest | None = None
        self._history: History | None = None
        self._unannounced: Save | None = None
        self._failure: Exception | None = None  # Until it is raised, which Ctrl-C may put off.

    def start(self, offer: Offer, history: History, due: Due) -> Started:
        """Call `wait(due)` first."""
        pending = self.saver.prepare(offer, history, self._places.shardings)
        if self._local is not None and hosts.main.service.hosts > 1:
            _require_no_folder(pending)
        if pending.stores_frozen:  # Every later step needs this one, so it must last.
            due = Due(durable=True, local=False)
            self.wait(due)
        ids = lineage.with_next_step(history.lineage, offer.step, new_id(), is_durable=due.durable)
        pending.history = replace(pending.history, lineage=ids)
        due_lanes = self._due_lanes(due)
        # A step that has failed in one tier alone is offered again for that one.
        lacking = [lane for lane in due_lanes if lane.saved != offer.step]
        lanes = lacking or due_lanes
        if len(lanes) > 1:
            self._require_new_locally(offer.step)
        for lane in lanes:
            save = lane.start(pending, warns=lane is lanes[-1])
            self._newest = _Newest(lane, save)
            if lane is self._persistent:
                self._unannounced = save
        return Started(replace(history, lineage=ids), due, pending.notes.metrics, pending.refusal)

    @property
    def is_writing(self) -> bool:
        """To the run's own directory, as far as this host can tell."""
        return self._persistent.is_writing

    def has_failed(self) -> bool:
        alarms = [lane.has_failed() for lane in self._lanes]  # Each must count this call.
        return any(alarms)

    def wait(self, due: Due | None = None) -> None:
        """Waits for every save, or for those that a `due` one follows. A failure is raised once."""
        awaited = self._lanes
        if due is not None:
            awaited = self._due_lanes(due)
        if self._newest is not None:
            awaited = [self._newest.lane, *awaited]
        for lane in awaited:
            if self._failure is None:
                self._failure = self._wait_for(lane)
        if self._failure is not None:
            self._add_other_failures(self._failure)
            failure, self._failure = self._failure, None
            raise failure

    def take_history(self) -> History | None:
        """The run's history with the newest save, once, after `wait` has seen that succeed."""
        history, self._history = self._history, None
        return history

    def take_committed(self) -> StepInfo | None:
        """On host 0, the step that has been committed since the last time. It does not wait."""
        committed = self._unannounced.committed if self._unannounced else None
        if committed is not None:
            self._unannounced = None
        return committed

    def prepare_memory(self, inventory: Inventory) -> None:
        for lane in self._lanes:
            snapshot.prepare(lane.arena, inventory, lane.host_memory)

    def release_memory(self) -> None:
        for lane in self._lanes:
            lane.arena.release()

    def go_on_from(self, last: LastStep | None) -> None:
        """After a resume or a rollback, which may have set aside the steps that it has saved."""
        for lane in self._lanes:
            lane.saved = None
        if self._local is not None and last is not None and not last.is_durable:
            self._local.saved = last.number

    def _require_new_locally(self, step: int) -> None:
        """Before the persistent save starts: a resume would prefer the older, local step to it."""
        local = self._places.local
        if local is not None and local.latest is not None and step <= local.latest:
            raise StepError(
                f"Step {step} does not lie above the latest local step, {local.latest}, which is "
                "never overwritten."
            )

    def _due_lanes(self, due: Due) -> list[Lane]:
        lanes = []
        if due.durable:
            lanes.append(self._persistent)
        if due.local and self._local is not None:
            lanes.append(self._local)
        return lanes

    def _wait_for(self, lane: Lane) -> Exception | None:
        failure = lane.wait()
        if self._newest is not None and self._newest.lane is lane:
            if self._newest.save.is_committed:
                self._history = self._newest.save.history
            self._newest = None
        return failure

    def _add_other_failures(self, failure: Exception) -> None:
        """An error may end the job, so it leaves no save in flight, and none unheard."""
        for lane in self._lanes:
            other = self._wait_for(lane)
            if other is not None and str(other) != str(failure):
                failure.add_note(f"The save to the other tier failed too. {other}")


def _require_no_folder(pending: Pending) -> None:
    for name, extra in pending.extras.items():
        if extra.kind == "item":
            raise UsageError(
                f"The extra {name!r} has a folder, which one host cannot read from another's "
                "`local_directory`. Give it `get_state` and `set_state`."
            )
