"""`schemagen lint`."""

import json
from argparse import Namespace

from schemagen.checks.lint import lint
from schemagen.checks.rules import RULES
from schemagen.cli import CLEAN
from schemagen.cli._shared import project_of, report
from schemagen.core.errors import count


def run(arguments: Namespace) -> int:
    if arguments.list_rules:
        if arguments.format == "json":
            print(json.dumps({name: rule._asdict() for name, rule in RULES.items()}, indent=2))
        else:
            for name, rule in RULES.items():
                print(f"{name:<26}{rule.severity:<9}{rule.verb:<10}{rule.purpose}")
        return CLEAN
    project = project_of(arguments)
    project.require_schemas()
    files = project.schema_files()
    success = f"Checked {count(len(files), 'schema')}."
    if unlocked := [file.stem for file in files if not file.with_suffix(".lock").exists()]:
        success += f" Without a factory, the leaves of {', '.join(unlocked)} were not checked."
    return report(lint(project), project, arguments, success)
