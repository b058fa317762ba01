"""`schemagen export CHECKPOINT OUT --schema NAME`."""

import sys
from argparse import Namespace
from dataclasses import replace

from schemagen.checkpoint.readers import describe
from schemagen.cli import CLEAN
from schemagen.cli._shared import project_of, require_schema, split_list
from schemagen.cli._variants import candidates
from schemagen.schema.checks.variants import closest_variant
from schemagen.storage.run import Run
from schemagen.weights.export.settings import Settings
from schemagen.weights.export.stored import export_checkpoint


def run(arguments: Namespace) -> int:
    project = project_of(arguments)
    variants = candidates(require_schema(project, arguments.schema), arguments.variant)
    subject = variants[0]
    if len(variants) > 1:
        stored = describe(Run(arguments.checkpoint).find(None)).manifest.inventory
        subject = closest_variant(variants, stored)
    locked = None
    if subject.lock is not None:
        locked = replace(subject.lock.inventory, leaves=tuple(subject.leaves))
    settings = Settings(
        arguments.dtype,
        arguments.like,
        arguments.max_shard_size,
        arguments.adapter,
        arguments.also,
        _paths(arguments.leave_out),
    )
    with project.importable():  # For the functions that a Convert names.
        step = export_checkpoint(
            subject.spec,
            locked,
            arguments.checkpoint,
            arguments.out,
            arguments.mapping,
            settings,
            arguments.base,
        )
    print(f"Exported {step} to {arguments.out}.", file=sys.stderr)
    return CLEAN


def _paths(flags: list[str]) -> list[str]:
    return [path for flag in flags for path in split_list(flag)]
