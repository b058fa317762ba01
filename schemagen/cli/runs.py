"""The commands that work on a run: `diff`, `prune`, `rollback`, `copy` and `average`.

Only those that read arrays import JAX, and they do so when they are called.
"""

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from schemagen.checkpoint.restore.origins import Origin
from schemagen.cli import CLEAN, FINDINGS
from schemagen.cli.common import (
    candidates,
    print_json,
    project_of,
    require_schema,
    size,
    split_list,
)
from schemagen.errors import UsageError, count, printable, printable_lines
from schemagen.history.retention import Best, as_step
from schemagen.storage.run import Run
from schemagen.tools.diff import Difference, diff
from schemagen.tools.labels import labelled_by_lock, labelled_by_run
from schemagen.tools.pruning import Pruned, prune


def run_diff(arguments: Namespace) -> int:
    """Prints the leaves, extras and config keys in which two checkpoints differ."""
    found = diff(arguments.a, arguments.b, values=arguments.values)
    rows = found.leaves + found.others
    if arguments.format == "json":
        print_json({"differences": [row._asdict() for row in rows]})
    else:
        for row in found.leaves:
            print(printable(f"{row.path}: {_describe(row)}"))
        for row in found.others:
            print(printable(f"{row.change} {row.path}: {_describe(row)}"))
    others = ""
    if found.others:
        others = f", and in {count(len(found.others), 'key')} of their extras and configs"
    print(f"They differ in {count(len(found.leaves), 'leaf')}{others}.", file=sys.stderr)
    return FINDINGS if rows else CLEAN


def _describe(row: Difference) -> str:
    if row.a is None:
        return f"only in B, {row.b}"
    if row.b is None:
        return f"only in A, {row.a}"
    if row.change != "values":
        return f"{row.a} in A, {row.b} in B"
    if row.largest is None:
        return "other values"
    return f"other values, by up to {row.largest:.6g}, and by {row.relative:.3g} of A's norm"


# METRIC[:N][:min|max]. The suffixes are matched at the end, since a metric may contain a colon.
_BEST = re.compile(r"(?P<metric>.+?)(\s*:\s*(?P<n>[0-9]+))?(\s*:\s*(?P<mode>min|max))?", re.I)


def run_prune(arguments: Namespace) -> int:
    """Prunes a run or a folder of runs, and prints what was kept, deleted and thinned."""
    pruned = prune(
        arguments.run,
        keep=arguments.keep,
        keep_every=arguments.keep_every,
        keep_best=[_parse_best(text) for text in arguments.keep_best],
        thin=arguments.thin,
        forget_policy=arguments.forget_policy,
        set_aside=arguments.set_aside,
        dry_run=arguments.dry_run,
        commit_file=arguments.commit_file,
    )
    for name, each in (pruned.runs or {"": pruned}).items():
        _print_pruned(f"{name}/" if name else "", each, arguments.dry_run)
    print(_summarize_pruned(pruned, arguments))
    for name, error in pruned.failed.items():
        print(printable_lines(f"schemagen: {name} was not pruned. {error}"), file=sys.stderr)
    return FINDINGS if pruned.failed else CLEAN


def _verbs(dry_run: bool) -> tuple[str, str]:
    return ("Would delete", "Would thin") if dry_run else ("Deleted", "Thinned")


def _print_pruned(prefix: str, pruned: Pruned, dry_run: bool) -> None:
    for step, reasons in pruned.kept.items():
        print(printable(f"Kept {prefix}{step}: {', '.join(reasons)}"))
    for verb, sizes in zip(_verbs(dry_run), (pruned.deleted, pruned.thinned), strict=True):
        for name, nbytes in sizes.items():
            print(printable(f"{verb} {prefix}{name}, {size(nbytes)}"))


def _summarize_pruned(pruned: Pruned, arguments: Namespace) -> str:
    delete, thin = _verbs(arguments.dry_run)
    done = []
    if pruned.deleted:
        done.append(f"{delete} {count(len(pruned.deleted), 'folder')}")
    if pruned.thinned:
        done.append(f"{thin} {count(len(pruned.thinned), 'checkpoint')}")
    if done:
        return f"{' and '.join(done).capitalize()}, which frees {size(pruned.nbytes)}."
    if arguments.thin:
        return "No whole checkpoint stays only by --keep-every or --keep-best, so none is thinned."
    if arguments.keep or arguments.keep_every or arguments.keep_best or arguments.set_aside:
        return "There is nothing to delete."
    return "Nothing is deleted without --keep, --keep-every, --keep-best or --set-aside."


def _parse_best(text: str) -> Best:
    match = _BEST.fullmatch(text.strip())
    if match is None:
        raise UsageError(f"--keep-best takes METRIC[:N][:min|max], such as loss:3, not {text!r}.")
    mode: Any = match["mode"] and match["mode"].lower()
    return Best(match["metric"], int(match["n"] or 1), mode)


def run_rollback(arguments: Namespace) -> int:
    """Sets aside the checkpoints after a step, and prints their new names."""
    from schemagen.tools.verify import roll_back

    aside = roll_back(Run(arguments.run, arguments.commit_file), as_step(arguments.step))
    done = f"Set aside as {', '.join(aside)}." if aside else "No checkpoint lies after it."
    print(f"{arguments.run} goes on from step {arguments.step}. {done}")
    return CLEAN


def run_copy(arguments: Namespace) -> int:
    """Copies a checkpoint to another run, and prints its path and size."""
    from schemagen.tools.sharing.copying import copy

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


def run_average(arguments: Namespace) -> int:
    """Writes the mean of several checkpoints to another run, and prints its path and size."""
    from schemagen.tools.sharing.averaging import write_mean

    numbers = None if arguments.steps is None else _parse_steps(arguments.steps)
    source, out = Run(arguments.run), Run(arguments.out, arguments.commit_file)
    label = _labeller(arguments) if arguments.schema else labelled_by_run
    step = write_mean(
        source,
        out,
        arguments.last,
        numbers,
        compress=arguments.compress,
        with_config=arguments.with_config,
        label=label,
    )
    averaged = ", ".join(map(str, step.provenance["averaged"]))
    print(f"Wrote {step.path}, {size(step.nbytes)}, with the mean of steps {averaged}.")
    return CLEAN


def _labeller(arguments: Namespace) -> Callable[[Origin], Origin]:
    """Returns a function that gives another writer's leaves their roles under `--schema`."""
    from schemagen.schema.checks.subject import closest_variant

    variants = candidates(require_schema(project_of(arguments), arguments.schema), None)

    def label(origin: Origin) -> Origin:
        subject = variants[0]
        if len(variants) > 1:
            subject = closest_variant(variants, origin.manifest.inventory)
        if subject.lock is None:
            raise UsageError(f"Schema {arguments.schema!r} has no lock. Run `schemagen lock`.")
        locked = replace(subject.lock.inventory, leaves=tuple(subject.leaves))
        return labelled_by_lock(subject.spec, locked, origin)

    return label


def _parse_steps(text: str) -> list[int]:
    try:
        return [int(word) for word in split_list(text)]
    except ValueError:
        raise UsageError(f"--steps takes numbers, such as 100,200,300, not {text!r}.") from None
