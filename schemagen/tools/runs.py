"""A run as a whole: its steps, and why each is kept."""

from typing import NamedTuple

from schemagen.checkpoint.step_info import READERS, StepInfo, read_info
from schemagen.history.changes import History
from schemagen.history.retention import Facts, Policy, retain
from schemagen.storage import names
from schemagen.storage.listing import Found
from schemagen.storage.run import Run
from schemagen.threads import map_ahead


class Row(NamedTuple):
    info: StepInfo
    facts: Facts
    reasons: list[str]  # Why it is kept. None are left for a step that is due for deletion.


class Overview(NamedTuple):
    steps: list[Row]
    unfinished: list[str]
    set_aside: list[str]


def overview(run: Run, history: History) -> Overview:
    """`history` is the latest step's, whose policy decides."""
    entries = run.entries()
    found = list(run.scan(entries))
    committed = [step for step in reversed(found) if step.is_committed]
    rows = [row for row in map_ahead(_read_row, committed, READERS) if row is not None]
    kept = retain([row.facts for row in rows], history.policy or Policy(), history.former_policies)
    unfinished = [step.place.name for step in found if not step.is_committed]
    unfinished += [name for name in entries if names.STAGING.fullmatch(name)]
    return Overview(
        steps=[row._replace(reasons=kept.get(row.facts.step, [])) for row in rows],
        unfinished=sorted(unfinished),
        set_aside=sorted(name for name in entries if names.ASIDE.fullmatch(name)),
    )


def _read_row(found: Found) -> Row | None:
    described = read_info(found)
    if described is None:
        return None
    info, manifest = described
    if manifest is None:
        return Row(info, Facts(found.number, {}, None, is_ours=False), [])
    return Row(info, manifest.facts(found.number), [])
