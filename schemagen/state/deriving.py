"""Recomputes, from the loaded weights, the leaves that a factory derives from its parameters.

Otherwise an EMA copy, or a schedule-free optimizer's `z`, would keep the random initial weights.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import mirror, moment_trees
from schemagen.plan.paths import Path
from schemagen.plan.spec import MODEL, Role, Spec
from schemagen.state.flat import Values
from schemagen.state.target import Target
from schemagen.state.tracing import evaluate_equation, value_of

_WEIGHTS = (Role.PARAMS, Role.FROZEN)
_MODEL_ROOTS = (MODEL, ("params",))


class _Copy(NamedTuple):
    """The numbers of two slots, of which one may be a copy of the other."""

    copy: int
    original: int


def derive(target: Target, spec: Spec, leaves: Sequence[Leaf], loaded: Values) -> Values:
    """Returns values for the leaves that were not loaded but follow from loaded weights."""
    weights = {number: loaded[number] for number in loaded if leaves[number].role in _WEIGHTS}
    missing = [number for number in range(len(leaves)) if number not in loaded]
    if not (weights and missing):
        return {}
    with target.scope():
        if target.traced is None:
            derived = _from_live_state(target, spec, leaves, weights, missing)
        else:
            derived = _from_trace(target, spec, leaves, weights, missing)
    return target.place(derived)


def _originals(spec: Spec, leaves: Sequence[Leaf]) -> set[int]:
    """Returns the slot numbers of the model's own weights, as opposed to copies such as an EMA.

    These are the Params and Frozen leaves that have optimizer moments, or lie under `model` or
    `params`. A copy is derived from them, and they are never derived from a copy.
    """
    optimized: set[Path] = set()
    for tree in moment_trees(leaves, spec):
        # With several roots, the moments fit alike modules, and do not tell which is the original.
        if len(tree.roots) == 1:
            optimized.update(tree.owners(moment)[0] for moment in tree.moments)
    originals = set()
    for number, leaf in enumerate(leaves):
        is_in_model = leaf.path in optimized or leaf.path[:1] in _MODEL_ROOTS
        if is_in_model and leaf.role in _WEIGHTS:
            originals.add(number)
    return originals


def _from_trace(
    target: Target, spec: Spec, leaves: Sequence[Leaf], weights: Values, missing: Sequence[int]
) -> Values:
    """Runs the factory's trace again, with the loaded weights in place of the initial ones.

    If the factory returns `{"params": w, "ema": w}` and only `params` was loaded, `ema` gets the
    loaded value. Both slots hold one array there, so they share one variable of the trace.
    """
    assert target.traced is not None
    program = target.traced.program
    variables = target.traced.variables
    sources = [number for number in weights if number in variables]
    reached = _downstream(program.jaxpr, {variables[number] for number in sources})
    wanted = [number for number in missing if variables.get(number) in reached]
    if not wanted:
        return {}

    originals = _originals(spec, leaves)
    # An original that was not loaded keeps its initial value, even if a copy of it was loaded.
    initialised = {variables[number] for number in wanted if number in originals}
    initialised |= _casts_of(program.jaxpr, initialised)
    given = {}
    # An original comes last, so that it overwrites a loaded copy that shares its variable.
    for number in sorted(sources, key=lambda number: number in originals):
        if number in originals or variables[number] not in initialised:
            given[variables[number]] = weights[number]

    def compute(values: list[Any]) -> list[Any]:
        known = _interpret(program, [], dict(zip(given, values, strict=True)))
        return [jnp.copy(known[variables[number]]) for number in wanted]

    shardings = [target.sharding(number) for number in wanted]
    computed = jax.jit(compute, out_shardings=shardings)(list(given.values()))
    return dict(zip(wanted, computed, strict=True))


def _is_cast(eqn: JaxprEqn) -> bool:
    """Returns whether an equation copies a variable, perhaps to another dtype."""
    copies = eqn.primitive in (primitives.convert_element_type_p, primitives.copy_p)
    return copies and not isinstance(eqn.invars[0], Literal)


def _casts_of(jaxpr: Jaxpr, variables: Set[Any]) -> set[Any]:
    casts = filter(_is_cast, jaxpr.eqns)
    return {eqn.outvars[0] for eqn in casts if eqn.invars[0] in variables}


def _downstream(jaxpr: Jaxpr, sources: Set[Any]) -> set[Any]:
    """Returns the variables that may depend on `sources`.

    A variable that a source was cast from, such as a master weight, counts too.
    """
    reached = set(sources)
    for eqn in jaxpr.eqns:
        inputs = [var for var in eqn.invars if not isinstance(var, Literal)]
        if not sources.isdisjoint(eqn.outvars):
            reached.update(eqn.outvars)
            if _is_cast(eqn):
                reached.update(inputs)
        elif not reached.isdisjoint(inputs):
            reached.update(eqn.outvars)
    return reached


def _interpret(program: Any, arguments: Sequence[Any], given: Mapping[Any, Any]) -> dict[Any, Any]:
    """Evaluates a program and returns each variable's value. Those in `given` are overridden."""
    jaxpr = program.jaxpr
    given = _with_master_weights(jaxpr, given)
    known = {}

    def assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
        for var, value in zip(variables, values, strict=True):
            known[var] = given.get(var, value)

    assign(jaxpr.constvars, program.consts)
    assign(jaxpr.invars, arguments)
    for eqn in jaxpr.eqns:
        operands = [value_of(known, var) for var in eqn.invars]
        if eqn.primitive is primitives.jit_p and not given.keys().isdisjoint(eqn.outvars):
            results = _interpret_call(eqn, operands, given)
        else:
            with eqn.ctx.manager:
                results = evaluate_equation(eqn, operands)
        assign(eqn.outvars, results)
    return known


def _with_master_weights(jaxpr: Jaxpr, given: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns `given` with values for the master weights, which given weights were cast from.

    If the factory returns a float32 `master` and `w = master.astype(bfloat16)`, and only `w` is
    given, then `master` becomes `w.astype(float32)`.
    """
    extended = dict(given)
    for eqn in filter(_is_cast, jaxpr.eqns):
        master: Any = eqn.invars[0]
        cast = eqn.outvars[0]
        if cast in extended and master in jaxpr.outvars:
            extended.setdefault(master, extended[cast].astype(master.aval.dtype))
    return extended


def _interpret_call(eqn: JaxprEqn, operands: Sequence[Any], given: Mapping[Any, Any]) -> list[Any]:
    """Evaluates a jitted call op by op, since some of its results may follow from given ones."""
    program = eqn.params["jaxpr"]
    given_inside = {}
    for inner, outer in zip(program.jaxpr.outvars, eqn.outvars, strict=True):
        if outer in given and not isinstance(inner, Literal):
            given_inside[inner] = given[outer]
    known = _interpret(program, operands, given_inside)
    return [value_of(known, var) for var in program.jaxpr.outvars]


def _from_live_state(
    target: Target, spec: Spec, leaves: Sequence[Leaf], weights: Values, missing: Sequence[int]
) -> Values:
    """Derives the copies of weights in a target that has no trace.

    A tree counts as a copy if its paths mirror the weights and it equals their old values.
    """
    old = [slot.value for slot in target.flat.slots]
    numbers = {}
    for number, leaf in enumerate(leaves):
        is_live = isinstance(old[number], jax.Array) and not old[number].is_deleted()
        if is_live and dtypes.is_floating(leaf.dtype):
            numbers[leaf.path] = number
    unloaded = set(missing) - _originals(spec, leaves)
    candidates = [leaves[number] for number in numbers.values() if number in unloaded]
    owners = [leaves[number] for number in numbers.values() if number not in unloaded]

    derived: Values = {}
    # `mirror` matches paths alone, so `tree.moments` are here the possible copies, such as an EMA.
    for tree in mirror(candidates, owners):
        for root_index in range(len(tree.roots)):
            pairs = []
            for leaf in tree.moments:
                original = numbers[tree.owners(leaf)[root_index]]
                if original in weights:
                    pairs.append(_Copy(numbers[leaf.path], original))
            if not _are_copies(pairs, old):
                continue
            for copy, original in pairs:
                derived.setdefault(copy, jnp.array(weights[original], old[copy].dtype))
    return derived


def _are_copies(pairs: Sequence[_Copy], values: Sequence[Any]) -> bool:
    """Returns whether each pair holds equal arrays, of which at least one is not constant.

    Constant arrays prove nothing: a moment of zeros equals a bias of zeros.
    """
    for copy, original in pairs:
        if not jnp.array_equal(values[copy], values[original].astype(values[copy].dtype)):
            return False
    copies = [values[pair.copy] for pair in pairs]
    return any(array.size and jnp.ptp(array) != 0 for array in copies)
