"""Writes the error message for a failed plan: its problems in groups, and how to fix them."""

from collections.abc import Sequence

from schemagen.errors import MismatchError, count, listing
from schemagen.plan.advice import grown, suggest
from schemagen.plan.comparison import MAY_CHANGE_ADVICE, refusal
from schemagen.plan.edits import Accept, Drop, Edit, Resize, Stack, Unstack
from schemagen.plan.masking import has_digest
from schemagen.plan.paths import Path, format_path, section_of
from schemagen.plan.planner import CONFIG_FAULTS, EXTRA_FAULTS, STRUCTURE_FAULTS, Fault, Plan
from schemagen.plan.recount import Recount, find_recount

_SCREEN = 30  # About how many problems one message shows.


_NOTES = {
    Unstack: "The checkpoint has scanned (stacked) layers, and the target does not. ",
    Stack: "The target has scanned (stacked) layers, and the checkpoint does not. ",
    Resize: "Resize keeps each value at its index, and initialises the rest. ",
    Drop: "Drop discards stored values. ",
    Accept: "Accept lets old runs go on with the new code. ",
}


def group_problems(failed: Plan) -> str:
    """Returns a plan's problems as text, under one heading for each kind of fault."""
    groups = {}
    for fault in Fault:
        lines = [str(problem) for problem in failed.problems if problem.fault is fault]
        if lines:
            groups[fault] = lines
    limit = _SCREEN
    if len(failed.problems) > _SCREEN:
        limit = _SCREEN // len(groups)
    return "".join(f"\n{fault.value}:{listing(lines, limit)}" for fault, lines in groups.items())


def refusal_of(failed: Plan, where: str, unequal: Sequence[Path] | None = None) -> MismatchError:
    """Returns the error with which a job refuses a checkpoint.

    That is a ConfigError for a change that `accept=` would allow. A changed config comes first,
    since it is often why the leaves differ.
    """
    faults = {problem.fault for problem in failed.problems}
    if Fault.EDIT not in faults and not faults.isdisjoint(CONFIG_FAULTS):
        lines = _lines_by_key(failed, CONFIG_FAULTS)
        advice = MAY_CHANGE_ADVICE
        if has_digest(list(lines.values())):
            advice += " List a token that you rotate in `Options(secrets=[...])`."
        cause = f"{where} was saved with another config, so this would be another run"
        return refusal(cause, lines, advice)
    if faults.issubset(STRUCTURE_FAULTS):
        cause = (
            f"{where} has leaves of the same shapes, but in an optimizer state of another class or "
            "in another order"
        )
        other_way = "Or pass edits that `Rename` them, or `Drop` and `Add` them."
        return refusal(cause, _lines_by_key(failed, STRUCTURE_FAULTS), other_way)
    if faults == {Fault.EXTRA_REMOVED}:
        names = [path[-1] for path in failed.paths_with(Fault.EXTRA_REMOVED)]
        cause = f"A resume from {where} would leave these extras behind: {', '.join(names)}."
        return MismatchError("\n".join([cause, *_extras_advice(failed)]), names)
    return mismatch_error(failed, where, unequal)


def _lines_by_key(failed: Plan, faults: Sequence[Fault]) -> dict[Path, str]:
    """Returns a line for each problem with one of these faults, by the key that `accept=` takes."""
    lines = {}
    for fault, path, detail in failed.problems:
        if fault in faults and path is not None:
            key = path[len(section_of(path)) :]
            lines[key] = f"{format_path(key)}: {detail}"
    return lines


def mismatch_error(
    failed: Plan, where: str, unequal: Sequence[Path] | None = None
) -> MismatchError:
    """Returns the error for a checkpoint that does not fit the target, with advice.

    If the state is a stack of copies, as under `pmap`, `unequal` lists the leaves in which the
    copies differ. Without it, the advice names no such leaves.
    """
    message = f"{where} does not fit the target: {count(len(failed.problems), 'problem')}."
    message += group_problems(failed)
    message += _idle_note(failed)
    message += _edit_advice(failed)
    for advice in reshape_advice(failed, unequal) + _extras_advice(failed):
        message += f"\n{advice}"
    return MismatchError(message, map(str, failed.problems))


def _idle_note(failed: Plan) -> str:
    """Lists the migration edits that matched nothing, since a typo may be the real cause."""
    if not failed.idle or failed.request.is_guess:
        return ""
    lines = [repr(edit) for edit in failed.idle.values()]
    return f"\nThese edits of the schema's migrations match nothing in it:{listing(lines, 5)}"


def _edit_advice(failed: Plan) -> str:
    # Suggest nothing after a bad edit or an ambiguous tree, since it is unclear what differs.
    if any(problem.fault in (Fault.EDIT, Fault.AMBIGUOUS) for problem in failed.problems):
        return ""
    edits = suggest([failed]).edits
    if not edits:
        return ""
    lines = [f"{edit}," for edit in edits]
    return (
        f"\n{describe_edits(edits)}If that is what changed, declare these edits as a "
        f"migration in the schema, or pass them as `edits=`:{listing(lines, 12)}"
    )


def _extras_advice(failed: Plan) -> list[str]:
    names = [path[-1] for path in failed.paths_with(*EXTRA_FAULTS)]
    if not names:
        return []
    advice = (
        "Pass each iterator that the checkpoint has in `extras=`. To start these extras anew or "
        f"forget them, pass `fresh={names}` to `restore_or_init`, once."
    )
    if failed.request.spec.extras and failed.paths_with(Fault.EXTRA_REMOVED):
        advice += " To keep a stored extra, declare it in the schema."
    return [advice]


def acceptance_advice(failed: Plan) -> list[str]:
    """Returns lines of advice for the changes that an Accept may be the wrong answer to."""
    advice = []
    if failed.paths_with(Fault.KEY_CHANGED):
        advice.append(
            "If a default is never the same twice, as a timestamp is, or does not affect training, "
            "list its key in `Options(may_change=[...])` instead."
        )
    if failed.paths_with(Fault.CLASS_CHANGED):
        advice.append(
            "An Accept loads the old optimizer's values into the new one. To start that afresh, "
            "Drop and Add its path instead."
        )
    return advice


def reshape_advice(failed: Plan, unequal: Sequence[Path] | None = None) -> list[str]:
    """Returns lines of advice for the changed shapes that no edit can safely fix."""
    recount = find_recount(failed)
    if recount:
        return _recount_advice(recount, unequal)
    if len(failed.paths_with(Fault.RESHAPED)) == len(grown(failed)):  # A Resize fixes them all.
        return []
    return [
        "No edit is safe for a leaf that shrank, has other axes, or is no weight. Undo the change, "
        "or restore it with its old shape and convert it yourself. A Drop and an Add of its path "
        "start it afresh."
    ]


def _recount_advice(recount: Recount, unequal: Sequence[Path] | None) -> list[str]:
    """Returns lines of advice for a changed number of replicas or ensemble members."""
    stored, wanted = recount.copies
    lines = [
        f"The checkpoint holds {stored} copies of the state along a leading axis, and the target "
        f"has {wanted}. No edit changes their number.",
        f"If they are replicas for `pmap`, restore all {stored} and repeat them in turn. With "
        "`target` as the state that you build now:",
        "  def repeat(tree, n): return jax.tree.map(lambda x: x[jnp.arange(n) % len(x)], tree)",
        f"  restored = restore(directory, repeat(target, {stored}))",
        f"  state = jax.device_get(repeat(restored.state, {wanted}))  # So that `pmap` places it.",
        "Then loop with `manager.until(n, start=restored.number)`, and split any RNG key that "
        "should differ between devices.",
        f"If they are an ensemble under `vmap`, its members differ. Restore into a target of "
        f"{stored}, and then choose which to keep and how to start new ones.",
    ]
    if unequal:
        paths = [format_path(path) for path in unequal]
        lines.append(
            f"The copies differ in these leaves, so share them out yourself:{listing(paths)}"
        )
    if recount.exceptions:
        paths = [format_path(path) for path in recount.exceptions]
        lines.append(f"Do not repeat these, which have no such axis:{listing(paths, 8)}")
    return lines


def describe_edits(edits: Sequence[Edit]) -> str:
    """Returns a sentence for each kind of suggested edit that needs an explanation."""
    text = ""
    for kind, note in _NOTES.items():
        if any(isinstance(edit, kind) for edit in edits):
            text += note
    return text
