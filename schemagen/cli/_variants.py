"""The variants that a verb with `--variant` may choose from."""

from schemagen.errors import UsageError
from schemagen.schema.checks.subject import Subject
from schemagen.schema.compiler.project import ProjectError
from schemagen.schema.locks import UNNAMED


def candidates(subject: Subject, name: str | None) -> list[Subject]:
    variants = subject.variants()
    schema = subject.spec.name
    if subject.variant == UNNAMED:
        if name is not None:
            raise UsageError(f"Schema {schema!r} has no variants, so leave out --variant.")
        return variants
    if name is not None:
        known = ", ".join(each.variant for each in variants)
        variants = [each for each in variants if each.variant == name]
        if not variants:
            raise UsageError(f"Schema {schema!r} has no variant {name!r}; choose from {known}.")
    for each in variants:
        if each.lock is None:
            raise ProjectError(
                f"The variant {each.variant} of {schema!r} is not locked. Run `schemagen lock`."
            )
    return variants
