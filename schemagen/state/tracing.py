"""Traces a factory once, so that any of its leaves can be computed without the others."""

import functools
import gc
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend.core import Literal
from jax.interpreters import partial_eval
from jax.sharding import Mesh
from jax.tree_util import all_leaves

from schemagen.arrays.keypaths import key_name
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import mirror
from schemagen.plan.paths import Path
from schemagen.state import placing
from schemagen.state.flat import Flat, Values, is_state
from schemagen.state.kinds.base import Keys
from schemagen.state.kinds.graph import data_attributes
from schemagen.state.kinds.pytree import flatten_outer
from schemagen.state.leaves import Opaque, is_structure
from schemagen.state.nnx_types import is_module, is_nnx

# The search for traced values does not go into these.
_INERT = (
    str,
    bytes,
    int,
    float,
    type,
    types.BuiltinFunctionType,
    types.FrameType,
    types.ModuleType,
    types.NoneType,
    np.ndarray,
    np.dtype,
    jax.Array,
)
_MAX_SEARCH_DEPTH = 24


class Traced:
    """A state whose arrays are `ShapeDtypeStruct`s. Host values are the real ones.

    Attributes:
        program: the factory's trace, with one output for each array.
        variables: the variable of the program that each slot's array is, unless it is a literal.
    """

    flat: Flat

    def __init__(self, factory: Callable[[], object], mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._outputs: list[int] = []  # The number of the slot that each output fills.

        def build() -> list[Any]:
            # Flattening here keeps ties and 64-bit host values, which returning the state loses.
            self.flat = _flatten_under_trace(factory())
            for number, slot in enumerate(self.flat.slots):
                if isinstance(slot.value, jax.core.Tracer):
                    self._outputs.append(number)
            return [self.flat.slots[number].value for number in self._outputs]

        self.program, shapes = jax.make_jaxpr(build, return_shape=True)()
        self.variables: dict[int, Any] = {}
        outvars = self.program.jaxpr.outvars
        for number, shape, var in zip(self._outputs, shapes, outvars, strict=True):
            self.flat.slots[number].value = shape
            if not isinstance(var, Literal):
                self.variables[number] = var

    @functools.cached_property
    def placed(self) -> dict[int, Format]:
        """Where the factory puts each slot's array, if it says."""
        inferred = placing.infer(self.program.jaxpr, self.program.consts, self._mesh)
        placed = {}
        for number, place in zip(self._outputs, inferred, strict=True):
            if place is not None:
                placed[number] = place
        if not placed:
            return {}
        return placed | self._placed_alike(placed)

    def compute(self, numbers: Sequence[int]) -> Values:
        """The initial values of those slots."""
        values = {}
        for number in numbers:
            value = self.flat.slots[number].value
            if isinstance(value, np.ndarray):
                value = value.copy()
            values[number] = value
        wanted = [number for number in self._outputs if number in values]
        if not wanted:
            return values

        is_used = [number in values for number in self._outputs]
        jaxpr, _ = partial_eval.dce_jaxpr(self.program.jaxpr, is_used, instantiate=True)
        # Op by op, like the factory itself: under `jit`, fusion may change the last bit.
        results = jax.core.eval_jaxpr(jaxpr, self.program.consts)
        seen = set()
        for number, result in zip(wanted, results, strict=True):
            if isinstance(result, jax.Array) and id(result) not in seen:
                values[number] = result
            else:  # Two leaves with one buffer could not both be donated.
                values[number] = jax.numpy.array(result)
            seen.add(id(result))
        return values

    def _placed_alike(self, placed: Mapping[int, Format]) -> dict[int, Format]:
        """`zeros_like` keeps an array's place, but its trace shows plain zeros.

        Such leaves are known as moments are: their paths mirror those of the arrays.
        """
        numbers = {}
        leaves = {}
        for number in self._outputs:
            slot = self.flat.slots[number]
            numbers[slot.path] = number
            leaves[slot.path] = Leaf(slot.path, slot.value.shape, "")
        fills = [leaves[self.flat.slots[number].path] for number in self._fills()]
        unplaced = {leaf.path for leaf in fills if numbers[leaf.path] not in placed}

        alike = {}
        for top in {path[0] for path in unplaced}:
            inside = [leaf for leaf in fills if leaf.path[0] == top]
            outside = [leaf for leaf in leaves.values() if leaf.path[0] != top]
            for fill, owner in _mirrored_pairs(inside, outside):
                place = placed.get(numbers[owner])
                if place is None or fill.path not in unplaced:
                    continue
                if leaves[owner].shape == fill.shape:
                    alike[numbers[fill.path]] = Format(None, place.sharding)
        return alike

    def _fills(self) -> list[int]:
        """The slots whose array is a broadcast, as zeros are. Scalars are left out."""
        broadcasts = set()
        for eqn in self.program.jaxpr.eqns:
            if eqn.primitive.name == "broadcast_in_dim":
                broadcasts.add(eqn.outvars[0])
        fills = []
        for number, var in self.variables.items():
            if var in broadcasts and self.flat.slots[number].value.shape:
                fills.append(number)
        return fills


def _mirrored_pairs(moments: Sequence[Leaf], owners: Sequence[Leaf]) -> Iterator[tuple[Leaf, Path]]:
    """Each moment, with the path of each leaf that it may belong to."""
    for tree in mirror(moments, owners):
        for moment in tree.moments:
            for owner in tree.owners(moment):
                yield moment, owner


def _flatten_under_trace(state: object) -> Flat:
    """Raises a TypeError for a state that is of no use once its trace has ended."""
    bare = set(_rescue_bare_arrays(state))
    flat = Flat(state)
    for slot in flat.slots:
        if getattr(slot.variable, "hijax", False):
            raise TypeError("it makes hijax Variables")
        slot.bare = slot.node.keys in bare
        if isinstance(slot.value, Opaque):
            _refuse_tracers(slot.value.leaf, set(), enter_nnx=True)
    return flat


def _rescue_bare_arrays(state: object) -> Iterator[Keys]:
    """Marks as data the arrays that Flax takes for static under a trace, and yields their paths.

    Raises if a traced value hides where it cannot be replaced, as in a schedule's closure.
    """
    if not is_state(state):
        return
    flat, treedef = flatten_outer(state)
    modules = {}
    structure = [treedef]
    for path, leaf in flat:
        if is_module(leaf):
            modules[tuple(map(key_name, path))] = leaf
        elif not is_nnx(leaf) and is_structure(leaf):
            structure.append(leaf)
    searched: set[int] = set()
    _refuse_tracers(structure, searched)
    if modules:
        yield from _rescue_in_modules(modules, searched)


def _rescue_in_modules(modules: Mapping[Keys, Any], searched: set[int]) -> Iterator[Keys]:
    from flax import nnx

    roots = sorted(modules)
    graph: list[Any] = list(nnx.iter_graph([modules[keys] for keys in roots], graph=True))
    for path, node in graph:
        if not is_module(node) or all_leaves([node]):  # With `pytree=False`, nothing is static.
            continue
        for name in sorted(vars(node).keys() - data_attributes(node)):
            value = vars(node)[name]
            if isinstance(value, jax.core.Tracer):
                setattr(node, name, nnx.data(value))
                yield (*roots[path[0]], *path[1:], name)
            else:
                _refuse_tracers(value, searched)


def _refuse_tracers(value: object, searched: set[int], *, enter_nnx: bool = False) -> None:
    """Searches what `value` refers to. NNX objects are usually left to the walk over the graph."""
    level = [value]
    for _ in range(_MAX_SEARCH_DEPTH):
        next_level: list[object] = []
        for item in level:
            if isinstance(item, jax.core.Tracer):
                raise TypeError("it keeps an array in a closure or a static attribute")
            if isinstance(item, _INERT) or id(item) in searched:
                continue
            if is_nnx(item) and not enter_nnx:
                continue
            searched.add(id(item))
            if isinstance(item, types.FunctionType):  # Its globals are not the factory's work.
                next_level += [item.__closure__, item.__defaults__]
            else:
                next_level += gc.get_referents(item)
        if not next_level:
            return
        level = next_level
