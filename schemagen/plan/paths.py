"""Paths to leaves, the patterns that select them, and a trie in which to look them up.

A path is a tuple of strings, written as `model/layers/0/kernel`. So that the text can be parsed
back, `%`, `/` and control characters in a key are percent-escaped, and an empty key is `%`. A
pattern is a path prefix in which a segment may hold one `*`. The empty path is the root, so the
empty pattern covers everything.

An edit may also name a key of the config or an extra, as `config:lr` and `extras:data` do. Such a
path begins with its *section*, and the paths of the state have none.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from schemagen.errors import SchemaError

Path = tuple[str, ...]

CONFIG: Path = ("config:",)
EXTRAS: Path = ("extras:",)

_NEEDS_ESCAPE = re.compile(r"[%/\x00-\x1f\x7f]")
_ESCAPE = re.compile(r"%(25|2F|7F|[01][0-9A-F])")


def format_path(path: Path) -> str:
    """Returns a path as text, such as `model/layers/0/kernel`."""
    if all(path) and not _NEEDS_ESCAPE.search("".join(path)):
        return "/".join(path)
    return "/".join(map(_escape, path))


def parse(text: str) -> Path:
    """Returns the path that `format_path` wrote as `text`."""
    if text == "":
        return ()
    if "%" not in text:
        return tuple(text.split("/"))
    return tuple(map(_unescape, text.split("/")))


def _escape(key: str) -> str:
    if key == "":
        return "%"
    return _NEEDS_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", key)


def _unescape(key: str) -> str:
    if key == "%":
        return ""
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), key)


def parse_pattern(text: object) -> Path:
    """Parses a path prefix that a user typed. Raises SchemaError if it is invalid."""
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


def parse_patterns(texts: Iterable[object]) -> tuple[Path, ...]:
    """Parses several path prefixes, as `parse_pattern` does."""
    return tuple(map(parse_pattern, texts))


def section_of(path: Path) -> Path:
    """Returns `CONFIG` or `EXTRAS` if a path lies in that section, and otherwise ()."""
    return path[:1] if path[:1] in (CONFIG, EXTRAS) else ()


def split_section(path: Path) -> Path:
    """Gives a parsed path's section a segment of its own: `config:lr` is ("config:", "lr")."""
    for (section,) in (CONFIG, EXTRAS):
        if path and path[0].startswith(section) and path[0] != section:
            return (section, path[0].removeprefix(section), *path[1:])
    return path


def format_in_section(path: Path) -> str:
    """Returns a path as an edit spells it, such as `config:optimizer/lr` or `model/head`."""
    if section_of(path):
        return path[0] + format_path(path[1:])
    return format_path(path)


def quote(text: str) -> str:
    """Returns `text` as a Python string literal, with the quotes that a formatter would choose."""
    if not text.isprintable() or text.count('"') > text.count("'"):
        return repr(text)
    return json.dumps(text, ensure_ascii=False)


def is_index(segment: str) -> bool:
    """Returns whether a segment is a number that could index a list."""
    return segment.isascii() and segment.isdigit() and len(segment) < 19


def sort_key(path: Path) -> tuple[tuple[int, str], ...]:
    """Returns a key that sorts `layers/2` before `layers/10`."""
    return tuple(map(_segment_order, path))


def _segment_order(segment: str) -> tuple[int, str]:
    if is_index(segment):
        return int(segment), segment
    return -1, segment


def starts_with(path: Path, prefix: Path) -> bool:
    """Returns whether `path` begins with `prefix`, in which `*` has no special meaning."""
    return path[: len(prefix)] == prefix


def _capture_segment(pattern: str, segment: str) -> str | None:
    """Returns what the `*` of `pattern` stands for in `segment`, or None if they do not match."""
    before, _, after = pattern.partition("*")
    fits = len(segment) >= len(before) + len(after)
    if fits and segment.startswith(before) and segment.endswith(after):
        return segment[len(before) : len(segment) - len(after)]
    return None


def capture(pattern: Path, path: Path) -> Path | None:
    """Returns what each `*` stands for, or None if `path` does not lie under `pattern`.

    `layers_*/mlp` captures ("3",) from `layers_3/mlp/bias`. A match without a `*` gives ().
    """
    if len(pattern) > len(path):
        return None
    captured = []
    for wanted, segment in zip(pattern, path, strict=False):
        if "*" in wanted:
            text = _capture_segment(wanted, segment)
            if text is None:
                return None
            captured.append(text)
        elif wanted != segment:
            return None
    return tuple(captured)


def covers(pattern: Path, other: Path) -> bool:
    """Returns whether all that lies under `other`, a path or a pattern, lies under `pattern`."""
    return capture(pattern, other) is not None


def any_covers(patterns: Iterable[Path], path: Path) -> bool:
    """Returns whether `path` lies under any of the patterns."""
    return any(covers(pattern, path) for pattern in patterns)


def overlap(first: Path, second: Path) -> bool:
    """Returns whether some path could lie under both patterns."""
    return all(map(_segments_overlap, first, second))


def _segments_overlap(one: str, other: str) -> bool:
    if "*" not in one or "*" not in other:
        return covers((one,), (other,)) or covers((other,), (one,))
    start, _, end = one.partition("*")
    other_start, _, other_end = other.partition("*")
    starts_fit = start.startswith(other_start) or other_start.startswith(start)
    return starts_fit and (end.endswith(other_end) or other_end.endswith(end))


def fill(pattern: Path, captured: Iterable[str]) -> Path:
    """Replaces each `*` with the next text of `captured`. Any further `*` stays as it is."""
    texts = iter(captured)
    filled = []
    for segment in pattern:
        if "*" in segment:
            segment = segment.replace("*", next(texts, "*"))
        filled.append(segment)
    return tuple(filled)


def count_wildcards(pattern: Path) -> int:
    """Returns how many segments of a pattern hold a `*`."""
    return sum("*" in segment for segment in pattern)


T = TypeVar("T")


class Match(NamedTuple, Generic[T]):
    """An item that a pattern matched, with its path and the text that each `*` stood for."""

    path: Path
    captured: Path
    item: T


class PathTree(Generic[T]):
    """A trie of items by their paths. One path may hold several items."""

    __slots__ = ("children", "here")

    def __init__(self, items: Iterable[tuple[Path, T]] = ()) -> None:
        self.children: dict[str, PathTree[T]] = {}
        self.here: list[T] = []
        for path, item in items:
            self.put(path, item)

    def put(self, path: Path, item: T) -> None:
        """Adds `item` at `path`, beside any that is there already."""
        node = self
        for key in path:
            child = node.children.get(key)
            if child is None:
                child = node.children[key] = PathTree()
            node = child
        node.here.append(item)

    def items(self, prefix: Path = ()) -> Iterator[tuple[Path, T]]:
        """Yields every item with its path, which is made to begin with `prefix`."""
        pending = [(prefix, self)]
        while pending:
            path, node = pending.pop()
            for item in node.here:
                yield path, item
            for key, child in reversed(node.children.items()):
                pending.append(((*path, key), child))

    def below(self, prefix: Path) -> Iterator[tuple[Path, T]]:
        """Returns the items at or under `prefix`, each with its whole path."""
        node = self
        for key in prefix:
            if key not in node.children:
                return iter(())
            node = node.children[key]
        return node.items(prefix)

    def take(self, pattern: Path) -> list[Match[T]]:
        """Removes and returns what lies under `pattern`."""
        subtrees: list[Match[PathTree[T]]] = [Match((), (), self)]
        for segment in pattern:
            children: list[Match[PathTree[T]]] = []
            for subtree in subtrees:
                children += _matching_children(subtree, segment)
            subtrees = children
        taken = []
        for prefix, captured, node in subtrees:
            for path, item in node.items(prefix):
                taken.append(Match(path, captured, item))
            node.children = {}
            node.here = []
        return taken


def _matching_children(parent: Match[PathTree[T]], segment: str) -> Iterator[Match[PathTree[T]]]:
    path, captured, node = parent
    if "*" not in segment:
        if segment in node.children:
            yield Match((*path, segment), captured, node.children[segment])
        return
    for key, child in node.children.items():
        text = _capture_segment(segment, key)
        if text is not None:
            yield Match((*path, key), (*captured, text), child)
