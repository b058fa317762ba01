"""Reads a PEFT adapter into the factor leaves of a mapping's `Lora` entries.

The factors are the matrices `a` and `b`, whose product updates a kernel. A `Placement` says which
part of a published tensor one layer of them adapts.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from schemagen.arrays import regions
from schemagen.arrays.regions import Array
from schemagen.checkpoint.readers.base import Reader, ReadRequest
from schemagen.errors import UsageError
from schemagen.plan import dtypes
from schemagen.plan.edits import Cast, Edit
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import MisfitError
from schemagen.plan.paths import Path, any_covers, format_path
from schemagen.storage.files import Directory
from schemagen.weights.factors import Placement, place_adapters
from schemagen.weights.mapping.resolution import Resolution, prefix_of, require_fit
from schemagen.weights.published import Published
from schemagen.weights.published.peft_folder import (
    AdapterKeys,
    StoredAdapter,
    keys_of,
    name_in_base,
    open_adapter,
)
from schemagen.weights.published.tensors import read_logical, read_tensor

_SCALE_TOLERANCE = 1e-6


class WithFactors(Reader):
    """A reader that takes LoRA factors from memory, and every other leaf from `base`."""

    def __init__(self, base: Reader, factors: Mapping[Path, Array]) -> None:
        self._base = base
        self._factors = factors
        self.threads = base.threads

    def read(self, wants: Sequence[ReadRequest]) -> list[Array]:
        """Returns the requested region of each leaf, in the order of the requests."""
        of_base = [(leaf, region) for leaf, region in wants if leaf.path not in self._factors]
        from_base = iter(self._base.read(of_base))
        pieces = []
        for leaf, region in wants:
            if leaf.path in self._factors:
                pieces.append(np.array(self._factors[leaf.path][regions.to_index(region)]))
            else:
                pieces.append(next(from_base))
        return pieces


@dataclass
class _Factors:
    """The values of the factor leaves, which an adapter fills one module at a time."""

    values: dict[Path, Array] = field(default_factory=dict)
    filled: dict[Path, Array] = field(default_factory=dict)  # True where a value was put.

    def put(self, placement: Placement, a: Array, b: Array) -> None:
        """Stores one placement's factors, which have a row for each input (`a`) or output (`b`)."""
        adapter = placement.adapter
        sides = (
            (adapter.a, placement.layer_of_a, placement.inputs.in_factor, a),
            (adapter.b, placement.layer_of_b, placement.outputs.in_factor, b),
        )
        for leaf, layer_of, rows, given in sides:
            self._allocate(leaf, given)
            values = layer_of(self.values[leaf.path])
            filled = layer_of(self.filled[leaf.path])
            if np.any(filled[rows] & (values[rows] != given)):
                raise MisfitError(
                    f"it shares {format_path(leaf.path)} with another module, whose values differ"
                )
            values[rows] = given
            filled[rows] = True

    def _allocate(self, leaf: Leaf, given: Array) -> None:
        if leaf.path not in self.values:
            self.values[leaf.path] = np.zeros(leaf.shape, given.dtype)
            self.filled[leaf.path] = np.zeros(leaf.shape, bool)
        dtype = self.values[leaf.path].dtype
        if dtype != given.dtype:
            raise MisfitError(
                f"the tensors of {format_path(leaf.path)} mix {dtype} and {given.dtype}"
            )


def read_factors(source: Directory, resolution: Resolution, base: Published) -> dict[Path, Array]:
    """Reads an adapter's factors by leaf, or raises one error that lists every problem.

    Factors are small, so each is read whole.
    """
    if not resolution.adapters:
        raise UsageError("`adapter=` fills the leaves of Lora entries, and the mapping has none.")
    adapter = open_adapter(source)
    modules = place_adapters(resolution)
    factors = _Factors()
    strays = set(adapter.tensors)
    modules_by_problem: dict[str, list[str]] = {}
    for module, placements in modules.items():
        keys = _stored_keys(adapter, module)
        strays -= set(keys)
        is_absent = keys.a not in adapter.tensors and keys.b not in adapter.tensors
        if is_absent and not adapter.surely_targets(module):
            continue
        try:
            _check(adapter, module, keys, placements)
            _fill(factors, adapter, keys, placements)
        except MisfitError as error:
            modules_by_problem.setdefault(str(error), []).append(module)

    problems = _wrong_orientation(adapter, modules)
    for problem, names in modules_by_problem.items():
        problems.append(f"{_some(names)}: {problem}")
    for name in sorted(strays):
        problems += _check_stray(adapter, name, base)
    if not adapter.tensors:
        problems.append("it holds no tensor")
    require_fit(problems or _partly_filled(factors), f"the adapter {source}")
    return factors.values


def _check_stray(adapter: StoredAdapter, name: str, base: Published) -> list[str]:
    """Returns the problem with an adapter's tensor that no Lora takes, if there is one.

    PEFT may save a whole embedding or head beside the factors. That is fine if it is unchanged.
    """
    original = name_in_base(name)
    if original not in base.tensors:
        return [f"{name}: no Lora entry takes it"]
    saved = read_tensor(name, adapter.tensors[name])
    if np.array_equal(saved, read_logical(base, original).astype(saved.dtype)):
        return []
    return [
        f"{name} differs from the base's {original}. Merge the adapter in PEFT, and import that"
    ]


def casts_of(
    factors: Mapping[Path, Array], resolution: Resolution, edits: Sequence[Edit], source: Directory
) -> list[Cast]:
    """Returns a Cast for each factor whose dtype differs from its leaf's.

    It raises if such a cast would round, unless the user has declared it.
    """
    declared = [entry for entry in (*resolution.entries, *edits) if isinstance(entry, Cast)]
    casts = []
    problems = []
    for leaf in resolution.leaves:
        if leaf.path not in factors or str(factors[leaf.path].dtype) == leaf.dtype:
            continue
        stored = str(factors[leaf.path].dtype)
        cast = Cast(format_path(leaf.path), leaf.dtype)
        may_round = [prefix_of(other) for other in declared if other.dtype == leaf.dtype]
        if dtypes.widens(stored, leaf.dtype) or any_covers(may_round, leaf.path):
            casts.append(cast)
        else:
            problems.append(
                f"{format_path(leaf.path)} is {leaf.dtype}, which cannot hold every {stored} "
                "of the "
                f"adapter; if rounding is meant, add `{cast}`"
            )
    require_fit(problems, f"the adapter {source}")
    return casts


def _some(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1} more"


def _stored_keys(adapter: StoredAdapter, module: str) -> AdapterKeys:
    of_embedding = keys_of(module, is_embedding=True)
    if of_embedding.a in adapter.tensors:
        return of_embedding
    return keys_of(module, is_embedding=False)


def _check(
    adapter: StoredAdapter, module: str, keys: AdapterKeys, placements: Sequence[Placement]
) -> None:
    """Raises MisfitError unless a module's factors have the model's shape, rank and scale."""
    if keys.a not in adapter.tensors or keys.b not in adapter.tensors:
        raise MisfitError("the adapter targets it, but lacks its lora_A or its lora_B")
    rank, scale = adapter.scaling_of(module)
    first = placements[0]
    shapes = {keys.a: (rank, first.inputs.total), keys.b: (first.outputs.total, rank)}
    for key, shape in shapes.items():
        form = adapter.tensors[key].form
        if form.shape != shape or not dtypes.is_floating(form.dtype):
            raise MisfitError(
                f"it has a factor of {dtypes.describe(form.shape, form.dtype)}, where a rank of "
                f"{rank} and its kernel need floats of shape {list(shape)}"
            )

    ranks = [placement.rank for placement in placements]
    if set(ranks) != {rank} and sum(ranks) != rank:
        raise MisfitError(
            f"the adapter has rank {rank}, and the model has rank {first.rank}. Build the model "
            f"with rank {rank}, and give its Lora `scale={scale!r}`"
        )
    for placement in placements:
        if not math.isclose(placement.adapter.scale, scale, rel_tol=_SCALE_TOLERANCE):
            raise MisfitError(
                f"its Lora has the scale {placement.adapter.scale!r}, but the adapter needs "
                f"`scale={scale!r}`. The model must multiply its update by the same number"
            )


def _fill(
    factors: _Factors, adapter: StoredAdapter, keys: AdapterKeys, placements: Sequence[Placement]
) -> None:
    """Reads a module's two tensors into the factors of its placements.

    If the tensor fuses several kernels, as QKV does, either each uses the whole rank, or each has
    a share of it. With an adapter of rank 6, three kernels of rank 6 each take the columns 0:6,
    and three of rank 2 take 0:2, 2:4 and 4:6.
    """
    a = read_tensor(keys.a, adapter.tensors[keys.a]).T
    b = read_tensor(keys.b, adapter.tensors[keys.b])
    rank = b.shape[1]
    shares = []
    start = 0
    for placement in placements:
        if placement.rank == rank:
            start = 0
        shares.append(slice(start, start + placement.rank))
        start += placement.rank

    _require_covered(a, b, placements, shares)
    for placement, share in zip(placements, shares, strict=True):
        own_a = a[placement.inputs.in_tensor, share]
        own_b = b[placement.outputs.in_tensor, share]
        factors.put(placement, own_a, own_b)


def _require_covered(
    a: Array, b: Array, placements: Sequence[Placement], shares: Sequence[slice]
) -> None:
    """Raises if the adapter's update has a nonzero term that no placement would hold."""
    rank = b.shape[1]
    for column in range(rank):
        inputs = a[:, column] != 0
        outputs = b[:, column] != 0
        covered = 0
        for placement, share in zip(placements, shares, strict=True):
            if share.start <= column < share.stop:
                own_inputs = np.count_nonzero(inputs[placement.inputs.in_tensor])
                own_outputs = np.count_nonzero(outputs[placement.outputs.in_tensor])
                covered += int(own_inputs) * int(own_outputs)
        if covered != np.count_nonzero(inputs) * np.count_nonzero(outputs):
            raise MisfitError(
                f"the adapter changes the whole tensor at rank {rank}, so each leaf that the "
                f"tensor is split into needs one Lora of rank {rank}"
            )


def _wrong_orientation(
    adapter: StoredAdapter, modules: Mapping[str, Sequence[Placement]]
) -> list[str]:
    """Returns a problem if the mapping contradicts the adapter's `fan_in_fan_out`.

    Shapes cannot show that, since the factors of a square kernel fit either way round.
    """
    declared = adapter.config.get("fan_in_fan_out")
    ours = set()
    for module, placements in modules.items():
        if keys_of(module, is_embedding=False).a in adapter.tensors:
            ours.add(placements[0].inputs_first)
    if declared is None or not ours or declared in ours:
        return []
    layout = "(in, out)" if declared else "(out, in)"
    return [
        f"by the adapter's fan_in_fan_out, its kernels are published as {layout}, but the "
        "mapping puts `a`, the factor of the inputs, on the other axis"
    ]


def _partly_filled(factors: _Factors) -> list[str]:
    """Returns a problem for each stacked factor that the adapter fills only in part."""
    problems = []
    for path, filled in factors.filled.items():
        if not filled.all():
            problems.append(
                f"{format_path(path)} stacks several modules, and the adapter has only some"
            )
    return problems
