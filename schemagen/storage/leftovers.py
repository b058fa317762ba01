"""Finds and clears what dead writers left in a run, so that it takes no checkpoint's room."""

from collections.abc import Iterable
from typing import NamedTuple

from schemagen.storage import names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.claims import Claim, has_expired, inherited, read_claim
from schemagen.storage.commits import ByRename, remove_claim_last
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status, StepFolder
from schemagen.storage.run import Run


def is_leftover(run: Run, step: StoragePath) -> bool:
    """Returns whether a folder is an uncommitted checkpoint that a schemagen writer began."""
    entries = step.list() or {}
    if names.COMMIT_MARKER in entries or step.is_link():
        return False
    if not entries:  # With `commit_file`, a writer may have died between its folder and its claim.
        return run.commit_file
    return names.CLAIM in entries


def last_cut_short(run: Run, up_to: int) -> int | None:
    """Returns the last step up to `up_to` whose save began after the latest commit, or None."""
    latest = run.latest()
    numbers = []
    for name in run.entries():
        number = _begun_number(run, name)
        if number is None or number > up_to or (latest and number <= latest.number):
            continue
        if names.STAGING.fullmatch(name) or is_leftover(run, run.place / name):
            numbers.append(number)
    return max(numbers, default=None)


def live_claims(
    run: Run, entries: Entries, latest: StepFolder | None, *, but: int
) -> dict[str, Claim]:
    """Returns, by folder name, the claims of live writers above the latest checkpoint.

    It leaves out the step `but`, which is the caller's own.
    """
    claims = {}
    for name, is_folder in entries.items():
        number = None if names.ASIDE.fullmatch(name) else _begun_number(run, name)
        if not is_folder or number is None or number == but:
            continue
        if latest and number <= latest.number:
            continue
        claim = read_claim(run.place / name)
        if claim is not None and not claim.moving_to and not claim.is_dead(run.place / name):
            claims[name] = claim
    return claims


def clear_deletions(run: Run, entries: Entries, latest: int) -> None:
    """Finishes the deletions that were cut short."""
    for name in entries:
        staged, number = run.staged_number(name), run.number_of(name)
        if staged is not None and staged < latest:
            (run.place / name).remove()
        elif number is not None and number < latest and is_half_deleted(run, run.place / name):
            remove_claim_last(run.place / name)


def is_half_deleted(run: Run, step: StoragePath) -> bool:
    """Returns whether the deletion of this checkpoint has begun and not ended."""
    if run.commits.status(step) is not Status.UNFINISHED:
        return False
    claim = read_claim(step)
    return claim is not None and claim.is_deleting


def _begun_number(run: Run, name: str) -> int | None:
    """Returns the step in any name that an unfinished checkpoint can have, or None."""
    numbers = run.staged_number(name), run.number_of(name), _set_aside_number(run, name)
    return next((number for number in numbers if number is not None), None)


def _set_aside_number(run: Run, name: str) -> int | None:
    """Returns the step in the name of a checkpoint that was set aside as unfinished, or None."""
    aside = names.ASIDE.fullmatch(name)
    if aside is None or aside[2] != names.UNFINISHED:
        return None
    return run.number_of(aside[1])


def clear_before_save(
    run: Run, entries: Entries, latest: int, nbytes: int, *, is_local: bool, takes_over: bool
) -> None:
    """Clears the leftovers of dead writers, before a save that will write `nbytes`.

    `latest` is the latest committed step, or -1. On a host's own disk, a checkpoint is also
    unfinished if another host never committed its part. If the save `takes_over`, it also clears
    what a writer on another machine has begun.
    """
    listed = list(entries)
    for name in entries:
        number = run.number_of(name)
        if number is not None and number > latest and entries[name]:
            listed += _clear_in_place(
                run, run.place / name, is_superseded=False, takes_over=takes_over
            )
    with retries.best_effort():  # Others may be removing these leftovers too. A later save retries.
        for name in listed:
            staged = run.staged_number(name)
            if staged is not None:
                _clear_staging(
                    run, run.place / name, is_superseded=staged <= latest, takes_over=takes_over
                )
        unfinished = _list_unfinished(run, listed, is_local)
        # The highest may be a whole checkpoint that lost its marker, so it stays if there is room.
        may_stay = bool(unfinished) and not is_local and unfinished[-1].may_be_whole(after=latest)
        if may_stay and run.place.has_room(2 * nbytes):  # With a margin, for the index and others.
            unfinished.pop()
        for leftover in unfinished:
            remove_claim_last(leftover.folder)


def clear_after_commit(run: Run, entries: Entries, previous: int, step: int) -> None:
    """Clears the unfinished checkpoints up to `step`, which can no longer be committed."""
    with retries.best_effort():
        for name in entries:
            staged, number = run.staged_number(name), run.number_of(name)
            if staged is not None and staged <= step:
                (run.place / name).remove()
            elif number is not None and previous < number < step and entries[name]:
                _clear_in_place(run, run.place / name, is_superseded=True, takes_over=True)
        for leftover in _list_unfinished(run, entries, is_local=False):
            if leftover.number <= step:
                remove_claim_last(leftover.folder)


class _Unfinished(NamedTuple):
    """A checkpoint that was set aside as unfinished."""

    number: int
    folder: StoragePath

    def may_be_whole(self, after: int) -> bool:
        return self.number > after and _has_manifest(self.folder)


def _has_manifest(folder: StoragePath) -> bool:
    return names.STEP_METADATA in (folder.list() or {})


def _list_unfinished(run: Run, listed: Iterable[str], is_local: bool) -> list[_Unfinished]:
    """Returns the leftovers that were set aside as unfinished, lowest step first."""
    found = []
    for name in listed:
        number = _set_aside_number(run, name)
        if number is None:
            continue
        if is_local or is_leftover(run, run.place / name):
            found.append(_Unfinished(number, run.place / name))
    return sorted(found)


def _clear_in_place(
    run: Run, step: StoragePath, *, is_superseded: bool, takes_over: bool
) -> list[str]:
    """Removes or sets aside a checkpoint written in place, if its writer is dead or displaced.

    `is_superseded` says that a later step is committed, so this one can no longer be.
    The result holds its new name if it was set aside, and is empty otherwise.
    """
    claim = read_claim(step)
    if claim is None:
        return []
    # A job usually restarts on another machine, and cannot see that its predecessor is dead. So it
    # takes over a claim that was already there when it resumed.
    is_taken_over = takes_over and claim.token in inherited and not claim.is_from_here
    if not (is_superseded or is_taken_over or claim.is_dead(step)):
        return []
    if not is_leftover(run, step):
        return []
    # A half-moved checkpoint may be a good one, so finish the move that its claim names.
    if claim.moving_to or (_has_manifest(step) and not is_superseded):
        return [run.commits.set_aside(step, names.UNFINISHED)]
    remove_claim_last(step)
    return []


def _clear_staging(run: Run, folder: StoragePath, *, is_superseded: bool, takes_over: bool) -> None:
    claim = read_claim(folder)
    if is_superseded:
        folder.remove()
    elif claim is None:  # Orbax's, or that of a writer which is about to claim it.
        if folder.walk() and has_expired(folder):
            folder.remove()
    elif claim.is_dead(folder):
        remove_claim_last(folder)
    elif takes_over and not claim.is_from_here and isinstance(run.commits, ByRename):
        # This is probably the job's dead predecessor. A live writer would find its claim gone.
        run.commits.delete(folder)
