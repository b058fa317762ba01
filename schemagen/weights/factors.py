"""Lines the factors of `Lora` entries up with the published tensors that they adapt.

The factors are the matrices `a` and `b`, whose product updates a kernel. A mapping may transpose,
permute, stack and split the kernel, and the factors must be rearranged to match: the rows of `a`
lie along one axis of the tensor, and the columns of `b` along the other.

The comments use one example. The pattern "(p o) i -> l i o" has the tensor on its left and the
kernel on its right. Each layer `l` has a tensor of shape (12, 8), and the *split variable* `p` cuts
its rows among the kernels q, k and v, each of shape (layers, 8, 4). So the 4 outputs of k's factor
`b` are the tensor's rows 4 to 7, and the 8 inputs of its `a` are the tensor's columns.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemagen.arrays.regions import Array
from schemagen.plan.mappings import MisfitError, axes_of
from schemagen.plan.paths import format_path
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
    layer: int  # An index into the factors' flattened leading axes.
    inputs: Features
    outputs: Features
    inputs_first: bool  # The tensor is (in, out), unlike that of a torch.nn.Linear.
    is_embedding: bool

    @property
    def rank(self) -> int:
        return self.adapter.a.shape[-1]

    def a_of(self, a: Array) -> Array:
        """Returns this layer of the factor `a`, as a view of shape (in, rank)."""
        layers = math.prod(a.shape[: self.adapter.batch])
        layer: Array = a.reshape(layers, -1, self.rank)[self.layer]
        return layer

    def b_of(self, b: Array) -> Array:
        """Returns this layer of the factor `b`, as a view of shape (out, rank)."""
        layers = math.prod(b.shape[: self.adapter.batch])
        layer: Array = b.reshape(layers, self.rank, -1)[self.layer]
        return layer.T


def place_adapters(resolution: Resolution) -> dict[str, list[Placement]]:
    """Returns the placements of all adapters by module, or raises if PEFT cannot express one.

    A module's name is that of its tensor without `.weight`.
    """
    modules = defaultdict(list)
    problems = []
    for path, adapters in resolution.adapters.items():
        for adapter in adapters:
            try:
                if path in resolution.padded or path in resolution.converts:
                    raise MisfitError("with its Pad or Convert, an adapter can only be merged")
                pairing = _only_pairing(resolution.pairings[path])
                for index, name in pairing.tensors.items():
                    modules[_module_of(name)].append(_place(adapter, pairing, index))
            except MisfitError as error:
                problems.append(f"{format_path(path)}: {error}")
    require_fit(problems, "a PEFT adapter")
    # Kernels that share a tensor may each take a slice of PEFT's rank. Those slices follow the
    # order of the kernels in the tensor (q, k, v), and not that of their paths (k, q, v).
    for placements in modules.values():
        placements.sort(key=lambda placement: placement.outputs.in_tensor[0])
    return dict(modules)


def _only_pairing(tied: Sequence[Pairing]) -> Pairing:
    if len(tied) > 1:
        raise MisfitError("it is tied to several tensors, and PEFT adapts each by itself")
    return tied[0]


def _module_of(tensor: str) -> str:
    if not tensor.endswith(_WEIGHT):
        raise MisfitError(f"PEFT adapts the `weight` of a module, and its tensor is {tensor}")
    return tensor.removesuffix(_WEIGHT)


def _place(adapter: Adapter, pairing: Pairing, index: tuple[int, ...]) -> Placement:
    """Returns the placement of an adapter in the pairing's tensor at `index`."""
    if len(pairing.shape) != 2 or 0 in pairing.shape or not adapter.a.shape[-1]:
        raise MisfitError(f"only a matrix is adapted, and its tensor is {list(pairing.shape)}")
    position = dict(zip(pairing.entry.stacked, index, strict=True))
    cut = _first_output_axis(adapter, pairing)
    kernel_axes = pairing.pattern.right  # Each is a group of named axes, such as `(heads d)`.
    layer_axes = axes_of(kernel_axes[: adapter.batch])
    input_axes = axes_of(kernel_axes[adapter.batch : cut])
    output_axes = axes_of(kernel_axes[cut:])

    # Find which axis of the tensor has the inputs: in the example, `rows` is [o] and `columns` [i].
    # A stacked axis chooses among the tensors, so it lies within none of them.
    rows, columns = (_axes_in_leaf(group, pairing) for group in pairing.pattern.left)
    unstacked_inputs = set(input_axes) - position.keys()
    unstacked_outputs = set(output_axes) - position.keys()
    if set(rows) == unstacked_inputs and set(columns) == unstacked_outputs:
        input_dim, output_dim = 0, 1
    elif set(columns) == unstacked_inputs and set(rows) == unstacked_outputs:
        input_dim, output_dim = 1, 0
    else:
        raise MisfitError("its pattern mixes the inputs with the outputs or the layers")

    def features(axes: Sequence[str], dim: int) -> Features:
        order = _axes_in_leaf(pairing.pattern.left[dim], pairing)
        in_factor = _in_factor(axes, order, position, pairing.sizes)
        return Features(in_factor, _in_tensor(pairing, dim), pairing.shape[dim])

    (layer,) = _in_factor(layer_axes, [], position, pairing.sizes)
    inputs_first = input_dim == 0
    return Placement(
        adapter,
        int(layer),
        features(input_axes, input_dim),
        features(output_axes, output_dim),
        inputs_first,
        # The files do not tell an embedding from GPT-2's kernels, but Flax's name for it does.
        is_embedding=inputs_first and pairing.leaf.path[-1:] == ("embedding",),
    )


def _first_output_axis(adapter: Adapter, pairing: Pairing) -> int:
    """Returns the axis of the kernel at which its inputs end and its outputs begin."""
    shape = pairing.leaf.shape
    inputs = math.prod(adapter.a.shape[adapter.batch : -1])
    outputs = math.prod(adapter.b.shape[adapter.batch + 1 :])
    for cut in range(adapter.batch + 1, len(shape)):
        if math.prod(shape[adapter.batch : cut]) == inputs and math.prod(shape[cut:]) == outputs:
            return cut
    raise MisfitError("its factors have other sizes than its tensor")


def _axes_in_leaf(group: Sequence[str], pairing: Pairing) -> list[str]:
    return [axis for axis in group if axis not in pairing.entry.split]


def _in_factor(
    axes: Sequence[str], order: Sequence[str], position: Mapping[str, int], sizes: Mapping[str, int]
) -> Array:
    """Returns the flat indices along a leaf's `axes` that one tensor covers, in its `order`."""
    shape = [sizes[axis] for axis in axes]
    indices = np.arange(math.prod(shape)).reshape(shape)
    covered = indices[tuple(position.get(axis, slice(None)) for axis in axes)]
    remaining = [axis for axis in axes if axis not in position]
    return np.transpose(covered, [remaining.index(axis) for axis in order]).ravel()


def _in_tensor(pairing: Pairing, dim: int) -> Array:
    """Returns the indices that the leaf covers along the tensor's axis `dim`, 0 or 1."""
    # The view reshapes the tensor, with one more axis for each split variable. In the example it is
    # (1, 12, 8): two axes for the rows, and then one for the columns.
    split_in_rows = set(pairing.pattern.left[0]) & set(pairing.entry.split)
    row_axes = 1 + len(split_in_rows)
    view_axes = (slice(None, row_axes), slice(row_axes, None))[dim]
    indices = np.arange(pairing.shape[dim]).reshape(pairing.view[view_axes])
    window = tuple(slice(start, stop) for start, stop in pairing.window[view_axes])
    return indices[window].ravel()
