"""Checks every stored array of a step against its checksum, a few chunks at a time."""

from collections.abc import Iterator

from schemagen.arrays.progress import progress
from schemagen.arrays.regions import chunks_of
from schemagen.checkpoint.readers import open_reader
from schemagen.checkpoint.readers.base import Checked, Checkpoint, Want, mismatches
from schemagen.errors import DamageError
from schemagen.plan.dtypes import OPAQUE
from schemagen.plan.inventory import Leaf
from schemagen.state import folders
from schemagen.storage.files import Place
from schemagen.threads import map_ahead

_MAX_THREADS = 4


def verify(place: Place, checkpoint: Checkpoint) -> list[str]:
    """Returns what is damaged."""
    inventory = checkpoint.manifest.inventory
    reader = open_reader(checkpoint, place)
    checked = Checked(reader, {})
    leaves = [leaf for leaf in inventory.leaves if leaf.disk and leaf.dtype != OPAQUE]
    unreadable: dict[Leaf, str] = {}

    def chunks() -> Iterator[Want]:
        for leaf in leaves:
            try:
                chunk_shape = reader.chunk_shape(leaf)
            except DamageError as error:
                unreadable[leaf] = str(error)
                continue
            for region in chunks_of(leaf.shape, chunk_shape):
                yield leaf, region

    def read(chunk: Want) -> int:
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
    for path in mismatches(readable, [checked.tally]):
        damage.append(f"{path} does not match its checksum")
    for name, extra in checkpoint.manifest.extras.items():
        try:
            if extra.kind == "item":
                folders.read(place / name, extra)
        except DamageError as error:
            damage += error.problems or [str(error)]
    return damage
