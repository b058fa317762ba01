"""The rules of `lint`, `breaking` and `verify`, their findings, and the formats of a report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from schemagen.errors import printable
from schemagen.schema.compiler.project import Project

Severity = Literal["error", "warning"]


class Rule(NamedTuple):
    """A requirement that one command checks, and how severe a violation of it is."""

    verb: Literal["lint", "breaking", "verify"]
    severity: Severity
    purpose: str


def _lint(purpose: str, severity: Severity = "error") -> Rule:
    return Rule("lint", severity, purpose)


def _breaking(purpose: str, severity: Severity = "error") -> Rule:
    return Rule("breaking", severity, purpose)


RULES = {
    "invalid-schema": _lint("The file runs and defines one valid Schema."),
    "unknown-type": _lint("Each Variable type that a selector names exists."),
    "unknown-rule": _lint("Each name in `ignore` is a rule."),
    "invalid-config": _lint("`config` names something that gives the same defaults at each call."),
    "duplicate-selector": _lint("No selector is declared twice."),
    "crossing-selectors": _lint("Of two selectors that can match one leaf, one is narrower."),
    "unused-selector": _lint("Each selector matches a leaf of the lock.", "warning"),
    "ephemeral-catch-all": _lint("No Ephemeral selector swallows whatever is added later."),
    "optimizer-without-step": _lint("A schema with an OptState has a Step."),
    "layout-cannot-hold": _lint("The layout has a place for every collection."),
    "migration-gap": _lint("One migration leads to each version from 2 up, and none beyond."),
    "unrouted-leaf": _lint("Each leaf belongs to a collection."),
    "ambiguous-leaf": _lint("No leaf belongs to two collections."),
    "unclaimed-leaf": _lint("A TrainState's schema says what each of its fields is.", "warning"),
    "unsaved-leaf": _lint("Each leaf is saved, is structure, or is declared Ephemeral."),
    "rng-not-saved": _lint("RNG streams are saved, so that dropout resumes where it was."),
    "batch-stats-not-saved": _lint("Batch statistics are saved."),
    "trained-but-not-saved": _lint("A leaf that has optimizer moments is saved."),
    "frozen-in-item": _lint("No Frozen leaf lies in an item whose old code may expect it."),
    "bare-array": _lint("No module holds an array that Flax loses under a transform."),
    "colliding-disk-paths": _lint("No two leaves are stored under one name."),
    "step-not-integer-scalar": _lint(
        "The Step is one integer, or one for each member of an ensemble."
    ),
    "unmapped-leaf": _lint("Each mapping accounts for every Params and Frozen leaf."),
    "mapping-does-not-fit": _lint("Each entry of a mapping fits its leaves, and no two clash."),
    "unknown-function": _lint("Each function that a Convert names exists."),
    "unused-entry": _lint("Each entry of a mapping matches a leaf.", "warning"),
    "unchecked-mapping": _lint(
        "A schema with a mapping has a lock to check it against.", "warning"
    ),
    "stale-lock": _lint("The lock is there, and agrees with the schema."),
    "unreadable-lock": _lint("The lock can be parsed."),
    "stale-generated": _lint("Generated code is what `schemagen build` would write."),
    "leaf-added": _breaking("Old checkpoints hold every leaf that is now wanted."),
    "leaf-removed": _breaking("Every leaf of old checkpoints is still wanted."),
    "leaf-no-longer-saved": _breaking("No saved leaf became Ephemeral."),
    "leaf-frozen": _breaking(
        "No saved leaf became Frozen, so new checkpoints hold it too.", "warning"
    ),
    "leaf-reshaped": _breaking("No leaf changed its shape."),
    "leaf-retyped": _breaking("No leaf changed its dtype or PRNG implementation."),
    "class-changed": _breaking("The optimizer's state has the same classes."),
    "order-changed": _breaking("Each pytree flattens its children in the same order."),
    "initial-value-changed": _breaking("Each compared scalar, such as a rate, starts as it did."),
    "config-changed": _breaking("Each guarded key of the config has the same default."),
    "config-key-removed": _breaking("Each guarded key of the config is still there."),
    "config-undeclared": _breaking("A schema that declared its config still does.", "warning"),
    "extra-added": _breaking("Old checkpoints hold every extra that has no default."),
    "extra-removed": _breaking("Every extra of old checkpoints is still declared."),
    "extra-retyped": _breaking("No plain extra became an iterator, or the other way round."),
    "invalid-edit": _breaking("The new migrations apply to old checkpoints."),
    "migration-history-edited": _breaking("Released versions and migrations stay as they were."),
    "schema-removed": _breaking("Each schema that could write checkpoints is still there."),
    "variant-removed": _breaking("Checkpoints of each variant still have one to restore into."),
    "unchecked": _breaking("Both sides have a lock to compare."),
    "disk-path-moved": _breaking(
        "Readers without schemagen find each leaf where it was.", "warning"
    ),
    "damaged": Rule("verify", "error", "Each stored leaf can be read and matches its checksum."),
    "does-not-restore": Rule("verify", "error", "The checkpoint fits the schema's lock."),
    "abandoned-step": Rule("verify", "error", "No rollback has abandoned the checkpoint."),
    "unfinished-step": Rule("verify", "warning", "Each checkpoint was committed."),
}

# These findings mean that other checks could not run, so ignoring them would pass anything.
UNIGNORABLE = frozenset({"invalid-schema", "unreadable-lock"})


_ANNOTATIONS_SHOWN = 10  # GitHub's limit for each severity, in one step of a CI job.


class Finding(NamedTuple):
    """One violation of a rule, with the file and line at which to report it."""

    file: Path | str  # A string is a URL.
    line: int
    rule: str
    message: str
    details: str = ""  # A diff, or a migration to paste.
    topic: str = ""  # If set, variants' findings merge by this instead of by their message.

    @property
    def severity(self) -> Severity:
        """The severity of the violated rule."""
        return RULES[self.rule].severity


def _as_text(findings: Sequence[Finding], project: Project) -> str:
    lines = []
    for finding in findings:
        line = f"{_location(finding, project)}:{finding.line}: {finding.rule} {finding.message}"
        if finding.severity == "warning":
            line += " (warning)"
        lines.append(line)
        if finding.details:
            lines += finding.details.split("\n")
    return "\n".join(map(printable, lines))


def as_json(findings: Sequence[Finding], project: Project) -> str:
    """Returns the findings as a JSON document."""
    rows = [
        {
            "path": _location(finding, project),
            "line": finding.line,
            "rule": finding.rule,
            "severity": finding.severity,
            "message": finding.message,
            "details": finding.details,
        }
        for finding in findings
    ]
    return json.dumps({"findings": rows}, indent=2)


def _as_github(findings: Sequence[Finding], project: Project) -> str:
    """Returns the findings as workflow commands, which GitHub Actions shows as annotations."""
    lines = []
    for severity in ("error", "warning"):
        total = sum(finding.severity == severity for finding in findings)
        if total > _ANNOTATIONS_SHOWN:
            lines.append(
                f"::notice::GitHub shows {_ANNOTATIONS_SHOWN} {severity}s. "
                f"{total - _ANNOTATIONS_SHOWN} more are in this step's log."
            )
    repository = _repository_root(project)
    lines += [_annotation(finding, repository) for finding in findings]
    return "\n".join(lines)


def _repository_root(project: Project) -> Path:
    for folder in (project.root, *project.root.parents):
        if (folder / ".git").exists():
            return folder
    return project.root


def _annotation(finding: Finding, repository: Path) -> str:
    file = finding.file
    if isinstance(file, Path) and file.is_relative_to(repository):
        file = file.relative_to(repository)
    name = _escape(str(file)).replace(":", "%3A").replace(",", "%2C")
    text = _escape(f"{finding.message}\n{finding.details}".rstrip())
    return f"::{finding.severity} file={name},line={finding.line},title={finding.rule}::{text}"


def _location(finding: Finding, project: Project) -> str:
    if isinstance(finding.file, str):
        return finding.file
    return project.relative(finding.file)


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


FORMATS = {"text": _as_text, "json": as_json, "github": _as_github}
