"""What a schema's variants need beyond the checks of each one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from schemagen.plan.inventory import Inventory
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.subject import Subject

# A selector or an entry of a mapping is of use if one variant needs it.
_ONLY_IF_SHARED = frozenset({"unused-selector", "unused-entry"})


def merge_findings(by_variant: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Reports each finding once. It names its variants, unless it is the same in all."""
    if len(by_variant) == 1:
        (findings,) = by_variant.values()
        return list(findings)
    groups: dict[tuple[str, str], dict[str, Finding]] = defaultdict(dict)
    for variant, findings in by_variant.items():
        for finding in findings:
            groups[finding.rule, finding.topic or finding.message].setdefault(variant, finding)

    merged = []
    for (rule, _), group in groups.items():
        if len(group) == len(by_variant) or rule not in _ONLY_IF_SHARED:
            merged.append(_merge_group(group, len(by_variant)))
    return merged


def _merge_group(group: Mapping[str, Finding], variant_count: int) -> Finding:
    first, *_ = group.values()
    same = [name for name, finding in group.items() if finding.message == first.message]
    if len(same) == variant_count:
        return first
    label = _name_variants(same)
    similar = [name for name in group if name not in same]
    if similar:
        label += f"; likewise in {', '.join(similar)}"
    return first._replace(message=f"{first.message} ({label})")


def _name_variants(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"variant {names[0]}"
    return f"variants {', '.join(names)}"


def plan_restore(subject: Subject, stored: Inventory) -> Plan:
    return resolve(Request(subject.spec, stored, subject.inventory))


def closest_variant(variants: Sequence[Subject], stored: Inventory) -> Subject:
    """The one that a checkpoint fits best. Each must have a lock, if there are several."""
    if len(variants) == 1:
        return variants[0]

    def distance(subject: Subject) -> tuple[int, int]:
        plan = plan_restore(subject, stored)
        return len(plan.problems), count_changes(plan)

    return min(variants, key=distance)


def count_changes(plan: Plan) -> int:
    """How many leaves a restore would not take whole from the checkpoint."""
    resized = sum(load.resized for load in plan.loads)
    return resized + len(plan.cast) + len(plan.initialized) + len(plan.ignored)
