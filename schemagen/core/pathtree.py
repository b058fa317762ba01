"""A trie, so that an edit costs what it matches and not the size of the state."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from schemagen.core.paths import Path, capture_segment

T = TypeVar("T")


class Match(NamedTuple, Generic[T]):
    path: Path
    captured: Path
    item: T


class PathTree(Generic[T]):
    __slots__ = ("children", "here")

    def __init__(self, items: Iterable[tuple[Path, T]] = ()) -> None:
        self.children: dict[str, PathTree[T]] = {}
        self.here: list[T] = []
        for path, item in items:
            self.put(path, item)

    def put(self, path: Path, item: T) -> None:
        node = self
        for key in path:
            child = node.children.get(key)
            if child is None:
                child = node.children[key] = PathTree()
            node = child
        node.here.append(item)

    def items(self, prefix: Path = ()) -> Iterator[tuple[Path, T]]:
        """Everything in the tree, with `prefix` before each path."""
        pending = [(prefix, self)]
        while pending:
            path, node = pending.pop()
            for item in node.here:
                yield path, item
            pending.extend(((*path, key), child) for key, child in reversed(node.children.items()))

    def below(self, prefix: Path) -> Iterator[tuple[Path, T]]:
        node = self
        for key in prefix:
            if key not in node.children:
                return iter(())
            node = node.children[key]
        return node.items(prefix)

    def take(self, pattern: Path) -> list[Match[T]]:
        """Removes and returns what lies under `pattern`."""
        level: list[tuple[Path, Path, PathTree[T]]] = [((), (), self)]
        for segment in pattern:
            level = [
                ((*path, key), captured + text, node.children[key])
                for path, captured, node in level
                for key, text in node._matching_children(segment)
            ]
        taken = []
        for prefix, captured, node in level:
            taken += [Match(path, captured, item) for path, item in node.items(prefix)]
            node.children, node.here = {}, []
        return taken

    def _matching_children(self, segment: str) -> list[tuple[str, Path]]:
        if "*" not in segment:
            return [(segment, ())] if segment in self.children else []
        texts = ((key, capture_segment(segment, key)) for key in self.children)
        return [(key, (text,)) for key, text in texts if text is not None]
