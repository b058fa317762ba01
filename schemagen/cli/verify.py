"""`schemagen verify CHECKPOINT [--schema NAME]`."""

import sys
from argparse import Namespace
from pathlib import Path

from schemagen.checks.findings import FORMATS, Finding
from schemagen.checks.subject import Subject
from schemagen.cli import CLEAN, COULD_NOT_RUN, FINDINGS
from schemagen.cli._shared import project_of, require_schema
from schemagen.compiler.project import Project, ProjectError
from schemagen.core.errors import (
    DamageError,
    MismatchError,
    SchemaError,
    VersionError,
    count,
    listing,
)
from schemagen.core.explain import mismatch_error
from schemagen.core.inventory import Inventory
from schemagen.core.paths import spell
from schemagen.core.plan import Request
from schemagen.core.resolve import resolve
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.listing import is_checkpoint
from schemagen.runtime.store.readers import describe
from schemagen.runtime.store.run import Run, StepDeletedError, require_undeleted
from schemagen.runtime.tools.verify import verify


def run(arguments: Namespace) -> int:
    project = project_of(arguments)
    subject = None if arguments.schema is None else _locked_schema(project, arguments.schema)
    directory = Run(arguments.checkpoint)
    steps, findings = [directory.find(None)], []
    if not is_checkpoint(directory.place, entries := directory.place.list()):
        found = sorted(directory.scan(entries or {}), key=lambda each: each.number)
        steps = [each.place for each in found if each.is_committed]
        unfinished = (each.place for each in found if not each.is_committed)
        findings = [_finding(x, "unfinished-step", "it was never committed") for x in unfinished]

    # In text, the account of each step is the result. Other formats keep to the findings.
    account = sys.stdout if arguments.format == "text" else sys.stderr
    unchecked = False
    for step in steps:
        try:
            stored, damage = _check(step)
        except StepDeletedError as error:
            print(error, file=sys.stderr)
            continue
        findings += [_finding(step, "damaged", problem) for problem in damage]
        if stored is None:
            continue
        written = [leaf for leaf in stored.leaves if leaf.disk]
        unchecked |= stored.schema is None
        if not damage:
            verdict = (
                "match their checksums" if stored.schema else "can be read, but have no checksums"
            )
            print(f"{step}: {count(len(written), 'leaf')} {verdict}.", file=account)
        if subject is not None:
            try:
                print(_plan(subject, stored), file=account)
            except (SchemaError, VersionError, MismatchError) as error:
                message, _, details = str(error).partition("\n")
                findings.append(
                    _finding(step, "does-not-restore", message)._replace(details=details)
                )
    if text := FORMATS[arguments.format](findings, project):
        print(text)
    if any(finding.severity == "error" for finding in findings):
        return FINDINGS
    return COULD_NOT_RUN if unchecked else CLEAN


def _check(step: Place) -> tuple[Inventory | None, list[str]]:
    stored = None
    try:
        stored = (checkpoint := describe(step)).manifest.inventory
        damage = verify(step, checkpoint)
    except DamageError as error:
        damage = [str(error)]
    if damage:
        require_undeleted(step, patient=True)
    return stored, damage


def _finding(step: Place, rule: str, message: str) -> Finding:
    return Finding(step.url if step.is_remote else Path(step.url), 1, rule, message)


def _locked_schema(project: Project, name: str) -> Subject:
    subject = require_schema(project, name)
    if reason := subject.outdated_leaves() or (subject.lock is None and "it names no factory"):
        raise ProjectError(f"Cannot plan against {name!r}: {reason}. Run `schemagen lock`.")
    return subject


def _plan(subject: Subject, stored: Inventory) -> str:
    assert subject.lock is not None
    plan = resolve(Request(subject.spec, stored, subject.lock.inventory))
    if plan.problems:
        raise mismatch_error(plan, f"Under schema {subject.spec.name!r} it")
    text = f"Plan for schema {subject.spec.name!r}: load {count(len(plan.loads), 'leaf')}"
    changes = {
        "migrate": plan.migrated,
        "cast": plan.cast,
        "initialise": plan.initialized,
        "ignore": plan.ignored,
        "take from the base": list(plan.frozen),
    }
    for action, paths in changes.items():
        if paths:
            text += f"\n{action} {count(len(paths), 'leaf')}:{listing([*map(spell, paths)], 10)}"
    return text
