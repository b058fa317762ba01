"""`schemagen map SOURCE --schema NAME`."""

import sys
from argparse import Namespace

from schemagen.cli import CLEAN
from schemagen.cli._shared import project_of, require_schema
from schemagen.core.errors import UsageError
from schemagen.core.mappings.draft import draft
from schemagen.runtime.store.published import open_published


def run(arguments: Namespace) -> int:
    subject = require_schema(project_of(arguments), arguments.schema)
    if subject.lock is None:
        raise UsageError(f"A draft needs the leaves of {subject.spec.name}. Run `schemagen lock`.")
    shapes = {name: form.shape for name, form in open_published(arguments.source).forms.items()}
    lines = [f"    {line}" for line in draft(shapes, subject.leaves)]
    print("[", *lines, "]", sep="\n")
    print(
        'Check each GUESS, then put the list in `Options(mappings={"hf": [...]})`. Shapes cannot '
        "show a wrong permutation, so compare the model's outputs with the original's.",
        file=sys.stderr,
    )
    return CLEAN
