"""Findings, and their three formats."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from schemagen.errors import printable
from schemagen.schema.checks.rules import RULES, Severity
from schemagen.schema.compiler.project import Project

_ANNOTATIONS_SHOWN = 10  # Of each level, in one step of a job.


class Finding(NamedTuple):
    file: Path | str  # A string is a URL.
    line: int
    rule: str
    message: str
    details: str = ""  # A diff, or a migration to paste.
    topic: str = ""  # Tells that two variants share it, although their messages differ.

    @property
    def severity(self) -> Severity:
        return RULES[self.rule].severity


def as_text(findings: Sequence[Finding], project: Project) -> str:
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


def as_github(findings: Sequence[Finding], project: Project) -> str:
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


FORMATS = {"text": as_text, "json": as_json, "github": as_github}
