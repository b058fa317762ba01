"""Leaves that a factory computes from its parameters, computed from the loaded ones.

Otherwise an EMA copy, or a schedule-free optimizer's `z`, would keep the random initial weights.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from schemagen.core import dtypes
from schemagen.core.inventory import Leaf
from schemagen.core.moments import mirror, moment_trees
from schemagen.core.spec import MODEL, Role, Spec
from schemagen.runtime.arrays import placement
from schemagen.runtime.state.flat import Values
from schemagen.runtime.state.target import Target

_WEIGHTS = (Role.PARAMS, Role.FROZEN)


def derive(target: Target, spec: Spec, leaves: Sequence[Leaf], loaded: Values) -> Values:
    """The values of those leaves outside `loaded` that follow from loaded weights."""
    weights = {n: x for n, x in loaded.items() if leaves[n].role in _WEIGHTS}
    missing = [number for number in range(len(leaves)) if number not in loaded]
    if not (weights and missing):
        return {}
    with target.scope():
        if target.traced is None:
            found = _copies_in_live_state(target, spec, leaves, weights, missing)
        else:
            found = _from_trace(target, spec, leaves, weights, missing)
    return {n: placement.place(value, target.sharding(n)) for n, value in found.items()}


def _originals(spec: Spec, leaves: Sequence[Leaf]) -> set[int]:
    """The weights that are trained. A copy follows them, and never they a copy."""
    trees = (tree for tree in moment_trees(leaves, spec) if len(tree.roots) == 1)
    owners = {tree.owners(moment)[0] for tree in trees for moment in tree.moments}
    return {
        number
        for number, leaf in enumerate(leaves)
        if leaf.role in _WEIGHTS and (leaf.path in owners or leaf.path[:1] in (MODEL, ("params",)))
    }


def _from_trace(
    target: Target, spec: Spec, leaves: Sequence[Leaf], weights: Values, missing: Sequence[int]
) -> Values:
    assert target.traced is not None
    program, variables = target.traced.program, target.traced.variables
    sources = {n: variables[n] for n in weights if n in variables}
    reached = _downstream(program.jaxpr, set(sources.values()))
    if not (wanted := [n for n in missing if variables.get(n) in reached]):
        return {}
    originals = _originals(spec, leaves)
    fresh = {variables[n] for n in wanted if n in originals}
    fresh |= {x.outvars[0] for x in program.jaxpr.eqns if _is_copy(x) and x.invars[0] in fresh}
    # An original comes last, so that it wins over a loaded copy of it.
    ordered = sorted(sources, key=originals.__contains__)
    given = {sources[n]: weights[n] for n in ordered if n in originals or sources[n] not in fresh}

    def compute(values: list[Any]) -> list[Any]:
        known = _interpret(program, [], dict(zip(given, values, strict=True)))
        return [jnp.copy(known[variables[number]]) for number in wanted]

    shardings = [target.sharding(number) for number in wanted]
    computed = jax.jit(compute, out_shardings=shardings)(list(given.values()))
    return dict(zip(wanted, computed, strict=True))


def _is_copy(eqn: JaxprEqn) -> bool:
    is_cast = eqn.primitive in (primitives.convert_element_type_p, primitives.copy_p)
    return is_cast and not isinstance(eqn.invars[0], Literal)


def _downstream(jaxpr: Jaxpr, sources: Set[Any]) -> set[Any]:
    """All that may depend on `sources`, and what they are a cast of, as master weights are."""
    reached = set(sources)
    for eqn in jaxpr.eqns:
        inputs = [var for var in eqn.invars if not isinstance(var, Literal)]
        if not sources.isdisjoint(eqn.outvars):
            reached.update(eqn.outvars, inputs if _is_copy(eqn) else ())
        elif not reached.isdisjoint(inputs):
            reached.update(eqn.outvars)
    return reached


def _interpret(program: Any, arguments: Sequence[Any], given: Mapping[Any, Any]) -> dict[Any, Any]:
    """The value of every variable, where those in `given` have that value instead of their own."""
    jaxpr, given = program.jaxpr, dict(given)
    for eqn in (eqn for eqn in jaxpr.eqns if _is_copy(eqn) and eqn.outvars[0] in given):
        if eqn.invars[0] in jaxpr.outvars:
            given.setdefault(eqn.invars[0], given[eqn.outvars[0]].astype(eqn.invars[0].aval.dtype))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))
    known |= {var: given[var] for var in known.keys() & given.keys()}

    def read(values: Mapping[Any, Any], var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        operands = [read(known, var) for var in eqn.invars]
        if eqn.primitive is primitives.jit_p and not given.keys().isdisjoint(eqn.outvars):
            inner = eqn.params["jaxpr"]
            pairs = zip(inner.jaxpr.outvars, eqn.outvars, strict=True)
            passed = {x: given[y] for x, y in pairs if y in given and not isinstance(x, Literal)}
            values = _interpret(inner, operands, passed)
            results = [read(values, var) for var in inner.jaxpr.outvars]
        else:
            with eqn.ctx.manager:
                result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            results = result if eqn.primitive.multiple_results else [result]
        known.update((x, given.get(x, y)) for x, y in zip(eqn.outvars, results, strict=True))
    return known


def _copies_in_live_state(
    target: Target, spec: Spec, leaves: Sequence[Leaf], weights: Values, missing: Sequence[int]
) -> Values:
    """Without a trace, a copy is a tree that mirrors the weights and equals their old values."""
    old = {x.path: slot.value for x, slot in zip(leaves, target.flat.slots, strict=True)}
    numbers = {
        x.path: n
        for n, x in enumerate(leaves)
        if dtypes.is_floating(x.dtype)
        and isinstance(old[x.path], jax.Array)
        and not old[x.path].is_deleted()
    }
    unloaded = set(missing) - _originals(spec, leaves)
    candidates = [leaves[n] for n in numbers.values() if n in unloaded]
    owners = [leaves[n] for n in numbers.values() if n not in unloaded]
    found: Values = {}
    for tree in mirror(candidates, owners):
        for at in range(len(tree.roots)):
            pairs = [(x.path, tree.owners(x)[at]) for x in tree.moments]
            pairs = [(copy, owner) for copy, owner in pairs if numbers[owner] in weights]
            same = (jnp.array_equal(old[x], old[y].astype(old[x].dtype)) for x, y in pairs)
            if all(same) and any(jnp.ptp(old[copy]) != 0 for copy, _ in pairs if old[copy].size):
                for copy, owner in pairs:
                    found.setdefault(
                        numbers[copy], jnp.array(weights[numbers[owner]], old[copy].dtype)
                    )
    return found
