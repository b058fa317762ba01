"""`schemagen breaking --against REF`."""

from argparse import Namespace
from pathlib import Path

from schemagen.checks.breaking import breaking
from schemagen.cli._shared import report
from schemagen.compiler.project import find_project


def run(arguments: Namespace) -> int:
    project = find_project(Path.cwd())
    findings = breaking(project, arguments.against, arguments.retire)
    return report(findings, project, arguments, f"No breaking change since {arguments.against}.")
