"""Exports LoRA factors: merged into their kernels, or as a folder that PEFT loads."""

import functools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

import numpy as np

from schemagen import hosts
from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.errors import StateError, UsageError
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path
from schemagen.plan.spec import Role
from schemagen.storage.files import Directory, StoragePath
from schemagen.weights.export.folder import ExportFolder
from schemagen.weights.export.options import (
    SOURCE_DTYPE,
    ExportOptions,
    as_texts,
    lacking_leaves,
    parse_leave_out,
    require_allowed,
    validate_dtype,
)
from schemagen.weights.factors import Placement, place_adapters
from schemagen.weights.mapping.resolution import Adapter, Resolution, require_fit
from schemagen.weights.published import peft_folder

_SLAB_ELEMENTS = 1 << 26

Fetch = Callable[[Leaf, Region], Array]


def by_whole_leaves(read: Callable[[Leaf], Array], cache_size: int) -> Fetch:
    """Returns a `Fetch` for a source that reads only whole leaves. It caches the latest few."""
    cached_read = functools.lru_cache(cache_size)(read)
    return lambda leaf, region: cached_read(leaf)[regions.to_index(region)]


class Merger:
    """A source of leaves that adds each adapter's update to its kernel."""

    def __init__(self, fetch: Fetch, resolution: Resolution) -> None:
        self._fetch = fetch
        self._adapters = resolution.adapters
        self._factor = functools.cache(self._read_factor)

    def fetch(self, leaf: Leaf, region: Region) -> Array:
        """Returns a region of a leaf, with its adapters merged in."""
        return self._merge(self._fetch(leaf, region), leaf, region)

    def lost_share(self, leaf: Leaf, dtype: str) -> float:
        """Returns the share of a kernel's update that rounding to `dtype` would lose."""
        narrow = encodings.numpy_dtype(dtype)
        error = update = 0.0
        for region in _slabs(leaf.shape):
            kernel = self._fetch(leaf, region)
            merged = self._merge(kernel, leaf, region)
            with np.errstate(all="ignore"):  # The export itself refuses a value that overflows.
                change = merged - kernel.astype(merged.dtype)
                rounded_change = merged.astype(narrow).astype(merged.dtype)
                rounded_change -= kernel.astype(narrow).astype(merged.dtype)
            error += float(np.abs(rounded_change - change).sum())
            update += float(np.abs(change).sum())
        return error / update if update else 0.0

    def _merge(self, kernel: Array, leaf: Leaf, region: Region) -> Array:
        adapters = self._adapters.get(leaf.path)
        if not adapters:
            return kernel
        merged = kernel
        if merged.dtype != np.float64:
            merged = merged.astype(np.float32)
        for adapter in adapters:
            merged = merged + np.float32(adapter.scale) * self._product(adapter, leaf, region)
        return merged

    def _read_factor(self, leaf: Leaf) -> Array:
        return self._fetch(leaf, regions.whole(leaf.shape)).astype(np.float32)

    def _product(self, adapter: Adapter, kernel: Leaf, region: Region) -> Array:
        """Returns one region of `a @ b` in the kernel's shape, computing only its layers."""
        batch = adapter.batch
        layers = regions.to_index(region[:batch])
        a = self._factor(adapter.a)[layers]
        b = self._factor(adapter.b)[layers]
        layer_shape = a.shape[:batch]
        rank = adapter.a.shape[-1]
        product = a.reshape(*layer_shape, -1, rank) @ b.reshape(*layer_shape, rank, -1)
        product = product.reshape(*layer_shape, *kernel.shape[batch:])
        within_layers = regions.to_index(regions.whole(layer_shape) + region[batch:])
        return np.asarray(product[within_layers])


def _slabs(shape: dtypes.Shape) -> list[Region]:
    """Returns the regions to measure a kernel in: each layer of a large stack, or the whole."""
    whole = regions.whole(shape)
    if len(shape) < 3 or math.prod(shape) < _SLAB_ELEMENTS:
        return [whole]
    return [((layer, layer + 1), *whole[1:]) for layer in range(shape[0])]


class AdapterExport:
    """An export of only the LoRA factors, as a PEFT adapter.

    Creating one runs every check that does not need the state's values.
    """

    def __init__(
        self, resolution: Resolution, options: ExportOptions, once_trained: Set[Path]
    ) -> None:
        # The base stays where it is, so only the kernels that have adapters need a tensor.
        unmapped = [leaf for leaf in resolution.unmapped if leaf.role is not Role.FROZEN]
        require_fit(replace(resolution, unmapped=unmapped).problems, "the state")
        self.needed = resolution.factors()
        self.leaves_at_once = 0  # `write` caches the factors itself.
        if not self.needed:
            raise UsageError("No Lora entry of the mapping matches, so there is no adapter.")
        self._dtype = validate_dtype(options)
        if self._dtype == SOURCE_DTYPE:
            raise UsageError('The source has no adapter, so `dtype="source"` names no type.')
        self._modules = place_adapters(resolution)
        if as_texts(options.also, "also"):
            raise UsageError("An adapter takes no other files, so leave `also` out.")
        require_allowed(
            lacking_leaves(resolution, once_trained, self.needed),
            parse_leave_out(options, resolution),
            "An adapter holds only the factors of Lora entries, so export merged weights instead, "
            "or declare the leaves Frozen if they were never trained.",
        )
        self._config = self._make_config(options.like)

    def write(
        self,
        directory: Directory,
        fetch: Fetch,
        channel: hosts.Channel,
        sources: Sequence[StoragePath] = (),
    ) -> None:
        """Writes the adapter's tensors and config to `directory`.

        Every host makes the tensors, since that may gather arrays, but only the first writes.
        """

        @functools.cache
        def factor(leaf: Leaf) -> Array:
            array = fetch(leaf, regions.whole(leaf.shape))
            dtype = encodings.numpy_dtype(self._dtype or leaf.dtype)
            try:
                return encodings.convert(array, dtype, lossy=True)
            except OverflowError as error:
                raise StateError(f"Cannot export {format_path(leaf.path)}: {error}.") from None

        tensors = {}
        for module, placements in self._modules.items():
            keys = peft_folder.keys_of(module, is_embedding=placements[0].is_embedding)
            tensors[keys.a], tensors[keys.b] = _join(placements, factor)
        channel.on_host_0(lambda: self._write_files(directory, tensors, sources))

    def _write_files(
        self, directory: Directory, tensors: dict[str, Array], sources: Sequence[StoragePath]
    ) -> None:
        folder = ExportFolder(directory, reserved=[peft_folder.CONFIG])
        try:
            folder.begin(sources)
            folder.write_json(peft_folder.CONFIG, self._config)
            folder.write_shard(peft_folder.WEIGHTS, tensors)
            folder.commit(last=peft_folder.WEIGHTS)
        finally:
            folder.close()

    def _make_config(self, base: Directory | None) -> dict[str, object]:
        scalings = {}
        fan_in_fan_out = False
        for module, placements in self._modules.items():
            first = placements[0]
            if any(other.adapter.scale != first.adapter.scale for other in placements):
                raise UsageError(f"PEFT has one scale for {module}, and its Lora entries differ.")
            rank = sum(placement.rank for placement in placements)
            scalings[module] = peft_folder.LoraScaling(rank, first.adapter.scale)
            if first.inputs_first and not first.is_embedding:
                fan_in_fan_out = True
        return peft_folder.make_config(scalings, base, fan_in_fan_out=fan_in_fan_out)


def _join(placements: Sequence[Placement], factor: Callable[[Leaf], Array]) -> tuple[Array, Array]:
    """Returns a module's lora_A and lora_B.

    If its tensor fuses several kernels, as QKV does, their factors lie side by side along the rank.
    Three (8, 4) kernels with rank 2 give a lora_A of (6, 8) and a block-diagonal lora_B of (12, 6).
    """
    columns_of_a = []
    columns_of_b = []
    for placement in placements:
        inputs, outputs = placement.inputs, placement.outputs
        a = placement.layer_of_a(factor(placement.adapter.a))
        b = placement.layer_of_b(factor(placement.adapter.b))
        spread_a = np.zeros((inputs.total, placement.rank), a.dtype)
        spread_b = np.zeros((outputs.total, placement.rank), b.dtype)
        spread_a[inputs.in_tensor] = a[inputs.in_factor]
        spread_b[outputs.in_tensor] = b[outputs.in_factor]
        columns_of_a.append(spread_a)
        columns_of_b.append(spread_b)
    return np.ascontiguousarray(np.hstack(columns_of_a).T), np.hstack(columns_of_b)
