"""The emergency tier: each replica but the first keeps the latest step on its hosts' own disks."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from schemagen.core.errors import UsageError, listing
from schemagen.core.paths import Path, spell
from schemagen.core.retention import Policy
from schemagen.runtime import hosts
from schemagen.runtime.arrays import placement
from schemagen.runtime.hosts.replicas import replicas
from schemagen.runtime.manager.tiers import StoredStep, Tier
from schemagen.runtime.restore.origins import Copy
from schemagen.runtime.save.drafts import Destination
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.listing import Status
from schemagen.runtime.store.pruner import Pruner
from schemagen.runtime.store.run import Run


class EmergencyTier(Tier):
    def __init__(
        self, directory: Directory, main: Destination, target: Target, rules: Rules
    ) -> None:
        run = Run(directory, main.run.commit_file)
        if run.place == main.run.place:
            raise UsageError("`local_directory` must differ from the run's directory.")
        self.pruner = Pruner(
            run, Policy(keep=1), lambda _: True
        )  # Whatever it holds counts as this run's.
        self.pruner.learn(run.entries())
        leaves = enumerate(target.survey(rules).inventory.leaves)
        own = {leaf.path: target.sharding(number) for number, leaf in leaves if leaf.disk}
        mesh = target.mesh or placement.first_mesh(own.values())
        if mesh is None and jax.process_count() > 1:
            raise UsageError(
                "`local_directory` needs `mesh=`, whose first axis counts the replicas."
            )
        mesh = mesh or Mesh(jax.devices()[:1], ("replica",))
        _refuse_replica_sharding(mesh, own)
        # A host reads back the very shards that it wrote, so arrays move here before a save.
        self.shardings: dict[Path, Sharding] = {
            p: s if isinstance(s, NamedSharding) else placement.replicated(mesh)
            for p, s in own.items()
        }
        self._replicas = replicas(mesh)
        self.has_writers = len(self._replicas[0].hosts) < jax.process_count()
        # Both tiers hold what Orbax's emergency manager would write.
        item = "default" if len(self._replicas) > 1 else "state"
        self.run, self.layout = (
            run,
            replace(main.layout, item=item, aux_item=False, typed_keys=False),
        )
        self.latest: int | None = None  # The newest step that a replica holds whole.

    def destination(self) -> Destination | None:
        hosts.main.each(self.run.place.make_folder)
        # With these, Orbax's emergency manager can restore a local step.
        files = {
            "process_metadata/global_process_metadata.json": hosts.device_ids(),
            "process_metadata/mesh_metadata.json": self._replicas[0]
            .mesh.device_ids.ravel()
            .tolist(),
        }
        if jax.process_index() in self._replicas[0].hosts:
            return None
        layout = replace(self.layout, item="state")
        return Destination(self.run, layout, False, self.pruner, shared=False, files=files)

    def scan(self) -> Iterator[StoredStep]:
        def list_own() -> dict[int, bool]:
            found = self.run.scan(self.run.entries())
            return {x.number: x.is_committed for x in found if x.place.name == str(x.number)}

        def whole_replicas(listed: list[dict[int, bool]]) -> dict[int, list[int]]:
            distinct = {replica.hosts: replica.number for replica in reversed(self._replicas)}
            return {
                step: [
                    n for group, n in distinct.items() if all(listed[h].get(step) for h in group)
                ]
                for step in sorted({step for own in listed for step in own}, reverse=True)
            }

        steps = hosts.main.agree(list_own, whole_replicas)
        self.latest = max((step for step, whole in steps.items() if whole), default=None)
        for step, whole in steps.items():
            place = self.run.place / str(step)
            yield from (
                StoredStep(step, Copy(place, self._replicas[n]), Status.COMMITTED, self)
                for n in whole
            )
            if not whole:
                yield StoredStep(step, Copy(place), Status.UNFINISHED, self)

    def set_aside(self, copy: Copy, reason: str) -> str:
        def move() -> str:
            is_mine = jax.process_index() in copy.hosts and copy.place.list() is not None
            return self.run.commits.set_aside(copy.place, reason) if is_mine else ""

        self.pruner.forget(copy.place.name)
        name: str = hosts.main.agree(move, lambda names: max(names))
        next(self.scan(), None)
        return name


def _refuse_replica_sharding(mesh: Mesh, shardings: Mapping[Path, Any]) -> None:
    """No replica could restore such a leaf from its own disks."""
    axis = mesh.axis_names[0]
    split = [
        spell(path)
        for path, sharding in shardings.items()
        if isinstance(sharding, NamedSharding) and axis in jax.tree.leaves(tuple(sharding.spec))
    ]
    if split and len(replicas(mesh)) > 1:
        raise UsageError(
            f"With `local_directory`, the mesh's first axis ({axis!r}) counts replicas, and each "
            f"must hold the whole state. These leaves are sharded over it:{listing(split)}",
            split,
        )
