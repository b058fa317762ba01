"""Exports only the factors of the `Lora` entries, as a folder that PEFT loads."""

import functools
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

import numpy as np

from schemagen import hosts
from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array
from schemagen.errors import StateError, UsageError
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, spell
from schemagen.plan.spec import Role
from schemagen.storage.files import Directory, Place
from schemagen.weights.export.folder import ExportFolder
from schemagen.weights.export.merging import Fetch
from schemagen.weights.export.omissions import lacking_leaves, parse_leave_out, require_allowed
from schemagen.weights.export.settings import SOURCE_DTYPE, Settings, as_texts, validate_dtype
from schemagen.weights.factors import Placement, place_adapters
from schemagen.weights.mapping.resolution import Resolution, require_fit
from schemagen.weights.published import peft_folder


class AdapterExport:
    """Creating one checks all that can be checked without reading an array."""

    def __init__(self, resolution: Resolution, settings: Settings, once_trained: Set[Path]) -> None:
        # The base stays where it is, so only the kernels that have adapters need a tensor.
        unmapped = [leaf for leaf in resolution.unmapped if leaf.role is not Role.FROZEN]
        require_fit(replace(resolution, unmapped=unmapped).problems, "the state")
        self.needed = resolution.factors()
        self.leaves_at_once = 0
        if not self.needed:
            raise UsageError("No Lora entry of the mapping matches, so there is no adapter.")
        self._dtype = validate_dtype(settings)
        if self._dtype == SOURCE_DTYPE:
            raise UsageError('The source has no adapter, so `dtype="source"` names no type.')
        self._modules = place_adapters(resolution)
        if as_texts(settings.also, "also"):
            raise UsageError("An adapter takes no other files, so leave `also` out.")
        require_allowed(
            lacking_leaves(resolution, once_trained, self.needed),
            parse_leave_out(settings, resolution),
            "An adapter holds only the factors of Lora entries, so export merged weights instead, "
            "or declare the leaves Frozen if they were never trained.",
        )
        self._config = self._make_config(settings.like)

    def write(
        self,
        directory: Directory,
        fetch: Fetch,
        channel: hosts.Channel,
        sources: Sequence[Place] = (),
    ) -> None:
        """Every host makes the tensors, since that may gather; the first one writes them."""

        @functools.cache
        def factor(leaf: Leaf) -> Array:
            array = fetch(leaf, regions.whole(leaf.shape))
            dtype = encodings.numpy_dtype(self._dtype or leaf.dtype)
            try:
                return encodings.convert(array, dtype, lossy=True)
            except OverflowError as error:
                raise StateError(f"Cannot export {spell(leaf.path)}: {error}.") from None

        tensors = {}
        for module, placements in self._modules.items():
            keys = peft_folder.keys_of(module, is_embedding=placements[0].is_embedding)
            tensors[keys.a], tensors[keys.b] = _join(placements, factor)
        channel.first(lambda: self._write_files(directory, tensors, sources))

    def _write_files(
        self, directory: Directory, tensors: dict[str, Array], sources: Sequence[Place]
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
            scalings[module] = peft_folder.Scaling(rank, first.adapter.scale)
            if first.inputs_first and not first.is_embedding:
                fan_in_fan_out = True
        return peft_folder.make_config(scalings, base, fan_in_fan_out=fan_in_fan_out)


def _join(placements: Sequence[Placement], factor: Callable[[Leaf], Array]) -> tuple[Array, Array]:
    """A module's lora_A and lora_B. The parts of a fused tensor each get a share of the rank."""
    columns_of_a = []
    columns_of_b = []
    for placement in placements:
        inputs, outputs = placement.inputs, placement.outputs
        a = placement.a_of(factor(placement.adapter.a))
        b = placement.b_of(factor(placement.adapter.b))
        spread_a = np.zeros((inputs.total, placement.rank), a.dtype)
        spread_b = np.zeros((outputs.total, placement.rank), b.dtype)
        spread_a[inputs.in_tensor] = a[inputs.in_factor]
        spread_b[outputs.in_tensor] = b[outputs.in_factor]
        columns_of_a.append(spread_a)
        columns_of_b.append(spread_b)
    return np.ascontiguousarray(np.hstack(columns_of_a).T), np.hstack(columns_of_b)
