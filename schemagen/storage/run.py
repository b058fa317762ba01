"""A run's folder: finds the checkpoint that is asked for, or says why there is none."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from schemagen.errors import (
    CheckpointNotFoundError,
    DamageError,
    StepError,
    StorageError,
    UsageError,
)
from schemagen.plan.paths import is_index
from schemagen.storage import listing, names, retries
from schemagen.storage.backends.base import Entries
from schemagen.storage.claims import read_claim
from schemagen.storage.commits import ByMarker, ByRename, Commits
from schemagen.storage.files import Directory, StoragePath, locate
from schemagen.storage.listing import Status, StepFolder

LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_SIZES = range(len(LFS_POINTER), 200)
_MAX_LOOKS = 20  # Bounds the listings of a run that changes faster than it can be listed.


class StepDeletedError(CheckpointNotFoundError):
    """A checkpoint was deleted while it was being read."""


class Run:
    """The folder that holds a run's checkpoints, with the way that they are named and committed."""

    def __init__(
        self, directory: Directory, commit_file: bool = False, step_name: str = "{}"
    ) -> None:
        self.place = locate(directory)
        self._step_name = step_name
        self._prefix = step_name.partition("{")[0]
        self.commit_file = commit_file
        self.commits: Commits = ByRename()
        if commit_file or self.place.is_remote:
            self.commits = ByMarker()
        self.listed: Entries = {}  # What the last listing found.
        self._older: set[str] = set()  # The checkpoints below the latest one that was seen.
        self._seen_latest = -1

    def name_of(self, step: int) -> str:
        """Returns the name of the folder for a step's checkpoint."""
        return self._step_name.format(step)

    def number_of(self, name: str) -> int | None:
        """Returns the step in a name of this run's own format, or None for any other name."""
        digits = name.removeprefix(self._prefix)
        return int(digits) if is_index(digits) else None

    def staged_number(self, name: str) -> int | None:
        """Returns the step in the name of a staging folder, or None for any other name."""
        staging = names.STAGING.fullmatch(name)
        return self.number_of(staging[1]) if staging else None

    def entries(self) -> Entries:
        """Lists the run's folder, which need not exist. Raises if it is a file or a checkpoint."""
        entries = self.place.list()
        mend = "pass the directory that holds the checkpoints"
        if entries is None:
            if not self.place.is_remote:
                _require_no_dangling_link(self.place)
            if self.place.walk():
                raise UsageError(f"{self.place} is a file; {mend}.")
            entries = {}
        if entries and listing.is_checkpoint(self.place, entries):
            raise UsageError(f"{self.place} is one checkpoint; {mend}.")
        self.listed = entries
        return entries

    def newest_entries(self) -> tuple[Entries, StepFolder | None]:
        """Returns the entries that may matter to a save, and the latest checkpoint.

        It leaves out the older checkpoints, so that a save costs the same however long the run is.
        """
        entries = self.entries()
        newest = {name: entries[name] for name in entries.keys() - self._older}
        latest = first_committed(self.scan(newest))
        if self._older and (latest is None or latest.number < self._seen_latest):
            self._older.clear()  # The run has gone back, or has lost its newest checkpoints.
            return self.newest_entries()
        for name in newest:
            number = self.number_of(name)
            if latest is not None and number is not None and number < latest.number:
                self._older.add(name)
                self._seen_latest = latest.number
        return newest, latest

    def scan(self, entries: Entries, lowest: int = 0) -> Iterator[StepFolder]:
        """Yields the checkpoints from step `lowest` up, newest first.

        Each costs a request to the storage when it is reached.
        """
        numbers = {name: self.number_of(name) for name in entries}
        plain = [(number, name) for name, number in numbers.items() if number is not None]
        plain.sort(key=lambda pair: (-pair[0], len(pair[1])))  # `3` comes before `003`.
        oldest_committed: int | None = None
        for number, name in plain:
            if number < lowest:
                return
            if number == oldest_committed:
                continue
            found = self._inspect(number, name, entries)
            if found.is_committed:
                oldest_committed = number
            if found.status is not Status.OTHER:
                yield found
        others = {name: entries[name] for name in entries if numbers[name] is None}
        yield from self._scan_older_names(others, lowest, oldest_committed)

    def _scan_older_names(
        self, entries: Entries, lowest: int, below: int | None
    ) -> Iterator[StepFolder]:
        """Yields the checkpoints with prefixed names, which another writer saved before ours.

        `below` is the oldest committed step that has a name of this run's own format. A prefixed
        name at or above it, such as `best_900`, counts as a copy and is skipped. If `below` is
        None, the run has no such step, and the highest prefixed name is its latest checkpoint.
        """
        numbered = _prefixed_names(entries, lowest, below)
        has_step = below is not None
        for number in sorted(numbered, reverse=True):
            steps = []
            for name in numbered[number]:
                found = self._inspect(number, name, entries)
                if found.status in (Status.COMMITTED, Status.UNPROVEN):
                    steps.append(found)
            if steps and not has_step:  # This is the latest step, so it must be beyond doubt.
                self._require_one_name(steps)
                self._require_one_series(steps[0].place.name, numbered, entries)
                has_step = True
            if len(steps) == 1:
                yield steps[0]
        if not has_step and lowest == 0:
            yield from self._lone_flax_file(entries)

    def _lone_flax_file(self, entries: Entries) -> Iterator[StepFolder]:
        """Yields the folder's only Flax file, whatever its name, as the checkpoint of step 0."""
        files = []
        for name, is_folder in entries.items():
            if is_folder or names.is_withdrawn(name):
                continue
            if listing.is_msgpack(self.place / name):
                files.append(self.place / name)
        if len(files) == 1:
            yield StepFolder(0, files[0], Status.COMMITTED)

    def _require_one_name(self, steps: Sequence[StepFolder]) -> None:
        if len(steps) > 1:
            first, second = steps[:2]
            raise UsageError(
                f"{self.place} holds step {first.number} under two names, {first.place.name} and "
                f"{second.place.name}. Pass the one to restore, or move the other away."
            )

    def _require_one_series(
        self, name: str, numbered: dict[int, list[str]], entries: Entries
    ) -> None:
        """Raises if names such as `step500_acc_91` or `10-30-59` leave the latest in doubt."""
        prefix = names.prefix_of(name)
        for other in itertools.chain.from_iterable(numbered.values()):
            other_prefix = names.prefix_of(other)
            has_more_numbers = any(char.isdigit() for char in prefix + other_prefix)
            if other_prefix == prefix or not has_more_numbers:
                continue
            if self._is_committed(other, entries):
                raise UsageError(
                    f"{self.place} holds {name} and {other}, whose names do not tell which is "
                    "later. Pass the one to restore, or rename each to its step."
                )

    def later_prefixed_names(self, step: int) -> list[str]:
        """Returns the prefixed names of checkpoints above `step`, which `scan` skips as copies."""
        entries = self.entries()
        if self.name_of(step) not in entries:
            return []
        later = []
        for name in entries:
            number = names.step_number(name)
            if self.number_of(name) is not None or number is None:
                continue
            if number > step and self._is_committed(name, entries):
                later.append(name)
        return later

    def has_committed(self, name: str) -> bool:
        """Returns whether the folder or file of that name is a committed checkpoint."""
        place = self.place / name
        return any(
            self.commits.status(place, folder) is Status.COMMITTED for folder in (True, False)
        )

    def _is_committed(self, name: str, entries: Entries) -> bool:
        return self.commits.status(self.place / name, entries[name]) is Status.COMMITTED

    def _inspect(self, number: int, name: str, entries: Entries) -> StepFolder:
        place = self.place / name
        return StepFolder(number, place, self.commits.status(place, entries[name]))

    def latest(self) -> StepFolder | None:
        """Returns the latest committed checkpoint, or None if there is none.

        It lists again if a writer may have committed one and deleted another meanwhile.
        """
        before = None
        for _ in range(_MAX_LOOKS):
            entries = self.entries()
            seen = list(_until_committed(self.scan(entries)))
            latest = first_committed(seen)
            highest = max(filter(None, map(self.number_of, entries)), default=0)
            if latest is not None and latest.number >= highest:
                break
            if (entries, seen) == before:
                break
            before = entries, seen
        require_proven(seen)
        return latest

    def find(self, step: int | None) -> StoragePath:
        """Returns the path of the checkpoint of `step`, or of the latest one for None.

        The directory may itself be a checkpoint, a bare tree or a file.
        """
        entries = self.place.list()
        if listing.is_checkpoint(self.place, entries):
            return listing.enclosing_checkpoint(self._itself(step, entries is not None))
        if entries is None and self.place.walk():
            _refuse_safetensors(self.place, [self.place.name])
            _refuse_foreign_checkpoint(self.place, is_folder=False)
            raise CheckpointNotFoundError(f"There is no checkpoint at {self.place}: it is a file.")
        found = self.latest() if step is None else self._find_number(step, entries or {})
        if found is None:
            raise self.not_found(step)
        require_proven([found])
        if not found.is_committed:
            raise DamageError(f"Step {step} in {self.place} was never committed.")
        return found.place

    def _find_number(self, step: int, entries: Entries) -> StepFolder | None:
        if step > 0 and str(step) in entries:  # Saves a request for each later checkpoint.
            entries = {name: entries[name] for name in entries if names.step_number(name) == step}
        for found in self.scan(entries, step):
            if found.number == step:
                return found
        return None

    def _itself(self, step: int | None, is_folder: bool) -> StoragePath:
        """Returns the directory as the checkpoint, unless it is unfinished or of another step."""
        if step is not None and step != names.step_number(self.place.name):
            raise CheckpointNotFoundError(f"{self.place} is one checkpoint, and not step {step}.")
        # UNPROVEN passes here: a user who names the checkpoint itself vouches that it is whole.
        is_unfinished = self.commits.status(self.place, is_folder) is Status.UNFINISHED
        if names.STAGING_SUFFIX in self.place.name or is_unfinished:
            raise DamageError(f"{self.place} was never committed, so it may be half-written.")
        return self.place

    def not_found(self, step: int | None) -> CheckpointNotFoundError:
        """Returns an error that says the checkpoint is missing, and what the folder holds."""
        committed = (found for found in self.scan(self.entries()) if found.is_committed)
        newest = [str(found.number) for found in itertools.islice(committed, 10)]
        if newest:
            latest = ", ".join(reversed(newest))
            return CheckpointNotFoundError(
                f"{self.place} has no step {step}; its latest are {latest}."
            )
        entries = self.place.list()
        _refuse_safetensors(self.place, entries or ())
        self.require_empty([])
        if entries is None:
            problem = "does not exist"
        elif entries.keys() <= {names.RECORD, names.STATISTICS}:
            problem = "is empty"
        else:
            problem = f"holds no committed checkpoint, only {', '.join(sorted(entries)[:5])}"
        return CheckpointNotFoundError(f"There is no checkpoint at {self.place}: it {problem}.")

    def require_empty(self, unfinished: Sequence[StepFolder]) -> None:
        """Raises if a run with no committed checkpoint once had one, or holds a foreign one."""
        for found in unfinished:
            if self._shows_earlier_state(found.place, is_only=len(unfinished) == 1):
                raise self._not_empty(f"{found.place.name}, which is not a whole checkpoint")
        entries = self.entries()
        for name in sorted(entries):
            if names.is_committed_and_set_aside(name) and not self._is_emptied(name, entries):
                raise self._not_empty(f"{name}, which was set aside")
        cut_short = {found.place.name for found in self.scan(entries)}
        for name in sorted(entries):
            if name not in cut_short and not names.is_withdrawn(name):
                _refuse_foreign_checkpoint(self.place / name, entries[name])

    def _shows_earlier_state(self, step: StoragePath, *, is_only: bool) -> bool:
        """Returns whether an unfinished checkpoint is more than a first save cut short."""
        claim = read_claim(step)
        files = step.list() or {}
        if isinstance(self.commits, ByMarker):
            if claim is not None:
                return not claim.is_first
            return bool(files) and not is_only
        if not files:
            return False
        is_first_save = claim is not None and claim.is_first
        return names.STEP_METADATA in files or not is_first_save

    def _is_emptied(self, name: str, entries: Entries) -> bool:
        """Returns whether a listed folder holds no file, as happens on some object stores."""
        return entries[name] and (self.place / name).list() is None

    def _not_empty(self, what: str) -> DamageError:
        return DamageError(
            f"{self.place} has no committed checkpoint, but it holds {what}. To start from "
            "nothing, move that away."
        )

    def require_new(self, step: int, entries: Entries) -> StepFolder | None:
        """Returns the latest checkpoint, and raises unless `step` lies above it."""
        latest = first_committed(self.scan(entries))
        self.require_above(step, latest)
        return latest

    def require_above(self, step: int, latest: StepFolder | None) -> None:
        """Raises StepError unless `step` lies above the latest checkpoint."""
        # A latest checkpoint whose name has no number is a lone Flax file, which blocks no step.
        if latest is None or latest.number < step or names.step_number(latest.place.name) is None:
            return
        place = self.place / self.name_of(step)
        if latest.number == step or self.commits.status(place) is Status.COMMITTED:
            raise StepError(
                f"Step {step} exists already in {self.place}, and is never overwritten."
            )
        raise StepError(
            f"Step {step} lies below the latest checkpoint in {self.place}, {latest.number}. "
            "To go back, use `rollback`, or save to a new directory."
        )


def _prefixed_names(entries: Entries, lowest: int, below: int | None) -> dict[int, list[str]]:
    """Groups names such as `checkpoint_3` by their steps."""
    numbered = defaultdict(list)
    for name in sorted(itertools.filterfalse(is_index, entries)):
        number = names.step_number(name)
        if number is None or number < lowest:
            continue
        if below is None or number < below:
            numbered[number].append(name)
    return numbered


def first_committed(steps: Iterable[StepFolder]) -> StepFolder | None:
    """Returns the first checkpoint that is committed, or None."""
    for found in steps:
        if found.is_committed:
            return found
    return None


def _refuse_safetensors(place: StoragePath, files: Iterable[str]) -> None:
    if any(name.lower().endswith((".safetensors", ".safetensors.index.json")) for name in files):
        raise CheckpointNotFoundError(f"{place} holds safetensors. {names.FOR_WEIGHTS}")


def _refuse_foreign_checkpoint(place: StoragePath, is_folder: bool) -> None:
    foreign = listing.find_foreign_checkpoint(place, is_folder)
    if foreign is None:
        return
    mend = "Pass it, or the folder of its checkpoints, as the directory to restore"
    if foreign.writer == "Equinox":
        mend = "It holds no names, so load it with Equinox and save that state"
    raise UsageError(
        f"{foreign.place} looks like a checkpoint that {foreign.writer} wrote, and is not part of "
        f"a run. {mend}. To start from nothing, move it away."
    )


def _require_no_dangling_link(place: StoragePath) -> None:
    while place.list() is None and not place.walk():
        if place.is_link():
            raise StorageError(f"{place} is a link to nowhere. Is its disk mounted?")
        place = place.parent


def require_undeleted(step: StoragePath, *, patient: bool) -> None:
    """Raises StepDeletedError if a checkpoint that failed to read has been deleted meanwhile.

    A missing file is damage only while its checkpoint is still committed. Unless `patient`, the
    check is not retried, and a storage error in it is ignored.
    """
    with contextlib.nullcontext() if patient else retries.best_effort():
        if _is_gone(step):
            raise StepDeletedError(f"{step} was deleted while it was being read.") from None


def require_no_pointer(step: StoragePath) -> None:
    """Raises StorageError if a checkpoint that seems damaged has an unfetched Git LFS file."""
    for name, file in step.walk().items():
        if file.size in _LFS_POINTER_SIZES and (step / name).read(len(LFS_POINTER)) == LFS_POINTER:
            raise StorageError(
                f"{step / name} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
            ) from None


def _is_gone(step: StoragePath) -> bool:
    entries = step.list()
    if entries is None:
        return not step.walk()
    if not entries:  # A deletion has removed its claim, and is about to remove the folder.
        return True
    return names.CLAIM in entries and names.COMMIT_MARKER not in entries


def _until_committed(steps: Iterator[StepFolder]) -> Iterator[StepFolder]:
    for found in steps:
        yield found
        if found.is_committed:
            return


def require_proven(steps: Iterable[StepFolder]) -> None:
    """Raises if any of these checkpoints is a dangling link, or has no proof of its commit."""
    for found in steps:
        if found.status is not Status.UNPROVEN:
            continue
        place = found.place
        if place.is_link():
            raise StorageError(f"{place} is a link to nowhere. Mount its disk, or remove the link.")
        raise DamageError(
            f"{place} has no {names.COMMIT_MARKER}, so it may be half-written. If it is whole, "
            "create that file in it. Otherwise move it away."
        )
