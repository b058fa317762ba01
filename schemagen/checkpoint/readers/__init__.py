"""One reader for each format. `base` says what a reader is.

A step with a manifest is described without JAX, NumPy or TensorStore.
"""

from typing import TYPE_CHECKING

from schemagen.checkpoint.readers import orbax_steps
from schemagen.storage.files import Place

if TYPE_CHECKING:
    from schemagen.checkpoint.readers.base import Checkpoint


def describe(place: Place) -> "Checkpoint":
    """Of one step, bare tree or file."""
    entries = place.list()
    if entries is not None:
        return orbax_steps.describe(place, entries)

    from schemagen.adopt import msgpack

    return msgpack.describe(place)
