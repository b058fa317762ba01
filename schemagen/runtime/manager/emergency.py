"""The emergency tier: each replica but the first keeps the latest step on its hosts' own disks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from schemagen.core.errors import UsageError, listing
from schemagen.core.paths import Path, spell
from schemagen.runtime import hosts
from schemagen.runtime.arrays import placement
from schemagen.runtime.hosts.replicas import replicas
from schemagen.runtime.manager.tiers import Stored, Tier
from schemagen.runtime.restore.origins import Copy
from schemagen.runtime.save.write import Destination
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store import commits
from schemagen.runtime.store.run import Directory, Run


class EmergencyTier(Tier):
    def __init__(
        self, directory: Directory, main: Destination, target: Target, rules: Rules
    ) -> None:
        run = Run(directory)
        if run.path == main.run.path:
            raise UsageError("`local_directory` must differ from the run's directory.")
        run.require_run()
        pairs = zip(target.survey(rules).inventory.leaves, target.flat.slots, strict=True)
        own = {leaf.path: target.sharding(slot) for leaf, slot in pairs if leaf.disk}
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
        layout = replace(main.layout, item=item, aux_item=False, typed_keys=False)
        self.place = Destination(run, layout, compress=False, keep=1, shared=False)

    def destination(self) -> Destination | None:
        """All hosts call it. Orbax's manager restores a local step with the help of two files."""
        hosts.main.each(lambda: self.place.run.path.mkdir(parents=True, exist_ok=True))
        files = {
            "process_metadata/global_process_metadata.json": hosts.device_ids(),
            "process_metadata/mesh_metadata.json": self._replicas[0]
            .mesh.device_ids.ravel()
            .tolist(),
        }
        is_written_here = jax.process_index() not in self._replicas[0].hosts
        return self.place._replace(files=files) if is_written_here else None

    def stock(self) -> list[Stored]:
        listed = hosts.main.gather(lambda: [set(side) for side in self.place.run.list_steps()])
        found = []
        for step in {step for sides in listed for side in sides for step in side}:
            path = self.place.run.path / str(step)
            holders = {host for host, (committed, _) in enumerate(listed) if step in committed}
            whole = {r.hosts: r for r in reversed(self._replicas) if r.hosts <= holders}
            copies = [Stored(step, Copy(path, replica), True, self) for replica in whole.values()]
            found += copies or [Stored(step, Copy(path), False, self)]
        return found

    def set_aside(self, copy: Copy) -> str:
        def move() -> str:
            mine = jax.process_index() in copy.hosts and copy.path.exists()
            return commits.set_aside(copy.path) if mine else ""

        return max(hosts.main.gather(move))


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
