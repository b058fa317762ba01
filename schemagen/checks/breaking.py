"""Would checkpoints written at a git ref still restore? The planner of `restore` answers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from schemagen.checks import lock_checks, schema_checks
from schemagen.checks.baseline import read_baseline
from schemagen.checks.findings import Finding
from schemagen.checks.subject import Subject, load_all
from schemagen.compiler.project import Project, ProjectError
from schemagen.core.documents import Lock, decode_lock, history_of
from schemagen.core.edits import Edit
from schemagen.core.errors import DamageError, count
from schemagen.core.explain import describe_edits, reshape_advice
from schemagen.core.inventory import Inventory
from schemagen.core.paths import spell
from schemagen.core.plan import Fault, Load, Plan, Request
from schemagen.core.resolve import resolve
from schemagen.core.spec import Role
from schemagen.core.suggest import suggest

_RULES = {
    Fault.EDIT: "invalid-edit",
    Fault.AMBIGUOUS: "invalid-edit",
    Fault.RESHAPED: "leaf-reshaped",
    Fault.RETYPED: "leaf-retyped",
    Fault.ADDED: "leaf-added",
    Fault.REMOVED: "leaf-removed",
    Fault.UNSAVED: "leaf-no-longer-saved",
}


def breaking(project: Project, ref: str, retired: Collection[str] = ()) -> list[Finding]:
    baseline = read_baseline(project, ref)
    if not baseline:
        project.require_schemas()
    with project.importable():
        schemas, findings = load_all(project)
    present = {file.stem for file in project.schema_files()}
    for name in sorted(baseline.keys() - present - set(retired)):
        message = (
            f"checkpoints of {name!r} from {ref} have lost their schema. "
            f"If none is needed any more, pass `--retire {name}`"
        )
        findings.append(Finding(project.schemas / f"{name}.py", 1, "schema-removed", message))
    for schema in schemas:
        if schema.spec.name in baseline:
            subject = Subject(schema)
            findings += subject.without_ignored(_compare(subject, baseline[schema.spec.name], ref))
    return findings


def _compare(subject: Subject, old_lock: bytes | None, ref: str) -> Iterator[Finding]:
    if subject.lock_error or subject.outdated_leaves():
        yield from lock_checks.lock_is_usable(subject)
        yield from lock_checks.lost_leaves(subject)
        if subject.lock is None:
            return
    if subject.lock is None:
        yield _unchecked(subject, "the schema names no factory")
        return
    if old_lock is None:
        yield _unchecked(subject, f"it had no lock at {ref}")
        return

    old = subject.lock
    if old_lock != subject.lock_bytes:
        old = _decode(old_lock, f"{subject.schema.lock_file.name} at {ref}")
    yield from _edited_history(subject, old, ref)
    if subject.spec.migration_gaps(old.inventory.version):
        yield from schema_checks.migration_gaps(subject)
    elif old.inventory.version <= subject.spec.version:
        yield from _rehearse_restore(subject, old.inventory, subject.lock.inventory, ref)


def _unchecked(subject: Subject, cause: str) -> Finding:
    mend = 'To accept that, add "unchecked" to `ignore` in its Options'
    return subject.at("options", "unchecked", f"nothing can be compared, as {cause}. {mend}")


def _decode(lock: bytes, where: str) -> Lock:
    try:
        return decode_lock(lock, where)
    except DamageError as error:
        raise ProjectError(f"{error}. Compare against another ref.") from None


def _rehearse_restore(
    subject: Subject, old: Inventory, new: Inventory, ref: str
) -> Iterator[Finding]:
    """Plans how a checkpoint of the old state would restore into the new one."""
    stored = replace(old.persistent(), schema=subject.spec.name)
    routed = tuple(leaf for leaf in subject.leaves if leaf.role is not None)
    wanted = replace(new, leaves=routed)
    if stored == wanted.persistent() and stored.version == subject.spec.version:
        return  # Most changes leave most schemas alone.
    plan = resolve(Request(subject.spec, stored, wanted))
    yield from _stranded(subject, plan, ref)
    yield from _newly_frozen(subject, plan)
    yield from _moved_on_disk(subject, plan)


def _edited_history(subject: Subject, old: Lock, ref: str) -> Iterator[Finding]:
    rule, released = "migration-history-edited", old.inventory.version
    if subject.spec.version < released:
        message = f"the version went down from {released}, so checkpoints from {ref} are refused"
        yield subject.at("options", rule, message)
    history = history_of(subject.spec)
    for version in sorted(old.history):
        if version <= released and history.get(version) != old.history[version]:
            message = (
                f"migration {version} differs from that at {ref}, on which checkpoints rely. "
                f"Put it back, and make the change in migration {released + 1}"
            )
            yield subject.at("options", rule, message)


def _stranded(subject: Subject, plan: Plan, ref: str) -> list[Finding]:
    """Each reason why old checkpoints would not restore. The last finding says what to do."""
    leaves = {leaf.path: leaf for leaf in subject.leaves}
    findings: list[Finding] = []
    for fault, rule in _RULES.items():
        faults = []
        for problem in plan.problems:
            if problem.fault is fault:
                faults.append((leaves.get(problem.path or ()), str(problem)))
        findings += subject.at_leaves(rule, faults)
    if not findings:
        return []

    advice = [f"Checkpoints from {ref} would no longer restore."]
    edits = suggest(plan)
    if edits:
        advice += _migration(subject, plan.request.stored.version, edits)
    advice += reshape_advice(plan)
    findings[-1] = findings[-1]._replace(details="\n".join(advice))
    return findings


def _migration(subject: Subject, released: int, edits: Sequence[Edit]) -> list[str]:
    """The lines that tell the user which migration to paste, and where."""
    version = max(subject.spec.version, released + 1)
    file = subject.schema.file.name
    block = [f"            {edit}," for edit in edits]
    if version in subject.spec.migrations:
        where = f"append this to migration {version} in {file}"
    else:
        where = f"put this in the Options of {file}"
        if subject.spec.migrations:
            where += ", after its earlier migrations"
        block = [
            f"    version={version},",
            "    migrations={",
            f"        {version}: [",
            *block,
            "        ],",
            "    },",
        ]
    names = ", ".join(sorted({type(edit).__name__ for edit in edits}))
    return [
        f"{describe_edits(edits)}If this is what changed, {where}:",
        *block,
        f"Import {names} from schemagen. Then run `schemagen build` and `schemagen lock`.",
    ]


def _newly_frozen(subject: Subject, plan: Plan) -> Iterator[Finding]:
    """Old checkpoints restore, but their successors would not hold these values."""
    frozen = [load.wanted for load in plan.loads if load.wanted.role is Role.FROZEN]
    if frozen:
        message = (
            f"{count(len(frozen), 'leaf')} such as {spell(frozen[0].path)} became Frozen, so new "
            "checkpoints will not hold their values. A run that resumes under this schema keeps "
            "the step that holds them, by itself; for any other, keep an old checkpoint for `base=`"
        )
        yield subject.at(frozen[0].collection, "leaf-frozen", message)


def _moved_on_disk(subject: Subject, plan: Plan) -> Iterator[Finding]:
    moved = [load for load in plan.loads if _has_moved(load)]
    if moved:
        example = moved[0]
        before = spell(example.source.leaf.disk or ())
        after = spell(example.wanted.disk or ())
        message = (
            f"{count(len(moved), 'leaf')} moved on disk, such as {before} to {after}; "
            "only readers without schemagen need to follow"
        )
        yield from subject.at_leaves("disk-path-moved", [(example.wanted, message)])


def _has_moved(load: Load) -> bool:
    before, after = load.source.leaf.disk, load.wanted.disk
    if not before or not after:
        return False
    return before != after
