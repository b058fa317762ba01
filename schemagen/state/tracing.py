"""Traces a factory once, to learn where its arrays are placed and to compute any of them alone.

It also finds the traced values that a state hides in closures and static attributes.
"""

import functools
import gc
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.interpreters import partial_eval
from jax.sharding import Mesh, NamedSharding, Sharding

from schemagen.arrays import placement
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import mirror
from schemagen.plan.paths import Path
from schemagen.state.containers import Keys, data_attributes, is_pytree_leaf, to_keys
from schemagen.state.flat import Flat, Values, is_state
from schemagen.state.jaxprs import evaluate_eagerly, evaluate_equation, fills_in, value_of
from schemagen.state.leaves import Opaque, is_module, is_nnx, is_structure
from schemagen.state.nodes import flatten_outer

Placed = Format | None  # None for an array that is free to go anywhere.


def _infer_placements(jaxpr: Jaxpr, consts: Sequence[Any], mesh: Mesh | None) -> list[Placed]:
    """Returns where each output of a jaxpr would be placed if the factory were called.

    A called factory runs op by op, so the placements are inferred one op at a time.
    """
    placed: dict[Any, Format] = {}
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        if getattr(const, "committed", False):
            placed[var] = Format(None, const.sharding)

    def place_of(var: Any) -> Placed:
        if isinstance(var, Literal):
            return None
        return placed.get(var)

    answers: dict[str, list[Placed]] = {}
    for eqn in jaxpr.eqns:
        inputs = [place_of(var) for var in eqn.invars]
        outputs = _place_outputs(eqn, inputs, mesh, answers)
        for var, place in zip(eqn.outvars, outputs, strict=False):
            if place:
                placed[var] = place
    return [place_of(var) for var in jaxpr.outvars]


def _place_outputs(
    eqn: JaxprEqn, inputs: Sequence[Placed], mesh: Mesh | None, answers: dict[str, list[Placed]]
) -> list[Placed]:
    """Returns the placement of each output of one op, or `[]` if all are free to go anywhere.

    Layers repeat their ops, so the compiler's results are cached in `answers`.
    """
    if eqn.primitive is primitives.device_put_p:
        pairs = zip(eqn.params["devices"], inputs, strict=True)
        return [_put(device, before, mesh) for device, before in pairs]
    if eqn.primitive.name == "sharding_constraint":
        return [_put(Format(eqn.params["layout"], eqn.params["sharding"]), None, mesh)]
    declared = _declared(eqn, mesh)
    if declared and all(declared):
        return declared
    if not (any(inputs) or _places_anything(eqn)):
        return []
    question = _describe(eqn, inputs)
    if question not in answers:
        answers[question] = _ask_the_compiler(eqn, inputs)
    return answers[question]


def _put(where: Any, before: Placed, mesh: Mesh | None) -> Placed:
    """Returns where an array lies after `jax.device_put(array, where)`."""
    layout = None
    if isinstance(where, Format):
        if isinstance(where.layout, Layout):
            layout = where.layout
        where = where.sharding
    if isinstance(where, jax.memory.Space):
        where = _in_memory_space(where, before, mesh)
    elif isinstance(where, jax.Device):
        where = jax.sharding.make_single_device_sharding(where)
    if isinstance(where, NamedSharding):
        if jax.P.UNCONSTRAINED in where.spec.partitions:
            return before
        if not isinstance(where.mesh, Mesh):  # An abstract mesh stands for the target's.
            if mesh is None:
                return before
            where = NamedSharding(mesh, where.spec, memory_kind=where.memory_kind)
    if not isinstance(where, Sharding):
        return before
    return Format(layout, where)


def _in_memory_space(space: Any, before: Placed, mesh: Mesh | None) -> Sharding | None:
    sharding = before.sharding if before else placement.replicated(mesh)
    if sharding is None:
        return None
    if space is jax.memory.Space.Host:
        return sharding.with_memory_kind("pinned_host")
    return sharding.with_memory_kind("device")


def _declared(eqn: JaxprEqn, mesh: Mesh | None) -> list[Placed]:
    """Returns the placements that `jit(out_shardings=)` names for an op's outputs."""
    layouts = eqn.params.get("out_layouts", ())
    shardings = eqn.params.get("out_shardings", ())
    declared: list[Placed] = []
    for layout, sharding in zip(layouts, shardings, strict=False):
        if isinstance(sharding, Sharding):
            declared.append(_put(Format(layout, sharding), None, mesh))
        else:
            declared.append(None)
    return declared


def _places_anything(eqn: JaxprEqn) -> bool:
    named = (
        *eqn.params.get("devices", ()),
        *eqn.params.get("out_shardings", ()),
        *eqn.params.get("in_shardings", ()),
    )
    if any(isinstance(where, Sharding | Format | jax.Device | jax.memory.Space) for where in named):
        return True
    if eqn.primitive.name in ("sharding_constraint", "shard_map"):
        return True
    return any(map(_holds_placement, jaxprs_in_params(eqn.params)))


@functools.lru_cache(1024)
def _holds_placement(jaxpr: Jaxpr) -> bool:
    return any(map(_places_anything, jaxpr.eqns))


def _describe(eqn: JaxprEqn, inputs: Sequence[Placed]) -> str:
    """Returns a cache key for an op. Two ops with the same key place their outputs alike."""
    inner = [id(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)]
    forms = [var.aval for var in eqn.invars]
    return repr((eqn.primitive, inner or eqn.params, forms, inputs))


def _ask_the_compiler(eqn: JaxprEqn, inputs: Sequence[Placed]) -> list[Placed]:
    """Compiles one op by itself, and returns its outputs' placements, or `[]` if they are free."""
    arguments = {}
    for var, place in zip(eqn.invars, inputs, strict=True):
        if not isinstance(var, Literal):
            arguments[var] = _abstract_array(var.aval, place)

    def run(*values: Any) -> list[Any]:
        given = dict(zip(arguments, values, strict=True))
        return evaluate_equation(eqn, [value_of(given, var) for var in eqn.invars])

    try:
        compiled = jax.jit(run, keep_unused=True).lower(*arguments.values()).compile()
    except ValueError:  # The op's devices are not the mesh's, so the mesh decides.
        return []
    shardings = compiled.output_shardings
    if not any(inputs) and all(_is_default(sharding) for sharding in shardings):
        return []
    return [Format(None, sharding) for sharding in shardings]


def _abstract_array(aval: Any, place: Placed) -> jax.ShapeDtypeStruct:
    sharding = place.sharding if place else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _is_default(sharding: Sharding) -> bool:
    return len(sharding.device_set) == 1 and sharding.memory_kind == "device"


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
    """A factory's trace, and the abstract state that it builds.

    The state's arrays are `ShapeDtypeStruct`s, while its host values are the real ones.

    Attributes:
        program: the factory's trace, with one output for each array.
        variables: the program's variable for each slot's array, unless that is a literal.
    """

    flat: Flat

    def __init__(self, factory: Callable[[], object], mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._outputs: list[int] = []  # The number of the slot that each output fills.

        def build() -> list[Any]:
            # Returning the state would lose shared Variables and 64-bit host values, so flatten it.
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
        """The placement of each array that the factory places, by slot number."""
        inferred = _infer_placements(self.program.jaxpr, self.program.consts, self._mesh)
        placed = {}
        for number, place in zip(self._outputs, inferred, strict=True):
            if place is not None:
                placed[number] = place
        given = {}  # The arrays that the factory only passes on, such as loaded weights.
        for number, slot in enumerate(self.flat.slots):
            if isinstance(slot.value, jax.Array) and slot.value.committed:
                given[number] = Format(None, slot.value.sharding)
        if not (placed or given):
            return {}
        return placed | self._placed_alike(placed | given)

    def compute(self, numbers: Sequence[int]) -> Values:
        """Computes the initial values of the given slots, running only the ops that they need."""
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
        placed = self.placed.keys() & self.variables.keys()
        shardings: Any = {self.variables[number]: self.placed[number].sharding for number in placed}
        # Op by op, like the factory itself: under `jit`, fusion may change the last bit.
        results = evaluate_eagerly(jaxpr, self.program.consts, shardings)
        seen = set()
        for number, result in zip(wanted, results, strict=True):
            if isinstance(result, jax.Array) and id(result) not in seen:
                values[number] = result
            else:  # Copy it, since two leaves with one buffer could not both be donated.
                values[number] = jax.numpy.array(result)
            seen.add(id(result))
        return values

    def _placed_alike(self, placed: Mapping[int, Format]) -> dict[int, Format]:
        """Returns placements for the arrays that `zeros_like` made from placed ones.

        `zeros_like` keeps an array's placement, but its trace shows plain zeros. So such leaves
        are recognised as optimizer moments are: their paths mirror those of the placed arrays.
        So the zeros at `opt_state/mu/w` take the sharding of `params/w`, if the shapes agree.
        """
        numbers = {}
        leaves = {}
        for number in sorted({*self._outputs, *placed}):
            slot = self.flat.slots[number]
            numbers[slot.path] = number
            leaves[slot.path] = Leaf(slot.path, slot.value.shape, "")  # No dtype is needed.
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
        """Returns the slots whose array is a fill, as zeros are."""
        fills = fills_in(self.program.jaxpr)
        return [number for number, var in self.variables.items() if var in fills]


def _mirrored_pairs(moments: Sequence[Leaf], owners: Sequence[Leaf]) -> Iterator[tuple[Leaf, Path]]:
    """Pairs each of `moments`, which may be any fills, with each owner whose path it mirrors."""
    for tree in mirror(moments, owners):
        for moment in tree.moments:
            for owner in tree.owners(moment):
                yield moment, owner


def _flatten_under_trace(state: object) -> Flat:
    """Flattens a state during a trace, and raises TypeError if it cannot outlive the trace."""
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
            modules[to_keys(path)] = leaf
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
        if not is_module(node) or is_pytree_leaf(node):  # With `pytree=False`, nothing is static.
            continue
        for name in sorted(vars(node).keys() - data_attributes(node)):
            value = vars(node)[name]
            if isinstance(value, jax.core.Tracer):
                setattr(node, name, nnx.data(value))
                yield (*roots[path[0]], *path[1:], name)
            else:
                _refuse_tracers(value, searched)


def _refuse_tracers(value: object, searched: set[int], *, enter_nnx: bool = False) -> None:
    """Raises TypeError if a tracer can be reached from `value`.

    NNX objects are skipped unless `enter_nnx`, since the walk over the graph searches them.
    """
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
            if isinstance(item, types.FunctionType):  # Skip its globals: no factory made them.
                next_level += [item.__closure__, item.__defaults__]
            else:
                next_level += gc.get_referents(item)
        if not next_level:
            return
        level = next_level
