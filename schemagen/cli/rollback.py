"""`schemagen rollback RUN STEP`."""

from argparse import Namespace

from schemagen.cli import CLEAN
from schemagen.history.step_numbers import as_step
from schemagen.storage.run import Run
from schemagen.tools.soundness import roll_back


def run(arguments: Namespace) -> int:
    aside = roll_back(Run(arguments.run, arguments.commit_file), as_step(arguments.step))
    done = f"Set aside as {', '.join(aside)}." if aside else "No step lies after it."
    print(f"{arguments.run} goes on from step {arguments.step}. {done}")
    return CLEAN
