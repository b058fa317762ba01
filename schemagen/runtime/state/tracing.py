"""Traces a factory once, so that any of its leaves can be computed without the others."""

import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental.layout import Format
from jax.extend.core import Jaxpr, Literal
from jax.interpreters import partial_eval
from jax.sharding import Mesh
from jax.tree_util import all_leaves

from schemagen.core.inventory import Leaf
from schemagen.core.moments import mirror
from schemagen.runtime.arrays.keypaths import key_name
from schemagen.runtime.state import placing
from schemagen.runtime.state.flat import Flat, Values, is_state
from schemagen.runtime.state.kinds.base import Keys
from schemagen.runtime.state.kinds.graph import data_attributes, is_nnx
from schemagen.runtime.state.kinds.pytree import flatten_outer
from schemagen.runtime.state.leaves import Opaque, is_structure

_INERT: tuple[type, ...] = (str, bytes, int, float, type, types.ModuleType, types.NoneType)
_INERT += (np.ndarray, np.dtype, types.FrameType, types.BuiltinFunctionType)
_WALKED = (*_INERT, nnx.Variable, nnx.Pytree)  # The walk over the graph sees those.
_MAX_SEARCH_DEPTH = 24


class Traced:
    """A state whose arrays are `ShapeDtypeStruct`s. Host values are the real ones."""

    flat: Flat

    def __init__(self, factory: Callable[[], object], mesh: Mesh | None) -> None:
        self._outputs: dict[int, int] = {}  # From the number of a slot to that of an output.

        def build() -> list[Any]:
            # Flattening here keeps ties and 64-bit host values, which returning the state loses.
            state = factory()
            bare = set(_rescue_bare_arrays(state))
            self.flat = Flat(state)
            for number, slot in enumerate(self.flat.slots):
                if getattr(slot.variable, "hijax", False):
                    raise TypeError("it makes hijax Variables")
                slot.bare = slot.node.keys in bare
                if isinstance(slot.value, Opaque):
                    _refuse_tracers(slot.value.leaf, set(), inert=_INERT)
                if isinstance(slot.value, jax.core.Tracer):
                    self._outputs[number] = len(self._outputs)
            return [self.flat.slots[number].value for number in self._outputs]

        self.program, shapes = jax.make_jaxpr(build, return_shape=True)()
        for number, shape in zip(self._outputs, shapes, strict=True):
            self.flat.slots[number].value = shape
        self._mesh = mesh
        pairs = zip(self._outputs, self.program.jaxpr.outvars, strict=True)
        self.variables: dict[int, Any] = {
            n: var for n, var in pairs if not isinstance(var, Literal)
        }

    @functools.cached_property
    def placed(self) -> dict[int, Format]:
        """Where the factory puts each slot's array, if it says."""
        inferred = placing.infer(self.program.jaxpr, self.program.consts, self._mesh)
        placed = {n: x for n, x in zip(self._outputs, inferred, strict=True) if x is not None}
        return placed | _placed_alike(self.program.jaxpr, self.flat, self._outputs, placed)

    def compute(self, numbers: Sequence[int]) -> Values:
        """The initial values of those slots."""
        values = {number: self.flat.slots[number].value for number in numbers}
        if traced := sorted(number for number in numbers if number in self._outputs):
            used = [number in values for number in self._outputs]
            jaxpr, _ = partial_eval.dce_jaxpr(self.program.jaxpr, used, instantiate=True)
            # Op by op, like the factory itself: under `jit`, fusion may change the last bit.
            results = jax.core.eval_jaxpr(jaxpr, self.program.consts)
            seen = set()
            for number, result in zip(traced, results, strict=True):
                # Two leaves with one buffer could not both be donated.
                fresh = isinstance(result, jax.Array) and id(result) not in seen
                values[number] = result if fresh else jax.numpy.array(result)
                seen.add(id(result))
        return {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in values.items()}


def _rescue_bare_arrays(state: object) -> Iterator[Keys]:
    """Marks as data the arrays that Flax takes for static under a trace, and yields their paths.

    Raises if a traced value hides where it cannot be replaced, as in a schedule's closure.
    """
    if not is_state(state):
        return
    searched: set[int] = set()
    flat, treedef = flatten_outer(state)
    _refuse_tracers([treedef, *(x for _, x in flat if not is_nnx(x) and is_structure(x))], searched)
    modules = {tuple(map(key_name, keys)): x for keys, x in flat if isinstance(x, nnx.Pytree)}
    roots = sorted(modules)
    graph: list[Any] = list(nnx.iter_graph([modules[keys] for keys in roots], graph=True))
    for path, node in graph:
        if isinstance(node, nnx.Pytree) and not all_leaves([node]):  # Else nothing is static.
            for name in sorted(vars(node).keys() - data_attributes(node)):
                if isinstance(value := vars(node)[name], jax.core.Tracer):
                    setattr(node, name, nnx.data(value))
                    yield (*roots[path[0]], *path[1:], name)
                elif not isinstance(value, _WALKED):
                    _refuse_tracers(value, searched)


def _refuse_tracers(value: object, searched: set[int], inert: tuple[type, ...] = _WALKED) -> None:
    level = [value]
    for _ in range(_MAX_SEARCH_DEPTH):
        found, level = level, []
        for item in found:
            if isinstance(item, jax.core.Tracer):
                raise TypeError("it keeps an array in a closure or a static attribute")
            if isinstance(item, inert) or id(item) in searched or isinstance(item, jax.Array):
                continue
            searched.add(id(item))
            if isinstance(item, types.FunctionType):  # Its globals are not the factory's work.
                level += [item.__closure__, item.__defaults__]
            else:
                level += gc.get_referents(item)


def _placed_alike(
    jaxpr: Jaxpr, flat: Flat, numbers: Iterable[int], placed: Mapping[int, Format]
) -> dict[int, Format]:
    """`zeros_like` keeps an array's place, but its trace shows plain zeros.

    Such leaves are known as moments are: their paths mirror those of the arrays.
    """
    fills = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "broadcast_in_dim"}
    leaves, zeros = {}, []
    for number, var in zip(numbers, jaxpr.outvars, strict=True) if placed else ():
        slot = flat.slots[number]
        leaves[slot.path] = number, Leaf(slot.path, slot.value.shape, "")
        if not isinstance(var, Literal) and var in fills and slot.value.shape:
            zeros.append(leaves[slot.path][1])
    alike = {}
    for top in {leaf.path[0] for leaf in zeros if leaves[leaf.path][0] not in placed}:
        others = [leaf for _, leaf in leaves.values() if leaf.path[0] != top]
        for tree in mirror([leaf for leaf in zeros if leaf.path[0] == top], others):
            for moment in (x for x in tree.moments if leaves[x.path][0] not in placed):
                for number, owner in map(leaves.__getitem__, tree.owners(moment)):
                    if number in placed and owner.shape == moment.shape:
                        alike[leaves[moment.path][0]] = Format(None, placed[number].sharding)
    return alike
