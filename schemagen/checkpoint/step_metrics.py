"""The metrics outside a checkpoint's manifest: Orbax's, and those added after the commit.

Each addition is a file of its own, so concurrent additions never overwrite each other.
"""

import json
import secrets
import time
from collections.abc import Collection, Mapping
from typing import Any

from schemagen.checkpoint.manifest import decode_notes
from schemagen.errors import CheckpointNotFoundError, DamageError
from schemagen.fields import MAX_BYTES, Json, parse_json
from schemagen.history.changes import METRICS
from schemagen.plan.comparison import flatten
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.files import StoragePath


def add(step: StoragePath, metrics: Mapping[str, float], nested: Collection[str] = ()) -> None:
    """Adds metrics to a checkpoint, and leaves no file if the checkpoint is being deleted."""
    file = step / f"{names.ADDED_METRICS}{time.time_ns()}-{secrets.token_hex(4)}.json"
    try:
        file.replace(json.dumps({"metrics": metrics}).encode())
        entries = step.list() or {}
        # This merged copy serves Orbax's `best_step`. schemagen reads the separate files.
        known = _stored(step, entries, {})
        if isinstance(known, dict | None):
            merged = _merged(known or {}, added(step, entries), nested)
            (step / METRICS / METRICS).replace(json.dumps(merged).encode())
    finally:  # A concurrent deletion may have failed the write, or the write remade the folder.
        _require_undeleted(step, file)


def _merged(known: Json, metrics: Mapping[str, float], nested: Collection[str]) -> Json:
    """Puts `metrics` into `known`, nesting those that were passed nested or are nested there."""
    present = {key for key, _ in flatten(known)}
    for name, value in metrics.items():
        keys = tuple(name.split("/"))
        is_free = not any(keys[:length] in present for length in range(1, len(keys)))
        is_nested = keys in present or (name in nested and is_free)
        *parents, last = keys if is_nested else (name,)
        node = known
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
        present.add((*parents, last))
    return known


def _require_undeleted(step: StoragePath, file: StoragePath) -> None:
    """Removes what `add` wrote and raises, if a deletion of the checkpoint began meanwhile."""
    entries = step.list() or {}
    others = {name for name in entries if not name.startswith(names.ADDED_METRICS)} - {METRICS}
    is_deleting = names.CLAIM in entries and names.COMMIT_MARKER not in entries
    if others and not is_deleting:
        return
    for written in (file, step / METRICS):
        written.remove()
    if not others and step.list() is not None:
        step.remove()
    raise CheckpointNotFoundError(f"{step} was deleted meanwhile, so it has no metrics.")


def added(step: StoragePath, entries: Entries) -> dict[str, float]:
    """Returns the metrics that were added after the commit. A later addition wins."""
    metrics: dict[str, float] = {}
    for name in sorted(entries):
        if name.startswith(names.ADDED_METRICS) and name.endswith(".json"):
            try:
                metrics |= decode_notes((step / name).read_json()).metrics
            except ValueError as error:
                raise DamageError(f"{step / name} is damaged: {error}") from None
    return metrics


def _stored(step: StoragePath, entries: Entries, metadata: Json) -> Any:
    data = (step / METRICS / METRICS).read(MAX_BYTES) if entries.get(METRICS) else None
    try:
        return parse_json(data) if data else metadata.get("metrics")
    except ValueError:
        return None  # Orbax, too, treats such a checkpoint as having no metrics.


def of_orbax(step: StoragePath, entries: Entries, metadata: Json) -> dict[str, float]:
    """Returns the numeric metrics that Orbax stored with another writer's checkpoint."""
    stored = _stored(step, entries, metadata)
    if not isinstance(stored, Mapping):
        return {}
    numbers = {"/".join(key): value for key, value in flatten(stored)}
    return {name: value for name, value in numbers.items() if type(value) in (int, float)}
