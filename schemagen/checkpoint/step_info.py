"""Lists and describes the committed checkpoints of a run, without reading any array."""

import copy
import datetime
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from etils import epath

from schemagen.checkpoint import step_metrics
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.orbax_metadata import manifest_in
from schemagen.errors import CheckpointNotFoundError, DamageError, UsageError
from schemagen.fields import Json
from schemagen.history.frozen import BaseRecord
from schemagen.history.retention import Best, RetentionFacts
from schemagen.storage import names
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status, StepFolder, is_checkpoint
from schemagen.storage.run import Run, StepDeletedError, require_undeleted
from schemagen.threads import map_ahead

READERS = 8  # Threads. Fewer than ten, since a bucket's client warns above ten connections.


@dataclass(frozen=True)
class StepInfo:
    """One committed checkpoint, as `steps` lists it.

    Attributes:
        step: its step number.
        path: its folder.
        time: when it was committed, in UTC.
        nbytes: the size of its arrays; of its files, if another writer made it.
        metrics: what `save` and `add_metrics` were given.
        config: the run's config at that step, as nested dicts. None if it has none.
        provenance: its `script`, git `commit`, whether that was `dirty`, the `versions` of the
            libraries and the `devices`, as far as they are known.
        origin: the `location` and the `step` that its run was forked or warm-started from, if any.
        has_nan: whether its Params or OptState hold a NaN. None if its writer did not look.
    """

    step: int
    path: epath.Path
    time: datetime.datetime
    nbytes: int
    metrics: dict[str, float]
    has_nan: bool | None = field(default=None, repr=False)
    is_ours: bool = field(default=False, repr=False)
    config: Json | None = field(default=None, repr=False)
    provenance: Json = field(default_factory=dict, repr=False)
    origin: BaseRecord | None = field(default=None, repr=False)

    @classmethod
    def of(cls, step: int, place: StoragePath, seconds: float, manifest: Manifest) -> "StepInfo":
        """Describes a checkpoint from its manifest. `seconds` is its commit time."""
        return cls(
            step,
            epath.Path(place.url),
            datetime.datetime.fromtimestamp(seconds, datetime.UTC),
            nbytes=manifest.inventory.saved_bytes,
            metrics=manifest.metrics,
            has_nan=manifest.notes.has_nan,
            is_ours=True,
            config=copy.deepcopy(manifest.history.config),
            provenance=copy.deepcopy(manifest.notes.provenance),
            origin=manifest.history.origin,
        )

    @property
    def facts(self) -> RetentionFacts:
        """The facts by which a `Best` ranks this checkpoint."""
        return RetentionFacts(self.step, self.metrics, self.has_nan)


class DescribedCheckpoint(NamedTuple):
    """A checkpoint's `StepInfo`, with its manifest if it has a readable one."""

    info: StepInfo
    manifest: Manifest | None


def read_info(found: StepFolder) -> DescribedCheckpoint | None:
    """Describes a checkpoint, or returns None if it was deleted meanwhile.

    A damaged manifest is treated as a missing one.
    """
    place = found.place
    try:
        metadata = (place / names.STEP_METADATA).read_json()
        manifest = manifest_in(metadata, place)
        entries = place.list() or {}
        added = {} if manifest else step_metrics.of_orbax(place, entries, metadata)
        added |= step_metrics.added(place, entries)
    except DamageError:
        if _is_deleted(place):
            return None
        metadata, manifest, added = {}, None, {}

    seconds = _commit_time(place, metadata)
    if manifest is not None:
        manifest = manifest.with_metrics(added)
        return DescribedCheckpoint(StepInfo.of(found.number, place, seconds, manifest), manifest)
    time = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    nbytes = sum(file.size for file in place.walk().values())
    return DescribedCheckpoint(
        StepInfo(found.number, epath.Path(place.url), time, nbytes, added), None
    )


def read_commit_time(step: StoragePath) -> float:
    """Returns a checkpoint's commit time in Unix seconds, without decoding its manifest."""
    try:
        metadata = (step / names.STEP_METADATA).read_json()
    except DamageError:
        metadata = {}
    return _commit_time(step, metadata)


def _commit_time(step: StoragePath, metadata: Json) -> float:
    """Returns the commit time in the metadata, or else the time of the newest file."""
    nanoseconds = metadata.get("commit_timestamp_nsecs")
    if type(nanoseconds) is int and 0 < nanoseconds < 2**63:
        return nanoseconds / 1e9
    return max((file.time for file in step.walk().values()), default=0)


def _is_deleted(step: StoragePath) -> bool:
    try:
        require_undeleted(step, patient=True)  # Retry storage errors, and do not ignore them.
    except StepDeletedError:
        return True
    return False


def list_steps(run: Run) -> list[StepInfo]:
    """Describes every committed checkpoint of a run, oldest first."""
    return [described.info for described in _describe_all(run)]


def _describe_all(run: Run) -> Iterator[DescribedCheckpoint]:
    newest_first = [found for found in run.scan(run.entries()) if found.is_committed]
    return filter(None, map_ahead(read_info, reversed(newest_first), READERS))


def resolve_step(run: Run, step: int | Best | None) -> int | None:
    """Turns a `Best` into a step number, and returns a number or None unchanged.

    A run without checkpoints gives None, so that the caller's search reports that none was found.
    """
    if not isinstance(step, Best):
        return step
    if is_checkpoint(run.place, run.place.list()):
        raise UsageError(
            f"{run.place} is one checkpoint, so there is no best {step.metric!r} to choose. Pass "
            "the directory that holds the checkpoints, or leave `step` out."
        )
    steps = []
    recorded: list[Best] = []
    for info, manifest in _describe_all(run):
        steps.append(info.facts)
        recorded = manifest.history.bests if manifest else recorded
    if not steps:
        return None
    # If no checkpoint has the metric, skip `with_mode`: it might ask for "min" or "max", whereas
    # `choose` reports the real fault, a missing or misspelt metric.
    if step.rank(steps):
        step = step.with_mode(recorded)
    return step.choose(steps, run.place)


def add_missing_metrics(
    run: Run, step: int, metrics: Mapping[str, float], nested: tuple[str, ...] = ()
) -> dict[str, float]:
    """Adds the metrics that the checkpoint at `step` lacks, and returns them.

    It adds none if the run has no such checkpoint.
    """
    try:
        place = run.find(step)
    except CheckpointNotFoundError:
        return {}
    described = read_info(StepFolder(step, place, Status.COMMITTED))
    if described is None:
        return {}
    missing = {name: x for name, x in metrics.items() if name not in described.info.metrics}
    if missing:
        step_metrics.add(place, missing, nested)
    return missing
