"""The public errors and warnings of schemagen, and helpers that format and log messages."""

import difflib
import inspect
import logging
import os
import re
import time
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType

_CI_COMMAND = re.compile(r"^(\s*)(?=::)")
_PACKAGE = os.path.dirname(__file__) + os.sep


class SchemagenError(Exception):
    """The base of every error.

    Attributes:
        problems: one line per offending leaf. The message shows a screenful of them.
    """

    def __init__(self, message: str, problems: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.problems = tuple(problems)


class SchemaError(SchemagenError):
    """A schema or an edit is invalid."""


class UsageError(SchemagenError):
    """An argument or a setting is invalid."""


class RoutingError(SchemagenError):
    """A leaf belongs to no collection, or to two."""

    has_ties = False  # Whether some leaf belongs to two collections, and not to none.


class StateError(SchemagenError):
    """A state or target holds something that cannot be saved or restored."""


class MismatchError(SchemagenError):
    """A checkpoint is whole, but does not fit the target."""


class ConfigError(MismatchError):
    """The config differs from the one that the checkpoint was saved with, or between hosts."""


class VersionError(SchemagenError):
    """A checkpoint, lock or generated module comes from a version that this one cannot read."""


class CheckpointNotFoundError(SchemagenError):
    """There is no checkpoint at the given place."""


class DamageError(SchemagenError):
    """A stored file is missing, unreadable or does not match its checksum."""


class StepError(SchemagenError):
    """A checkpoint cannot be saved, because its step exists already or lies below the latest."""


class StorageError(SchemagenError):
    """Writing, reaching the storage or reaching another host failed."""


class Preempted(SystemExit):
    """A signal of preemption was answered with a checkpoint, and training is unfinished.

    It ends the process with exit code 75, so the code after the loop never takes a half-trained
    model for the final one, and a scheduler can tell that it should start the job again.
    """

    def __init__(self, code: int = 75) -> None:
        super().__init__(code)


class SchemagenWarning(UserWarning):
    """State was initialised, ignored or set aside; the message names it."""


def warn(message: str) -> None:
    """Issues a SchemagenWarning at the nearest caller outside schemagen and generated code."""
    level = 1
    frame = inspect.currentframe()
    while frame and _is_ours(frame):
        level += 1
        frame = frame.f_back
    warnings.warn(message, SchemagenWarning, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    is_generated = "_SCHEMA" in frame.f_globals  # Every generated module defines it.
    return is_generated or frame.f_code.co_filename.startswith(_PACKAGE)


def log(event: str, step: int, where: object, size: int, start: float) -> None:
    """Logs a finished operation with its size and duration since `start`, a `perf_counter` time."""
    seconds = time.perf_counter() - start
    logger = logging.getLogger("schemagen")
    logger.info("%s step %d at %s: %d bytes in %.3f s", event, step, where, size, seconds)


def listing(lines: Sequence[str], limit: int = 20) -> str:
    """Returns `lines` as an indented list to append to a heading, cut off after `limit`."""
    shown = list(lines[:limit])
    if len(lines) > limit:
        shown.append(f"... and {len(lines) - limit} more")
    return "".join(f"\n  {printable(line)}" for line in shown)


def printable(text: str) -> str:
    """Escapes a text so that it cannot start a line, control a terminal or command a CI runner."""
    if not text.isprintable():
        text = "".join(map(_printable_character, text))
    return _CI_COMMAND.sub(r"\1\\", text)


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def printable_lines(text: str) -> str:
    """Escapes each line of a text as `printable` does, and keeps the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns `; did you mean 'x'?`, or nothing if no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    if not close:
        return ""
    return f"; did you mean {close[0]!r}?"


def count(number: int, noun: str) -> str:
    """Returns a number with its noun in the singular or plural, such as "2 leaves"."""
    if number == 1:
        return f"1 {noun}"
    if noun == "leaf":
        return f"{number:,} leaves"
    return f"{number:,} {noun}s"


def summarize(error: BaseException) -> str:
    """Returns the type and message of another library's exception as one short line."""
    first_line = str(error).strip().partition("\n")[0]
    # TensorStore appends its whole spec and stack in brackets.
    text = first_line.partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
    if not text:
        return type(error).__name__
    return f"{type(error).__name__}: {text[:300]}"


def how_to_install(extra: str) -> str:
    """Returns a sentence that says how to install an optional extra.

    It installs by path, since the name `schemagen` on the package index is another project's.
    """
    return f'In a clone of schemagen, run `pip install ".[{extra}]"`.'
