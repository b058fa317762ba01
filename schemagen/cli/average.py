"""`schemagen average RUN OUT`."""

from argparse import Namespace

from schemagen.cli import CLEAN
from schemagen.cli._shared import split_list
from schemagen.cli._tables import size
from schemagen.errors import UsageError
from schemagen.tools.sharing.new_steps import average


def run(arguments: Namespace) -> int:
    numbers = None if arguments.steps is None else _parse_steps(arguments.steps)
    step = average(
        arguments.run,
        arguments.out,
        last=arguments.last,
        steps=numbers,
        compress=arguments.compress,
        commit_file=arguments.commit_file,
    )
    averaged = ", ".join(map(str, step.provenance["averaged"]))
    print(f"Wrote {step.path}, {size(step.nbytes)}, with the mean of steps {averaged}.")
    return CLEAN


def _parse_steps(text: str) -> list[int]:
    try:
        return [int(word) for word in split_list(text)]
    except ValueError:
        raise UsageError(f"--steps takes numbers, such as 100,200,300, not {text!r}.") from None
