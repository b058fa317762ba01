"""The head of a run: its latest checkpoint, and what a resume or a rollback has decided since.

Such a decision is kept in a small file beside the checkpoints, the *record*, until the next
checkpoint stores it. A record counts only while the checkpoint that it follows is the latest. One
host makes these calls.

A rollback writes its record first, and then sets the later checkpoints aside. If it is killed in
between, the record shows that those are abandoned.
"""

import contextlib
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from schemagen.checkpoint import upgrades
from schemagen.checkpoint.manifest import (
    OPENING_BYTES,
    Manifest,
    commit_time_in,
    decode_history,
    encode_history,
    id_in,
)
from schemagen.checkpoint.readers.orbax_metadata import manifest_in
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import CheckpointNotFoundError, DamageError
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
from schemagen.hosts import Channel
from schemagen.plan.inventory import decode_inventory, encode_inventory
from schemagen.plan.paths import is_index
from schemagen.storage import names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run, first_committed
from schemagen.threads import map_ahead

RECORD_FORMAT = 2

_MAX_EXAMINED = 256  # How many checkpoints `abandoned` checks if there is no sign of a rollback.
_TIME_BYTES = 256  # The commit time lies within this many bytes of the start of our metadata.

_PARENT = record(step=TEXT, number=INTEGER, extras=by_name(ANY), inventory=ANY)
_RECORD = Checker(record(format=INTEGER, history=by_name(ANY), parent=optional(_PARENT)))


def new_id() -> str:
    """Returns a random id for a run, a branch or a checkpoint."""
    return secrets.token_hex(8)


def link_to(step: StepFolder | None) -> Link | None:
    """Returns a checkpoint's number and id, reading only the start of its metadata.

    The id is "" if the metadata shows none, as in another writer's checkpoint.
    """
    if step is None:
        return None
    return Link(step.number, id_in((step.place / names.STEP_METADATA).read(OPENING_BYTES) or b""))


def manifest_of(step: StepFolder | None) -> Manifest | None:
    """Returns a checkpoint's manifest, or None if it is damaged, gone or another writer's."""
    if step is None:
        return None
    try:
        return manifest_in((step.place / names.STEP_METADATA).read_json(), step.place)
    except DamageError:
        return None


def newest_manifest(steps: Iterable[StepFolder]) -> tuple[StepFolder, Manifest] | None:
    """Returns the first of these checkpoints that is committed and has a manifest, with it."""
    for found in steps:
        manifest = manifest_of(found) if found.is_committed else None
        if manifest is not None:
            return found, manifest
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
        decided = read_record(self._run, self._entries)
        if decided is not None and _follows(decided.lineage, self.latest):
            return decided
        history = of_latest or self._stored_history()
        ids = lineage.on_top_of(history.lineage, self.latest)
        if decided is not None and _is_ancestor_of_rollback(ids, decided.lineage):
            # The checkpoint that a rollback went back to was deleted, but its new branch stays.
            ids = lineage.with_run_ids(ids, decided.lineage)
        if not ids.run:  # A run without ids has no branches, so folders must show its rollbacks.
            ids = replace(ids, set_aside=self._rolled_back())
        return replace(history, lineage=ids)

    def keep(self, history: History, stored: History, *, needs_ids: bool) -> None:
        """Writes the record of a resume, unless its checkpoint's `stored` history says the same.

        Pass `needs_ids` if checkpoints on the hosts' own disks will carry the history's run and
        branch ids. The record is then always written, so that the run knows those ids.
        """
        ids_matter = needs_ids or history.lineage.forks != stored.lineage.forks
        is_same_step = history.number == (self.latest.number if self.latest else -1)
        # An earlier record is out of date. It is overwritten and never deleted, since the run may
        # still need its ids for the local checkpoints of a live trainer.
        must_replace = names.RECORD in self._entries
        if ids_matter or must_replace or not is_same_step or _decides_more(history, stored):
            write_record(self._run, history)

    def _stored_history(self) -> History:
        newest = newest_manifest(self._run.scan(self._entries))
        if newest is None:
            return History()
        found, manifest = newest
        return manifest.history_after(found.place.name, found.number)

    def _rolled_back(self) -> tuple[str, ...]:
        """Returns the folders that rollbacks set aside and the run has not yet trained past."""
        found = []
        for name in self._entries:
            aside = names.ASIDE.fullmatch(name)
            is_later = self.latest and (names.saved_under(name) or 0) > self.latest.number
            if aside and aside[2] == names.ROLLED_BACK and is_later:
                found.append(name)
        return tuple(found)


def _decides_more(resumed: History, stored: History) -> bool:
    """Returns whether a resumed history holds a decision that the stored one lacks."""
    # That a checkpoint holds its own Frozen values needs no record.
    own = stored.parent.step if stored.parent else ""
    holders = {path: each for path, each in resumed.frozen.holders.items() if each.step != own}
    frozen = replace(resumed.frozen, holders=holders)
    if resumed.parent and stored.parent and resumed.parent.extras != stored.parent.extras:
        return True
    # Every writer fills these fields anew from its own process and state, so they may differ.
    same = replace(resumed, names=stored.names, initial_scalars=stored.initial_scalars)
    same = replace(same, lineage=stored.lineage, frozen=frozen, statics=stored.statics)
    return same != stored


def _is_ancestor_of_rollback(latest: Lineage, decided: Lineage) -> bool:
    """Returns whether `latest` is an ancestor of `decided`, from before one of its rollbacks.

    Each rollback adds a fork, so a lineage with fewer forks was saved before it.
    """
    is_earlier = 0 <= latest.number < decided.number and len(latest.forks) < len(decided.forks)
    return is_earlier and lineage.may_precede(latest, latest.number, decided)


def _follows(decided: Lineage, latest: Link | None) -> bool:
    return decided.links[-1:] == ((latest,) if latest else ())


def read_record(run: Run, entries: Entries) -> History | None:
    """Returns the history in the run's record, or None if the run has no record."""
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


class Listed(Protocol):
    """A checkpoint in a listing, with its step number and its commit status."""

    @property
    def number(self) -> int: ...

    @property
    def status(self) -> Status: ...


T = TypeVar("T", bound=Listed)


@contextlib.contextmanager
def announced(run: Run, step: int, channel: Channel) -> Iterator[None]:
    """Announces a rollback to `step` for as long as the block runs.

    Meanwhile `prune` spares that checkpoint, and the earlier ones that it may need.
    """
    flag = run.place / f"{names.GOING_BACK}{step}"

    def announce() -> None:
        if run.entries():  # Do not create a folder for a mistyped path.
            run.place.write({flag.name: b"A rollback is under way."})

    channel.on_host_0(announce)
    try:
        yield
    finally:
        if channel.service.host == 0:
            with retries.best_effort():
                flag.remove()


def announced_steps(run: Run) -> list[int]:
    """Returns the steps to which rollbacks are under way."""
    flags = [name for name in run.entries() if name.startswith(names.GOING_BACK)]
    numbers = [name.removeprefix(names.GOING_BACK) for name in flags]
    return [int(number) for number in numbers if is_index(number)]


def begin_branch(run: Run, restored: History, *, is_durable: bool) -> History:
    """Records a rollback to the checkpoint that `restored` follows, and returns the new history.

    `is_durable` says that the checkpoint was read from `run`, and not from the hosts' own disks.
    """
    earlier = (found for found in run.scan(run.entries()) if found.number <= restored.number)
    latest = link_to(first_committed(earlier))
    if is_durable and (latest is None or latest.number != restored.number):
        raise CheckpointNotFoundError(
            f"Step {restored.number} of {run.place} was deleted meanwhile, so nothing was moved."
        )
    history = history_after_resume(restored, RunHead(run).history(), latest)
    history = replace(history, lineage=lineage.after_rollback(history.lineage, new_id()))
    write_record(run, history)
    return history


def to_set_aside(newest_first: Iterable[T], step: int) -> list[T]:
    """Returns the checkpoints that a rollback to `step` must set aside, oldest first."""
    later = list(itertools.takewhile(lambda listed: listed.number > step, newest_first))
    return [listed for listed in reversed(later) if listed.status is not Status.UNPROVEN]


def abandoned(run: Run, entries: Entries) -> list[StepFolder]:
    """Returns the checkpoints above the tip of the present branch, newest first.

    A rollback that was killed leaves them behind, and so does a mirror that never deletes. If a
    run went back from step 300 to 100 and then saved 150, these are the old 300 and 200.
    """
    has_gone_back = any(name == names.RECORD or names.ROLLED_BACK in name for name in entries)
    if run.place.is_remote and not has_gone_back:  # Spares each restore the requests below.
        return []
    numbered = [name for name in entries if entries[name] and run.number_of(name) is not None]
    numbered.sort(key=lambda name: -(run.number_of(name) or 0))
    examined = numbered if has_gone_back else numbered[:_MAX_EXAMINED]
    branches = _latest_branches(run, entries, examined)
    left: list[StepFolder] = []
    for found in run.scan(entries) if branches else ():
        if not found.is_committed:
            continue
        manifest = manifest_of(found)
        own = manifest.history.lineage if manifest else None
        if own is None or not any(lineage.has_left(each, own, found.number) for each in branches):
            return left
        left.append(found)
    return []  # The present branch has no checkpoint left.


def _latest_branches(run: Run, entries: Entries, highest_first: list[str]) -> list[Lineage]:
    """Returns the lineages that may show a rollback which the highest checkpoint knows nothing of.

    They are the record's, and that of a lower checkpoint which was committed after the highest one.
    """
    branches = []
    with contextlib.suppress(DamageError):  # A resume or a save reports a damaged record.
        decided = read_record(run, entries)
        branches += [decided.lineage] if decided else []

    def commit_time(name: str) -> int:
        return commit_time_in((run.place / name / names.STEP_METADATA).read(_TIME_BYTES) or b"")

    threads = READERS if run.place.is_remote else 0
    times = list(map_ahead(commit_time, highest_first, threads)) if highest_first[1:] else []
    if times and max(times) > times[0]:
        name = highest_first[times.index(max(times))]
        # `manifest_of` ignores the number and the status, so both are dummies.
        manifest = manifest_of(StepFolder(0, run.place / name, Status.COMMITTED))
        branches += [manifest.history.lineage] if manifest and run.has_committed(name) else []
    return [each for each in branches if each.forks]
