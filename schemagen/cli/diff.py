"""`schemagen diff A B [--values]`."""

import sys
from argparse import Namespace

from schemagen.cli import CLEAN, FINDINGS
from schemagen.cli._output import print_json
from schemagen.core.errors import count
from schemagen.runtime.tools.diff import diff
from schemagen.runtime.tools.pairs import Difference


def run(arguments: Namespace) -> int:
    found = diff(arguments.a, arguments.b, values=arguments.values)
    if arguments.format == "json":
        print_json({"differences": [row._asdict() for row in found]})
    else:
        for row in found:
            print(f"{row.path}: {_describe(row)}")
    print(f"They differ in {count(len(found), 'leaf')}.", file=sys.stderr)
    return FINDINGS if found else CLEAN


def _describe(row: Difference) -> str:
    if row.a is None:
        return f"only in B, {row.b}"
    if row.b is None:
        return f"only in A, {row.a}"
    if row.change != "values":
        return f"{row.a} in A, {row.b} in B"
    if row.largest is None:
        return "other values"
    return f"other values, by up to {row.largest:.6g}"
