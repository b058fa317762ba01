"""Checks whether checkpoints written at a git ref would still restore into today's schemas.

A lock lists a schema's config and extras, and the leaves of each variant (a named factory, such as
one model size). The planner plans a resume from the lock at the ref into today's lock, and each
problem becomes a finding.
Only locks and pyproject.toml are read from the ref; no code of it runs.
"""

import io
import os
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from schemagen.errors import DamageError, count, listing
from schemagen.fields import MAX_BYTES
from schemagen.plan.advice import suggest
from schemagen.plan.edits import Edit
from schemagen.plan.explain import acceptance_advice, describe_edits, reshape_advice
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import EXTRAS, format_path, section_of
from schemagen.plan.planner import METADATA_FAULTS, Fault, Load, Plan, Problem, explain_idle_edits
from schemagen.plan.spec import Role
from schemagen.schema.checks.findings import Finding
from schemagen.schema.checks.lint import lock_is_usable, lost_leaves, migration_gaps
from schemagen.schema.checks.subject import (
    Subject,
    count_changes,
    load_all,
    merge_findings,
    plan_restore,
)
from schemagen.schema.compiler.project import Project, ProjectError, configure, read_settings
from schemagen.schema.locks import Lock, decode_locks, migrations_of


def _read_baseline(project: Project, ref: str) -> dict[str, bytes | None]:
    """Returns the lock of each schema at `ref` by the schema's name, or None where it had none."""
    if not ref or ref.startswith("-"):
        raise ProjectError(
            f"{ref!r} is no git ref: a ref is not empty and does not begin with '-'."
        )
    try:
        verify = ("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        commit = _git(project.root, *verify).decode().strip()
    except ProjectError as error:
        raise ProjectError(
            f"Cannot read the ref {ref!r}. In a shallow clone, fetch it first. {error}"
        ) from None

    folder = _schemas_folder(project.root, commit, ref)
    names = []
    lock_blobs = {}
    for path, blob in _blobs(project.root, commit, f"{folder}/").items():
        if path.suffix == ".lock":
            lock_blobs[path.stem] = blob
        elif path.suffix == ".py" and not path.name.startswith(("_", ".")):
            names.append(path.stem)
    contents = _read(project.root, list(lock_blobs.values()))
    locks = dict(zip(lock_blobs, contents, strict=True))
    return {name: locks.get(name) for name in names}


def _schemas_folder(root: Path, commit: str, ref: str) -> str:
    """Returns the folder that held the schemas at `commit`, relative to `root`."""
    blobs = list(_blobs(root, commit, "pyproject.toml").values())
    settings = None
    if blobs:
        (pyproject,) = _read(root, blobs)
        settings = read_settings(pyproject, f"pyproject.toml at {ref}")
    return os.path.relpath(configure(root, settings).schemas, root)


def _blobs(root: Path, commit: str, path: str) -> dict[PurePosixPath, str]:
    """Returns the git object id of each file at `path` in `commit`."""
    listing = _git(root, "ls-tree", "-z", "-l", commit, "--", path)
    blobs = {}
    for entry in listing.split(b"\0")[:-1]:
        fields, _, name = os.fsdecode(entry).partition("\t")
        _mode, kind, blob, size = fields.split()
        if kind != "blob":
            continue
        if int(size) > MAX_BYTES and name.endswith((".lock", ".toml")):
            raise ProjectError(f"{name} at {commit} is over the limit of {MAX_BYTES >> 20} MiB.")
        blobs[PurePosixPath(name)] = blob
    return blobs


def _read(root: Path, blobs: list[str]) -> list[bytes]:
    request = "".join(f"{blob}\n" for blob in blobs)
    # For each blob, git prints a line that ends in the size, then the content and a newline.
    output = io.BytesIO(_git(root, "cat-file", "--batch", stdin=request.encode()))
    contents = []
    for blob in blobs:
        size = output.readline().split()[-1]
        if not size.isdigit():
            raise ProjectError(f"git lacks the object {blob}.")
        contents.append(output.read(int(size)))
        output.readline()
    return contents


def _git(root: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    # A git hook sets GIT_DIR, which would make git take `root` for the top of the work tree.
    env = dict(os.environ)
    env.pop("GIT_DIR", None)
    env.pop("GIT_WORK_TREE", None)
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        result = subprocess.run(command, cwd=root, env=env, input=stdin, capture_output=True)
    except OSError as error:
        raise ProjectError(f"Cannot run git: {error}") from None
    if result.returncode:
        raise ProjectError(f"git says: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


_RULES = {
    Fault.EDIT: "invalid-edit",
    Fault.AMBIGUOUS: "invalid-edit",
    Fault.RESHAPED: "leaf-reshaped",
    Fault.RETYPED: "leaf-retyped",
    Fault.ADDED: "leaf-added",
    Fault.REMOVED: "leaf-removed",
    Fault.UNSAVED: "leaf-no-longer-saved",
    Fault.CLASS_CHANGED: "class-changed",
    Fault.REORDERED: "order-changed",
    Fault.INITIAL_CHANGED: "initial-value-changed",
    Fault.KEY_CHANGED: "config-changed",
    Fault.KEY_REMOVED: "config-key-removed",
    Fault.EXTRA_ADDED: "extra-added",
    Fault.EXTRA_REMOVED: "extra-removed",
    Fault.EXTRA_RETYPED: "extra-retyped",
}


class _Rehearsal(NamedTuple):
    """The plan for restoring a checkpoint of an old variant into one of today's variants."""

    name: str  # The variant's name, as findings show it.
    subject: Subject
    plan: Plan


def breaking(project: Project, ref: str, retired: Collection[str] = ()) -> list[Finding]:
    """Returns the findings on changes since `ref` that affect the checkpoints written there.

    `retired` names the schemas ("name") and variants ("name/variant") whose checkpoints are no
    longer needed.
    """
    baseline = _read_baseline(project, ref)
    # With no schema on either side, fail rather than pass with nothing checked.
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
            found = _compare(subject, baseline[schema.spec.name], ref, retired)
            findings += subject.without_ignored(found)
    return findings


def _compare(
    subject: Subject, old_lock: bytes | None, ref: str, retired: Collection[str]
) -> Iterator[Finding]:
    """Yields the findings on one schema, given the bytes of its lock at `ref`."""
    variants = subject.variants()
    if subject.lock_error or any(each.outdated_leaves() for each in variants):
        yield from merge_findings({each.variant: _lock_faults(each) for each in variants})
        if any(each.lock is None for each in variants):
            return
    if subject.lock is None:
        yield _unchecked(subject, "the schema names no factory")
        return
    if old_lock is None:
        yield _unchecked(subject, f"it had no lock at {ref}")
        return

    old = subject.lock_file.variants
    # An unchanged lock need not be decoded a second time.
    if old_lock != subject.lock_file.data:
        old = _decode(old_lock, f"{subject.schema.lock_file.name} at {ref}")
    released = old[min(old)]  # Any variant will do: they share version and migrations.
    yield from _edited_history(subject, released, ref)
    if released.config_from and not subject.schema.options.config:
        message = f"the config was declared at {ref}; without `config=`, CI cannot see it change"
        yield subject.at("options", "config-undeclared", message)
    if subject.spec.migration_gaps(released.inventory.version):
        yield from migration_gaps(subject)
    elif released.inventory.version <= subject.spec.version:
        yield from _compare_variants(variants, old, ref, retired)


def _lock_faults(subject: Subject) -> list[Finding]:
    return [*lock_is_usable(subject), *lost_leaves(subject)]


def _unchecked(subject: Subject, cause: str) -> Finding:
    mend = 'To accept that, add "unchecked" to `ignore` in its Options'
    return subject.at("options", "unchecked", f"nothing can be compared, as {cause}. {mend}")


def _decode(lock: bytes, where: str) -> dict[str, Lock]:
    try:
        return decode_locks(lock, where)
    except DamageError as error:
        raise ProjectError(f"{error}. Compare against another ref.") from None


def _compare_variants(
    variants: Sequence[Subject], old: Mapping[str, Lock], ref: str, retired: Collection[str]
) -> Iterator[Finding]:
    """Pairs each old variant with one of today's, and yields the findings on those restores."""
    schema = variants[0].spec.name
    successors = {}
    for name, lock in old.items():
        # A schema's lone factory has the name "", and so goes by its "module:function".
        address = f"{schema}/{name or lock.factory}"
        if address in retired:
            continue
        successor = _successor(name, old, variants)
        if successor is not None:
            successors[name] = successor
        else:
            message = (
                f"checkpoints of {name or lock.factory} from {ref} fit no variant of today. Keep a "
                f"factory for them, or if none is needed any more, pass `--retire {address}`"
            )
            yield variants[0].at("options", "variant-removed", message)

    if all(_is_unchanged(old[name], subject) for name, subject in successors.items()):
        return  # Skip the planning: most changes leave most schemas alone.
    rehearsals = []
    for name, subject in successors.items():
        plan = plan_restore(subject, _stored(old[name], subject))
        rehearsals.append(_Rehearsal(name or subject.variant, subject, plan))
    yield from _restore_failures(rehearsals, ref)
    yield from merge_findings({each.name: _warnings(each) for each in rehearsals})


def _successor(name: str, old: Mapping[str, Lock], variants: Sequence[Subject]) -> Subject | None:
    """Returns today's variant that checkpoints of the old variant `name` restore into, or None.

    The first choice is the variant of the same name, the second the one that fits with the fewest
    changes, and the last the one with the same factory. So if "small" is renamed to "tiny", its
    checkpoints go to "tiny", which they fit without a change.
    """
    for subject in variants:
        if subject.variant == name:
            return subject

    changes = {}
    for subject in variants:
        plan = plan_restore(subject, _stored(old[name], subject))
        number = count_changes(plan)
        # A variant that existed at the ref is another model size, not a renamed `name`, even if
        # a Resize or an Add makes the checkpoint fit it.
        is_other_size = subject.variant in old and number > 0
        if not plan.problems and not is_other_size:
            changes[subject] = number
    if changes:
        return min(changes, key=lambda subject: changes[subject])

    for subject in variants:
        if subject.schema.factories.get(subject.variant) == old[name].factory:
            return subject
    return None


def _stored(old: Lock, subject: Subject) -> Inventory:
    """Returns the inventory that a checkpoint written under the old lock would hold."""
    return replace(old.inventory.persistent(), schema=subject.spec.name)


def _is_unchanged(old: Lock, subject: Subject) -> bool:
    has_same_version = old.inventory.version == subject.spec.version
    return has_same_version and _stored(old, subject) == subject.inventory.persistent()


def _warnings(rehearsal: _Rehearsal) -> list[Finding]:
    """Returns the warnings on one restore, marked so that all variants share one for each rule."""
    _, subject, plan = rehearsal
    findings = [*_newly_frozen(subject, plan), *_moved_on_disk(subject, plan)]
    return [finding._replace(topic=finding.rule) for finding in findings]


def _edited_history(subject: Subject, old: Lock, ref: str) -> Iterator[Finding]:
    """Yields a finding if the version went down, and one for each changed migration of `ref`."""
    rule, released = "migration-history-edited", old.inventory.version
    if subject.spec.version < released:
        message = f"the version went down from {released}, so checkpoints from {ref} are refused"
        yield subject.at("options", rule, message)
    migrations = migrations_of(subject.spec)
    for version in sorted(old.migrations):
        if version <= released and migrations.get(version) != old.migrations[version]:
            message = (
                f"migration {version} differs from that at {ref}, on which checkpoints rely. "
                f"Put it back, and make the change in migration {released + 1}"
            )
            yield subject.at("options", rule, message)


def _restore_failures(rehearsals: Sequence[_Rehearsal], ref: str) -> list[Finding]:
    """Returns a finding for each reason why old checkpoints would not restore.

    The details of the last problem say what to do.
    """
    idle = _idle_everywhere(rehearsals)
    problems = merge_findings({each.name: _problems(each) for each in rehearsals})
    if not problems:
        return idle
    advice = [f"Checkpoints from {ref} would no longer restore.", *_advice(rehearsals)]
    problems[-1] = problems[-1]._replace(details="\n".join(advice))
    return idle + problems


def _idle_everywhere(rehearsals: Sequence[_Rehearsal]) -> list[Finding]:
    """Returns a finding for each migration edit that matches no leaf in any variant.

    A restore skips such an edit, so a mistyped one has to be caught here.
    """
    _, subject, plan = max(rehearsals, key=lambda each: len(each.plan.sources))
    idle = []
    for number, edit in plan.idle.items():
        if all(number in each.plan.idle for each in rehearsals):
            idle.append(edit)
    faults = [(None, text) for text in explain_idle_edits(plan.request, idle)]
    return list(subject.at_leaves("invalid-edit", faults))


def _problems(rehearsal: _Rehearsal) -> list[Finding]:
    _, subject, plan = rehearsal
    leaves = {leaf.path: leaf for leaf in subject.leaves}
    findings = []
    for fault, rule in _RULES.items():
        problems = [problem for problem in plan.problems if problem.fault is fault]
        if fault in METADATA_FAULTS:
            findings += [subject.at(_field_of(x), rule, str(x)) for x in problems]
            continue
        faults = [(leaves.get(problem.path or ()), str(problem)) for problem in problems]
        # Variants' findings merge by path, since the shapes in their messages differ.
        topics = {str(problem): format_path(problem.path or ()) for problem in problems}
        for finding in subject.at_leaves(rule, faults):
            findings.append(finding._replace(topic=topics.get(finding.message, "")))
    return findings


def _field_of(problem: Problem) -> str:
    """Returns the field of the schema at whose line to report a problem that has no leaf."""
    path = problem.path or ()
    return path[-1] if section_of(path) == EXTRAS else "options"


def _advice(rehearsals: Sequence[_Rehearsal]) -> list[str]:
    """Returns the lines that say how to make the old checkpoints restore again."""
    plans = [each.plan for each in rehearsals]
    suggestion = suggest(plans)
    contested = set()
    for plan in suggestion.plans:
        contested.update(plan.paths_with(Fault.REMOVED, Fault.UNSAVED))

    advice = []
    if contested and len(plans) > 1:
        paths = listing(sorted(map(format_path, contested)), 8)
        advice.append(
            "No one migration serves all variants, since one has lost leaves that another keeps. "
            "Undo the change. Or resume that variant's runs with a Drop of each in `edits=`, and "
            f"pass `--retire {plans[0].request.spec.name}/VARIANT` here:{paths}"
        )
    elif suggestion.edits:
        released = plans[0].request.stored.version
        advice += _migration(rehearsals[0].subject, released, suggestion.edits)
    for plan in plans:
        lines = reshape_advice(plan) + acceptance_advice(plan)
        advice += [line for line in lines if line not in advice]
    return advice


def _migration(subject: Subject, released: int, edits: Sequence[Edit]) -> list[str]:
    """Returns the lines that tell the user which migration to paste, and where."""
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
    """Warns of saved leaves that became Frozen, whose values new checkpoints will not hold."""
    frozen = [load.wanted for load in plan.loads if load.wanted.role is Role.FROZEN]
    if frozen:
        message = (
            f"{count(len(frozen), 'leaf')} such as {format_path(frozen[0].path)} became Frozen, "
            "so new "
            "checkpoints will not hold their values. A run that resumes under this schema keeps "
            "the checkpoint that holds them. For any other run, keep an old checkpoint for `base=`"
        )
        yield subject.at(frozen[0].collection, "leaf-frozen", message)


def _moved_on_disk(subject: Subject, plan: Plan) -> Iterator[Finding]:
    moved = [load for load in plan.loads if _has_moved(load)]
    if moved:
        example = moved[0]
        before = format_path(example.source.leaf.disk or ())
        after = format_path(example.wanted.disk or ())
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
