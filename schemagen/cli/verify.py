"""The `verify` command, which checks checkpoints against their checksums and a schema's lock."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers import describe
from schemagen.checkpoint.rollback import find_abandoned
from schemagen.cli import CLEAN, COULD_NOT_RUN, FINDINGS
from schemagen.cli.common import candidates, project_of, require_schema
from schemagen.errors import (
    DamageError,
    MismatchError,
    SchemaError,
    UsageError,
    VersionError,
    count,
    listing,
)
from schemagen.history.changes import with_secrets_masked
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory
from schemagen.plan.masking import Secrets
from schemagen.plan.paths import format_path
from schemagen.plan.planner import Fault, Plan
from schemagen.schema.checks.findings import FORMATS, Finding
from schemagen.schema.checks.subject import Subject, closest_variant, plan_restore
from schemagen.schema.compiler.project import Project, ProjectError
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import is_checkpoint
from schemagen.storage.run import Run, StepDeletedError, require_no_pointer, require_undeleted
from schemagen.tools.verify import Verifier


class _Steps(NamedTuple):
    """The checkpoint folders to report on: committed, unfinished, and abandoned by a rollback."""

    committed: list[StoragePath]
    unfinished: list[StoragePath]
    abandoned: list[StoragePath]


class _Result(NamedTuple):
    """The outcome of verifying one checkpoint: its manifest, and what is damaged."""

    manifest: Manifest | None  # None if not even its leaves could be listed.
    damage: list[str]


def run_verify(arguments: Namespace) -> int:
    """Verifies a checkpoint or a whole run, and with `--schema` prints each plan to restore it."""
    project = project_of(arguments)
    variants = _locked_variants(project, arguments.schema, arguments.variant)
    steps = _list_steps(Run(arguments.checkpoint))
    findings = []
    for step in steps.unfinished:
        findings.append(_finding(step, "unfinished-step", "it was never committed"))
    for step in steps.abandoned:
        cause = "a rollback has abandoned it, so a resume will set it aside"
        findings.append(_finding(step, "abandoned-step", cause))

    # Programs parse the other formats, so there the line for each checkpoint goes to stderr.
    account = sys.stdout if arguments.format == "text" else sys.stderr
    verifier = Verifier()
    is_unchecked = False
    for step in steps.committed:
        try:
            manifest, damage = _check(verifier, step)
        except StepDeletedError as error:
            print(error, file=sys.stderr)
            continue
        findings += [_finding(step, "damaged", problem) for problem in damage]
        if manifest is None:
            continue
        stored = manifest.inventory
        is_unchecked |= not stored.has_checksums
        if not damage:
            thinned = " It is thinned, so no run can go on from it." if manifest.thinned else ""
            print(f"{step}: {_verdict(stored)}.{thinned}", file=account)
        if not variants:
            continue
        try:
            print(_plan(closest_variant(variants, stored), manifest), file=account)
        except (SchemaError, VersionError, MismatchError) as error:
            message, _, details = str(error).partition("\n")
            findings.append(_finding(step, "does-not-restore", message, details))

    text = FORMATS[arguments.format](findings, project)
    if text:
        print(text)
    if any(finding.severity == "error" for finding in findings):
        return FINDINGS
    return COULD_NOT_RUN if is_unchecked else CLEAN


def _list_steps(directory: Run) -> _Steps:
    latest = directory.find(None)
    entries = directory.place.list()
    if is_checkpoint(directory.place, entries):
        return _Steps([latest], [], [])
    steps = _Steps([], [], [found.place for found in find_abandoned(directory, entries or {})])
    for found in sorted(directory.scan(entries or {}), key=lambda found: found.number):
        group = steps.committed if found.is_committed else steps.unfinished
        group.append(found.place)
    return steps


def _check(verifier: Verifier, step: StoragePath) -> _Result:
    """Verifies one checkpoint, and raises if it only seems damaged because it was deleted."""
    manifest = None
    try:
        manifest = describe(step).manifest
        damage = verifier.damage(step, manifest)
    except DamageError as error:
        damage = [str(error)]
    if damage:
        require_undeleted(step, patient=True)
        require_no_pointer(step)
    return _Result(manifest, damage)


def _verdict(stored: Inventory) -> str:
    written = count(sum(leaf.disk is not None for leaf in stored.leaves), "leaf")
    if not stored.has_checksums:
        return f"{written} can be read, but have no checksums"
    if written == count(1, "leaf"):
        return f"{written} matches its checksum"
    return f"{written} match their checksums"


def _finding(step: StoragePath, rule: str, message: str, details: str = "") -> Finding:
    # A finding needs a line number, and a checkpoint has no lines, so 1 stands in.
    return Finding(step.url if step.is_remote else Path(step.url), 1, rule, message, details)


def _locked_variants(project: Project, name: str | None, variant: str | None) -> list[Subject]:
    """Returns the variants to plan against, and raises unless their locks are up to date."""
    if name is None:
        if variant is not None:
            raise UsageError("--variant needs --schema.")
        return []
    variants = candidates(require_schema(project, name), variant)
    for subject in variants:
        reason = subject.outdated_leaves()
        if not reason and subject.lock is None:
            reason = "it names no factory"
        if reason:
            raise ProjectError(f"Cannot plan against {name!r}: {reason}. Run `schemagen lock`.")
    return variants


def _plan_resume(subject: Subject, manifest: Manifest) -> Plan:
    """Plans a resume from a checkpoint into the schema's lock."""
    spec, wanted = subject.spec, subject.inventory
    masked = with_secrets_masked(manifest.history, Secrets.of(spec))
    stored = replace(manifest, history=masked).for_planning(spec, wanted, is_resume=True)
    described = stored.metadata._replace(names=manifest.notes.classes)
    if not spec.extras:  # Then only the job knows which it passes.
        described = described._replace(extras=None)
    return plan_restore(subject, replace(stored, metadata=described))


def _plan(subject: Subject, manifest: Manifest) -> str:
    """Describes how a run would resume from a checkpoint, and raises if it would not."""
    plan = _plan_resume(subject, manifest)
    # The lock has only the defaults of the config, and the job may pass the stored values.
    overrides = [problem for problem in plan.problems if problem.fault is Fault.KEY_CHANGED]
    plan = replace(plan, problems=[x for x in plan.problems if x.fault is not Fault.KEY_CHANGED])
    label = f"schema {subject.spec.name!r}"
    if subject.variant:
        label += f" (variant {subject.variant})"
    if plan.problems:
        raise mismatch_error(plan, f"Under {label} it")
    text = f"Plan for {label}: load {count(len(plan.loads), 'leaf')}"
    changes = {
        "migrate": plan.migrated,
        "truncate": [load.wanted.path for load in plan.loads if load.is_truncated],
        "cast": plan.cast,
        "initialise": plan.initialized,
        "ignore": plan.ignored,
        "take from the base": list(plan.frozen),
    }
    for action, paths in changes.items():
        if paths:
            text += (
                f"\n{action} {count(len(paths), 'leaf')}:{listing([*map(format_path, paths)], 10)}"
            )
    if overrides:
        lines = listing([str(problem) for problem in overrides])
        text += f"\nA job must pass or accept the stored values, which are not the defaults:{lines}"
    return text
