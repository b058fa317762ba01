"""`schemagen prune RUN`."""

import re
from argparse import Namespace
from typing import Any

from schemagen.cli import CLEAN
from schemagen.cli._tables import size
from schemagen.errors import UsageError, count, printable
from schemagen.history.retention import Best
from schemagen.tools.pruning import prune

# Read from the right, since a metric's name may hold a colon.
_BEST = re.compile(r"(?P<metric>.+?)(\s*:\s*(?P<n>[0-9]+))?(\s*:\s*(?P<mode>min|max))?", re.I)


def run(arguments: Namespace) -> int:
    pruned = prune(
        arguments.run,
        keep=arguments.keep,
        keep_every=arguments.keep_every,
        keep_best=[_parse_best(text) for text in arguments.keep_best],
        forget_policy=arguments.forget_policy,
        set_aside=arguments.set_aside,
        dry_run=arguments.dry_run,
        commit_file=arguments.commit_file,
    )
    for step, reasons in pruned.kept.items():
        print(printable(f"Kept {step}: {', '.join(reasons)}"))
    verb = "Would delete" if arguments.dry_run else "Deleted"
    for name, nbytes in pruned.deleted.items():
        print(f"{verb} {name}, {size(nbytes)}")
    if pruned.deleted:
        print(f"{verb} {count(len(pruned.deleted), 'folder')}, which frees {size(pruned.nbytes)}.")
    elif pruned.kept or arguments.set_aside:
        print("There is nothing to delete.")
    else:
        print("Nothing is deleted without --keep, --keep-every, --keep-best or --set-aside.")
    return CLEAN


def _parse_best(text: str) -> Best:
    match = _BEST.fullmatch(text.strip())
    if match is None:
        raise UsageError(f"--keep-best takes METRIC[:N][:min|max], such as loss:3, not {text!r}.")
    mode: Any = match["mode"] and match["mode"].lower()
    return Best(match["metric"], int(match["n"] or 1), mode)
