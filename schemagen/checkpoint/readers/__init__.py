"""One reader for each format. `base` says what a reader is.

A step with a manifest is described without JAX, NumPy or TensorStore.
"""

from typing import TYPE_CHECKING

from schemagen import registry
from schemagen.checkpoint.readers import orbax_steps
from schemagen.storage.files import Place

if TYPE_CHECKING:
    from schemagen.checkpoint.readers.base import Checkpoint, Reader


def describe(place: Place) -> "Checkpoint":
    """Of one step, bare tree or file."""
    entries = place.list()
    if entries is None:
        return registry.describe_msgpack(place)
    folders = orbax_steps.item_folders(place, entries)
    return orbax_steps.describe(place, entries, folders) or registry.describe_orbax(
        place, entries, folders
    )


def open_reader(checkpoint: "Checkpoint", place: Place) -> "Reader":
    if not isinstance(checkpoint, orbax_steps.OrbaxCheckpoint):
        return registry.read_msgpack(place)
    from schemagen.checkpoint.readers.orbax import OrbaxReader

    return OrbaxReader(place, checkpoint)
