"""Lines the factors of `Lora` entries up with the published tensors that they adapt.

The factors are the matrices `a` and `b`, whose product updates a kernel. A mapping may transpose,
permute, stack and split the kernel, and the factors must be rearranged to match: the rows of `a`
lie along one side of the tensor, and the columns of `b` along the other.

The comments use one example. The pattern "(p o) i -> l i o" has the tensor on its left and the
kernel on its right. Each layer `l` has a tensor of shape (12, 8), and the *split variable* `p` cuts
its rows among the kernels q, k and v, each of shape (layers, 8, 4). So the 4 outputs of k's factor
`b` are the tensor's rows 4 to 7, and the 8 inputs of its `a` are the tensor's columns.

An *axis* has a name in the pattern, such as `o`. A *dim* is the number of an array's dimension.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemagen.arrays import regions
from schemagen.arrays.regions import Array
from schemagen.plan.mappings import MisfitError, axes_of
from schemagen.plan.paths import Path, format_path
from schemagen.weights.mapping.pairing import Pairing
from schemagen.weights.mapping.resolution import Adapter, Resolution, require_fit

_WEIGHT = ".weight"


class Features(NamedTuple):
    """The indices of the same input (or output) features in a factor and in a tensor."""

    in_factor: Array
    in_tensor: Array
    total: int  # How many such features the tensor has.


class Placement(NamedTuple):
    """The place of one layer of one adapter within one published tensor."""

    adapter: Adapter
    layer: int  # An index into the factors' flattened leading dims.
    inputs: Features
    outputs: Features
    inputs_first: bool  # The tensor is (in, out), unlike that of a torch.nn.Linear.
    is_embedding: bool

    @property
    def rank(self) -> int:
        return self.adapter.a.shape[-1]

    def layer_of_a(self, a: Array) -> Array:
        """Returns this layer of the factor `a`, as a view of shape (in, rank)."""
        layers = math.prod(a.shape[: self.adapter.batch])
        layer: Array = a.reshape(layers, -1, self.rank)[self.layer]
        return layer

    def layer_of_b(self, b: Array) -> Array:
        """Returns this layer of the factor `b`, as a view of shape (out, rank)."""
        layers = math.prod(b.shape[: self.adapter.batch])
        layer: Array = b.reshape(layers, self.rank, -1)[self.layer]
        return layer.T


def place_adapters(resolution: Resolution) -> dict[str, list[Placement]]:
    """Returns the placements of all adapters by module, or raises if PEFT cannot express one."""
    modules = defaultdict(list)
    problems = []
    for path, adapters in resolution.adapters.items():
        for adapter in adapters:
            try:
                for module, placement in _place_adapter(adapter, _only_pairing(resolution, path)):
                    modules[module].append(placement)
            except MisfitError as error:
                problems.append(f"{format_path(path)}: {error}")
    require_fit(problems, "a PEFT adapter")
    # Kernels that share a tensor may each take a slice of PEFT's rank. Those slices follow the
    # order of the kernels in the tensor (q, k, v), and not that of their paths (k, q, v).
    for placements in modules.values():
        placements.sort(key=lambda placement: placement.outputs.in_tensor[0])
    return dict(modules)


def _only_pairing(resolution: Resolution, path: Path) -> Pairing:
    """Returns the pairing of the kernel at `path`, or raises if PEFT cannot adapt that kernel."""
    if path in resolution.padded or path in resolution.converts:
        raise MisfitError("with its Pad or Convert, an adapter can only be merged")
    pairings = resolution.pairings[path]
    if len(pairings) > 1:
        raise MisfitError("it is tied to several tensors, and PEFT adapts each by itself")
    return pairings[0]


def _place_adapter(adapter: Adapter, pairing: Pairing) -> Iterator[tuple[str, Placement]]:
    """Yields an adapter's placement in each tensor of its kernel, with that tensor's module."""
    for index, tensor in pairing.tensors.items():
        if not tensor.endswith(_WEIGHT):
            raise MisfitError(f"PEFT adapts the `weight` of a module, and its tensor is {tensor}")
        position = dict(zip(pairing.entry.stacked, index, strict=True))
        yield tensor.removesuffix(_WEIGHT), _place_in_tensor(adapter, pairing, position)


def _place_in_tensor(adapter: Adapter, pairing: Pairing, position: Mapping[str, int]) -> Placement:
    """Returns an adapter's placement in the tensor at `position` along the stacked axes."""
    rank = adapter.a.shape[-1]
    if len(pairing.shape) != 2 or 0 in pairing.shape or rank == 0:
        raise MisfitError(f"only a matrix is adapted, and its tensor is {list(pairing.shape)}")
    groups = pairing.pattern.right  # The axes of each of the kernel's dims, such as `(heads d)`.
    cut = _first_output_dim(adapter, pairing.leaf.shape)
    layer_axes = axes_of(groups[: adapter.batch])
    input_axes = axes_of(groups[adapter.batch : cut])
    output_axes = axes_of(groups[cut:])
    input_dim, output_dim = _tensor_dims(pairing, set(input_axes), set(output_axes))

    (layer,) = _factor_indices(pairing, position, layer_axes, order=[])
    inputs = _features(pairing, position, input_axes, input_dim)
    outputs = _features(pairing, position, output_axes, output_dim)
    inputs_first = input_dim == 0
    # The files do not tell an embedding from GPT-2's kernels, but Flax's name for it does.
    is_embedding = inputs_first and pairing.leaf.path[-1:] == ("embedding",)
    return Placement(adapter, int(layer), inputs, outputs, inputs_first, is_embedding)


def _first_output_dim(adapter: Adapter, shape: Sequence[int]) -> int:
    """Returns the dim of a kernel's `shape` at which its inputs end and its outputs begin."""
    inputs = math.prod(adapter.a.shape[adapter.batch : -1])
    outputs = math.prod(adapter.b.shape[adapter.batch + 1 :])
    for cut in range(adapter.batch + 1, len(shape)):
        if math.prod(shape[adapter.batch : cut]) == inputs and math.prod(shape[cut:]) == outputs:
            return cut
    raise MisfitError("its factors have other sizes than its tensor")


def _tensor_dims(pairing: Pairing, inputs: set[str], outputs: set[str]) -> tuple[int, int]:
    """Returns the tensor's dim that has the axes `inputs`, and the one that has `outputs`."""
    rows = set(_tensor_axes(pairing, 0))
    columns = set(_tensor_axes(pairing, 1))
    stacked = set(pairing.entry.stacked)  # They choose among the tensors, so none lies in one.
    if rows == inputs - stacked and columns == outputs - stacked:
        return 0, 1
    if columns == inputs - stacked and rows == outputs - stacked:
        return 1, 0
    raise MisfitError("its pattern mixes the inputs with the outputs or the layers")


def _tensor_axes(pairing: Pairing, dim: int) -> list[str]:
    """Returns the kernel's axes along a dim of the tensor: [o] for the example's rows."""
    return [axis for axis in pairing.pattern.left[dim] if axis not in pairing.entry.split]


def _features(
    pairing: Pairing, position: Mapping[str, int], axes: Sequence[str], dim: int
) -> Features:
    """Returns the features that lie along the kernel's `axes` and the tensor's `dim`."""
    in_factor = _factor_indices(pairing, position, axes, order=_tensor_axes(pairing, dim))
    return Features(in_factor, _tensor_indices(pairing, dim), pairing.shape[dim])


def _factor_indices(
    pairing: Pairing, position: Mapping[str, int], axes: Sequence[str], order: Sequence[str]
) -> Array:
    """Returns the flat indices along `axes` that the tensor at `position` covers, in `order`."""
    shape = [pairing.sizes[axis] for axis in axes]
    indices = np.arange(math.prod(shape)).reshape(shape)
    at_position = tuple(position.get(axis, slice(None)) for axis in axes)
    unstacked = [axis for axis in axes if axis not in position]
    permutation = [unstacked.index(axis) for axis in order]
    return np.transpose(indices[at_position], permutation).ravel()


def _tensor_indices(pairing: Pairing, dim: int) -> Array:
    """Returns the tensor's rows (`dim` 0) or columns (`dim` 1) that the kernel covers."""
    # The view reshapes the tensor, with one more dim for each split variable. In the example it is
    # (1, 12, 8): two dims for the rows, and then one for the columns.
    splits_in_rows = set(pairing.pattern.left[0]) & set(pairing.entry.split)
    row_dims = 1 + len(splits_in_rows)
    view_dims = slice(None, row_dims) if dim == 0 else slice(row_dims, None)
    indices = np.arange(pairing.shape[dim]).reshape(pairing.view[view_dims])
    covered: Array = indices[regions.to_index(pairing.window[view_dims])]
    return covered.ravel()
