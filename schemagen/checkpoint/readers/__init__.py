"""The readers of checkpoint formats, and the choice between them. `base` has their interface.

Describing a checkpoint that has a manifest imports no JAX, NumPy or TensorStore.
"""

from typing import TYPE_CHECKING

from schemagen.checkpoint.readers import orbax_metadata
from schemagen.storage.files import StoragePath

if TYPE_CHECKING:
    from schemagen.checkpoint.readers.base import Checkpoint, Reader


def describe(place: StoragePath) -> "Checkpoint":
    """Describes the checkpoint, bare Orbax tree or msgpack file at `place`."""
    entries = place.list()
    if entries is None:
        from schemagen.checkpoint.readers.trees import describe_msgpack

        return describe_msgpack(place)
    folders = orbax_metadata.item_folders(place, entries)
    from_manifest = orbax_metadata.describe(place, entries, folders)
    if from_manifest is not None:
        return from_manifest
    from schemagen.checkpoint.readers.foreign import describe_foreign

    return describe_foreign(place, entries, folders)


def open_reader(checkpoint: "Checkpoint", place: StoragePath) -> "Reader":
    """Returns a reader for the arrays of a checkpoint that `describe` has described."""
    if not isinstance(checkpoint, orbax_metadata.OrbaxCheckpoint):
        from schemagen.checkpoint.readers.trees import read_msgpack

        return read_msgpack(place)
    from schemagen.checkpoint.readers.orbax import OrbaxReader

    return OrbaxReader(place, checkpoint)
