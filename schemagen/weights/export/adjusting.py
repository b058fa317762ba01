"""Undoes a mapping's `Pad` and `Convert` entries, for an export."""

import functools
from collections.abc import Callable

from schemagen.arrays import regions
from schemagen.arrays.regions import Array, Region
from schemagen.plan.inventory import Leaf
from schemagen.weights.conversions import Conversion
from schemagen.weights.mapping.resolution import Resolution


def as_published(
    fetch: Callable[[Leaf, Region], Array], resolution: Resolution
) -> Callable[[Leaf, Region], Array]:
    """As `fetch`, but for a pairing's leaf: without its padding, and with its tensors' values."""
    if not resolution.padded and not resolution.converts:
        return fetch
    conversions = {path: Conversion(entry, path) for path, entry in resolution.converts.items()}
    most_leaves = max(map(len, resolution.by_tensor().values()), default=1)

    def fetch_unpadded(leaf: Leaf, region: Region) -> Array:
        # The padding comes last, so a region is the same in the whole leaf.
        return fetch(resolution.padded.get(leaf.path, leaf), region)

    @functools.lru_cache(most_leaves)  # The tensors of a stack ask for one leaf in turn.
    def converted(leaf: Leaf) -> Array:
        return conversions[leaf.path].to_tensor(fetch_unpadded(leaf, regions.whole(leaf.shape)))

    def fetch_published(leaf: Leaf, region: Region) -> Array:
        if leaf.path not in conversions:
            return fetch_unpadded(leaf, region)
        piece: Array = converted(leaf)[regions.to_index(region)]
        return piece

    return fetch_published
