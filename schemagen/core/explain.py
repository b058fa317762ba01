"""Words a failed plan: every problem, grouped, and what to do about it."""

from collections.abc import Sequence

from schemagen.core.edits import Drop, Edit, Resize, Stack, Unstack
from schemagen.core.errors import MismatchError, count, listing
from schemagen.core.plan import Fault, Plan
from schemagen.core.suggest import grown, suggest

_SCREEN = 30


def group_problems(failed: Plan) -> str:
    groups = {f: [str(p) for p in failed.problems if p.fault is f] for f in Fault}
    groups = {fault: lines for fault, lines in groups.items() if lines}
    limit = _SCREEN if len(failed.problems) <= _SCREEN else _SCREEN // len(groups)
    return "".join(f"\n{fault.value}:{listing(lines, limit)}" for fault, lines in groups.items())


def mismatch_error(failed: Plan, where: str) -> MismatchError:
    message = f"{where} does not fit the target: {count(len(failed.problems), 'problem')}."
    message += group_problems(failed)
    unsettled = any(p.fault in (Fault.EDIT, Fault.AMBIGUOUS) for p in failed.problems)
    if edits := [] if unsettled else suggest(failed):
        message += (
            f"\n{describe_edits(edits)}If that is what changed, declare these edits as a "
            "migration in the schema, or pass them as `edits=`:"
            + listing([f"{edit}," for edit in edits], 12)
        )
    return MismatchError("\n".join([message, *reshape_advice(failed)]), map(str, failed.problems))


def reshape_advice(failed: Plan) -> list[str]:
    if len(failed.paths_with(Fault.RESHAPED)) == len(grown(failed)):
        return []
    return [
        "No edit keeps all the values of a leaf that shrank or has other axes. Undo the change, or "
        "start that leaf afresh with a Drop and an Add of its path."
    ]


def describe_edits(edits: Sequence[Edit]) -> str:
    notes = {
        Unstack: "The checkpoint has scanned (stacked) layers, and the target does not. ",
        Stack: "The target has scanned (stacked) layers, and the checkpoint does not. ",
        Resize: "Resize keeps each value at its index, and initialises the rest. ",
        Drop: "Drop discards stored values. ",
    }
    return "".join(note for kind, note in notes.items() if any(isinstance(e, kind) for e in edits))
