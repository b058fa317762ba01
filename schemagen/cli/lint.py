"""`schemagen lint`."""

from argparse import Namespace

from schemagen.cli import CLEAN
from schemagen.cli._output import print_json
from schemagen.cli._shared import project_of, report
from schemagen.errors import count
from schemagen.schema.checks.lint import lint
from schemagen.schema.checks.rules import RULES


def run(arguments: Namespace) -> int:
    if arguments.list_rules:
        _print_rules(arguments.format)
        return CLEAN
    project = project_of(arguments)
    project.require_schemas()
    files = project.schema_files()
    success = f"Checked {count(len(files), 'schema')}."
    unlocked = [file.stem for file in files if not file.with_suffix(".lock").exists()]
    if unlocked:
        success += f" Without a factory, the leaves of {', '.join(unlocked)} were not checked."
    return report(lint(project), project, arguments, success)


def _print_rules(output_format: str) -> None:
    if output_format == "json":
        print_json({name: rule._asdict() for name, rule in RULES.items()})
        return
    for name, rule in RULES.items():
        print(f"{name:<26}{rule.severity:<9}{rule.verb:<10}{rule.purpose}")
