"""One reader for each format. `base` says what a reader is."""

from schemagen.runtime.store.files import Place
from schemagen.runtime.store.readers import msgpack, orbax
from schemagen.runtime.store.readers.base import Checkpoint


def describe(place: Place) -> Checkpoint:
    """Of one step, bare tree or file."""
    entries = place.list()
    return msgpack.describe(place) if entries is None else orbax.describe(place, entries)
