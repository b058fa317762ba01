"""The functions of a generated module, for any schema."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from schemagen.core.edits import Edit
from schemagen.core.retention import Best
from schemagen.core.spec import Spec
from schemagen.runtime.restore.base import Base
from schemagen.runtime.restore.once import import_published, restore_step, restore_tree
from schemagen.runtime.restore.results import Restored
from schemagen.runtime.save.once import save_step
from schemagen.runtime.state import parts, trees
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.filters import Filter, default_roots
from schemagen.runtime.state.flat import Flat
from schemagen.runtime.state.leaves import is_numeric
from schemagen.runtime.state.metrics import Metrics
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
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
        return restore_tree(self.rules, tree, target)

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
        save_step(
            self.rules,
            directory,
            state,
            step=step,
            extras=extras,
            metrics=metrics,
            compress=compress,
            commit_file=commit_file,
        )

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
        return restore_step(
            self.rules,
            directory,
            target,
            step=step,
            mesh=mesh,
            only=only,
            edits=edits,
            base=base,
            extras=extras,
        )

    def import_weights(
        self,
        source: Directory,
        target: object,
        *,
        mapping: str | None = None,
        mesh: Mesh | None = None,
    ) -> Restored[Any]:
        return import_published(self.rules, source, target, mapping=mapping, mesh=mesh)

    def export_weights(
        self, directory: Directory, state: object, *, mapping: str | None = None, **settings: Any
    ) -> None:
        export_state(self.rules, directory, state, mapping, Settings(**settings))
