"""Undoes a mapping's `Pad` and `Convert` entries, for an export."""

from schemagen.arrays import regions
from schemagen.arrays.regions import Array, Region
from schemagen.plan.inventory import Leaf
from schemagen.weights.conversions import Conversion
from schemagen.weights.export.merging import Fetch, by_whole_leaves
from schemagen.weights.mapping.resolution import Resolution


def as_published(fetch: Fetch, resolution: Resolution, at_once: int) -> Fetch:
    """As `fetch`, but for a pairing's leaf: without its padding, and with its tensors' values."""
    if not resolution.padded and not resolution.converts:
        return fetch
    conversions = {path: Conversion(entry, path) for path, entry in resolution.converts.items()}

    def fetch_unpadded(leaf: Leaf, region: Region) -> Array:
        # The padding comes last, so a region is the same in the whole leaf.
        return fetch(resolution.padded.get(leaf.path, leaf), region)

    def convert(leaf: Leaf) -> Array:
        return conversions[leaf.path].to_tensor(fetch_unpadded(leaf, regions.whole(leaf.shape)))

    fetch_converted = by_whole_leaves(convert, at_once)

    def fetch_published(leaf: Leaf, region: Region) -> Array:
        if leaf.path in conversions:
            return fetch_converted(leaf, region)
        return fetch_unpadded(leaf, region)

    return fetch_published
