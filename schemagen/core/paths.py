"""Paths to leaves, and the patterns that select them.

A path is a tuple of strings, spelled `model/layers/0/kernel`. So that the spelling is
reversible, `%`, `/` and control characters in a key are percent-escaped, and an empty key is `%`.
A pattern is a path prefix in which a segment may hold one `*`.
"""

import json
import re
from collections.abc import Iterable

from schemagen.core.errors import SchemaError

Path = tuple[str, ...]

_NEEDS_ESCAPE = re.compile(r"[%/\x00-\x1f\x7f]")
_ESCAPE = re.compile(r"%(25|2F|7F|[01][0-9A-F])")


def spell(path: Path) -> str:
    if all(path) and not _NEEDS_ESCAPE.search("".join(path)):
        return "/".join(path)
    return "/".join(_NEEDS_ESCAPE.sub(lambda m: f"%{ord(m[0]):02X}", key) or "%" for key in path)


def parse(text: str) -> Path:
    """The inverse of `spell`."""
    if "%" not in text:
        return tuple(text.split("/")) if text != "" else ()
    return tuple(
        "" if key == "%" else _ESCAPE.sub(lambda m: chr(int(m[1], 16)), key)
        for key in text.split("/")
    )


def parse_pattern(text: object) -> Path:
    """Parses a path that a user typed."""
    if not isinstance(text, str):
        raise SchemaError(f'a path is a string such as "model/layers/0", not {text!r}')
    if "//" in text:
        raise SchemaError(f"the path {text!r} has an empty segment")
    pattern = parse(text.strip("/"))
    if any(segment.count("*") > 1 for segment in pattern):
        raise SchemaError(
            f"the path {text!r} has two `*` in one segment. A path is a prefix, so it "
            "covers everything below it already, and `*` stands for one segment"
        )
    return pattern


def quote(text: str) -> str:
    """A Python string literal, with the quotes that a formatter would choose."""
    if not text.isprintable() or text.count('"') > text.count("'"):
        return repr(text)
    return json.dumps(text, ensure_ascii=False)


def is_index(segment: str) -> bool:
    return segment.isascii() and segment.isdigit() and len(segment) < 19


def sort_key(path: Path) -> tuple[tuple[int, str], ...]:
    """Orders `layers/2` before `layers/10`."""
    return tuple((int(key) if is_index(key) else -1, key) for key in path)


def starts_with(path: Path, prefix: Path) -> bool:
    return path[: len(prefix)] == prefix


def capture_segment(pattern: str, segment: str) -> str | None:
    """What the `*` of `pattern` stands for in `segment`."""
    before, _, after = pattern.partition("*")
    fits = len(segment) >= len(before) + len(after)
    if fits and segment.startswith(before) and segment.endswith(after):
        return segment[len(before) : len(segment) - len(after)]
    return None


def capture(pattern: Path, path: Path) -> Path | None:
    """What each `*` stands for, if `path` lies under `pattern`."""
    if len(pattern) > len(path):
        return None
    captured = []
    for wanted, segment in zip(pattern, path, strict=False):
        if "*" in wanted:
            if (text := capture_segment(wanted, segment)) is None:
                return None
            captured.append(text)
        elif wanted != segment:
            return None
    return tuple(captured)


def covers(pattern: Path, other: Path) -> bool:
    """Whether all that lies under `other`, a path or a pattern, lies under `pattern`."""
    return capture(pattern, other) is not None


def overlap(first: Path, second: Path) -> bool:
    """Whether some path lies under both patterns."""
    pairs = zip(first, second, strict=False)
    return all(covers((a,), (b,)) or covers((b,), (a,)) for a, b in pairs)


def fill(pattern: Path, captured: Iterable[str]) -> Path:
    """Replaces each `*` in turn, for as long as `captured` lasts."""
    texts = iter(captured)
    return tuple(key.replace("*", next(texts, "*")) if "*" in key else key for key in pattern)


def count_wildcards(pattern: Path) -> int:
    return sum("*" in segment for segment in pattern)
