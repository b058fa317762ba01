"""What dead writers left in a run. It was never a checkpoint, and must not take one's room."""

from schemagen.core.paths import is_index
from schemagen.runtime.store import names, retries
from schemagen.runtime.store.backends.base import Entries
from schemagen.runtime.store.claims import has_expired, read_claim
from schemagen.runtime.store.commits import ByRename, remove_claim_last
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.run import Run


def is_leftover(run: Run, step: Place) -> bool:
    """Of a step that is not committed: whether one of our own writers began it."""
    entries = step.list() or {}
    if names.COMMIT_MARKER in entries or step.is_link():
        return False
    if not entries:  # A writer in place makes its folder just before its claim.
        return run.commit_file
    return names.CLAIM in entries


def clear_before_save(run: Run, entries: Entries, latest: int, *, is_local: bool) -> None:
    """`latest` is the number of the latest committed step, or -1.

    On a host's own disk, a step is also unfinished if another host never committed its part.
    """
    for name in entries:
        if is_index(name):
            if int(name) > latest and entries[name]:
                _clear_in_place(run, run.place / name, is_superseded=False)
            continue
        aside = names.ASIDE.fullmatch(name)
        staging = names.STAGING.fullmatch(name)
        folder = run.place / name
        with retries.at_once():  # Its writer may be at it too. A later save tries again.
            if staging:
                _clear_staging(run, folder, is_superseded=int(staging[1]) <= latest)
            elif aside and aside[2] == names.UNFINISHED and is_index(aside[1]):
                _clear_set_aside(run, folder, is_local)


def clear_after_commit(run: Run, entries: Entries, previous: int, step: int) -> None:
    """Whoever was writing a step up to `step` can no longer commit it."""
    for name in entries:
        if is_index(name):
            if previous < int(name) < step and entries[name]:
                with retries.at_once():
                    _clear_in_place(run, run.place / name, is_superseded=True)
            continue
        staging = names.STAGING.fullmatch(name)
        if staging and int(staging[1]) <= step:
            with retries.at_once():
                (run.place / name).remove()


def _clear_in_place(run: Run, step: Place, *, is_superseded: bool) -> None:
    claim = read_claim(step)
    if claim is None or not (is_superseded or claim.is_dead(step)):
        return
    if not is_leftover(run, step):
        return
    if claim.moving_to:  # Half of a step that was being set aside, which may be a good one.
        run.commits.set_aside(step, names.UNFINISHED)
    else:
        remove_claim_last(step)


def _clear_set_aside(run: Run, folder: Place, is_local: bool) -> None:
    if is_local or is_leftover(run, folder):
        remove_claim_last(folder)


def _clear_staging(run: Run, folder: Place, *, is_superseded: bool) -> None:
    claim = read_claim(folder)
    if is_superseded:
        folder.remove()
    elif claim is None:  # Orbax's, or that of a writer which is about to claim it.
        if folder.walk() and has_expired(folder):
            folder.remove()
    elif claim.is_dead(folder):
        remove_claim_last(folder)
    elif not claim.is_from_here and isinstance(run.commits, ByRename):
        # A job mostly restarts on another machine. If the writer does live, it loses its claim.
        run.commits.delete(folder)
