"""One save on its way: claim the step, take the values, write them, and commit."""

import contextlib
from collections.abc import Iterator, Sequence

from schemagen.core.documents import Manifest
from schemagen.core.errors import StorageError, count, listing, warn
from schemagen.core.paths import spell
from schemagen.core.spec import Role
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums, encodings, placement
from schemagen.runtime.arrays.regions import Arena
from schemagen.runtime.save.drafts import Destination, Draft
from schemagen.runtime.save.saver import Pending, Share
from schemagen.runtime.save.snapshot import Shard, batches, fetch
from schemagen.runtime.store.commits import Staging

_PASSING_BYTES = 1 << 28  # Of shards that are fetched, used and let go, at a time.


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
        """A shared destination comes first. None stands for one that only other hosts write."""
        self._pending = pending
        self._has_local = any(each is None or not each.shared for each in destinations)
        self._sums = {number: dict(sums) for number, sums in pending.frozen.items()}
        self._manifest: Manifest | None = None
        self._with_nan: set[int] = set()
        self._drafts: list[Draft] = []

        def claim() -> Staging | None:
            self._drafts += [Draft(pending, each) for each in destinations if each is not None]
            return next(iter([draft.claim() for draft in self._drafts]), None)

        with self._abandoning_on_error():
            shared = hosts.main.agree(claim, lambda stagings: stagings[0])
            for draft in (draft for draft in self._drafts if draft.destination.shared):
                draft.staging = shared
            self._held = hosts.main.each(lambda: self._take(arena, host_memory))

    def finish(self, channel: hosts.Channel) -> None:
        with self._abandoning_on_error():
            manifest, with_nan = channel.agree(self._write_held, self._seal)
            channel.each(lambda: self._commit(self._manifest or manifest))
        if paths := [spell(self._pending.survey.inventory.leaves[n].path) for n in with_nan]:
            warn(
                f"Step {self._pending.step} was saved with NaN in {count(len(paths), 'leaf')}. The "
                f"last step without NaN is kept; `rollback` goes back to it.{listing(paths, 8)}"
            )

    def _take(self, arena: Arena | None, limit: int) -> list[Shard]:
        """Holds up to `limit` bytes for later, and deals with the rest now."""
        values, self._pending.values = self._pending.values, []
        held, early, others = [], [], []
        room, passing = limit, min(limit // 2, _PASSING_BYTES)
        for number, leaf in enumerate(self._pending.survey.inventory.leaves):
            for region, data in placement.local_shards(values[number]).items() if leaf.disk else ():
                shard = Shard(number, region, data)
                if not any(draft.takes(shard) for draft in self._drafts):
                    others.append(shard)  # Its sum shows whether the replicas agree.
                elif shard.nbytes <= room:
                    held.append(shard)
                    room -= shard.nbytes
                else:
                    early.append(shard)
        for batch in batches(others, passing):
            self._sum(fetch(batch))
        for batch in batches(early, passing):
            self._write(fetch(batch))
        return fetch(held, arena)

    def _write_held(self) -> Share:
        held, self._held = self._held, []
        for draft in self._drafts:
            draft.write_iterators()
        self._write(held)
        return Share(self._sums, self._pending.extras, self._with_nan)

    def _write(self, shards: Sequence[Shard]) -> None:
        with self._naming_the_step(), contextlib.ExitStack() as writes:
            for draft in self._drafts:
                writes.enter_context(draft.writing(shards))
            self._sum(shards)

    def _sum(self, shards: Sequence[Shard]) -> None:
        leaves = self._pending.survey.inventory.leaves
        for number, region, piece in shards:
            share = checksums.partial_sum(piece, region, leaves[number].shape)
            self._sums.setdefault(number, {})[region] = share
            if leaves[number].role in (Role.PARAMS, Role.OPT_STATE) and encodings.has_nan(piece):
                self._with_nan.add(number)

    def _seal(self, shares: list[Share]) -> tuple[Manifest | None, list[int]]:
        """The other hosts need the manifest only for copies of their own."""
        self._manifest = self._pending.seal(shares)
        with_nan = sorted({number for share in shares for number in share.with_nan})
        return self._manifest if self._has_local else None, with_nan

    def _commit(self, manifest: Manifest | None) -> None:
        with self._naming_the_step():
            for draft in self._drafts:
                draft.commit(manifest)

    @contextlib.contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            raise StorageError(f"Cannot save step {self._pending.step}. {error}") from error

    @contextlib.contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for draft in self._drafts:
                draft.abandon(error)
            raise
