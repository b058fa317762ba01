"""Verifies checkpoints against their checksums, and rolls a run back to a verified checkpoint."""

from collections.abc import Iterator

from schemagen import hosts
from schemagen.arrays.regions import groups_of_chunks
from schemagen.checkpoint import readers, rollback
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers import open_reader
from schemagen.checkpoint.readers.base import (
    Checkpoint,
    ChecksummingReader,
    ReadRequest,
    mismatches,
)
from schemagen.checkpoint.restore.frozen import committed_manifest, find_holders
from schemagen.errors import DamageError, count, listing
from schemagen.plan.dtypes import OPAQUE
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import format_path
from schemagen.plan.spec import Role
from schemagen.state.tagged import read_folder
from schemagen.storage import names
from schemagen.storage.files import StoragePath
from schemagen.storage.run import Run, require_no_pointer
from schemagen.threads import map_ahead, progress

_MAX_THREADS = 4


def verify(place: StoragePath, checkpoint: Checkpoint) -> list[str]:
    """Reads a checkpoint's arrays and extra items, and returns a message for each damaged one."""
    inventory = checkpoint.manifest.inventory
    reader = open_reader(checkpoint, place)
    checked = ChecksummingReader(reader, {})
    leaves = [leaf for leaf in inventory.leaves if leaf.disk and leaf.dtype != OPAQUE]
    unreadable: dict[Leaf, str] = {}

    def chunks() -> Iterator[ReadRequest]:
        for leaf in leaves:
            try:
                chunk_shape = reader.chunk_shape(leaf)
            except DamageError as error:
                unreadable[leaf] = str(error)
                continue
            for region in groups_of_chunks(leaf.shape, chunk_shape):
                yield leaf, region

    def read(chunk: ReadRequest) -> int:
        leaf, _ = chunk
        try:
            (piece,) = checked.read([chunk])
        except DamageError as error:
            unreadable[leaf] = str(error)
            return 0
        return piece.nbytes

    with progress(place.name, inventory.saved_bytes) as advance:
        for size in map_ahead(read, chunks(), min(reader.threads, _MAX_THREADS)):
            advance(size)

    damage = list(unreadable.values())
    readable = {leaf.path: leaf for leaf in leaves if leaf not in unreadable}
    for path in mismatches(readable, [checked.region_sums]):
        damage.append(f"{path} does not match its checksum")
    for name, extra in checkpoint.manifest.extras.items():
        try:
            if extra.kind == "item":
                read_folder(place / name, extra)
        except DamageError as error:
            damage += error.problems or [str(error)]
    return damage


class Verifier:
    """A checker of checkpoints, and of the earlier ones that hold their Frozen values.

    It caches its results, so a checkpoint that many others depend on is read only once.
    """

    def __init__(self) -> None:
        self._damage: dict[StoragePath, list[str]] = {}

    def damage(self, step: StoragePath, manifest: Manifest) -> list[str]:
        """Returns what is damaged in a checkpoint, or in those that hold its Frozen values."""
        return self._own_damage(step) + self._holders_damage(step.parent, manifest)

    def _own_damage(self, step: StoragePath) -> list[str]:
        if step not in self._damage:
            self._damage[step] = verify(step, readers.describe(step))
        return self._damage[step]

    def _holders_damage(self, run: StoragePath, manifest: Manifest) -> list[str]:
        frozen = {leaf.path: leaf for leaf in manifest.inventory.with_role(Role.FROZEN)}
        damage = []
        for place, held in find_holders(run, manifest, frozen):
            name = place.name
            needed = (
                f"{count(len(held), 'leaf')} that it has Frozen, such as {format_path(min(held))},"
            )
            if committed_manifest(run, name) is None:
                damage.append(f"step {name} held the values of {needed} and is gone or unreadable")
            elif self._own_damage(run / name):
                damage.append(f"step {name} holds the values of {needed} and is damaged")
        return damage


def roll_back(run: Run, step: int) -> list[str]:
    """Verifies the checkpoint at `step`, sets the later ones aside and returns their new names."""
    place = run.find(step)
    with rollback.announced(run, step, hosts.alone):
        manifest = readers.describe(place).manifest
        manifest.require_unthinned(None, str(place))
        damage = Verifier().damage(place, manifest)
        if damage:
            require_no_pointer(place)
            raise DamageError(f"{place} is damaged, so nothing was moved:{listing(damage)}", damage)
        later = rollback.to_set_aside(run.scan(run.entries(), step + 1), step)
        rollback.begin_branch(run, manifest.history_after(place.name, step), is_durable=True)
        return [run.commits.set_aside(found.place, names.ROLLED_BACK) for found in later]
