"""`schemagen average RUN OUT`."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from schemagen.checkpoint.restore.origins import Origin
from schemagen.cli import CLEAN
from schemagen.cli._shared import project_of, require_schema, split_list
from schemagen.cli._tables import size
from schemagen.cli._variants import candidates
from schemagen.errors import UsageError
from schemagen.schema.checks.variants import closest_variant
from schemagen.storage.run import Run
from schemagen.tools.sharing.averaging import labelled, write_mean


def run(arguments: Namespace) -> int:
    numbers = None if arguments.steps is None else _parse_steps(arguments.steps)
    source, out = Run(arguments.run), Run(arguments.out, arguments.commit_file)
    label = _labeller(arguments) if arguments.schema else lambda origin: origin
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
    variants = candidates(require_schema(project_of(arguments), arguments.schema), None)

    def label(origin: Origin) -> Origin:
        subject = variants[0]
        if len(variants) > 1:
            subject = closest_variant(variants, origin.manifest.inventory)
        if subject.lock is None:
            raise UsageError(f"Schema {arguments.schema!r} has no lock. Run `schemagen lock`.")
        locked = replace(subject.lock.inventory, leaves=tuple(subject.leaves))
        return labelled(subject.spec, locked, origin)

    return label


def _parse_steps(text: str) -> list[int]:
    try:
        return [int(word) for word in split_list(text)]
    except ValueError:
        raise UsageError(f"--steps takes numbers, such as 100,200,300, not {text!r}.") from None
