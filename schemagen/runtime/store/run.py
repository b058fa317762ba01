"""A run's folder: finds the step that is asked for, or says why there is none."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from schemagen.core.errors import (
    CheckpointNotFoundError,
    DamageError,
    StepError,
    StorageError,
    UsageError,
)
from schemagen.core.paths import is_index
from schemagen.runtime.store import listing, names, retries
from schemagen.runtime.store.backends.base import Entries
from schemagen.runtime.store.claims import read_claim
from schemagen.runtime.store.commits import ByMarker, ByRename, Commits
from schemagen.runtime.store.files import Directory, Place, locate
from schemagen.runtime.store.listing import Found, Status

_MAX_LOOKS = 20  # At a run that changes faster than it can be listed.


class StepDeletedError(CheckpointNotFoundError):
    pass


class Run:
    def __init__(self, directory: Directory, commit_file: bool = False) -> None:
        self.place = locate(directory)
        self.commit_file = commit_file
        self.commits: Commits = ByMarker() if commit_file or self.place.is_remote else ByRename()

    def entries(self) -> Entries:
        """Raises unless this is a run, or nothing yet."""
        entries = self.place.list()
        if entries is None and not self.place.is_remote:
            _require_no_dangling_link(self.place)
        is_file = entries is None and bool(self.place.walk())
        if is_file or (entries and listing.is_checkpoint(self.place, entries)):
            kind = "a file" if is_file else "one checkpoint"
            raise UsageError(f"{self.place} is {kind}; pass the directory that holds the steps.")
        return entries or {}

    def scan(self, entries: Entries, lowest: int = 0) -> Iterator[Found]:
        """The steps from `lowest` up, newest first. Each costs a request when it is reached."""
        plain = sorted(((int(x), -len(x), x) for x in entries if is_index(x)), reverse=True)
        oldest: int | None = None
        for number, _, name in plain:
            if number < lowest:
                return
            if number != oldest:
                found = self._inspect(number, name, entries)
                oldest = number if found.is_committed else oldest
                if found.status is not Status.OTHER:
                    yield found
        yield from self._scan_older_names(entries, lowest, oldest)

    def _scan_older_names(
        self, entries: Entries, lowest: int, oldest: int | None
    ) -> Iterator[Found]:
        """Steps with a prefix came before ours. Beside or above them, `best_900` is a copy."""
        numbered = defaultdict(list)
        for name in sorted(name for name in entries if not is_index(name)):
            number = names.step_number(name)
            if number is not None and lowest <= number and (oldest is None or number < oldest):
                numbered[number].append(name)
        is_empty = oldest is None
        for number in sorted(numbered, reverse=True):
            inspected = (self._inspect(number, name, entries) for name in numbered[number])
            found = [x for x in inspected if x.status in (Status.COMMITTED, Status.UNPROVEN)]
            if len(found) > 1 and is_empty:
                raise UsageError(
                    f"{self.place} holds step {number} under two names, {found[0].place.name} and "
                    f"{found[1].place.name}. Pass the one to restore, or move the other away."
                )
            if found and is_empty:
                self._require_one_series(found[0].place.name, numbered, entries)
            is_empty = is_empty and not found
            yield from found if len(found) == 1 else ()
        if is_empty and not lowest:  # One file of Flax's, whatever its name, is a run of one step.
            files = (self.place / x for x in entries if not (entries[x] or names.is_withdrawn(x)))
            if len(lone := list(filter(listing.is_msgpack, files))) == 1:
                yield Found(0, lone[0], Status.COMMITTED)

    def _require_one_series(
        self, name: str, numbered: dict[int, list[str]], entries: Entries
    ) -> None:
        """In `step500_acc_91` or `10-30-59`, the last number does not tell which is the latest."""
        for other in itertools.chain.from_iterable(numbered.values()):
            prefixes = {names.prefix_of(name), names.prefix_of(other)}
            is_unordered = len(prefixes) > 1 and any(map(str.isdigit, "".join(prefixes)))
            if is_unordered and self._inspect(0, other, entries).is_committed:
                raise UsageError(
                    f"{self.place} holds {name} and {other}, whose names do not tell which is "
                    "later. Pass the one to restore, or rename each to its step."
                )

    def passed_over(self, step: int) -> list[str]:
        """Steps with a prefix that lie above `step`, which `scan` takes for copies."""
        entries = self.entries()
        prefixed = [name for name in entries if not is_index(name)] if str(step) in entries else []
        later = (name for name in prefixed if (names.step_number(name) or 0) > step)
        return [name for name in later if self._inspect(0, name, entries).is_committed]

    def _inspect(self, number: int, name: str, entries: Entries) -> Found:
        place = self.place / name
        return Found(number, place, self.commits.status(place, entries[name]))

    def latest(self) -> Found | None:
        """Looks again if a writer may have committed one step and deleted another meanwhile."""
        before = None
        for _ in range(_MAX_LOOKS):
            seen = list(until_committed(self.scan(entries := self.entries())))
            latest = next((found for found in seen if found.is_committed), None)
            top = max((int(name) for name in entries if is_index(name)), default=0)
            if (latest and latest.number >= top) or (entries, seen) == before:
                break
            before = entries, seen
        require_proven(seen)
        return latest

    def find(self, step: int | None) -> Place:
        """The step to restore. The directory may be a step, a bare tree or a file itself."""
        entries = self.place.list()
        if listing.is_checkpoint(self.place, entries):
            return listing.step_of(self._itself(step, entries is not None))
        if entries is None and self.place.walk():
            self._refuse_unreadable([(self.place, False)])
            raise CheckpointNotFoundError(f"There is no checkpoint at {self.place}: it is a file.")
        if step is None and (latest := self.latest()):
            return latest.place
        wanted = {x: kind for x, kind in (entries or {}).items() if names.step_number(x) == step}
        for found in self.scan(
            wanted if step and str(step) in wanted else entries or {}, step or 0
        ):
            if found.number == step:
                require_proven([found])
                if not found.is_committed:
                    raise DamageError(f"Step {step} in {self.place} was never committed.")
                return found.place
        raise self.not_found(step)

    def _itself(self, step: int | None, is_folder: bool) -> Place:
        if step is not None and step != names.step_number(self.place.name):
            raise CheckpointNotFoundError(f"{self.place} is one checkpoint, and not step {step}.")
        # Whoever names a bare tree vouches for it.
        is_unfinished = self.commits.status(self.place, is_folder) is Status.UNFINISHED
        if names.STAGING_SUFFIX in self.place.name or is_unfinished:
            raise DamageError(f"{self.place} was never committed, so it may be half-written.")
        return self.place

    def not_found(self, step: int | None) -> CheckpointNotFoundError:
        committed = (found for found in self.scan(self.entries()) if found.is_committed)
        if steps := [found.number for found in itertools.islice(committed, 10)]:
            latest = ", ".join(map(str, reversed(steps)))
            return CheckpointNotFoundError(
                f"{self.place} has no step {step}; its latest are {latest}."
            )
        self.require_empty([])
        if entries := self.place.list():
            problem = f"holds no committed step, only {', '.join(sorted(entries)[:5])}"
        else:
            problem = "does not exist" if entries is None else "is empty"
        return CheckpointNotFoundError(f"There is no checkpoint at {self.place}: it {problem}.")

    def require_empty(self, unfinished: Sequence[Found]) -> None:
        """Of a run without a committed step: raises if it has, or ever had, a checkpoint."""
        for found in unfinished:
            claim, files = read_claim(found.place), found.place.list() or {}
            if isinstance(self.commits, ByMarker):  # Then a first save may have been cut short.
                was_whole = not claim.is_first if claim else len(unfinished) > 1 and bool(files)
            else:
                was_whole = bool(files) and (
                    names.STEP_METADATA in files or not (claim and claim.is_first)
                )
            if was_whole:
                raise self._not_empty(f"{found.place.name}, which is not a whole checkpoint")
        entries = self.entries()
        for name in sorted(entries):
            if names.was_committed(name) and not self._is_emptied(name, entries):
                raise self._not_empty(f"{name}, which was set aside")
        cut_short = {found.place.name for found in self.scan(entries)}
        others = (x for x in sorted(entries) if x not in cut_short and not names.is_withdrawn(x))
        self._refuse_unreadable((self.place / name, entries[name]) for name in others)

    def _is_emptied(self, name: str, entries: Entries) -> bool:
        """Some object stores go on listing a folder that holds no file any more."""
        return entries[name] and (self.place / name).list() is None

    def _not_empty(self, what: str) -> DamageError:
        return DamageError(
            f"{self.place} has no committed step, but it holds {what}. To start from nothing, "
            "move that away."
        )

    def _refuse_unreadable(self, candidates: Iterable[tuple[Place, bool]]) -> None:
        for place, writer in filter(None, itertools.starmap(listing.find_checkpoint, candidates)):
            mend = "Pass it, or the folder of its steps, as the directory to restore"
            if writer == "Equinox":
                mend = "It holds no names, so load it with Equinox and save that state"
            raise UsageError(
                f"{place} looks like a checkpoint that {writer} wrote, and is no step of a run. "
                f"{mend}. To start from nothing, move it away."
            )

    def require_new(self, step: int, entries: Entries) -> Found | None:
        """Returns the latest step, which lies below `step`."""
        latest = next((found for found in self.scan(entries) if found.is_committed), None)
        if latest is None or latest.number < step or names.step_number(latest.place.name) is None:
            return latest
        if latest.number == step or self.commits.status(self.place / str(step)) is Status.COMMITTED:
            raise StepError(
                f"Step {step} exists already in {self.place}, and is never overwritten."
            )
        raise StepError(
            f"Step {step} lies below the latest step in {self.place}, {latest.number}. To go back, "
            "use `rollback`, or save to a new directory."
        )


def _require_no_dangling_link(place: Place) -> None:
    while place.list() is None and not place.walk():
        if place.is_link():
            raise StorageError(f"{place} is a link to nowhere. Is its disk mounted?")
        place = place.parent


def require_undeleted(step: Place, *, patient: bool) -> None:
    """After a failed read. A missing file is damage only while its step is still committed."""
    with contextlib.nullcontext() if patient else retries.at_once():
        entries = step.list()
        is_gone = (
            not step.walk()
            if entries is None
            else names.CLAIM in entries and names.COMMIT_MARKER not in entries
        )
        if is_gone:
            raise StepDeletedError(f"{step} was deleted while it was being read.") from None


def until_committed(steps: Iterator[Found]) -> Iterator[Found]:
    for found in steps:
        yield found
        if found.is_committed:
            return


def require_proven(steps: Iterable[Found]) -> None:
    for place in (found.place for found in steps if found.status is Status.UNPROVEN):
        if place.is_link():
            raise StorageError(f"{place} is a link to nowhere. Mount its disk, or remove the link.")
        raise DamageError(
            f"{place} has no {names.COMMIT_MARKER}, so it may be half-written. If it is whole, "
            "create that file in it. Otherwise move it away."
        )
