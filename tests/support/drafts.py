"""Uses a draft as a user would: prints it, pastes it into the schema, and imports through it."""

import re

from tests.support.project import generate


def drafted(project, source, factory, fields):
    """What `schemagen map` prints for the state that `factory` makes."""
    project.schema(fields, f"factory={factory!r}")
    project.ok("build")
    project.ok("lock")
    return project.ok("map", source, "--schema", "job").out


def accept_comments(draft):
    """Turns each Skip and Add that the draft only offers into an entry."""
    return re.sub(r"(?m)^    # (?=Skip\(|Add\()", "    ", draft)


def module_with(draft, fields):
    return generate(fields, f'mappings={{"hf": {draft}}}')
