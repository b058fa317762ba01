"""Prints a result for other programs to read."""

import json


def print_json(document: object) -> None:
    """JSON has no NaN or infinity, so those become strings."""
    strict = json.loads(json.dumps(document), parse_constant=str)
    print(json.dumps(strict, indent=2))
