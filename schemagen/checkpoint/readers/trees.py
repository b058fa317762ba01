"""Reads a whole tree: one in memory, or one in a Flax msgpack file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from schemagen.arrays import encodings, placement, regions
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.base import Reader, ReadRequest
from schemagen.errors import DamageError, summarize
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path
from schemagen.state.containers import to_path
from schemagen.storage.files import StoragePath


class TreeReader(Reader):
    """A reader of the leaves of a pytree that is already in memory."""

    def __init__(self, tree: object) -> None:
        self.arrays: dict[Path, Any] = {}
        for keys, value in jax.tree.leaves_with_path(tree):
            # A partial restore leaves a placeholder for what the checkpoint lacks.
            is_placeholder = value is ... or isinstance(value, jax.ShapeDtypeStruct)
            if keys and not is_placeholder:
                self.arrays[to_path(keys)] = value
        leaves = []
        for path, value in self.arrays.items():
            shape, dtype = encodings.describe(value)
            weak = getattr(value, "weak_type", False)
            leaves.append(Leaf(path, shape, dtype, disk=path, weak=weak))
        self.manifest = Manifest(Inventory.of_plain_tree(leaves))

    def read(self, wants: Sequence[ReadRequest]) -> list[regions.Array]:
        return [self._read(*want) for want in wants]

    def resident(self, leaf: Leaf) -> jax.Array | None:
        value = self.arrays.get(leaf.disk or ())
        return value if isinstance(value, jax.Array) else None

    def _read(self, leaf: Leaf, region: regions.Region) -> regions.Array:
        value = self.arrays[leaf.disk or ()]
        shards = placement.local_shards(value)
        if region in shards:
            return np.array(placement.to_host(shards[region]))
        return np.array(placement.to_host(encodings.plain(value))[regions.to_index(region)])


@dataclass(frozen=True)
class MsgpackCheckpoint:
    """The description of a Flax msgpack file."""

    manifest: Manifest


def describe_msgpack(file: StoragePath) -> MsgpackCheckpoint:
    """Describes a Flax msgpack file, which takes reading all of it."""
    return MsgpackCheckpoint(read_msgpack(file).manifest)


def read_msgpack(file: StoragePath) -> TreeReader:
    """Loads a whole Flax msgpack file, and returns a reader of its tree."""
    from flax import serialization

    data = file.require()
    try:
        return TreeReader(serialization.msgpack_restore(data))
    except (IndexError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{file} is damaged. {summarize(error)}") from error
