"""The saves to one tier: one at a time, on a thread and in memory of their own."""

import functools
import weakref
from dataclasses import replace

from schemagen import hosts
from schemagen.arrays.arena import Arena
from schemagen.checkpoint.save.pending import Pending
from schemagen.checkpoint.save.write import Save
from schemagen.run.background import Background
from schemagen.run.tiers import Tier


class Lane:
    """All hosts make these calls together."""

    def __init__(self, tier: Tier, host_memory: int) -> None:
        self.arena = Arena()
        self.saved: int | None = None  # The step of the last save that `wait` saw succeed.
        self._tier = tier
        self.host_memory = host_memory
        self._background = Background()
        self._in_flight: int | None = None
        weakref.finalize(self, self._background.join)

    def start(self, pending: Pending, *, warns: bool) -> Save:
        """Call `wait` first, since the save in flight reads the arena."""
        own = replace(pending)  # A save takes the values out of it.
        keeper = self._tier.keeper(pending.history.lineage)
        save = Save(
            own, self._tier.destination(), keeper, arena=self.arena, host_memory=self.host_memory
        )
        self._background.start(functools.partial(_finish, save, self._tier, warns))
        self._in_flight = save.step
        return save

    @property
    def is_writing(self) -> bool:
        return self._background.is_running

    def has_failed(self) -> bool:
        return self._background.has_failed()

    def wait(self) -> Exception | None:
        """Returns the failure of the save in flight, once."""
        try:
            self._background.wait()
        except Exception as error:
            self._in_flight = None
            return error
        if self._in_flight is not None:
            self.saved, self._in_flight = self._in_flight, None
        return None


def _finish(save: Save, tier: Tier, warns: bool, channel: hosts.Channel) -> None:
    save.finish(channel, warns=warns)
    tier.note_commit(save.step)
    save.require_equal_copies()
