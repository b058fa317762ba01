"""The head of a run: its latest checkpoint, and what a resume or a rollback has decided since.

Such a decision is kept in a small file beside the checkpoints, the *record*, until the next
checkpoint stores it. A record counts only while the checkpoint that it follows is the latest. One
host makes these calls.
"""

import json
import secrets
from collections.abc import Iterable
from dataclasses import replace

from schemagen.checkpoint import upgrades
from schemagen.checkpoint.manifest import (
    OPENING_BYTES,
    Manifest,
    decode_history,
    encode_history,
    id_in,
)
from schemagen.checkpoint.readers.orbax_metadata import manifest_in
from schemagen.errors import DamageError
from schemagen.fields import (
    ANY,
    INTEGER,
    MAX_BYTES,
    TEXT,
    Checker,
    Json,
    by_name,
    check_format,
    optional,
    parse_json,
    record,
)
from schemagen.history import changes, lineage
from schemagen.history.changes import History, Parent
from schemagen.history.lineage import Lineage, Link
from schemagen.plan.inventory import decode_inventory, encode_inventory
from schemagen.plan.masking import Secrets
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.listing import StepFolder
from schemagen.storage.run import Run, first_committed

RECORD_FORMAT = 2

_PARENT = record(step=TEXT, number=INTEGER, extras=by_name(ANY), inventory=ANY)
_RECORD = Checker(record(format=INTEGER, history=by_name(ANY), parent=optional(_PARENT)))


def new_id() -> str:
    """Returns a random id for a run, a branch or a checkpoint."""
    return secrets.token_hex(8)


def link_to(checkpoint: StepFolder | None) -> Link | None:
    """Returns a checkpoint's number and id, reading only the start of its metadata.

    The id is "" if the metadata shows none, as in another writer's checkpoint.
    """
    if checkpoint is None:
        return None
    opening = (checkpoint.place / names.STEP_METADATA).read(OPENING_BYTES) or b""
    return Link(checkpoint.number, id_in(opening))


def manifest_of(checkpoint: StepFolder | None) -> Manifest | None:
    """Returns a checkpoint's manifest, or None if it is damaged, gone or another writer's."""
    if checkpoint is None:
        return None
    try:
        metadata = (checkpoint.place / names.STEP_METADATA).read_json()
        return manifest_in(metadata, checkpoint.place)
    except DamageError:
        return None


def newest_manifest(newest_first: Iterable[StepFolder]) -> tuple[StepFolder, Manifest] | None:
    """Returns the first of these checkpoints that is committed and has a manifest, with it."""
    for checkpoint in newest_first:
        if not checkpoint.is_committed:
            continue
        manifest = manifest_of(checkpoint)
        if manifest is not None:
            return checkpoint, manifest
    return None


class RunHead:
    """The latest checkpoint of a run and its record, from a single listing of the run's folder."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entries = run.entries()
        # Unlike `Run.latest`, this skips a newer checkpoint whose commit is in doubt.
        self.latest = link_to(first_committed(run.scan(self._entries)))

    def history(self, of_latest: History | None = None) -> History:
        """Returns the history that the next checkpoint continues.

        Pass the latest checkpoint's history as `of_latest` to save reading it again.
        """
        recorded = read_record(self._run, self._entries)
        if recorded is not None and _follows(recorded.lineage, self.latest):
            return recorded
        history = of_latest or self._stored_history()
        ids = lineage.on_top_of(history.lineage, self.latest)
        if recorded is not None and _precedes_rollback(ids, recorded.lineage):
            # The checkpoint that a rollback went back to was deleted, but its new branch stays.
            ids = lineage.with_run_ids(ids, recorded.lineage)
        if not ids.run:  # A run without ids has no branches, so folders must show its rollbacks.
            ids = replace(ids, set_aside=self._rolled_back_folders())
        return replace(history, lineage=ids)

    def record_resume(self, resumed: History, stored: History, *, needs_ids: bool) -> None:
        """Writes the record of a resume, unless its checkpoint's `stored` history says the same.

        Pass `needs_ids` if checkpoints on the hosts' own disks will carry the history's run and
        branch ids. The record is then always written, so that the run knows those ids.
        """
        latest_step = self.latest.number if self.latest else -1
        has_changed = resumed.number != latest_step or _decides_more(resumed, stored)
        # An outdated record is overwritten and never deleted, since the run may still need its ids
        # for the local checkpoints of a live trainer.
        has_record = names.RECORD in self._entries
        if needs_ids or has_record or has_changed:
            write_record(self._run, resumed)

    def _stored_history(self) -> History:
        newest = newest_manifest(self._run.scan(self._entries))
        if newest is None:
            return History()
        checkpoint, manifest = newest
        return manifest.history_after(checkpoint.place.name, checkpoint.number)

    def _rolled_back_folders(self) -> tuple[str, ...]:
        """Returns the folders that rollbacks set aside and the run has not yet trained past."""
        if self.latest is None:
            return ()
        folders = []
        for name in self._entries:
            aside = names.ASIDE.fullmatch(name)
            is_rolled_back = aside is not None and aside[2] == names.ROLLED_BACK
            step = names.saved_under(name) or 0
            if is_rolled_back and step > self.latest.number:
                folders.append(name)
        return tuple(folders)


def _decides_more(resumed: History, stored: History) -> bool:
    """Returns whether a resumed history holds a decision that the stored one lacks."""
    if resumed.lineage.forks != stored.lineage.forks:
        return True
    if resumed.parent and stored.parent and resumed.parent.extras != stored.parent.extras:
        return True
    # That a checkpoint holds its own Frozen values needs no record.
    own_name = stored.parent.step if stored.parent else ""
    holders = {path: each for path, each in resumed.frozen.holders.items() if each.step != own_name}
    comparable = replace(
        resumed,
        frozen=replace(resumed.frozen, holders=holders),
        # Every writer fills these fields anew from its own process and state, so they may differ.
        names=stored.names,
        initial_scalars=stored.initial_scalars,
        lineage=stored.lineage,
        statics=stored.statics,
    )
    return comparable != stored


def _precedes_rollback(latest: Lineage, recorded: Lineage) -> bool:
    """Returns whether `latest` is an ancestor of `recorded`, from before one of its rollbacks."""
    is_earlier = 0 <= latest.number < recorded.number
    has_fewer_rollbacks = len(latest.forks) < len(recorded.forks)
    may_be_ancestor = lineage.may_precede(latest, latest.number, recorded)
    return is_earlier and has_fewer_rollbacks and may_be_ancestor


def _follows(recorded: Lineage, latest: Link | None) -> bool:
    """Returns whether the record was written while `latest` was the run's latest checkpoint."""
    last_link = recorded.links[-1] if recorded.links else None
    return last_link == latest


def read_record(run: Run, entries: Entries) -> History | None:
    """Returns the history in the run's record, or None if the run has no record."""
    if names.RECORD not in entries:
        return None
    file = run.place / names.RECORD
    data = file.read(MAX_BYTES + 1)
    if data is None:
        return None
    try:
        body = check_format(parse_json(data), RECORD_FORMAT, str(file))
        return _decode_record(_RECORD.check(body))
    except ValueError as error:
        raise DamageError(
            f"{file} is damaged: {error}. It says what the last resume or rollback decided. Delete "
            "it, and if that was a rollback, roll back again."
        ) from None


def _decode_record(body: Json) -> History:
    history = _decode_history(body)
    row = body["parent"]
    if row is None:
        return history
    inventory = decode_inventory(row["inventory"])
    return replace(history, parent=Parent(row["step"], inventory, row["extras"], row["number"]))


def _decode_history(body: Json) -> History:
    if body["format"] == RECORD_FORMAT:
        return decode_history(body["history"])
    try:
        history = decode_history(upgrades.upgrade_history(body["history"]))
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(error) from None
    return changes.with_secrets_masked(history, Secrets())


def write_record(run: Run, history: History) -> None:
    """Replaces the run's record with `history`."""
    body = {"format": RECORD_FORMAT, "history": encode_history(history), "parent": None}
    if history.parent is not None:
        body["parent"] = {
            "step": history.parent.step,
            "number": history.parent.number,
            "extras": history.parent.extras,
            "inventory": encode_inventory(history.parent.inventory),
        }
    (run.place / names.RECORD).replace(json.dumps(body).encode())


def history_without_resume(run: Run, hidden: Secrets) -> History:
    """Returns the history that a writer continues when it saves without having resumed."""
    history = changes.with_secrets_masked(RunHead(run).history(), hidden)
    return replace(history, lineage=lineage.with_ids(history.lineage, new_id()))


def history_after_resume(resumed: History, of_run: History, latest: Link | None) -> History:
    """Returns the history of the resumed checkpoint, with the ids and the policy of `of_run`.

    `of_run` is the history at the head of the run. `latest` is the run's latest checkpoint once the
    later ones are set aside.
    """
    history = changes.with_run_ids_and_policy(resumed, of_run)
    ids = lineage.with_ids(history.lineage, new_id())
    ids = lineage.on_top_of(ids, latest) if latest else replace(ids, links=())
    return replace(history, lineage=ids)
