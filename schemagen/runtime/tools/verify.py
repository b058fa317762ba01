"""Checks every stored array of a step against its checksum, a few chunks at a time."""

import itertools
from collections.abc import Iterator

from schemagen.core.errors import DamageError
from schemagen.core.inventory import Leaf
from schemagen.runtime.arrays.progress import progress
from schemagen.runtime.arrays.regions import Region
from schemagen.runtime.arrays.threads import map_ahead
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.readers.base import Checked, Checkpoint, mismatches


def verify(place: Place, checkpoint: Checkpoint) -> list[str]:
    """Returns what is damaged."""
    checked = Checked(reader := checkpoint.open(place), {})
    leaves = [
        leaf
        for leaf in checkpoint.manifest.inventory.leaves
        if leaf.disk and leaf.dtype != "object"
    ]
    unreadable: dict[Leaf, str] = {}

    def chunks() -> Iterator[tuple[Leaf, Region]]:
        for leaf in leaves:
            try:
                steps = reader.chunk_shape(leaf)
            except DamageError as error:
                unreadable[leaf] = str(error)
                continue
            axes = (
                [(start, min(start + step, size)) for start in range(0, size, step)]
                for size, step in zip(leaf.shape, steps, strict=False)
            )
            yield from ((leaf, region) for region in itertools.product(*axes))

    def read(chunk: tuple[Leaf, Region]) -> int:
        try:
            return checked.read([chunk])[0].nbytes
        except DamageError as error:
            unreadable[chunk[0]] = str(error)
            return 0

    with progress(place.name, checkpoint.manifest.inventory.saved_bytes) as advance:
        for size in map_ahead(read, chunks(), min(reader.threads, 4)):
            advance(size)
    readable = {leaf.path: leaf for leaf in leaves if leaf not in unreadable}
    wrong = (
        f"{path} does not match its checksum" for path in mismatches(readable, [checked.tally])
    )
    return [*unreadable.values(), *wrong]
