"""The emergency tier: Orbax's emergency manager writes, and replica 0 alone goes to storage.

Its restore is not used. It ignores the requested tree, loses typed keys and -0.0, and on an error
leaves the other hosts waiting. Both tiers are read like any checkpoint instead.
"""

import contextlib
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from orbax.checkpoint.experimental.emergency import checkpoint_manager as orbax_emergency

from schemagen.core.errors import StepError, UsageError, listing, warn
from schemagen.core.paths import Path, spell
from schemagen.runtime import hosts
from schemagen.runtime.manager.tiers import Due, Job, PersistentTier, Stock
from schemagen.runtime.restore.broadcast import replicas
from schemagen.runtime.restore.restore import Copy
from schemagen.runtime.save.saver import Pending
from schemagen.runtime.state import extras, trees
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store import storage
from schemagen.runtime.store.directory import Directory, Run


def with_local_tier(
    tier: PersistentTier, local_directory: Directory, target: Target, rules: Rules
) -> PersistentTier:
    def inspect() -> tuple[Run, Mesh, dict[Any, Any]]:
        local = Run(local_directory)
        if local.path == tier.run.path:
            raise UsageError("`local_directory` must differ from the run's directory.")
        if tier.run.commit_file and not storage.is_remote(tier.run.path):
            raise UsageError(
                "`commit_file` does not go with `local_directory`: Orbax decides there."
            )
        local.require_run()
        pairs = zip(target.survey(rules).inventory.leaves, target.flat.slots, strict=True)
        own = {leaf.path: target.sharding(slot) for leaf, slot in pairs if leaf.disk}
        meshes = (s.mesh for s in own.values() if isinstance(s, NamedSharding))
        mesh = target.mesh or next((m for m in meshes if isinstance(m, Mesh)), None)
        if mesh is None and jax.process_count() > 1:
            raise UsageError(
                "`local_directory` needs `mesh=`, whose first axis counts the replicas."
            )
        mesh = mesh or Mesh(jax.devices()[:1], ("replica",))
        _refuse_replica_sharding(mesh, own)
        on_mesh = {
            p: s if isinstance(s, NamedSharding) else trees.replicated(mesh) for p, s in own.items()
        }
        return local, mesh, on_mesh

    local, mesh, shardings = hosts.main.each(inspect)
    if not _has_local_tier(mesh):
        cause = "one host" if jax.process_count() == 1 else "one replica"
        warn(f"With {cause} Orbax writes no local tier, so {local.path} stays empty.")
        if jax.process_count() > 1:  # Orbax's manager would only add ways to hang.
            return tier
    return EmergencyTier(tier.run, local, mesh, shardings, tier.keep)


def _has_local_tier(mesh: Mesh) -> bool:
    """Hosts outside replica 0 are the ones that write local copies."""
    return len(replicas(mesh)[0].hosts) < int(jax.process_count())


def _refuse_replica_sharding(mesh: Mesh, shardings: Mapping[Path, Any]) -> None:
    """Orbax would commit such a save, and neither tier could restore it."""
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


class EmergencyTier(PersistentTier):
    def __init__(
        self, run: Run, local: Run, mesh: Mesh, shardings: Mapping[Path, Any], keep: int | None
    ) -> None:
        super().__init__(run, "native", keep, None)
        self.has_local = _has_local_tier(mesh)
        self.shardings = shardings
        self._local, self._mesh = local, mesh
        self._writes_locally = jax.process_index() not in replicas(mesh)[0].hosts
        self._due = Due(False)
        self._orbax: Any = None
        self._latest_local: int | None = None
        self.stock()

    def stock(self) -> Stock:
        stock = super().stock()
        listed = hosts.main.gather(lambda: [set(side) for side in self._local.list_steps()])
        self._latest_local = None
        for step in sorted({step for sides in listed for side in sides for step in side}):
            holders = {host for host, (committed, _) in enumerate(listed) if step in committed}
            whole = {r.hosts: r for r in reversed(replicas(self._mesh)) if r.hosts <= holders}
            copies = [Copy(self._local.path / str(step), replica) for replica in whole.values()]
            if copies:
                stock.copies[step] = copies + stock.copies.get(step, [])
                self._latest_local = step
            else:
                everywhere = Copy(self._local.path / str(step))
                stock.unfinished.setdefault(step, []).append(everywhere)
        return stock

    def latest_step(self) -> int | None:
        steps = (super().latest_step(), self._latest_local)
        return max((step for step in steps if step is not None), default=None)

    def set_aside(self, copy: Copy) -> str:
        self.close()  # Orbax remembers the steps that it has seen.
        if copy.path.parent != self._local.path:
            return super().set_aside(copy)

        def move() -> str:
            mine = jax.process_index() in copy.hosts and copy.path.exists()
            return self._local.set_aside(copy.path) if mine else ""

        name = max(hosts.main.gather(move))
        self.stock()
        return name

    def begin(self, save: Pending, due: Due, given: extras.Extras | None) -> Job:
        what = f"save step {save.step} to {self.run.path} and {self._local.path}"
        # Orbax's manager has no place for a file of ours, so the checksums must come first.
        manifest = hosts.main.agree(save.share, save.seal)
        tree = hosts.main.each(lambda: save.snapshot.tree(self._mesh))
        hosts.main.each(lambda: self._preflight(save.step, due, what))
        # Under the trainer's mesh, Orbax's host-local arrays would be global ones.
        with storage.writing(what), jax.set_mesh(None):
            self._orbax = self._orbax or self._open(tree)
            self._due = due
            args = ocp.args.Composite(state=storage.save_args(tree))
            saved = self._orbax.save(save.step, args, custom_metadata={storage.OUR_KEY: manifest})

        def wait() -> None:
            with storage.writing(what):
                self._orbax.wait_until_finished()
            expected = self._local if self._writes_locally else self.run
            mine = due.local if self._writes_locally else due.persistent
            if mine and not (saved and save.step in expected.list_steps().committed):
                raise StepError(f"Orbax did not write step {save.step} to {expected.path}.")

        def tidy(_: object) -> None:
            if due.persistent:
                self.run.tidy(save.step, self.keep)

        def job(channel: hosts.Channel) -> None:
            try:
                channel.agree(wait, tidy)
            except Exception:
                self.close()  # It would count the failed step as saved.
                raise
            if due.local:
                self._latest_local = save.step

        return job

    def _preflight(self, step: int, due: Due, what: str) -> None:
        """Finds now what would raise on one host in the middle of Orbax's collectives."""
        with storage.writing(what):
            if jax.process_index() == 0:
                self.run.require_new(step)
            if due.local or step != self._latest_local:
                self._local.require_new(step)
            for run in (self.run, self._local):
                run.path.mkdir(parents=True, exist_ok=True)
            mine = self._local if self._writes_locally else self.run
            if not storage.is_remote(mine.path):
                tempfile.TemporaryFile(dir=mine.path).close()

    def _open(self, tree: Any) -> Any:
        if jax.process_count() > 1:
            hosts.share_device_ids()
        abstract = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree
        )
        options = orbax_emergency.CheckpointManagerOptions(
            local=orbax_emergency.LocalCheckpointOptions(should_save_fn=lambda *_: self._due.local),
            persistent=orbax_emergency.PersistentCheckpointOptions(
                should_save_fn=lambda *_: self._due.persistent
            ),
        )
        return orbax_emergency.CheckpointManager(
            self._local.path, self.run.path, self._mesh, abstract, options=options
        )

    def close(self) -> None:
        orbax, self._orbax = self._orbax, None
        if orbax is not None:
            with contextlib.suppress(Exception):  # A failed save has been reported already.
                orbax.close()
