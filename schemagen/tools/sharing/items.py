"""The Orbax items of a new step, shaped like those of the step that it is made from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from schemagen.checkpoint.nodes import Node, lists_in, nest, nodes_in
from schemagen.checkpoint.readers import describe
from schemagen.checkpoint.readers.orbax_steps import OrbaxCheckpoint
from schemagen.errors import DamageError
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.storage import listing, names
from schemagen.storage.files import Place

_DEFAULT_ITEM = names.MAIN_ITEMS[0]


class Items(NamedTuple):
    main: str
    trees: dict[str, Any]  # With the number of a leaf in place of each array.


class _Outline(NamedTuple):
    """All items of the source, as its metadata lists them."""

    nodes: list[Node]
    lists: set[Path]


def items_like(step: Place, leaves: Sequence[Leaf]) -> Items:
    checkpoint = describe(step)
    nodes: list[tuple[Path, Any]] = [(x.disk, number) for number, x in enumerate(leaves) if x.disk]
    if not isinstance(checkpoint, OrbaxCheckpoint):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: nest(nodes)})
    outline = _outline(step, checkpoint)
    branches = {path[0] for path, _ in nodes}
    is_whole = len(leaves) == len(checkpoint.manifest.inventory.leaves)
    # An empty container goes with its branch. A Frozen leaf takes the place that was left for it.
    for node in outline.nodes:
        if node.is_empty and (is_whole or node.path[0] in branches):
            nodes.append((node.path, node.empty_container()))
    tree = nest(nodes, outline.lists - {()})
    others = [name for name in checkpoint.items if name != checkpoint.main and name in tree]
    if checkpoint.main is None:
        return Items("", tree)
    if len(others) == len(tree):
        return Items(_DEFAULT_ITEM, {_DEFAULT_ITEM: tree})
    trees = {name: tree.pop(name) for name in others}
    main = checkpoint.main or _DEFAULT_ITEM
    return Items(main, trees | {main: tree})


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
