"""`schemagen map SOURCE --schema NAME`."""

import math
import sys
from argparse import Namespace

from schemagen.checks.subject import Subject
from schemagen.cli import CLEAN
from schemagen.cli._shared import project_of, require_schema
from schemagen.cli._variants import candidates
from schemagen.core.errors import UsageError
from schemagen.core.mappings.draft import draft
from schemagen.core.mappings.resolution import WEIGHTS
from schemagen.runtime.store.published import open_published


def run(arguments: Namespace) -> int:
    schema = require_schema(project_of(arguments), arguments.schema)
    variants = candidates(schema, arguments.variant)
    if variants[0].lock is None:
        raise UsageError(f"A draft needs the leaves of {schema.spec.name}. Run `schemagen lock`.")
    shapes = {name: form.shape for name, form in open_published(arguments.source).forms.items()}
    published = sum(map(math.prod, shapes.values()))
    subject = min(variants, key=lambda variant: abs(_count_weights(variant) - published))
    if len(variants) > 1:
        print(
            f"This draft is for the variant {subject.variant}, whose number of weights is the "
            "nearest. Choose another with --variant.",
            file=sys.stderr,
        )
    lines = [f"    {line}" for line in draft(shapes, subject.leaves)]
    print("[", *lines, "]", sep="\n")
    print(
        'Check each GUESS, then put the list in `Options(mappings={"hf": [...]})`. Shapes cannot '
        "show a wrong permutation, so compare the model's outputs with the original's.",
        file=sys.stderr,
    )
    return CLEAN


def _count_weights(subject: Subject) -> int:
    return sum(math.prod(leaf.shape) for leaf in subject.leaves if leaf.role in WEIGHTS)
