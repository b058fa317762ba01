"""Carries out a save: claims the checkpoint, copies the values, writes them, and commits."""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from schemagen import hosts
from schemagen.arrays import placement
from schemagen.arrays.regions import shape_of
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.save.fingerprints import Comparison, Evidence, unequal_leaves
from schemagen.checkpoint.save.pending import Accumulator, HostReport, PendingSave
from schemagen.checkpoint.save.snapshot import (
    Arena,
    Shard,
    cut_into_chunks,
    fetch,
    free_host_copies,
)
from schemagen.checkpoint.save.staging import (
    CommitHooks,
    Destination,
    StagedCheckpoint,
    step_layout_of,
)
from schemagen.checkpoint.statistics_log import StepStatistics
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import StateError, StorageError, count, listing, warn
from schemagen.history.changes import History
from schemagen.plan import dtypes
from schemagen.plan.paths import any_covers, format_path
from schemagen.plan.spec import Role
from schemagen.storage.commits import Staging
from schemagen.threads import BATCHES_IN_MEMORY, batches, overlapping

_EARLY_BATCH_BYTES = 1 << 28  # The batch size for shards that cannot be held until `finish`.


class _Opening(NamedTuple):
    """What one host reports before any value is copied."""

    writes: bool
    staging: Staging | None  # What it has claimed.
    evidence: Evidence | None  # None on a single host, which compares its copies later.


class _Terms(NamedTuple):
    """What all hosts have agreed on before any value is copied."""

    writers: set[int]
    staging: Staging | None  # What host 0 has claimed.
    unequal: set[int]  # The numbers of the leaves whose copies differ.


class _Verdict(NamedTuple):
    """What host 0 tells the others once it has every host's report."""

    manifest: Manifest | None  # Only if they need it, for copies of their own.
    with_nan: list[str]
    drifted: tuple[str, ...]


class Save:
    """One save in progress, which its constructor begins and `finish` completes.

    Given an `arena`, a host buffer, the constructor copies the values into it, and the state may
    then change. `finish` may run on any thread.
    """

    def __init__(
        self,
        pending: PendingSave,
        destination: Destination | None,
        hooks: CommitHooks,
        *,
        arena: Arena | None,
        host_memory: int,
    ) -> None:
        """Claims the checkpoint and copies the values to the host.

        `destination` is None on a host that writes nothing itself.
        """
        self.step = pending.step
        self._pending = pending
        self._destination = destination
        self._hooks = hooks
        self.is_committed = False
        self._leaves = pending.survey.inventory.leaves
        self._accumulator = Accumulator(self._leaves)
        self._manifest: Manifest | None = None
        self._statistics: StepStatistics | None = None  # Only on host 0.
        self._staged: StagedCheckpoint | None = None
        self._held: list[Shard] = []
        self._drifted: tuple[str, ...] = ()
        self._comparison: Comparison | None = None
        values, pending.values = pending.values, []  # A save in flight keeps no array alive.
        with self._abandoning_on_error():
            self._terms = hosts.main.agree(lambda: self._open(values), _agree_on_terms)
            if self._staged is not None and self._staged.destination.shared:
                self._staged.staging = self._terms.staging
            hosts.main.each(lambda: self._take(values, arena, host_memory))
            # A single host saves the first copy anyway, so its loop need not wait for the result.
            if jax.process_count() == 1:
                self._comparison = self._compare(values)

    @property
    def history(self) -> History:
        """The run's history. On host 0 it includes this checkpoint once the save is finished."""
        return self._manifest.history if self._manifest else self._pending.history

    @property
    def committed(self) -> StepInfo | None:
        """The committed checkpoint, on the host that committed it, and otherwise None."""
        return self._staged.committed if self._staged else None

    def finish(self, channel: hosts.Channel, *, warns: bool = True) -> None:
        """Writes the remaining shards, and commits the checkpoint. All hosts call it together.

        When one step is saved both to the run and to local disks, pass `warns` to only one of the
        saves, so that NaNs are reported once.
        """
        with self._abandoning_on_error():
            verdict = channel.agree(self._write_held, self._seal)
            channel.each(lambda: self._commit(self._manifest or verdict.manifest))
        self.is_committed = True
        self._drifted = verdict.drifted
        if warns and verdict.with_nan:
            warn(
                f"Step {self.step} was saved with NaN in {count(len(verdict.with_nan), 'leaf')}. "
                "The last checkpoint without NaN is kept; `rollback` goes back to it."
                + listing(verdict.with_nan, 8)
            )

    def require_equal_copies(self) -> None:
        """Raises StateError if the copies of a replicated leaf differed.

        Call it after `finish`, so that the refusal does not cost the checkpoint.
        """
        if self._drifted:
            raise StateError(
                "These leaves are replicated, yet their copies differ between devices or hosts. "
                f"Step {self.step} was saved with the first copy, and no older checkpoint was "
                "deleted. Average them across the devices, or shard them. If the first copy will "
                "do, list them in the schema's `Options(may_drift=[...])`:"
                f"{listing(self._drifted)}",
                self._drifted,
            )

    def _open(self, values: Sequence[Any]) -> _Opening:
        # Which host writes a shard depends on the result, so several hosts compare first.
        comparison = self._compare(values) if jax.process_count() > 1 else None
        if self._destination is not None:
            layout, is_shared = self._destination.layout, self._destination.shared
            step_layout = step_layout_of(self._pending, values, layout, has_iterators=is_shared)
            self._staged = StagedCheckpoint(step_layout, self._destination, self._hooks)
            self._staged.claim()
        staging = self._staged.staging if self._staged else None
        evidence = comparison.evidence() if comparison else None
        return _Opening(self._staged is not None, staging, evidence)

    def _compare(self, values: Sequence[Any]) -> Comparison:
        compared = {}
        for number, leaf in enumerate(self._leaves):
            is_frozen = leaf.role is Role.FROZEN and 0 not in leaf.shape
            if (leaf.disk or is_frozen) and not any_covers(self._pending.may_drift, leaf.path):
                compared[number] = values[number]
        return Comparison(self._leaves, compared)

    def _take(self, values: Sequence[Any], arena: Arena | None, limit: int) -> None:
        """Copies up to `limit` bytes of shards to write later, and writes the rest now.

        Of shards of 3, 3 and 1 GB under a limit of 4 GB, the second is written now.
        """
        held, early = [], []
        room = limit
        for shard in self._shards(values):
            if not (shard.is_own or (self._staged and self._staged.takes(shard))):
                continue
            if shard.nbytes <= room:
                held.append(shard)
                room -= shard.nbytes
            else:
                early.append(shard)

        batch_bytes = min(limit // BATCHES_IN_MEMORY, _EARLY_BATCH_BYTES)
        with self._naming_the_step(), overlapping() as writes:
            for batch in batches(early, _size, batch_bytes):
                nbytes = sum(map(_size, batch))  # One large shard may be more than `batch_bytes`.
                writes.drain_to(limit - nbytes)
                free_host_copies()
                writes.start(self._writing(cut_into_chunks(fetch(batch))), nbytes)
        self._held = fetch(held, arena)

    def _shards(self, values: Sequence[Any]) -> list[Shard]:
        """Returns this host's shards, each marked with whether this host owns it."""
        shards = []
        for number, leaf in enumerate(self._leaves):
            if leaf.disk is None:
                continue
            chunks = self._staged.chunk_shape(number)[: len(leaf.shape)] if self._staged else None
            for region, data in placement.local_shards(values[number]).items():
                shards.append(Shard(number, region, data, chunks=chunks))
        if jax.process_count() == 1:
            return shards

        # Hosts with the same candidates list the same shards in the same order, so they deal alike.
        by_candidates = defaultdict(list)
        for shard in sorted(shards, key=lambda shard: (shard.number, shard.region)):
            by_candidates[self._candidates(shard, values[shard.number])].append(shard)
        dealt = []
        for candidates, shared in by_candidates.items():
            sizes = [self._stored_bytes(shard) for shard in shared]
            for shard, owner in zip(shared, deal(sizes, candidates), strict=True):
                dealt.append(shard._replace(is_own=owner == jax.process_index()))
        return dealt

    def _candidates(self, shard: Shard, value: Any) -> tuple[int, ...]:
        """Returns the hosts of which any one may checksum and write a shard."""
        leaf, sharding = self._leaves[shard.number], placement.global_sharding(value)
        holders = placement.holders(sharding, leaf.shape, len(leaf.shape))[shard.region]
        candidates = tuple(host for host in holders if host in self._terms.writers)
        candidates = candidates or tuple(holders)
        may_drift = any_covers(self._pending.may_drift, leaf.path)
        if may_drift or shard.number in self._terms.unequal:
            return candidates[:1]
        return candidates

    def _stored_bytes(self, shard: Shard) -> int:
        """Returns a shard's size by the inventory, on which all hosts have agreed."""
        return dtypes.byte_size(shape_of(shard.region), self._leaves[shard.number].dtype)

    def _write_held(self) -> HostReport:
        held, self._held = self._held, []
        with self._naming_the_step():
            if self._staged is not None:
                self._staged.write_files()
            with self._writing(cut_into_chunks(held)):
                totals = self._accumulator.finish()
        written = self._staged.batches[jax.process_index()] if self._staged else 0
        extras = {name: x._replace(files={}) for name, x in self._pending.extras.items()}
        return HostReport(extras, totals, written)

    @contextlib.contextmanager
    def _writing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Writes the shards while the block runs, and measures them meanwhile."""
        with contextlib.ExitStack() as writes:
            if self._staged is not None:
                for part in self._parts(shards):
                    writes.enter_context(self._staged.writing(part))
            self._accumulator.add(shards)
            yield

    def _parts(self, shards: Sequence[Shard]) -> list[Sequence[Shard]]:
        """Gives the OptState a part of its own if the run thins, which then copies nothing."""
        policy = self._pending.history.policy
        if policy is None or not policy.thin:
            return [shards]
        parts: dict[bool, list[Shard]] = {False: [], True: []}
        for shard in shards:
            parts[self._leaves[shard.number].role is Role.OPT_STATE].append(shard)
        return list(parts.values())

    def _seal(self, shares: list[HostReport]) -> _Verdict:
        unequal = self._terms.unequal
        if self._comparison is not None:
            unequal = unequal_leaves([self._comparison.evidence()])
        drifted = tuple(self._paths(unequal))
        self._manifest, self._statistics, with_nan = self._pending.seal(shares, drifted)
        if self._staged is None or not self._staged.destination.shared:
            return _Verdict(self._manifest, with_nan, drifted)
        self._staged.batches = {host: share.batches for host, share in enumerate(shares)}
        return _Verdict(None, with_nan, drifted)

    def _paths(self, numbers: set[int]) -> list[str]:
        return [format_path(self._leaves[number].path) for number in sorted(numbers)]

    def _commit(self, manifest: Manifest | None) -> None:
        if self._staged is not None:
            with self._naming_the_step():
                self._staged.commit(manifest, self._statistics)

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
            if self._staged is not None:
                self._staged.abandon(error)
            raise


def deal(sizes: Sequence[int], candidates: Sequence[int]) -> list[int]:
    """Returns a host for each size. The largest go first, each to the host that has the least."""
    loads = [(0, host) for host in sorted(candidates)]
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))
    return owners


def _agree_on_terms(openings: list[_Opening]) -> _Terms:
    writers = {host for host, opening in enumerate(openings) if opening.writes}
    evidence = [opening.evidence for opening in openings if opening.evidence is not None]
    return _Terms(writers, openings[0].staging, unequal_leaves(evidence))


def _size(shard: Shard) -> int:
    return shard.nbytes
