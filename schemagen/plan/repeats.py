"""Edits that a run has been through, and that stay in its script.

They are skipped. One applies again only to the leaves that do not fit without it, as a Resize does
when the vocabulary grows a second time.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Leaf
from schemagen.plan.planner import Fault, Plan, Request
from schemagen.plan.resolve import resolve


def resolve_skipping(request: Request, applied: Iterable[str]) -> Plan:
    """`applied` has the text of each edit that the step descends from."""
    new = _not_yet_applied(request.edits, applied)
    without = resolve(replace(request, edits=new))
    has_bad_edit = any(problem.fault is Fault.EDIT for problem in without.problems)
    if not without.problems or new == request.edits or has_bad_edit:
        return without
    again = resolve(replace(request, repeated=frozenset(request.edits).difference(new)))
    return _mend(without, again) or without


def _not_yet_applied(edits: Iterable[Edit], applied: Iterable[str]) -> tuple[Edit, ...]:
    done = Counter(applied)
    remaining = []
    for edit in edits:
        if done[repr(edit)] > 0:
            done[repr(edit)] -= 1
        else:
            remaining.append(edit)
    return tuple(remaining)


def _mend(without: Plan, again: Plan) -> Plan | None:
    """Takes the leaves that did not fit from the plan with all edits, if that disturbs no other."""
    misfits = {problem.path for problem in without.problems}
    if any(problem.path is None or problem.path in misfits for problem in again.problems):
        return None
    left_over: set[Leaf] = set()
    for path, source in without.sources.items():
        if path in misfits:
            left_over.update(source.stored())
    taken = again.frozen | {load.wanted.path: load.source for load in again.loads}
    for path, taken_from in taken.items():
        if taken_from is not None and (path in misfits) != (taken_from.leaf in left_over):
            return None
    loads = [load for load in again.loads if load.wanted.path in misfits]
    frozen = {path: source for path, source in again.frozen.items() if path in misfits}
    initialized = [path for path in again.initialized if path in misfits]
    return replace(
        without,
        request=again.request,
        loads=without.loads + loads,
        frozen=without.frozen | frozen,
        initialized=without.initialized + initialized,
        problems=[],
    )
