"""The two ways to commit a step: by a rename, and by a marker where nothing can be renamed."""

import itertools
import secrets
from typing import NamedTuple, Protocol

from schemagen.core.errors import StepError, StorageError
from schemagen.runtime.store import claims, listing, names
from schemagen.runtime.store.claims import Claim, read_claim
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.listing import Status


class Staging(NamedTuple):
    """Where one writer puts a step until it is committed."""

    step: Place
    folder: Place
    token: str = ""  # Of the claim, where several writers may have been given one folder.

    def part(self, host: int) -> str:
        """A writer that lost its claim then adds only files that nobody reads."""
        return f"{names.PART}{host}" + (self.token and f"_{self.token}")


class Commits(Protocol):
    def claim(self, step: Place, is_first: bool) -> Staging:
        """Raises StepError, having changed nothing, if another writer has the step."""

    def confirm(self, staging: Staging) -> None:
        """Raises StepError if the claim was taken away."""

    def commit(self, staging: Staging) -> None: ...

    def abandon(self, staging: Staging) -> None:
        """Removes what this writer wrote, unless it is committed."""

    def status(self, step: Place, is_folder: bool = True) -> Status: ...

    def set_aside(self, step: Place, reason: str) -> str:
        """Gives it a name that is no step's, and returns that."""

    def delete(self, step: Place) -> None:
        """First stops it being a step, so that a kill leaves no half of one."""


class Rename(Commits):
    """Each writer fills a folder of its own, and the first to rename it wins."""

    def claim(self, step: Place, is_first: bool) -> Staging:
        if step.list() or step.walk() or step.is_link():
            raise _taken(step)
        (folder := _staging_folder(step)).make_folder()
        return Staging(step, folder)

    def confirm(self, staging: Staging) -> None:
        pass

    def commit(self, staging: Staging) -> None:
        staging.folder.write(names.MARKER)
        try:
            staging.folder.move(staging.step)
        except StorageError:
            if not staging.step.list():
                raise
            if staging.folder.list() is not None:  # Else only the answer to our rename was lost.
                raise StepError(f"Another job has committed {staging.step} first.") from None

    def abandon(self, staging: Staging) -> None:
        staging.folder.remove()

    def status(self, step: Place, is_folder: bool = True) -> Status:
        return listing.status_of(step, is_folder, renames=True)

    def set_aside(self, step: Place, reason: str) -> str:
        step.move(step.parent / (name := _free_name(step, reason)))
        return name

    def delete(self, step: Place) -> None:
        step.move(folder := _staging_folder(step))
        folder.remove()


class Marker(Commits):
    """One writer creates the claim and writes in place. The step counts once it has its marker."""

    def claim(self, step: Place, is_first: bool) -> Staging:
        if step.is_link():
            raise _taken(step)
        if entries := step.list():
            earlier = None if names.COMMIT_MARKER in entries else read_claim(step)
            if earlier is None or not earlier.is_dead(step):
                raise _taken(step)
            self.set_aside(step, names.UNFINISHED)
        claim = Claim(is_first=is_first)
        try:
            if not (step / names.CLAIM).create(claim.encode()):
                raise _taken(step)
        except StorageError:
            claims.abandoned.add(claim.token)
            raise
        return Staging(step, step, claim.token)

    def confirm(self, staging: Staging) -> None:
        if not _is_ours(staging):
            raise StepError(f"Another job has taken {staging.step} over, so this save is dropped.")

    def commit(self, staging: Staging) -> None:
        self.confirm(staging)
        staging.step.write(names.MARKER)

    def abandon(self, staging: Staging) -> None:
        claims.abandoned.add(staging.token)
        if _is_ours(staging) and self.status(staging.step) is not Status.COMMITTED:
            _remove_claim_last(staging.step)

    def status(self, step: Place, is_folder: bool = True) -> Status:
        return listing.status_of(step, is_folder, renames=False)

    def set_aside(self, step: Place, reason: str) -> str:
        if not step.is_remote or step.list() is None:
            return Rename().set_aside(step, reason)
        # Objects move one by one. The claim says where to, so that the next job can go on.
        earlier = read_claim(step)
        name = (earlier and earlier.moving_to) or _free_name(step, reason)
        is_first = reason == names.UNFINISHED
        step.write({names.CLAIM: Claim(is_first=is_first, moving_to=name).encode()})
        (step / names.COMMIT_MARKER).move(step.parent / name / names.COMMIT_MARKER)
        step.move_files(step.parent / name, last=names.CLAIM)
        return name

    def delete(self, step: Place) -> None:
        if step.is_link():
            step.remove()
            return
        step.write({names.CLAIM: Claim(is_deleting=True).encode()})
        (step / names.COMMIT_MARKER).remove()
        _remove_claim_last(step)


def _is_ours(staging: Staging) -> bool:
    return (claim := read_claim(staging.step)) is not None and claim.token == staging.token


def _remove_claim_last(step: Place) -> None:
    step.remove(spare=names.CLAIM)
    step.remove()


def _taken(step: Place) -> StepError:
    return StepError(
        f"{step} is unfinished, or no step: another job is writing it, one was killed doing so, or "
        "it is your own. `restore_or_init` sets an unfinished step aside."
    )


def _staging_folder(step: Place) -> Place:
    return step.parent / f"{step.name}{names.STAGING_SUFFIX}-{secrets.token_hex(4)}"


def _free_name(step: Place, reason: str) -> str:
    taken = step.parent.list() or {}
    candidates = (f"{step.name}.{reason}{number or ''}" for number in itertools.count())
    return next(name for name in candidates if name not in taken)
