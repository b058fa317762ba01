"""Metrics that were added to a step after its commit. Each addition is a file, so none is lost."""

import json
import secrets
import time
from collections.abc import Mapping

from schemagen.checkpoint.notes import decode_notes
from schemagen.checkpoint.side_files import stored_metrics
from schemagen.errors import CheckpointNotFoundError, DamageError
from schemagen.history.homes import METRICS
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import Place


def add(step: Place, metrics: Mapping[str, float]) -> None:
    file = step / f"{names.ADDED_METRICS}{time.time_ns()}-{secrets.token_hex(4)}.json"
    file.replace(json.dumps({"metrics": metrics}).encode())
    entries = step.list() or {}
    if all(name.startswith(names.ADDED_METRICS) for name in entries):
        step.remove()
        raise CheckpointNotFoundError(f"{step} was deleted meanwhile, so it has no metrics.")
    # For Orbax's own `best_step`. The files above are what counts.
    known = stored_metrics(step, entries, {})
    if isinstance(known, dict | None):
        merged = (known or {}) | read(step, entries)
        (step / METRICS / METRICS).replace(json.dumps(merged).encode())


def read(step: Place, entries: Entries) -> dict[str, float]:
    """A later addition wins."""
    metrics: dict[str, float] = {}
    for name in sorted(entries):
        if name.startswith(names.ADDED_METRICS) and name.endswith(".json"):
            try:
                metrics |= decode_notes((step / name).read_json()).metrics
            except ValueError as error:
                raise DamageError(f"{step / name} is damaged: {error}") from None
    return metrics
