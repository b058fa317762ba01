"""Evaluates a jaxpr with some of its variables overridden or sharded, and finds what they affect.

A *fill* is an array that repeats one number, as zeros do, even after it is cast, scaled or moved.

A *master weight* is an output of the jaxpr that another weight was cast from, as in
`w = master.astype(bfloat16)`. Overriding `w` overrides `master` too.
"""

import collections
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives
from jax.sharding import Sharding

# These give the same bits however their operand is sharded.
_KEEP_A_FILL = {"add", "convert_element_type", "copy", "div", "mul", "sharding_constraint", "sub"}


def value_of(values: Mapping[Any, Any], var: Any) -> Any:
    """Returns the value of a jaxpr's variable or literal."""
    if isinstance(var, Literal):
        return var.val
    return values[var]


def evaluate_equation(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation of a jaxpr, and returns a result for each of its outputs."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    if eqn.primitive.multiple_results:
        return list(result)
    return [result]


def evaluate_eagerly(
    jaxpr: Jaxpr, consts: Sequence[Any], shardings: Mapping[Any, Sharding]
) -> list[Any]:
    """Runs a jaxpr op by op, and makes each fill among the variables of `shardings` in its shards.

    Zeros that were made whole and then sharded might not fit on one device.
    """
    shardings = _shardings_at_creation(jaxpr, shardings)
    last_use = {var: eqn for eqn in jaxpr.eqns for var in _variables(eqn.invars)}
    outputs = set(_variables(jaxpr.outvars))
    values = dict(zip(jaxpr.constvars, consts, strict=True))
    for eqn in jaxpr.eqns:
        operands = [value_of(values, var) for var in eqn.invars]
        with eqn.ctx.manager:
            if eqn.outvars and eqn.outvars[0] in shardings:
                fill: Any = eqn.outvars[0]
                form, sharding = fill.aval, shardings[fill]
                results = [lax.full(form.shape, operands[0], form.dtype, sharding=sharding)]
            else:
                results = evaluate_equation(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
        for var in set(_variables(eqn.invars)) - outputs:
            if last_use[var] is eqn:
                del values[var]
    return [value_of(values, var) for var in jaxpr.outvars]


def fills_in(jaxpr: Jaxpr) -> dict[Any, list[Any]]:
    """Returns each fill's variable, with the variables that lead from its creation up to it."""
    fills: dict[Any, list[Any]] = {}
    for eqn in jaxpr.eqns:
        inputs = _variables(eqn.invars)
        is_scaled_or_cast = eqn.primitive.name in _KEEP_A_FILL and len(inputs) == 1
        if _is_full(eqn):
            fills[eqn.outvars[0]] = [eqn.outvars[0]]
        elif is_scaled_or_cast and inputs[0] in fills:
            fills[eqn.outvars[0]] = [*fills[inputs[0]], eqn.outvars[0]]
        elif eqn.primitive is primitives.device_put_p:
            for before, after in zip(eqn.invars, eqn.outvars, strict=True):
                if not isinstance(before, Literal) and before in fills:
                    fills[after] = [*fills[before], after]
    return fills


def _shardings_at_creation(jaxpr: Jaxpr, shardings: Mapping[Any, Sharding]) -> dict[Any, Sharding]:
    """Returns a sharding for each new fill that leads to one of `shardings` and nowhere else."""
    uses = collections.Counter(set(_variables(jaxpr.outvars)))
    for eqn in jaxpr.eqns:
        uses.update(_variables(eqn.invars))
    ambient = jax.sharding.get_mesh()
    found = {}
    for var, steps in fills_in(jaxpr).items():
        is_shared = any(uses[step] > 1 for step in steps)
        # `lax.full` with a sharding would drop a weak type.
        if var not in shardings or is_shared or steps[0].aval.weak_type:
            continue
        if len(steps) == 1:
            found[var] = shardings[var]
        elif ambient.empty or getattr(shardings[var], "mesh", None) == ambient:
            found[steps[0]] = shardings[var].with_memory_kind("device")  # Ops must run on it.
    return found


def _is_full(eqn: JaxprEqn) -> bool:
    """Returns whether an equation broadcasts one number to an array, as `jnp.full` does."""
    if eqn.primitive is not primitives.broadcast_in_dim_p:
        return False
    operand: Any = eqn.invars[0]
    return bool(eqn.params["shape"]) and not operand.aval.shape


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def evaluate(program: Any, args: Sequence[Any], overrides: Mapping[Any, Any]) -> dict[Any, Any]:
    """Runs a closed jaxpr, and returns each variable's value: its override, if it has one."""
    jaxpr = program.jaxpr
    overrides = _with_master_weights(jaxpr, overrides)
    values = {}

    def assign(variables: Sequence[Any], results: Sequence[Any]) -> None:
        for var, result in zip(variables, results, strict=True):
            values[var] = overrides.get(var, result)

    assign(jaxpr.constvars, program.consts)
    assign(jaxpr.invars, args)
    for eqn in jaxpr.eqns:
        operands = [value_of(values, var) for var in eqn.invars]
        is_overridden = any(var in overrides for var in eqn.outvars)
        if is_overridden and eqn.primitive is primitives.jit_p:
            results = _evaluate_call(eqn, operands, overrides)
        else:
            with eqn.ctx.manager:
                results = evaluate_equation(eqn, operands)
        assign(eqn.outvars, results)
    return values


def _evaluate_call(eqn: JaxprEqn, args: Sequence[Any], overrides: Mapping[Any, Any]) -> list[Any]:
    """Runs a jitted call op by op, since some of its results may follow from overridden ones."""
    program = eqn.params["jaxpr"]
    inner_overrides = {}
    for inner, outer in zip(program.jaxpr.outvars, eqn.outvars, strict=True):
        if outer in overrides and not isinstance(inner, Literal):
            inner_overrides[inner] = overrides[outer]
    values = evaluate(program, args, inner_overrides)
    return [value_of(values, var) for var in program.jaxpr.outvars]


def _with_master_weights(jaxpr: Jaxpr, overrides: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns `overrides` with each overridden weight also cast back to its master weight."""
    extended = dict(overrides)
    for eqn in filter(_is_cast, jaxpr.eqns):
        master: Any = eqn.invars[0]
        weight = eqn.outvars[0]
        if weight in extended and master in jaxpr.outvars:
            extended.setdefault(master, extended[weight].astype(master.aval.dtype))
    return extended


def dependents_of(jaxpr: Jaxpr, variables: Set[Any]) -> set[Any]:
    """Returns `variables` and all that may change with them, master weights included."""
    dependents = set(variables)
    for eqn in jaxpr.eqns:
        inputs = _variables(eqn.invars)
        makes_variable = any(var in variables for var in eqn.outvars)
        reads_dependent = any(var in dependents for var in inputs)
        if makes_variable or reads_dependent:
            dependents.update(eqn.outvars)
        if makes_variable and _is_cast(eqn):
            dependents.update(inputs)
    return dependents


def casts_of(jaxpr: Jaxpr, variables: Set[Any]) -> set[Any]:
    """Returns the variables that are cast or copied directly from one of `variables`."""
    casts = filter(_is_cast, jaxpr.eqns)
    return {eqn.outvars[0] for eqn in casts if eqn.invars[0] in variables}


def _is_cast(eqn: JaxprEqn) -> bool:
    """Returns whether an equation copies a variable, perhaps to another dtype."""
    copies = eqn.primitive in (primitives.convert_element_type_p, primitives.copy_p)
    return copies and not isinstance(eqn.invars[0], Literal)
