"""A state's values at one instant, which training is free to change or donate afterwards."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, Sharding

from schemagen.core import dtypes
from schemagen.core.inventory import Leaf
from schemagen.runtime.arrays import checksums, values
from schemagen.runtime.arrays.values import Array, Pieces, Region
from schemagen.runtime.state import trees
from schemagen.runtime.state.survey import Survey
from schemagen.runtime.store.reading import map_ahead

_THREADS = min(os.cpu_count() or 1, 16)
_WORTH_A_THREAD = 1 << 20


class _Held(NamedTuple):
    pieces: Pieces
    sharding: Sharding | None  # None for a host value.
    key_dtype: Any
    on_accelerator: jax.Array | None


def is_on_accelerator(value: Any) -> bool:
    return isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu"


class Snapshot:
    def __init__(self, survey: Survey, state: Sequence[Any], *, background: bool) -> None:
        """Unless it is written in the `background`, it may share the state's memory."""
        self.survey = survey
        leaves = survey.inventory.leaves
        shards = {n: values.local_shards(state[n]) for n, leaf in enumerate(leaves) if leaf.disk}
        remote = {n for n in shards if is_on_accelerator(state[n])}
        for number in remote:
            for shard in shards[number].values():
                shard.copy_to_host_async()
        fetched = {n: {r: np.asarray(x) for r, x in parts.items()} for n, parts in shards.items()}
        if background:
            # A CPU array may be a view of a NumPy buffer that its owner goes on writing to.
            _detach([pieces for number, pieces in fetched.items() if number not in remote])
        self._held: dict[int, _Held] = {}
        for number, pieces in fetched.items():
            value, sharding = state[number], None
            if isinstance(value, jax.Array):
                sharding = trees.replicated(None) if values.is_host_local(value) else value.sharding
            key_dtype = value.dtype if dtypes.is_key(leaves[number].dtype) else None
            kept = value if number in remote and not values.is_host_local(value) else None
            self._held[number] = _Held(pieces, sharding, key_dtype, kept)
        # Orbax takes arrays on an accelerator itself, and must do so before they are donated.
        self.needs_device = any(held.on_accelerator is not None for held in self._held.values())

    def tree(self, mesh: Mesh | None = None) -> Any:
        """The on-disk tree. With `mesh`, as the emergency manager needs it: plain arrays on it."""
        layout = self.survey.inventory.layout

        def encode(number: int, leaf: Leaf) -> Any:
            pieces, sharding, key_dtype, original = self._held[number]
            self._held[number] = self._held[number]._replace(on_accelerator=None)
            name = trees.disk_dtype(leaf, layout) or (None if mesh is None else "uint32")
            if original is not None and name == leaf.dtype:
                return original
            if name is not None:
                pieces = {region: x.view(values.numpy_dtype(name)) for region, x in pieces.items()}
            if sharding is None:
                ((region, piece),) = pieces.items()
                if mesh is None:
                    return piece
                if piece.itemsize > 4:  # JAX would narrow it.
                    piece = piece.reshape(-1).view(np.uint32).reshape(*piece.shape, -1)
                pieces, sharding = {region: piece}, trees.replicated(mesh)
            return values.to_device(pieces, leaf.shape, sharding, None if name else key_dtype)

        return trees.build(self.survey, encode)

    def checksums(self) -> dict[int, checksums.Sums]:
        leaves = self.survey.inventory.leaves
        return {n: checksums.partial_sums(x.pieces, leaves[n].shape) for n, x in self._held.items()}


def _detach(arrays: Sequence[dict[Region, Array]]) -> None:
    """Replaces each piece with a copy."""
    places = [(pieces, region) for pieces in arrays for region in pieces]
    copies = values.empty_like_all([pieces[region] for pieces, region in places])
    large = []
    for (pieces, region), copy in zip(places, copies, strict=True):
        if copy.nbytes < _WORTH_A_THREAD:
            np.copyto(copy, pieces[region])
        else:
            large.append((copy, pieces[region]))
        pieces[region] = copy
    for _ in map_ahead(lambda pair: np.copyto(*pair), large, _THREADS) if large else ():
        pass


def checksum_in_place(arrays: Mapping[int, Any]) -> dict[int, checksums.Sums]:
    """This host's shares of the checksums of arrays that are not written."""

    def share(value: Any) -> checksums.Sums:
        return checksums.partial_sums(values.local_shards(value), np.shape(value))

    return dict(zip(arrays, map_ahead(share, arrays.values(), _THREADS), strict=True))
