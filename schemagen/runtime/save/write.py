"""One save on its way: claim the step, take the values, write them, and commit."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from schemagen.core.documents import Manifest
from schemagen.core.errors import StorageError, count, listing, warn
from schemagen.core.history import History
from schemagen.core.paths import spell
from schemagen.runtime import hosts
from schemagen.runtime.arrays import placement
from schemagen.runtime.arrays.arena import Arena
from schemagen.runtime.arrays.threads import batches
from schemagen.runtime.save.blueprints import blueprint_of
from schemagen.runtime.save.drafts import Destination, Draft
from schemagen.runtime.save.overlap import BATCHES_IN_MEMORY, overlapping
from schemagen.runtime.save.pending import Pending, Share
from schemagen.runtime.save.snapshot import Shard, fetch
from schemagen.runtime.save.tallies import Teller
from schemagen.runtime.store import lineage
from schemagen.runtime.store.commits import Staging
from schemagen.runtime.store.steps import StepInfo

_PASSING_BYTES = 1 << 28  # Of shards that are fetched, used and let go, at a time.


class _Verdict(NamedTuple):
    """What host 0 tells the others once it has every share."""

    manifest: Manifest | None  # Only if they need it, for copies of their own.
    with_nan: list[int]


class Save:
    """Once it is made with an arena, the state may change. `finish` may run on any thread."""

    def __init__(
        self,
        pending: Pending,
        destinations: Sequence[Destination | None],
        *,
        arena: Arena | None,
        host_memory: int,
    ) -> None:
        """None stands for a destination that only other hosts write."""
        self.step = pending.step
        self._pending = pending
        self._destinations = destinations
        self._teller = Teller(pending.survey.inventory.leaves, pending.values)
        self._manifest: Manifest | None = None
        self._drafts: list[Draft] = []
        self._held: list[Shard] = []
        with self._abandoning_on_error():
            shared = hosts.main.agree(self._claim, lambda stagings: stagings[0])
            for draft in self._drafts:
                if draft.destination.shared:
                    draft.staging = shared
            shards = hosts.main.each(lambda: self._take(arena, host_memory))
            # Last, so that they compete with no host's transfers.
            self._teller.start_fingerprints(shards)

    @property
    def history(self) -> History:
        """With this step in it, on host 0 and once it is finished."""
        return self._manifest.history if self._manifest else self._pending.history

    @property
    def committed(self) -> StepInfo | None:
        """The step in the run's own directory, on host 0 and once it is committed."""
        for draft in self._drafts:
            if draft.destination.shared:
                return draft.committed
        return None

    def finish(self, channel: hosts.Channel, *, warns: bool = True) -> None:
        """Of two saves of one step, only one `warns` of its values."""
        with self._abandoning_on_error():
            verdict = channel.agree(self._write_held, self._seal)
            channel.each(lambda: self._commit(self._manifest or verdict.manifest))
        if warns and verdict.with_nan:
            leaves = self._pending.survey.inventory.leaves
            paths = [spell(leaves[number].path) for number in verdict.with_nan]
            warn(
                f"Step {self.step} was saved with NaN in {count(len(paths), 'leaf')}. The "
                f"last step without NaN is kept; `rollback` goes back to it.{listing(paths, 8)}"
            )

    def _claim(self) -> Staging | None:
        """Returns where all hosts are to write, on the host that has claimed that."""
        for destination in self._destinations:
            if destination is not None:
                blueprint = blueprint_of(
                    self._pending, destination.layout, has_iterators=destination.shared
                )
                self._drafts.append(Draft(blueprint, destination))
        shared = None
        for draft in self._drafts:
            draft.claim()
            if draft.destination.shared:
                shared = draft.staging
        return shared

    def _take(self, arena: Arena | None, limit: int) -> list[Shard]:
        """Holds up to `limit` bytes for later, and deals with the rest now. Returns every shard."""
        shards = list(self._shards())
        held, early, unwritten = [], [], []
        room = limit
        for shard in shards:
            if not any(draft.takes(shard) for draft in self._drafts):
                if self._teller.needs_values(shard):
                    unwritten.append(shard)
            elif shard.nbytes <= room:
                held.append(shard)
                room -= shard.nbytes
            else:
                early.append(shard)
        passing = min(limit // BATCHES_IN_MEMORY, _PASSING_BYTES)
        for batch in batches(unwritten, _size, passing):
            self._teller.add(fetch(batch))
        with self._naming_the_step(), overlapping() as writes:
            for batch in batches(early, _size, passing):
                nbytes = sum(map(_size, batch))  # One large shard may be more than `passing`.
                writes.drain_to(limit - nbytes)
                writes.start(self._writing(fetch(batch)), nbytes)
        self._held = fetch(held, arena)
        return shards

    def _shards(self) -> Iterator[Shard]:
        """It lets go of the state's arrays, so that a save in flight keeps none alive."""
        values, self._pending.values = self._pending.values, []
        for number, leaf in enumerate(self._pending.survey.inventory.leaves):
            if leaf.disk is None:
                continue
            for region, data in placement.local_shards(values[number]).items():
                yield Shard(number, region, data)

    def _write_held(self) -> Share:
        held, self._held = self._held, []
        with self._naming_the_step():
            for draft in self._drafts:
                draft.write_files()
            with self._writing(held):
                tally = self._teller.finish()
        written = 0
        for draft in self._drafts:
            if draft.destination.shared:
                written = draft.batches[jax.process_index()]
        return Share(self._pending.extras, tally, written)

    @contextlib.contextmanager
    def _writing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """The shards are summed while they are written."""
        with contextlib.ExitStack() as writes:
            for draft in self._drafts:
                writes.enter_context(draft.writing(shards))
            self._teller.add(shards)
            yield

    def _seal(self, shares: list[Share]) -> _Verdict:
        self._manifest = self._pending.seal(shares)
        for draft in self._drafts:
            if draft.destination.shared:
                draft.batches = {host: share.batches for host, share in enumerate(shares)}
        with_nan: set[int] = set()
        for share in shares:
            with_nan |= share.tally.with_nan
        is_all_shared = all(each is not None and each.shared for each in self._destinations)
        return _Verdict(None if is_all_shared else self._manifest, sorted(with_nan))

    def _commit(self, manifest: Manifest | None) -> None:
        with self._naming_the_step():
            for draft in self._drafts:
                draft.commit(manifest)
                lineage.forget(draft.destination.run)

    @contextlib.contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            raise StorageError(f"Cannot save step {self.step}. {error}") from error

    @contextlib.contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for draft in self._drafts:
                draft.abandon(error)
            raise


def _size(shard: Shard) -> int:
    return shard.nbytes
