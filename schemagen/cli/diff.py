"""`schemagen diff A B [--values]`."""

import sys
from argparse import Namespace

from schemagen.cli import CLEAN, FINDINGS
from schemagen.cli._output import print_json
from schemagen.errors import count, printable
from schemagen.tools.diff import diff
from schemagen.tools.pairs import Difference


def run(arguments: Namespace) -> int:
    found = diff(arguments.a, arguments.b, values=arguments.values)
    rows = found.leaves + found.others
    if arguments.format == "json":
        print_json({"differences": [row._asdict() for row in rows]})
    else:
        for row in found.leaves:
            print(printable(f"{row.path}: {_describe(row)}"))
        for row in found.others:
            print(printable(f"{row.change} {row.path}: {_describe(row)}"))
    others = ""
    if found.others:
        others = f", and in {count(len(found.others), 'key')} of their extras and configs"
    print(f"They differ in {count(len(found.leaves), 'leaf')}{others}.", file=sys.stderr)
    return FINDINGS if rows else CLEAN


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
