"""What `copy` and `average` share: where the values of a new checkpoint's leaves come from.

There is no schema, so Frozen values are found by their checksums, even among published tensors.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schemagen import hosts
from schemagen.arrays import checksums, encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.checkpoint import writer
from schemagen.checkpoint.restore.frozen import (
    FrozenFinder,
    FrozenLeaves,
    FrozenRead,
    recorded_leaves,
    without_held,
)
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import (
    DamageError,
    MismatchError,
    UsageError,
    listing,
)
from schemagen.history.frozen import find_counterparts
from schemagen.plan import dtypes, layouts
from schemagen.plan.dtypes import Shape
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.layouts import AUX_KEY, collisions
from schemagen.plan.migrate import Source
from schemagen.plan.paths import Path, format_path
from schemagen.plan.spec import Role
from schemagen.state.tagged import read_folder
from schemagen.storage import names
from schemagen.storage.files import Directory, StoragePath
from schemagen.storage.run import Run
from schemagen.tools.sharing.leaf_values import ChunkSource, LeafValues, StoredLeaf, checksum_of
from schemagen.tools.sharing.streaming import NewCheckpoint
from schemagen.weights.published import (
    Published,
    is_published,
    logical_tensors,
    open_published,
    private_files,
)
from schemagen.weights.published.tensors import read_logical


def valueless(leaves: Iterable[Leaf]) -> list[Leaf]:
    """Returns the leaves of which the checkpoint has only a checksum."""
    return [leaf for leaf in leaves if leaf.is_checksum_only and 0 not in leaf.shape]


def frozen_values(origin: Origin, leaves: Sequence[Leaf], base: Directory | None) -> LeafValues:
    """Finds the values of those `leaves` that `origin` lacks, in its run or in `base`."""
    frozen = valueless(leaves)
    if frozen:
        return _find_frozen(origin, frozen, base)
    if base is not None and not any(leaf.role is Role.FROZEN for leaf in leaves):
        raise UsageError(f"A base gives Frozen values, and this copy of {origin.name} has none.")
    return {}


def stored_values(origin: Origin, leaves: Sequence[Leaf]) -> LeafValues:
    """Returns a source of chunks for each of `leaves` that `origin` stores itself."""
    reader = origin.open()
    written = [leaf for leaf in leaves if leaf.disk is not None and 0 not in leaf.shape]
    return {leaf.path: StoredLeaf(origin, reader, leaf) for leaf in written}


def new_checkpoint(origin: Origin, leaves: Sequence[Leaf], values: LeafValues) -> NewCheckpoint:
    """Describes a checkpoint like `origin` that has only `leaves`, with the given `values`."""
    assert origin.copy is not None
    stored = origin.manifest.inventory
    placed = []
    for leaf in leaves:
        disk = (leaf.disk_in_tree or _place_frozen(leaf, stored)) if leaf.path in values else None
        placed.append(leaf._replace(disk=disk))
    if not values:
        raise UsageError(f"These collections of {origin.name} hold no array.")
    for _, text in collisions(placed):
        raise UsageError(f"{origin.name} cannot be copied: {text}.")
    for name, extra in origin.manifest.extras.items():
        if extra.kind == "item":
            # Read only to raise if its files are damaged.
            read_folder(origin.copy.place / name, extra)
    history = origin.manifest.history
    if len(leaves) < len(origin.manifest.without_plain_items().leaves):
        # These are digests of the leaves that the run had before each edit or migration. They
        # let a copy join a run whose checkpoints have those leaves, which a partial copy must not.
        history = replace(history, earlier_forms=())
    manifest = replace(
        origin.manifest, inventory=replace(stored, leaves=tuple(placed)), history=history
    )
    place = origin.copy.place
    number = names.saved_under(place.name) or 0
    # From a disk, threads gain nothing and scatter the buffers over more memory.
    threads = READERS if place.is_remote else 0
    sources = {place}.union(*(each.sources for each in values.values()))
    return NewCheckpoint(number, place, manifest, values, threads, sorted(sources))


def _place_frozen(leaf: Leaf, stored: Inventory) -> Path:
    """Returns the path on disk for a Frozen leaf whose values the new checkpoint will hold.

    In layout "native", `model/w` of the collection `base` goes to `base/model/w`.
    """
    layout = layouts.named(stored.layout)
    # Only layout "items" has no main item. It serves an adopted run, whose earlier Orbax code must
    # find no new leaves in its items, so the values get an item of their own.
    if not layout.item:
        return (FROZEN_ITEM, *leaf.path)
    if layout.own_tree:
        return leaf.path
    if layout.one_model:
        return (AUX_KEY, *leaf.path)
    return (leaf.collection, *leaf.path)


def _find_frozen(origin: Origin, frozen: Sequence[Leaf], base: Directory | None) -> LeafValues:
    """Finds Frozen values in the run's own checkpoints, and all the others in `base`."""
    assert origin.copy is not None
    finder = FrozenFinder(origin.manifest.inventory, _search, hosts.alone)
    sources = {leaf.path: Source(leaf, leaf.shape) for leaf in frozen}
    held = finder.in_holders(sources, origin.manifest, origin.copy.place.parent)
    rest = without_held(sources, held.holders)
    if base is None:
        held.require_undamaged()
        return held.values
    if is_published(base):
        return held.values | _in_published(origin, list(recorded_leaves(rest).values()), base)
    # Only describe the base's latest checkpoint, so the callback just returns it. No array is read.
    base_origin = read_step(Run(base), None, lambda opened: opened, hosts.alone)
    found = finder.in_base(rest, base_origin)
    lacking = found.wrong
    if lacking:
        raise MismatchError(
            f"{origin.name} was trained on other Frozen weights than {base_origin.name} has."
            f"{origin.manifest.history.frozen.hint()} It lacks the values of:{listing(lacking)}",
            lacking,
        )
    return held.values | found.values


def _in_published(origin: Origin, frozen: Sequence[Leaf], base: Directory) -> LeafValues:
    found = _search_published(base, frozen)
    lacking = [format_path(leaf.path) for leaf in frozen if leaf.path not in found]
    if lacking:
        raise MismatchError(
            f"No tensor of {base} has the values of these Frozen leaves of {origin.name}."
            f"{origin.manifest.history.frozen.hint()} If a mapping stacks, splits or permutes "
            "them, save what `import_weights` gives under a schema in which they are Params, and "
            "pass that checkpoint:" + listing(lacking),
            lacking,
        )
    return found


def _search(origin: Origin, wanted: FrozenLeaves) -> FrozenRead[Path, ChunkSource]:
    """Finds the arrays of `origin` that have the checksums of `wanted`, if need be after a cast."""
    frozen = [leaf._replace(path=path) for path, leaf in recorded_leaves(wanted).items()]
    reader = origin.open()
    by_shape: dict[dtypes.Shape, list[Leaf]] = {}
    for stored in origin.manifest.inventory.leaves:
        if stored.disk is not None and stored.dtype != dtypes.OPAQUE:
            by_shape.setdefault(stored.shape, []).append(stored)

    @functools.cache
    def checksum_as(stored: Leaf, dtype: str) -> int | None:
        if stored.dtype == dtype and stored.checksum is not None:
            return stored.checksum
        is_convertible = dtypes.is_floating(stored.dtype) and dtypes.is_floating(dtype)
        if stored.dtype != dtype and not is_convertible:
            return None
        try:
            return checksum_of(StoredLeaf(origin, reader, stored, dtype), stored.shape)
        except MismatchError:  # Its values do not fit that type.
            return None

    found: LeafValues = {}
    readable = [leaf for leaves in by_shape.values() for leaf in leaves]
    equals = find_counterparts(readable, frozen)
    namesakes = {leaf.path: leaf for leaf in readable}
    for leaf in frozen:
        # The likeliest come first, as each that is tried may have to be read.
        likeliest = filter(None, (equals.get(leaf.path), namesakes.get(leaf.path)))
        for stored in itertools.chain(likeliest, by_shape.get(leaf.shape, [])):
            if stored.shape == leaf.shape and checksum_as(stored, leaf.dtype) == leaf.checksum:
                found[leaf.path] = StoredLeaf(origin, reader, stored, leaf.dtype)
                break
    lacking = [format_path(leaf.path) for leaf in frozen if leaf.path not in found]
    return FrozenRead(found, lacking)


class _TensorTransform(NamedTuple):
    """One way in which a tensor may have become a leaf. Reshaping changes no checksum."""

    name: str
    axes: tuple[int, ...]
    dtype: str


class _TensorValues(ChunkSource):
    """The chunks of a Frozen leaf whose values are those of one published tensor."""

    def __init__(
        self, leaf: Leaf, read_flat: Callable[[], Array], sources: Sequence[StoragePath]
    ) -> None:
        self.sources = sources
        self._leaf = leaf
        self._read_flat = read_flat
        self._sums: checksums.Sums = {}

    def chunk_shape(self) -> Shape:
        dtype = encodings.numpy_dtype(self._leaf.dtype)
        return writer.chunk_shape(writer.ZarrArray(self._leaf.shape, dtype, None, None))

    def read(self, region: Region) -> tuple[Array, int]:
        piece = self._read_flat().reshape(self._leaf.shape)[regions.to_index(region)].copy()
        self._sums[region] = checksums.partial_sum(piece, region, self._leaf.shape)
        return piece, self._sums[region]

    def require_intact(self) -> None:
        if checksums.total([self._sums]) != self._leaf.checksum:
            raise DamageError(f"The base's tensor for {format_path(self._leaf.path)} has changed.")


def _search_published(source: Directory, frozen: Sequence[Leaf]) -> LeafValues:
    """Finds the Frozen leaves that equal one tensor, as it is or with its axes in Flax's order.

    A tensor of shape (8, 4) is tried as it is and transposed, against each leaf of 32 elements.
    """
    files = logical_tensors(open_published(source))
    read_flat = functools.lru_cache(1)(functools.partial(_read_flat, files))
    sources = private_files(source, files)
    by_size = collections.defaultdict(list)
    for leaf in frozen:
        by_size[math.prod(leaf.shape)].append(leaf)

    found: LeafValues = {}
    for name, form in files.forms.items():
        leaves = [leaf for leaf in by_size[math.prod(form.shape)] if leaf.path not in found]
        for transform in _transforms(name, form.shape, form.dtype, leaves):
            try:
                flat = read_flat(transform)
            except OverflowError:  # Its values do not fit that type.
                continue
            checksum = checksums.partial_sum(flat, regions.whole(flat.shape), flat.shape)
            for leaf in leaves:
                if (leaf.dtype, leaf.checksum) == (transform.dtype, checksum):
                    found[leaf.path] = _TensorValues(
                        leaf, functools.partial(read_flat, transform), sources
                    )
    return found


def _transforms(
    name: str, shape: Shape, dtype: str, leaves: Sequence[Leaf]
) -> list[_TensorTransform]:
    orders = [tuple(range(len(shape)))]
    if len(shape) > 1:  # PyTorch has a kernel's outputs and inputs first, and Flax has them last.
        orders.append((*range(2, len(shape)), 1, 0))
    transforms = []
    for wanted in sorted({leaf.dtype for leaf in leaves}):
        if wanted == dtype or (dtypes.is_floating(wanted) and dtypes.is_floating(dtype)):
            transforms += [_TensorTransform(name, axes, wanted) for axes in orders]
    return transforms


def _read_flat(files: Published, transform: _TensorTransform) -> Array:
    flat = np.transpose(read_logical(files, transform.name), transform.axes).reshape(-1)
    return encodings.convert(flat, encodings.numpy_dtype(transform.dtype), lossy=True)
