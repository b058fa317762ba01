"""The `check-resume` command, which checks that a killed trainer resumes exactly."""

import contextlib
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from schemagen.cli import CLEAN, COULD_NOT_RUN, FINDINGS
from schemagen.errors import UsageError
from schemagen.tools.check_resume.attempts import PLACEHOLDER, NoVerdictError, Trainer
from schemagen.tools.check_resume.proof import check_resume

_EXAMPLE = "schemagen check-resume -- python train.py --workdir {run}"
_PREFIX = "schemagen-check-resume-"


def run_check_resume(arguments: Namespace) -> int:
    """Runs the user's command with and without a kill, and prints whether the runs agree."""
    command = _parse_command(arguments.command)
    if not arguments.timeout > 0:
        raise UsageError(f"`--timeout` is a positive number of seconds, not {arguments.timeout:g}.")
    if arguments.at is not None and arguments.at < 0:
        raise UsageError(f"`--at` is the number of a checkpoint, not {arguments.at}.")
    # The handlers outlast the folder, so that a second Ctrl-C does not cut its removal short.
    with contextlib.ExitStack() as handlers, _scratch(arguments.keep) as scratch:
        trainer = Trainer(command, scratch, arguments.timeout, _say)
        handlers.enter_context(_handling_signals(trainer.interrupt))
        try:
            verdict = check_resume(trainer, arguments.at, set(arguments.ignore), _say)
        except NoVerdictError as error:
            _say(f"No verdict. {error}")
            return COULD_NOT_RUN
        print(verdict.text, flush=True)
    return CLEAN if verdict.is_exact else FINDINGS


def _parse_command(words: list[str]) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise UsageError(f"Give the command that trains, as in `{_EXAMPLE}`.")
    if not any(PLACEHOLDER in word for word in words):
        raise UsageError(
            f"The command has no {PLACEHOLDER}, which stands for the folder that it saves in, as "
            f"in `{_EXAMPLE}`."
        )
    return words


@contextlib.contextmanager
def _scratch(keep: bool) -> Iterator[Path]:
    """Yields a temporary folder for the runs, and removes it afterwards unless `keep` is set."""
    if not keep:
        with tempfile.TemporaryDirectory(prefix=_PREFIX) as temporary:
            yield Path(temporary).resolve()
        return
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    try:
        yield folder
    finally:
        _say(f"The runs and their output are kept in {folder}")


@contextlib.contextmanager
def _handling_signals(handler: Callable[..., None]) -> Iterator[None]:
    """Sends the signals that would end the process to `handler`, unless they are ignored."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) != signal.SIG_IGN:  # `nohup` ignores SIGHUP on purpose.
                previous = signal.signal(number, handler)
                stack.callback(signal.signal, number, previous)
        yield


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
