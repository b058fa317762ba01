"""The functions of a generated module, for any schema."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flax import nnx
from jax.sharding import Mesh

from schemagen.core.edits import Edit
from schemagen.core.errors import StateError, listing
from schemagen.core.paths import spell
from schemagen.core.spec import Spec
from schemagen.runtime import hosts
from schemagen.runtime.arrays import placement
from schemagen.runtime.restore.restore import Base, Restore, Source, find
from schemagen.runtime.restore.results import Restored
from schemagen.runtime.save.saver import Saver, as_step
from schemagen.runtime.save.write import Destination, Save
from schemagen.runtime.state import trees
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.filters import Filter, default_roots
from schemagen.runtime.state.kinds import LinenState, flatten
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.readers.memory import TreeReader
from schemagen.runtime.store.run import Directory, Run

State = nnx.State[Any, Any]


class Compiled:
    def __init__(self, spec: Spec, classes: Callable[[], Mapping[str, Any]] = dict) -> None:
        self.rules = Rules(spec, classes)

    def filter(self, collection: str) -> Filter:
        return Filter(self.rules, collection, default_roots(self.rules.spec, collection))

    def partition(self, state: object) -> dict[str, State]:
        flat = flatten(state)
        if isinstance(flat, LinenState):
            raise StateError("A Linen TrainState has no Variables to partition; use its fields.")
        parts: dict[str, list[Any]] = {c.name: [] for c in self.rules.spec.collections}
        for node, collection in zip(flat.nodes, self.rules.route(flat.nodes), strict=True):
            parts[collection.name].append(node)
        return {name: nnx.from_flat_state(nodes) for name, nodes in parts.items()}

    def merge(self, parts: Iterable[State]) -> State:
        merged: dict[tuple[Any, ...], Any] = {}
        twice = []
        for part in parts:
            for keys, node in nnx.to_flat_state(part):
                if merged.setdefault(keys, node) is not node:
                    twice.append(spell(tuple(map(str, keys))))
        if twice:
            raise StateError(f"These leaves are in two parts:{listing(twice)}", twice)
        return nnx.from_flat_state(merged)

    def to_checkpoint(self, state: object) -> Any:
        flat = flatten(state)
        if isinstance(flat, LinenState):
            return state
        survey = self.rules.survey(flat)
        trees.require_concrete(flat.slots, survey.inventory.leaves)
        return trees.concrete_tree(flat, survey)

    def abstract_partition(self, target: object, *, mesh: Mesh | None = None) -> Any:
        opened = Target(target, mesh)
        return trees.abstract_tree(opened, opened.survey(self.rules))

    def from_checkpoint(self, tree: object, target: object) -> Any:
        reader = TreeReader(tree)
        if not reader.arrays:
            raise StateError(
                "The tree holds no arrays. Pass what your manager restored, with values."
            )
        # It was restored against `abstract_partition(target, mesh=...)`, so it tells the mesh.
        mesh = placement.first_mesh(getattr(x, "sharding", None) for x in reader.arrays.values())
        restore = Restore(self.rules, Target(target, default_mesh=mesh), trusts_target=True)
        return restore.read(Source("The tree", reader.manifest, lambda: reader)).state

    def save(
        self,
        directory: Directory,
        state: object,
        *,
        step: int | None = None,
        extras: Extras | None = None,
        compress: bool | None = None,
    ) -> None:
        saver = Saver(self.rules)
        run = hosts.main.each(lambda: Run(directory))
        number = hosts.main.each(lambda: saver.read_step(state) if step is None else as_step(step))
        pending = saver.prepare(state, number, extras)
        place = Destination.of(run, pending.survey.layout, compress, None)
        Save(pending, [place], detach=False).finish(hosts.main)

    def restore(
        self,
        directory: Directory,
        target: object,
        *,
        step: int | None = None,
        mesh: Mesh | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored:
        copy = find(directory, None if step is None else as_step(step))
        restore = hosts.main.each(
            lambda: Restore(
                self.rules, Target(target, mesh), only=only, edits=edits, base=base, extras=extras
            )
        )
        return restore.run(copy)
