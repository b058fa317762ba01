"""`schemagen copy RUN_OR_STEP OUT`."""

from argparse import Namespace

from schemagen.cli import CLEAN
from schemagen.cli._shared import split_list
from schemagen.cli._tables import size
from schemagen.tools.sharing.copying import copy


def run(arguments: Namespace) -> int:
    only = None if arguments.only is None else split_list(arguments.only)
    step = copy(
        arguments.source,
        arguments.out,
        only=only,
        base=arguments.base,
        with_config=arguments.with_config,
        compress=arguments.compress,
        commit_file=arguments.commit_file,
    )
    print(f"Wrote {step.path}, {size(step.nbytes)}.")
    return CLEAN
