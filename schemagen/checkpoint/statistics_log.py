"""Stores the statistics of a run's saves beside its checkpoints, so that they outlive them.

Each save writes one file, and lists and deletes none. The log stays small because later saves
overwrite earlier ones: it has each of the latest 1,024 saves, and fewer the further back they lie.
"""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemagen.arrays.magnitudes import Magnitudes
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import VersionError
from schemagen.fields import (
    INTEGER,
    MAX_BYTES,
    NUMBER,
    TEXT,
    Checker,
    by_name,
    check_format,
    list_of,
    parse_json,
    record,
)
from schemagen.history.lineage import Lineage, may_precede
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import format_path
from schemagen.storage import names, retries
from schemagen.storage.files import StoragePath, keep_permissions
from schemagen.threads import map_ahead

STATISTICS_FORMAT = 1
COMPLETE_SAVES = 1024  # How many of the latest saves all have a file.
_MIN_SLOTS = 128

# One row for each leaf. The low bits of its checksum show whether it changed between two saves.
ROW = np.dtype(
    [("rms", "<f8"), ("max_abs", "<f8"), ("nans", "<i8"), ("infinities", "<i8"), ("bits", "<u4")]
)
_HEADER = Checker(
    record(step=INTEGER, ordinal=INTEGER, run=TEXT, branch=TEXT, metrics=by_name(NUMBER))
)
_PATHS = Checker(record(paths=list_of(TEXT)))


class StepStatistics(NamedTuple):
    """The statistics of one checkpoint. `rows` has one `ROW` for each of its `paths`."""

    step: int
    lineage: Lineage  # Only the run, the branch and the ordinal are stored.
    metrics: Mapping[str, float]
    paths: tuple[str, ...]
    rows: NDArray[Any]

    @classmethod
    def of(
        cls, step: int, manifest: Manifest, measured: list[tuple[Leaf, Magnitudes]]
    ) -> "StepStatistics":
        """Collects the measures of a checkpoint's leaves, which must have their checksums."""
        rows = [
            (x.rms, x.max_abs, x.nans, x.infinities, (leaf.checksum or 0) % 2**32)
            for leaf, x in measured
        ]
        paths = tuple(format_path(leaf.path) for leaf, _ in measured)
        return cls(step, manifest.history.lineage, manifest.metrics, paths, np.array(rows, ROW))


def file_name(ordinal: int) -> str:
    """Returns the name of the file for a run's save with this ordinal.

    The odd saves take turns in 512 files. Those that 2 divides once take turns in 256 others, and
    so on down to 128 files. So a save lasts the longer, the more often 2 divides its ordinal.
    """
    if ordinal == 0:
        return "first"
    level = (ordinal & -ordinal).bit_length() - 1
    slots = max(COMPLETE_SAVES >> (level + 1), _MIN_SLOTS)
    return f"{level}-{(ordinal >> (level + 1)) % slots}"


def write(checkpoint: StoragePath, statistics: StepStatistics) -> None:
    """Adds a committed checkpoint's statistics to its run's log. A failure is ignored."""
    folder = checkpoint.parent / names.STATISTICS
    with retries.best_effort():
        folder.make_folder()
        keep_permissions(folder, like=checkpoint)
        folder.write({file_name(statistics.lineage.ordinal): _encode(statistics)})


def read(run: StoragePath, latest: Lineage) -> list[StepStatistics]:
    """Returns the logged statistics of the checkpoint `latest` and its ancestors, oldest first.

    A damaged file is passed over, and so is one that a later release wrote.
    """
    folder = run / names.STATISTICS

    def read_file(name: str) -> StepStatistics | None:
        return _decode((folder / name).read(MAX_BYTES) or b"")

    threads = READERS if run.is_remote else 0
    found = filter(None, map_ahead(read_file, folder.list() or {}, threads))
    newest_first = sorted(found, key=lambda each: -each.lineage.ordinal)
    return list(_ancestors(newest_first, latest))[::-1]


def _ancestors(newest_first: list[StepStatistics], latest: Lineage) -> Iterator[StepStatistics]:
    below = latest.number + 1
    for each in newest_first:
        is_earlier = each.lineage.ordinal <= latest.ordinal and each.step < below
        if is_earlier and may_precede(each.lineage, each.step, latest):
            below = each.step
            yield each


def _encode(statistics: StepStatistics) -> bytes:
    header = {
        "format": STATISTICS_FORMAT,
        "step": statistics.step,
        "ordinal": statistics.lineage.ordinal,
        "run": statistics.lineage.run,
        "branch": statistics.lineage.branch,
        "metrics": statistics.metrics,
    }
    lines = [json.dumps(header).encode(), json.dumps({"paths": statistics.paths}).encode()]
    return zlib.compress(b"\n".join([*lines, statistics.rows.tobytes()]), level=1)


def _decode(data: bytes) -> StepStatistics | None:
    stream = zlib.decompressobj()
    try:
        first, second, table = stream.decompress(data, MAX_BYTES).split(b"\n", 2)
        header = _HEADER.check(check_format(parse_json(first), STATISTICS_FORMAT, "statistics"))
        paths, rows = _decode_paths(second), np.frombuffer(table, ROW)
    except (ValueError, VersionError, zlib.error):
        return None
    if not stream.eof or len(paths) != len(rows):  # zlib checks its checksum at the end.
        return None
    lineage = Lineage(run=header["run"], branch=header["branch"], ordinal=header["ordinal"])
    return StepStatistics(header["step"], lineage, header["metrics"], paths, rows)


@functools.lru_cache(4)  # Nearly all saves of a run have the same paths.
def _decode_paths(line: bytes) -> tuple[str, ...]:
    return tuple(_PATHS.check(parse_json(line))["paths"])
