"""`schemagen breaking --against REF`."""

from argparse import Namespace

from schemagen.cli._shared import project_of, report
from schemagen.schema.checks.breaking import breaking


def run(arguments: Namespace) -> int:
    project = project_of(arguments)
    findings = breaking(project, arguments.against, arguments.retire)
    return report(findings, project, arguments, f"No breaking change since {arguments.against}.")
