"""Findings, and their three formats."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from schemagen.checks.rules import RULES, Severity
from schemagen.compiler.project import Project

_ANNOTATIONS_SHOWN = 10  # Of each level, in one step of a job.


class Finding(NamedTuple):
    file: Path | str  # A string is a URL.
    line: int
    rule: str
    message: str
    details: str = ""  # A diff, or a migration to paste.

    @property
    def severity(self) -> Severity:
        return RULES[self.rule].severity


def as_text(findings: Sequence[Finding], project: Project) -> str:
    lines = []
    for finding in findings:
        message = finding.message + (" (warning)" if finding.severity == "warning" else "")
        line = f"{_location(finding, project)}:{finding.line}: {finding.rule} {message}"
        lines.append(printable(line))
        lines += map(printable, finding.details.split("\n") if finding.details else ())
    return "\n".join(lines)


def printable(text: str) -> str:
    """A user's text must neither start a line of its own nor steer the terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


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
    folders = (project.root, *project.root.parents)
    repository = next((folder for folder in folders if (folder / ".git").exists()), project.root)
    lines = []
    for severity in ("error", "warning"):
        if (hidden := sum(x.severity == severity for x in findings) - _ANNOTATIONS_SHOWN) > 0:
            lines.append(
                f"::notice::GitHub shows {_ANNOTATIONS_SHOWN} {severity}s. "
                f"{hidden} more are in this step's log."
            )
    for finding in findings:
        file = finding.file
        if isinstance(file, Path) and file.is_relative_to(repository):
            file = file.relative_to(repository)
        name = _escape(str(file)).replace(":", "%3A").replace(",", "%2C")
        text = _escape(f"{finding.message}\n{finding.details}".rstrip())
        lines.append(
            f"::{finding.severity} file={name},line={finding.line},title={finding.rule}::{text}"
        )
    return "\n".join(lines)


def _location(finding: Finding, project: Project) -> str:
    if isinstance(finding.file, str):
        return finding.file
    return project.relative(finding.file)


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


FORMATS = {"text": as_text, "json": as_json, "github": as_github}
