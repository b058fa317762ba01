"""The functions of a generated module, for any schema."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from schemagen.core.documents import Notes
from schemagen.core.edits import Edit
from schemagen.core.errors import StateError
from schemagen.core.mappings.entries import choose
from schemagen.core.retention import Best
from schemagen.core.spec import Spec
from schemagen.runtime import hosts
from schemagen.runtime.arrays import collector, placement
from schemagen.runtime.hosts import interrupts, memory
from schemagen.runtime.restore.base import Base
from schemagen.runtime.restore.origins import Origin, read_step
from schemagen.runtime.restore.restore import Restore
from schemagen.runtime.restore.results import Restored
from schemagen.runtime.save.drafts import Destination
from schemagen.runtime.save.saver import Saver
from schemagen.runtime.save.write import Save
from schemagen.runtime.state import parts, trees
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.filters import Filter, default_roots
from schemagen.runtime.state.flat import Flat
from schemagen.runtime.state.leaves import is_numeric
from schemagen.runtime.state.metrics import Metrics, validate
from schemagen.runtime.state.steps import as_choice, as_step
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.readers.memory import TreeReader
from schemagen.runtime.store.run import Run
from schemagen.runtime.weights.export import Settings
from schemagen.runtime.weights.live import export_state


class Compiled:
    def __init__(self, spec: Spec, classes: Callable[[], Mapping[str, Any]] = dict) -> None:
        self.rules = Rules(spec, classes)

    def filter(self, collection: str) -> Filter:
        return Filter(self.rules, collection, default_roots(self.rules.spec, collection))

    def partition(self, state: object) -> dict[str, Any]:
        return parts.partition(Flat(state), self.rules)

    def merge(self, split: Iterable[Any]) -> Any:
        return parts.merge(split)

    def to_checkpoint(self, state: object) -> Any:
        survey = self.rules.survey(flat := Flat(state))
        leaves = survey.inventory.leaves
        if (
            survey.layout.own_tree
            and all(x.role and x.role.saved for x in leaves)
            and all(map(is_numeric, jax.tree.leaves(state)))
        ):
            return state
        trees.require_concrete(flat.slots, leaves)
        self.rules.warn_of_dropped(flat, leaves)
        return trees.concrete_tree(flat, survey)

    def abstract_partition(self, target: object, *, mesh: Mesh | None = None) -> Any:
        opened = Target(target, mesh)
        return trees.abstract_tree(opened, opened.survey(self.rules))

    def from_checkpoint(self, tree: object, target: object) -> Any:
        reader = TreeReader(tree)
        if not reader.arrays:
            raise StateError("The tree holds no arrays. Pass what your manager restored.")
        # It was restored against `abstract_partition(target, mesh=...)`, so it tells the mesh.
        mesh = placement.first_mesh(getattr(x, "sharding", None) for x in reader.arrays.values())
        restore = Restore(self.rules, Target(target, default_mesh=mesh))
        return restore.run(Origin("The tree", reader.manifest, lambda: reader)).state

    def save(
        self,
        directory: Directory,
        state: object,
        *,
        step: int | None = None,
        extras: Extras | None = None,
        metrics: Metrics | None = None,
        compress: bool | None = None,
        commit_file: bool = False,
    ) -> None:
        saver = Saver(self.rules)
        run = hosts.main.each(lambda: Run(directory, commit_file))
        number = hosts.main.each(lambda: saver.read_step(state) if step is None else as_step(step))
        pending = saver.prepare(
            state, number, extras, Notes(hosts.main.each(lambda: validate(metrics)))
        )
        destination = Destination.of(run, pending.survey.layout, compress)
        host_memory = memory.default_budget(hosts.main)
        with interrupts.deferred(), collector.paused():
            save = Save(pending, [destination], arena=None, host_memory=host_memory)
            save.finish(hosts.main)

    def restore(
        self,
        directory: Directory,
        target: object,
        *,
        step: int | Best | None = None,
        mesh: Mesh | None = None,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
    ) -> Restored[Any]:
        @functools.cache  # Once there is a step, so that a mistyped path costs no trace.
        def restore() -> Restore:
            options: dict[str, Any] = {"only": only, "edits": edits, "base": base, "extras": extras}
            return hosts.main.each(lambda: Restore(self.rules, Target(target, mesh), **options))

        run, choice = hosts.main.each(lambda: (Run(directory), as_choice(step)))
        return read_step(run, choice, lambda origin: restore().run(origin))

    def import_weights(
        self,
        source: Directory,
        target: object,
        *,
        mapping: str | None = None,
        mesh: Mesh | None = None,
    ) -> Restored[Any]:
        start = Base(source, mapping=choose(self.rules.spec.mappings, mapping))
        return hosts.main.each(lambda: Restore(self.rules, Target(target, mesh))).warm_start(start)

    def export_weights(
        self, directory: Directory, state: object, *, mapping: str | None = None, **settings: Any
    ) -> None:
        export_state(self.rules, directory, state, mapping, Settings(**settings))
