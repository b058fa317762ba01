"""The two ways to commit a checkpoint: by a rename, or by a marker where nothing can be renamed."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from schemagen.errors import StepError, StorageError
from schemagen.storage import claims, listing, names, retries
from schemagen.storage.claims import Claim, read_claim
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import Status


class Staging(NamedTuple):
    """The place where one writer puts a checkpoint until it is committed."""

    step: StoragePath
    folder: StoragePath
    token: str  # Of the writer's claim.

    @property
    def is_in_place(self) -> bool:
        """Whether the checkpoint is written straight into its final folder."""
        return self.folder == self.step

    def part(self, host: int, batch: int) -> str:
        """Returns the name of the OCDBT database for one batch of one host's arrays.

        Each batch has a database of its own, so that none rewrites another's index. Host 1's
        batch 2 is `ocdbt.process_1_batch_2`, or `ocdbt.process_1_<token>_batch_2` in place.
        """
        name = f"{names.PART}{host}"
        if self.is_in_place:  # A writer whose claim we took over may still be writing here.
            name += f"_{self.token}"
        if batch:
            name += f"_batch_{batch}"
        return name

    def is_claimed(self) -> bool:
        """Returns whether the folder still holds this writer's claim."""
        claim = read_claim(self.folder)
        return claim is not None and claim.token == self.token

    def confirm(self) -> None:
        """Raises StepError if another job has taken the folder over."""
        if not self.is_claimed():
            raise StepError(f"Another job has taken {self.step} over, so this save is dropped.")


def _never() -> bool:
    return False


class Commits(Protocol):
    """A way to claim, commit, set aside and delete checkpoints that is safe against a kill."""

    def claim(self, step: StoragePath, claim: Claim) -> Staging:
        """Claims a checkpoint's folder, and returns where to write.

        It raises StepError, having changed nothing, if another writer has the folder.
        """

    def commit(self, staging: Staging) -> None:
        """Commits the checkpoint, and returns once it would survive a power cut."""

    def abandon(self, staging: Staging) -> None:
        """Removes what this writer wrote, unless it is committed."""

    def status(self, step: StoragePath, is_folder: bool = True) -> Status:
        """Returns whether an entry of the run is a committed checkpoint, or what else it is."""

    def set_aside(self, step: StoragePath, reason: str) -> str:
        """Renames a checkpoint so that it no longer counts as one, and returns the new name."""

    def delete(self, step: StoragePath, is_wanted: Callable[[], bool] = _never) -> bool:
        """Deletes a checkpoint, and returns whether it did.

        It first undoes the commit, so that a kill leaves no half that looks committed. If the
        checkpoint then `is_wanted` after all, it is committed again.
        """


class ByRename(Commits):
    """Commits by a rename: each writer fills its own folder, and the first to rename it wins."""

    def claim(self, step: StoragePath, claim: Claim) -> Staging:
        if step.list() or step.walk() or step.is_link():
            raise _taken(step)
        folder = _staging_folder(step)
        with _holding(claim, step):
            folder.write({names.CLAIM: claim.encode()})
        return Staging(step, folder, claim.token)

    def commit(self, staging: Staging) -> None:
        staging.folder.write(names.MARKER)
        staging.folder.sync(deep=True)
        staging.confirm()  # Last, since a write recreates a folder that another job removed.
        try:
            staging.folder.move(staging.step)
        except StorageError as error:
            if not staging.step.list():
                hint = "On a mount that cannot rename a folder, pass `commit_file=True`."
                raise StorageError(f"{error}. {hint}") from error
            if not staging._replace(folder=staging.step).is_claimed():
                raise StepError(f"Another job has committed {staging.step} first.") from None
            # The step holds our claim, so the rename worked and only its reply was lost.
        staging.step.parent.sync()
        with retries.best_effort():
            (staging.step / names.CLAIM).remove()

    def abandon(self, staging: Staging) -> None:
        claims.abandon(staging.token)
        staging.folder.remove()

    def status(self, step: StoragePath, is_folder: bool = True) -> Status:
        return listing.status_of(step, is_folder, renames=True)

    def set_aside(self, step: StoragePath, reason: str) -> str:
        if names.CLAIM in (step.list() or {}):  # Written in place, perhaps on a mount.
            return ByMarker().set_aside(step, reason)
        return _rename_aside(step, reason)

    def delete(self, step: StoragePath, is_wanted: Callable[[], bool] = _never) -> bool:
        folder = _staging_folder(step)
        try:
            step.move(folder)
        except StorageError:
            if step.list() is not None or step.is_link():
                raise
            folder.remove()  # It is gone: another process deleted it, or our rename did work.
            return True
        if is_wanted():
            folder.move(step)
            return False
        folder.remove()
        return True


class ByMarker(Commits):
    """Commits by a marker file, which the one writer that holds the claim adds last.

    The checkpoint is written in place, and no folder is ever renamed.
    """

    def claim(self, step: StoragePath, claim: Claim) -> Staging:
        if step.is_link() or step.list():
            raise _taken(step)
        with _holding(claim, step):
            if not (step / names.CLAIM).create(claim.encode()):
                raise _taken(step)
        return Staging(step, step, claim.token)

    def commit(self, staging: Staging) -> None:
        staging.step.sync(deep=True)
        staging.confirm()
        staging.step.write(names.MARKER)
        staging.step.sync()
        staging.step.parent.sync()

    def abandon(self, staging: Staging) -> None:
        claims.abandon(staging.token)
        if staging.is_claimed() and self.status(staging.step) is not Status.COMMITTED:
            remove_claim_last(staging.step)

    def status(self, step: StoragePath, is_folder: bool = True) -> Status:
        return listing.status_of(step, is_folder, renames=False)

    def set_aside(self, step: StoragePath, reason: str) -> str:
        entries = step.list()
        if entries is None or step.is_link():  # One file moves in one go.
            return _rename_aside(step, reason)
        # Files move one by one. The claim says where to, so that the next job can go on.
        earlier = read_claim(step)
        if earlier is not None and earlier.moving_to:
            claim = Claim(is_first=earlier.is_first, moving_to=earlier.moving_to)
        else:
            claim = Claim(is_first=reason == names.UNFINISHED, moving_to=_free_name(step, reason))
        aside = step.parent / claim.moving_to
        step.write({names.CLAIM: claim.encode()})
        if names.COMMIT_MARKER in (step.list() or {}):  # Its writer may just have finished.
            (step / names.COMMIT_MARKER).move(aside / names.COMMIT_MARKER)
        step.move_files(aside, last=names.CLAIM)
        return aside.name

    def delete(self, step: StoragePath, is_wanted: Callable[[], bool] = _never) -> bool:
        if step.is_link():
            step.remove()
            return True
        step.write({names.CLAIM: Claim(is_deleting=True).encode()})
        (step / names.COMMIT_MARKER).remove()
        if is_wanted():
            step.write(names.MARKER)
            (step / names.CLAIM).remove()
            return False
        remove_claim_last(step)
        return True


@contextlib.contextmanager
def _holding(claim: Claim, step: StoragePath) -> Iterator[None]:
    """Holds a claim from before its file is written, and gives it up if that fails."""
    claim.hold(step)
    try:
        yield
    except BaseException:
        claims.abandon(claim.token)
        raise


def remove_claim_last(folder: StoragePath) -> None:
    """Removes a folder, and its claim last, so that whatever a kill leaves still has an owner."""
    folder.remove(spare=names.CLAIM)
    folder.remove()


def _rename_aside(step: StoragePath, reason: str) -> str:
    name = _free_name(step, reason)
    step.move(step.parent / name)
    return name


def _taken(step: StoragePath) -> StepError:
    return StepError(
        f"{step} is unfinished, or no checkpoint: another job is writing it, one was killed doing "
        "so, or it is your own. `restore_or_init` sets an unfinished checkpoint aside."
    )


def _staging_folder(step: StoragePath) -> StoragePath:
    number = step.name.partition(names.STAGING_SUFFIX)[0]
    return step.parent / f"{number}{names.STAGING_SUFFIX}-{secrets.token_hex(4)}"


def _free_name(step: StoragePath, reason: str) -> str:
    taken = step.parent.list() or {}
    name = f"{step.name}.{reason}"
    repeats = 0
    while name in taken:
        repeats += 1
        name = f"{step.name}.{reason}{repeats}"
    return name
