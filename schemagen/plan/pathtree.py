"""A trie, so that an edit costs what it matches and not the size of the state."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from schemagen.plan.paths import Path, capture_segment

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
            for key, child in reversed(node.children.items()):
                pending.append(((*path, key), child))

    def below(self, prefix: Path) -> Iterator[tuple[Path, T]]:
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
        text = capture_segment(segment, key)
        if text is not None:
            yield Match((*path, key), (*captured, text), child)
