"""The lint rule on settings that lie in the state."""

from collections.abc import Iterator

from schemagen.plan import layouts
from schemagen.plan.paths import spell
from schemagen.plan.saved_settings import mend
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.subject import Subject


def saved_settings(subject: Subject) -> Iterator[Finding]:
    if subject.lock is None:
        return
    layout = layouts.named(subject.lock.inventory.layout)
    faults = []
    for leaf in subject.leaves:
        if leaf.is_saved_setting:
            cause = f"{spell(leaf.path)} is a setting, so a resume would override a new value"
            faults.append((leaf, f"{cause}; {mend([leaf.path], layout)}"))
    yield from subject.at_leaves("saved-setting", faults)
