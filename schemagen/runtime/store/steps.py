"""What the committed steps of a run say of themselves."""

import datetime
from dataclasses import dataclass, field

from etils import epath

from schemagen.core.documents import Manifest
from schemagen.core.errors import DamageError
from schemagen.core.retention import Best, Facts
from schemagen.runtime.arrays.threads import map_ahead
from schemagen.runtime.store import names
from schemagen.runtime.store.listing import Found, is_checkpoint
from schemagen.runtime.store.readers.orbax import manifest_in
from schemagen.runtime.store.run import Run, StepDeletedError, require_undeleted

READERS = 8  # A bucket's client keeps ten connections, and warns of more.


@dataclass(frozen=True)
class StepInfo:
    """One committed step, as `steps` lists it.

    Attributes:
        step: its number.
        path: its folder.
        time: when it was committed, in UTC.
        nbytes: the size of its arrays; of its files, if another writer made it.
        metrics: what `save` was given as `metrics=`.
    """

    step: int
    path: epath.Path
    time: datetime.datetime
    nbytes: int
    metrics: dict[str, float]
    has_nan: bool | None = field(default=None, repr=False)
    is_ours: bool = field(default=False, repr=False)

    @property
    def facts(self) -> Facts:
        return Facts(self.step, self.metrics, self.has_nan)


def read_info(found: Found) -> tuple[StepInfo, Manifest | None] | None:
    """None if it was deleted meanwhile. A damaged manifest counts as none."""
    place, manifest, stamp = found.place, None, None
    try:
        metadata = (place / names.STEP_METADATA).read_json()
        manifest, stamp = manifest_in(metadata, place), metadata.get("commit_timestamp_nsecs")
    except DamageError:
        try:
            require_undeleted(place, patient=True)
        except StepDeletedError:
            return None
    is_stamped = type(stamp) is int and 0 <= stamp < 2**63
    files = () if manifest and is_stamped else place.walk().values()
    seconds = stamp / 1e9 if stamp and is_stamped else max((x.time for x in files), default=0)
    info = StepInfo(
        found.number,
        epath.Path(place.url),
        datetime.datetime.fromtimestamp(seconds, datetime.UTC),
        manifest.inventory.saved_bytes if manifest else sum(file.size for file in files),
        dict(manifest.notes.metrics) if manifest else {},
        manifest.notes.has_nan if manifest else None,
        manifest is not None,
    )
    return info, manifest


def list_steps(run: Run) -> list[StepInfo]:
    def info_of(found: Found) -> StepInfo | None:
        return (read_info(found) or [None])[0]

    committed = [found for found in run.scan(run.entries()) if found.is_committed]
    return list(filter(None, map_ahead(info_of, reversed(committed), READERS)))


def resolve_step(run: Run, step: int | Best | None) -> int | None:
    """None also for the best step of a run that has none, which is then not found."""
    if not isinstance(step, Best) or is_checkpoint(run.place, run.place.list()):
        return None if isinstance(step, Best) else step
    steps = [info.facts for info in list_steps(run)]
    return step.choose(steps, run.place) if steps else None
