"""Where a run stands: its latest step, and what a resume or a rollback has decided since.

Such a decision lies in a small file beside the steps, the *record*, until the next step stores it.
A record counts only while the step that it follows is the latest. One host makes these calls.
"""

import json
import secrets
from dataclasses import replace

from schemagen.checkpoint import upgrades
from schemagen.checkpoint.manifest import OPENING_BYTES, id_in
from schemagen.checkpoint.notes import decode_history, encode_history
from schemagen.checkpoint.step_info import read_info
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
from schemagen.history.masking import Secrets
from schemagen.plan.leaf_lists import decode_inventory, encode_inventory
from schemagen.storage import names
from schemagen.storage.backends.base import Entries
from schemagen.storage.listing import Found
from schemagen.storage.run import Run, first_committed

RECORD_FORMAT = 2

_PARENT = record(step=TEXT, number=INTEGER, extras=by_name(ANY), inventory=ANY)
_RECORD = Checker(record(format=INTEGER, history=by_name(ANY), parent=optional(_PARENT)))


def new_id() -> str:
    return secrets.token_hex(8)


def link_to(step: Found | None) -> Link | None:
    if step is None:
        return None
    return Link(step.number, id_in((step.place / names.STEP_METADATA).read(OPENING_BYTES) or b""))


class Standing:
    """A run as it was listed once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entries = run.entries()
        # Unlike `Run.latest`, this passes over a newer step that is in doubt.
        self.latest = link_to(first_committed(run.scan(self._entries)))

    def history(self, of_latest: History | None = None) -> History:
        """What the next step goes on from. Passing what the latest step stores saves reading it."""
        decided = read_record(self._run, self._entries)
        if decided is not None and _follows(decided.lineage, self.latest):
            return decided
        history = of_latest or self._stored_history()
        ids = lineage.on_top_of(history.lineage, self.latest)
        if not ids.run:
            ids = replace(ids, set_aside=self._rolled_back())
        return replace(history, lineage=ids)

    def keep(self, history: History, stored: History, *, needs_ids: bool) -> None:
        """Records a resume, if it decides more than the `stored` history of its step says.

        With `needs_ids` the ids matter even if they are new, since local steps will have them.
        """
        ids_matter = needs_ids or history.lineage.forks != stored.lineage.forks
        is_same_step = history.number == (self.latest.number if self.latest else -1)
        if ids_matter or not is_same_step or _decides_more(history, stored):
            write_record(self._run, history)
        elif names.RECORD in self._entries:
            (self._run.place / names.RECORD).remove()

    def _stored_history(self) -> History:
        for found in self._run.scan(self._entries):
            described = read_info(found) if found.is_committed else None
            # A step that is damaged, or another writer's, tells nothing.
            if described is not None and described.manifest is not None:
                return described.manifest.history_after(found.place.name, found.number)
        return History()

    def _rolled_back(self) -> tuple[str, ...]:
        """The folders that rollbacks have set aside, and that the run has not yet trained past."""
        found = []
        for name in self._entries:
            aside = names.ASIDE.fullmatch(name)
            is_later = self.latest and (names.saved_under(name) or 0) > self.latest.number
            if aside and aside[2] == names.ROLLED_BACK and is_later:
                found.append(name)
        return tuple(found)


def _decides_more(resumed: History, stored: History) -> bool:
    """That the step itself holds Frozen values goes without saying."""
    own = stored.parent.step if stored.parent else ""
    holders = {path: each for path, each in resumed.frozen.holders.items() if each.step != own}
    frozen = replace(resumed.frozen, holders=holders)
    if resumed.parent and stored.parent and resumed.parent.extras != stored.parent.extras:
        return True
    # A later writer records its own flags and first values.
    same = replace(resumed, names=stored.names, first_scalars=stored.first_scalars)
    same = replace(same, lineage=stored.lineage, frozen=frozen, statics=stored.statics)
    return same != stored


def _follows(decided: Lineage, latest: Link | None) -> bool:
    return decided.links[-1:] == ((latest,) if latest else ())


def read_record(run: Run, entries: Entries) -> History | None:
    file = run.place / names.RECORD
    data = file.read(MAX_BYTES + 1) if names.RECORD in entries else None
    if data is None:
        return None
    try:
        body = _RECORD.check(check_format(parse_json(data), RECORD_FORMAT, str(file)))
        history, row = _decode_history(body), body["parent"]
        if row is None:
            return history
        inventory = decode_inventory(row["inventory"])
    except ValueError as error:
        raise DamageError(
            f"{file} is damaged: {error}. It says what the last resume or rollback decided. Delete "
            "it, and if that was a rollback, roll back again."
        ) from None
    parent = Parent(row["step"], inventory, row["extras"], row["number"])
    return replace(history, parent=parent)


def _decode_history(body: Json) -> History:
    if body["format"] == RECORD_FORMAT:
        return decode_history(body["history"])
    try:
        history = decode_history(upgrades.upgrade_history(body["history"]))
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(error) from None
    return changes.with_secrets_masked(history, Secrets())


def write_record(run: Run, history: History) -> None:
    body = {"format": RECORD_FORMAT, "history": encode_history(history), "parent": None}
    if history.parent is not None:
        body["parent"] = {
            "step": history.parent.step,
            "number": history.parent.number,
            "extras": history.parent.extras,
            "inventory": encode_inventory(history.parent.inventory),
        }
    (run.place / names.RECORD).replace(json.dumps(body).encode())


def going_on(run: Run) -> History:
    """For a writer that has not resumed."""
    history = Standing(run).history()
    return replace(history, lineage=lineage.with_ids(history.lineage, new_id()))


def in_run(resumed: History, standing: History, latest: Link | None) -> History:
    """For a writer that has resumed. `latest` is the run's once the later steps are set aside."""
    history = changes.in_run(resumed, standing)
    ids = lineage.with_ids(history.lineage, new_id())
    ids = lineage.on_top_of(ids, latest) if latest else replace(ids, links=())
    return replace(history, lineage=ids)
