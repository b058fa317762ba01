"""The emergency tier, in which each replica keeps the latest checkpoint on its hosts' own disks.

A *replica* is one slice of the mesh's first axis, whose devices together hold the whole state. A
mesh with one axis is one replica. A *part* is the share of a checkpoint that one host has written.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from schemagen import hosts
from schemagen.arrays import placement
from schemagen.arrays.placement import Replica, as_written, replicas
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.restore.origins import Origin, StoredCopy, read_copy
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.checkpoint.save.staging import CommitHooks, Destination
from schemagen.errors import DamageError, StepError, UsageError, listing
from schemagen.fields import MAX_BYTES, parse_json
from schemagen.history.lineage import Lineage, continues
from schemagen.history.retention import Policy
from schemagen.plan.paths import Path, format_path
from schemagen.run.commit_hooks import LocalHooks
from schemagen.run.pruner import Pruner
from schemagen.run.tiers import StoredStep, Tier
from schemagen.state.survey import Rules
from schemagen.state.target import Target
from schemagen.storage import names
from schemagen.storage.files import Directory, StoragePath
from schemagen.storage.listing import Status
from schemagen.storage.run import Run

_IDS_BY_HOST = "process_metadata/global_process_metadata.json"
_IDS_IN_MESH = "process_metadata/mesh_metadata.json"
_PART = re.compile(rf"{re.escape(names.PART)}([0-9]+)")


class _LocalPart(NamedTuple):
    """What one host's disk has of a checkpoint."""

    is_committed: bool
    # Where in the flattened mesh the devices lay that wrote it. None on a single host, and for a
    # part that is uncommitted or does not say.
    positions: list[int] | None


class EmergencyTier(Tier):
    """The tier on the hosts' own disks. Each has its host's shards of the latest checkpoint."""

    def __init__(
        self, directory: Directory, main: Destination, target: Target, rules: Rules
    ) -> None:
        run = Run(directory, main.run.commit_file)
        if run.place == main.run.place:
            raise UsageError("`local_directory` must differ from the run's directory.")
        self.run = run
        self._main = main.run
        self.location = _location(main.run.place, run.place)
        self._sources: dict[tuple[int, int], Replica] = {}  # By step and replica.
        self._abandoned: list[StoredCopy] = []
        self.pruner = Pruner(run, Policy(keep=1), is_local=True)
        self.pruner.learn(run.entries())
        own = _shardings(target, rules)
        mesh = _choose_mesh(target, own)
        _refuse_replica_sharding(mesh, own)
        # A host reads back the very shards that it wrote, so arrays move here before a save.
        self.shardings: dict[Path, Sharding] = {}
        for path, sharding in own.items():
            is_on_mesh = isinstance(sharding, NamedSharding)
            self.shardings[path] = sharding if is_on_mesh else placement.replicated(mesh)
        self._replicas = replicas(mesh)
        # As in Orbax, the first replica writes nothing locally if there are other hosts to do so.
        first = self._replicas[0].hosts
        self._is_writer = jax.process_index() not in first or len(first) == jax.process_count()
        # Both tiers hold what Orbax's emergency manager would write.
        item = "default" if len(self._replicas) > 1 else "state"
        self.layout = replace(main.layout, item=item, aux_item=False, typed_keys=False)
        if not main.layout.item:  # The schema has declared its items.
            self.layout = main.layout
        self.latest: int | None = None  # The newest step that a replica holds whole.

    def destination(self) -> Destination | None:
        hosts.main.each(self.run.place.make_folder)
        # With these, Orbax's emergency manager can restore a local checkpoint.
        mesh_ids = self._replicas[0].mesh.device_ids.ravel().tolist()
        files = {_IDS_BY_HOST: hosts.device_ids(), _IDS_IN_MESH: mesh_ids}
        if not self._is_writer:
            return None
        # An empty `item` stays empty: the schema has declared its items, and none is the main one.
        layout = replace(self.layout, item=self.layout.item and "state")
        return Destination(self.run, layout, shared=False, is_local=True, files=files)

    def hooks(self, lineage: Lineage, *, is_final: bool) -> CommitHooks:
        return LocalHooks(self.run, lineage.number, self.pruner)

    def require_fit(self, pending: PendingSave, is_for_both_tiers: bool) -> None:
        """Refuses a checkpoint that this tier could not take, before any tier begins it."""
        for name, extra in pending.extras.items():
            if extra.kind == "item" and jax.process_count() > 1:
                raise UsageError(
                    f"The extra {name!r} has a folder, which one host cannot read from another's "
                    "`local_directory`. Give it `get_state` and `set_state`."
                )
        # Refuse the step, or a resume would prefer the existing local checkpoint to the new one.
        if is_for_both_tiers and self.latest is not None and pending.step <= self.latest:
            raise StepError(
                f"Step {pending.step} does not lie above the latest local step, {self.latest}, "
                "which is never overwritten."
            )

    def note_commit(self, step: int) -> None:
        self.latest = step

    def scan(self) -> Iterator[StoredStep]:
        steps, sources = self.look(), self._sources
        for step, whole in steps.items():
            place = self.run.place / str(step)
            for number in whole:
                yield StoredStep(
                    step, StoredCopy(place, sources[step, number]), Status.COMMITTED, self
                )
            if not whole:
                yield StoredStep(step, StoredCopy(place), Status.UNFINISHED, self)

    def look(self) -> dict[int, list[int]]:
        """Lists the disks, updates `latest`, and returns the replicas that hold each step whole.

        The newest step comes first, and abandoned copies are left out. `{12: [], 11: [1]}` means
        that no replica has finished step 12, and that replica 1 holds step 11.
        """
        steps = self._whole_replicas(hosts.main.agree(self._list_own, lambda listings: listings))
        self._abandoned = self._off_the_branch(steps)
        for copy in self._abandoned:
            assert copy.replica is not None
            steps[int(copy.place.name)].remove(copy.replica.number)
        for number in {int(copy.place.name) for copy in self._abandoned}:
            if not steps[number]:
                del steps[number]
        self.latest = max((step for step, whole in steps.items() if whole), default=None)
        return steps

    def set_aside(self, copy: StoredCopy, reason: str) -> str:
        def move() -> str:
            if jax.process_index() not in copy.hosts or copy.place.list() is None:
                return ""
            for name in filter(names.ASIDE.fullmatch, self.run.entries()):
                (self.run.place / name).remove()  # A small disk has room for only one.
            return self.run.commits.set_aside(copy.place, reason)

        self.pruner.forget(copy.place.name)
        name: str = hosts.main.agree(move, lambda names: max(names))
        self.look()
        return name

    def set_abandoned_aside(self) -> list[str]:
        """Renames the copies from another run or an abandoned branch, and returns the new names."""
        self.look()
        abandoned = self._abandoned
        moved = [self.set_aside(copy, names.ROLLED_BACK) for copy in abandoned]
        for step, whole in self.look().items() if abandoned else ():
            place = self.run.place / str(step)
            if not whole and any(copy.place == place for copy in abandoned):
                self.set_aside(StoredCopy(place), names.ROLLED_BACK)  # The parts on other replicas.
        return sorted(set(moved))

    def _off_the_branch(self, steps: Mapping[int, list[int]]) -> list[StoredCopy]:
        """Returns the whole copies that are another run's, or that a rollback has abandoned."""
        if not any(steps.values()):
            return []
        head = hosts.main.on_host_0(lambda: RunHead(self._main).history().lineage)
        location = hosts.main.on_host_0(lambda: self.location)
        copies = []
        for step, whole in steps.items():
            for number in whole:
                copy = StoredCopy(self.run.place / str(step), self._sources[step, number])
                # A resume deals with one that is damaged.
                with contextlib.suppress(DamageError):
                    if not continues(read_copy(copy, _lineage_of), head, location):
                        copies.append(copy)
        return copies

    def _list_own(self) -> dict[int, _LocalPart]:
        parts = {}
        for found in self.run.scan(self.run.entries()):
            if found.place.name == str(found.number):
                positions = _positions_of_writer(found.place) if found.is_committed else None
                parts[found.number] = _LocalPart(found.is_committed, positions)
        return parts

    def _whole_replicas(self, listings: list[dict[int, _LocalPart]]) -> dict[int, list[int]]:
        steps: dict[int, list[int]] = {}
        self._sources = {}
        for step in sorted(set().union(*listings), reverse=True):
            parts = [listing.get(step, _LocalPart(False, None)) for listing in listings]
            written = as_written(self._replicas, [part.positions for part in parts])
            # Replicas that have the same hosts have the same disks, so the first stands for all.
            distinct = {replica.hosts: replica for replica in reversed(written)}
            steps[step] = []
            for members, replica in distinct.items():
                if all(parts[host].is_committed for host in members):
                    steps[step].append(replica.number)
                    self._sources[step, replica.number] = replica
        return steps


def _location(run: StoragePath, local: StoragePath) -> tuple[str, ...]:
    """Returns digests of where the run lies, by itself and as seen from the local directory.

    One of them stays the same if the local directory is moved, or if both are moved together.
    """
    paths = [run.real_url]
    if not (run.is_remote or local.is_remote):
        paths.append(os.path.relpath(run.real_url, local.real_url))
    return tuple(hashlib.sha256(path.encode()).hexdigest()[:16] for path in paths)


def _positions_of_writer(step: StoragePath) -> list[int] | None:
    """Returns where in the mesh the devices lay that wrote this part of a checkpoint."""
    if jax.process_count() == 1:
        return None
    with contextlib.suppress(DamageError, AttributeError, LookupError, TypeError, ValueError):
        ids_by_host = parse_json((step / _IDS_BY_HOST).require(MAX_BYTES))
        ids_in_mesh = parse_json((step / _IDS_IN_MESH).require(MAX_BYTES))
        writer = _PART.findall(" ".join(step.walk()))[0]
        return sorted(map(ids_in_mesh.index, ids_by_host[int(writer)]))
    return None  # Reading the checkpoint will show whether it is damaged.


def _lineage_of(origin: Origin) -> Lineage:
    return origin.manifest.history.lineage


def _shardings(target: Target, rules: Rules) -> dict[Path, Any]:
    leaves = target.survey(rules).inventory.leaves
    return {leaf.path: target.sharding(number) for number, leaf in enumerate(leaves) if leaf.disk}


def _choose_mesh(target: Target, shardings: Mapping[Path, Any]) -> Mesh:
    mesh = target.mesh or placement.first_mesh(shardings.values())
    if mesh is not None:
        return mesh
    if jax.process_count() > 1:
        raise UsageError("`local_directory` needs `mesh=`, whose first axis counts the replicas.")
    return Mesh(jax.devices()[:1], ("replica",))


def _refuse_replica_sharding(mesh: Mesh, shardings: Mapping[Path, Any]) -> None:
    """Raises if a leaf is sharded across replicas, since none could restore it from its disks."""
    axis = mesh.axis_names[0]
    split = []
    for path, sharding in shardings.items():
        if isinstance(sharding, NamedSharding) and axis in jax.tree.leaves(
            sharding.spec.partitions
        ):
            split.append(format_path(path))
    if split and len(replicas(mesh)) > 1:
        raise UsageError(
            f"With `local_directory`, the mesh's first axis ({axis!r}) counts replicas, and each "
            f"must hold the whole state. These leaves are sharded over it:{listing(split)}",
            split,
        )
