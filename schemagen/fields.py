"""JSON from outside: parsed within limits, and read one checked field at a time."""

import json
import re
from typing import Any, TypeVar

MAX_BYTES = 128 * 2**20
MAX_INTEGER_BITS = 4096  # Python refuses to print a much longer one.
MAX_DEPTH = 100  # Of a path, of a shape, and of a JSON value among the extras.

T = TypeVar("T")
Json = dict[str, Any]

_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)


def parse_json(data: bytes) -> Any:
    """Raises ValueError for anything but JSON within the limits."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    text = data.decode("utf-8-sig")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        marker = _MERGE_MARKER.search(text)
        if marker is None:
            raise
        line = text.count("\n", 0, marker.start()) + 1
        raise ValueError(f"it has a merge conflict marker on line {line}") from None


def get_field(row: Json, key: str, kind: type[T]) -> T:
    value = row.get(key)
    if type(value) is not kind:
        raise ValueError(f"{key!r} is missing, or is no {kind.__name__}")
    return value


def get_optional(row: Json, key: str, kind: type[T]) -> T | None:
    if row.get(key) is None:
        return None
    return get_field(row, key, kind)


def require_strings(values: object) -> list[str]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise ValueError("expected a list of strings")
    return list(values)
