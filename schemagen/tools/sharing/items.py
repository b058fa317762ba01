"""The Orbax items of a new step, shaped like those of the step that it is made from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from schemagen.checkpoint.nodes import EMPTY_TYPES, Node, lists_in, nodes_in
from schemagen.checkpoint.readers import describe
from schemagen.checkpoint.readers.orbax_steps import OrbaxCheckpoint
from schemagen.errors import DamageError
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.storage import listing, names
from schemagen.storage.files import Place

_DEFAULT_ITEM = names.MAIN_ITEMS[0]
_EMPTY: Mapping[str, type] = {name: kind for kind, name in EMPTY_TYPES.items()}


class Items(NamedTuple):
    main: str
    trees: dict[str, Any]  # With the number of a leaf in place of each array.


class _Outline(NamedTuple):
    """All items of the source, as its metadata lists them."""

    nodes: list[Node]
    lists: set[Path]


def items_like(step: Place, leaves: Sequence[Leaf]) -> Items:
    checkpoint = describe(step)
    tree: dict[str, Any] = {}
    for number, leaf in enumerate(leaves):
        if leaf.disk is not None:
            _insert(tree, leaf.disk, number)
    if not isinstance(checkpoint, OrbaxCheckpoint):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: tree})

    outline = _outline(step, checkpoint)
    for node in outline.nodes:
        if node.is_empty and _is_kept(tree, node, checkpoint, leaves):
            _insert(tree, node.path, _EMPTY.get(node.value_type, type(None))())
    tree = _with_lists(tree, (), outline.lists)
    others = [name for name in checkpoint.items if name != checkpoint.main and name in tree]
    if checkpoint.main is None:
        return Items("", tree)
    if len(others) == len(tree):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: tree})
    trees = {name: tree.pop(name) for name in others}
    main = checkpoint.main or _DEFAULT_ITEM
    return Items(main, trees | {main: tree})


def _is_kept(
    tree: Mapping[str, Any], node: Node, source: OrbaxCheckpoint, leaves: Sequence[Leaf]
) -> bool:
    """An empty container goes with the branch that it is in."""
    return node.path[0] in tree or len(leaves) == len(source.manifest.inventory.leaves)


def _outline(step: Place, checkpoint: OrbaxCheckpoint) -> _Outline:
    outline = _Outline([], set())
    for name, entries in listing.items_of(step, step.list() or {}).items():
        if names.TREE_METADATA not in entries or name in checkpoint.manifest.extras:
            continue
        file = step / name / names.TREE_METADATA
        root = () if name == checkpoint.main else (name,)
        try:
            metadata = file.read_json()
            outline.nodes.extend(nodes_in(metadata, root))
            outline.lists.update(lists_in(metadata, root))
        except (AttributeError, KeyError, TypeError):
            raise DamageError(f"{file} is damaged: it lists no tree.") from None
    return outline


def _insert(tree: dict[str, Any], path: Path, node: Any) -> None:
    """What is there already stays: a Frozen leaf takes the place that was left empty for it."""
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree.setdefault(path[-1], node)


def _with_lists(node: Any, path: Path, lists: set[Path]) -> Any:
    if not isinstance(node, dict) or not node:
        return node
    children = {key: _with_lists(child, (*path, key), lists) for key, child in node.items()}
    if path not in lists or not path:
        return children
    return [children.get(str(index)) for index in range(max(map(int, children)) + 1)]
