"""Thins a committed checkpoint: deletes its OptState, and keeps its number and all else.

The manifest is replaced first, which makes the checkpoint thinned at one stroke. The steps that
follow only free space. Each leaves the checkpoint readable, and can be repeated after a kill.

A thinner holds a claim in the checkpoint until it is done. So no two work at once, and a claim
whose writer is dead shows that there is work to finish.
"""

import json
import time
from collections.abc import Callable, Mapping, Set

from schemagen.checkpoint.manifest import Manifest, encode_manifest
from schemagen.checkpoint.readers import orbax_metadata
from schemagen.checkpoint.readers.orbax_metadata import SEQUENCE_KEY, OrbaxCheckpoint, path_of
from schemagen.errors import SchemagenError
from schemagen.fields import Json
from schemagen.plan.layouts import array_name
from schemagen.plan.paths import Path
from schemagen.storage import claims, names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.claims import Claim
from schemagen.storage.files import StoragePath


class _GoneError(SchemagenError):
    """The checkpoint was deleted or set aside while it was being thinned."""


def is_cut_short(entries: Entries) -> bool:
    """Returns whether a checkpoint with these entries has a thinning that has not ended."""
    return bool(_claim_names(entries))


def _claim_names(entries: Entries) -> list[str]:
    """Returns the files of the claims, in order. Each takeover adds one with the next number."""
    taken: list[str] = []
    while f"{names.THINNING}{len(taken)}" in entries:
        taken.append(f"{names.THINNING}{len(taken)}")
    return taken


def thin(step: StoragePath, is_wanted: Callable[[], bool], deadline: float) -> bool:
    """Thins a checkpoint or finishes its thinning, and returns whether it is now thinned.

    It leaves the checkpoint whole if it `is_wanted` after all. At the `deadline`, a time of
    `time.monotonic`, it leaves the rest of the work to a later call.
    """
    entries = step.list() or {}
    if names.COMMIT_MARKER not in entries:  # Only by its marker is a deletion noticed.
        return False
    earlier = _claim_names(entries)
    rival = claims.read_claim(step, earlier[-1]) if earlier else None
    if rival is not None and not rival.is_dead(step):
        return False
    claim = Claim()
    claim.hold(step)
    thinner = _Thinner(step, claim, f"{names.THINNING}{len(earlier)}")
    try:
        return thinner.claim() and thinner.run(is_wanted, deadline)
    except SchemagenError:
        if names.COMMIT_MARKER in (step.list() or {}):
            raise
        return False
    finally:
        claims.abandon(claim.token)
        _remove_if_remade(step)


def _remove_if_remade(step: StoragePath) -> None:
    """Removes a folder that only exists because we wrote to it after it was deleted."""
    with retries.best_effort():
        entries = step.list()
        if entries and entries.keys().isdisjoint([names.COMMIT_MARKER, names.CLAIM]):
            step.remove()


class _Thinner:
    """One attempt to thin one checkpoint."""

    def __init__(self, step: StoragePath, claim: Claim, claim_name: str) -> None:
        self._step = step
        self._claim = claim
        self._claim_name = claim_name

    def claim(self) -> bool:
        """Claims the checkpoint, and returns whether no other thinner was first."""
        return (self._step / self._claim_name).create(self._claim.encode())

    def run(self, is_wanted: Callable[[], bool], deadline: float) -> bool:
        """Does the work, and returns whether the checkpoint is thinned."""
        checkpoint = self._describe()
        if not checkpoint.manifest.thinned and not self._mark(checkpoint.manifest, is_wanted):
            self._release()
            return False
        dropped: dict[str, set[Path]] = {}
        for leaf in checkpoint.manifest.after_thinning().thinned:
            if leaf.disk:
                item, path = checkpoint.locate(leaf)
                dropped.setdefault(item, set()).add(path)
        if all(self._thin_item(self._step / item, dropped[item], deadline) for item in dropped):
            self._release()
        return True

    def _describe(self) -> OrbaxCheckpoint:
        entries = self._step.list() or {}
        folders = orbax_metadata.item_folders(self._step, entries)
        checkpoint = orbax_metadata.describe(self._step, entries, folders)
        if checkpoint is None:
            raise _GoneError(f"{self._step} is now another writer's.")
        return checkpoint

    def _confirm(self) -> None:
        """Raises unless the folder still holds the checkpoint that was claimed."""
        entries = self._step.list() or {}
        is_latest = _claim_names(entries)[-1:] == [self._claim_name]
        is_ours = is_latest and claims.read_claim(self._step, self._claim_name) == self._claim
        if not (is_ours and names.COMMIT_MARKER in entries):
            raise _GoneError(f"{self._step} has changed while it was being thinned.")

    def _mark(self, manifest: Manifest, is_wanted: Callable[[], bool]) -> bool:
        """Says in the manifest that the OptState is gone, unless the checkpoint is wanted whole.

        A rollback announces itself and then reads. This writes and then looks, so one of the two
        sees the other.
        """
        if is_wanted():
            return False
        file = self._step / names.STEP_METADATA
        whole, metadata = file.require(), file.read_json()
        metadata["custom_metadata"][names.OUR_KEY] = encode_manifest(manifest.after_thinning())
        self._confirm()
        file.replace(json.dumps(metadata).encode())
        if not is_wanted():
            return True
        file.replace(whole)
        return False

    def _thin_item(self, item: StoragePath, dropped: Set[Path], deadline: float) -> bool:
        """Deletes arrays from one item, and returns whether it got to the end in time."""
        from schemagen.checkpoint import writer  # It imports JAX.

        tree = item / names.TREE_METADATA
        metadata = tree.read_json()
        metadata["tree_metadata"] = _without(metadata["tree_metadata"], dropped)
        self._confirm()
        tree.replace(json.dumps(metadata).encode())
        arrays = {array_name(path) for path in dropped}
        writer.unlist(item, arrays)
        for part in sorted(name for name in item.list() or {} if name.startswith(names.PART)):
            if time.monotonic() > deadline:
                return False
            if names.UNUSED not in ((item / part).list() or {}):
                if not writer.vacate(item, part, arrays, self._confirm):
                    continue
                # Without this, what a kill leaves of the part would look like a damaged one.
                (item / part).write({names.UNUSED: b"The index no longer refers to this part."})
            (item / part).remove(spare=names.UNUSED)
            (item / part).remove()
        return True

    def _release(self) -> None:
        for name in reversed(_claim_names(self._step.list() or {})):
            (self._step / name).remove()


def _without(rows: Mapping[str, Json], dropped: Set[Path]) -> Json:
    """Returns Orbax's `tree_metadata` without the subtrees that hold only dropped arrays.

    None takes a subtree's place if the indices of a list would shift, or the tree would be empty.
    """
    paths = {name: path_of(row) for name, row in rows.items()}
    is_array = {name: not row["value_metadata"]["skip_deserialize"] for name, row in rows.items()}
    kept = _prefixes({path for name, path in paths.items() if is_array[name]} - dropped)
    emptied = _prefixes(dropped) - kept
    remaining = {}
    for name, row in rows.items():
        path = paths[name]
        depth = next((n for n in range(1, len(path) + 1) if path[:n] in emptied), None)
        if depth is None:
            remaining[name] = row
        elif not kept or row["key_metadata"][depth - 1]["key_type"] == SEQUENCE_KEY:
            remaining[str(path[:depth])] = {
                "key_metadata": row["key_metadata"][:depth],
                "value_metadata": {"value_type": "None", "skip_deserialize": True},
            }
    return remaining


def _prefixes(paths: Set[Path]) -> set[Path]:
    return {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
