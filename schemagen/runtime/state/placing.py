"""Works out where a factory would put each array, from its trace and without running it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.sharding import Mesh, NamedSharding, Sharding

from schemagen.runtime.arrays import placement

Placed = Format | None  # None for an array that is free to go anywhere.


def infer(jaxpr: Jaxpr, consts: Sequence[Any], mesh: Mesh | None) -> list[Placed]:
    """For each output. A called factory runs op by op, so each op is asked in turn."""
    placed: dict[Any, Placed] = {
        var: Format(None, const.sharding)
        for var, const in zip(jaxpr.constvars, consts, strict=True)
        if getattr(const, "committed", False)
    }

    known: dict[str, list[Placed]] = {}

    def of(var: Any) -> Placed:
        return None if isinstance(var, Literal) else placed.get(var)

    for eqn in jaxpr.eqns:
        inputs = [of(var) for var in eqn.invars] if placed else []
        if eqn.primitive is primitives.device_put_p:
            pairs = zip(eqn.params["devices"], eqn.invars, strict=True)
            outputs = [_put(device, of(var), mesh) for device, var in pairs]
        elif eqn.primitive.name == "sharding_constraint":
            outputs = [_put(Format(eqn.params["layout"], eqn.params["sharding"]), None, mesh)]
        elif (declared := _declared(eqn, mesh)) and all(declared):
            outputs = declared
        elif any(inputs) or _places_anything(eqn):
            outputs = _ask_the_compiler(eqn, [of(var) for var in eqn.invars], known)
        else:
            continue
        placed.update((var, x) for var, x in zip(eqn.outvars, outputs, strict=False) if x)
    return [of(var) for var in jaxpr.outvars]


def _put(where: Any, before: Placed, mesh: Mesh | None) -> Placed:
    layout = None
    if isinstance(where, Format):
        layout, where = where.layout if isinstance(where.layout, Layout) else None, where.sharding
    if isinstance(where, jax.memory.Space):
        kind = "pinned_host" if where is jax.memory.Space.Host else "device"
        sharding = before.sharding if before else placement.replicated(mesh)
        where = sharding and sharding.with_memory_kind(kind)
    elif isinstance(where, jax.Device):
        where = jax.sharding.make_single_device_sharding(where)
    if isinstance(where, NamedSharding) and not isinstance(where.mesh, Mesh):
        where = mesh and NamedSharding(mesh, where.spec, memory_kind=where.memory_kind)
    is_open = isinstance(where, NamedSharding) and jax.P.UNCONSTRAINED in tuple(where.spec)
    return Format(layout, where) if isinstance(where, Sharding) and not is_open else before


def _declared(eqn: JaxprEqn, mesh: Mesh | None) -> list[Placed]:
    """By `jit(out_shardings=)`."""
    pairs = zip(
        eqn.params.get("out_layouts", ()), eqn.params.get("out_shardings", ()), strict=False
    )
    return [
        _put(Format(layout, x), None, mesh) if isinstance(x, Sharding) else None
        for layout, x in pairs
    ]


def _places_anything(eqn: JaxprEqn) -> bool:
    named = (
        *eqn.params.get("devices", ()),
        *eqn.params.get("out_shardings", ()),
        *eqn.params.get("in_shardings", ()),
    )
    if any(isinstance(x, Sharding | Format | jax.Device | jax.memory.Space) for x in named):
        return True
    if eqn.primitive.name in ("sharding_constraint", "shard_map"):
        return True
    return any(map(_holds_placement, jaxprs_in_params(eqn.params)))


@functools.lru_cache(1024)
def _holds_placement(jaxpr: Jaxpr) -> bool:
    return any(map(_places_anything, jaxpr.eqns))


def _ask_the_compiler(
    eqn: JaxprEqn, inputs: Sequence[Placed], known: dict[str, list[Placed]]
) -> list[Placed]:
    """Layers repeat their ops, so the answers are `known` by the text of the question."""
    pairs: Any = zip(eqn.invars, inputs, strict=True)
    arguments = {
        var: jax.ShapeDtypeStruct(
            var.aval.shape, var.aval.dtype, sharding=x and x.sharding, weak_type=var.aval.weak_type
        )
        for var, x in pairs
        if not isinstance(var, Literal)
    }
    inner = [id(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)]
    question = repr((eqn.primitive, inner or eqn.params, [x.aval for x in eqn.invars], inputs))
    if question not in known:

        def run(*values: Any) -> list[Any]:
            given = dict(zip(arguments, values, strict=True))
            operands = [x.val if isinstance(x, Literal) else given[x] for x in eqn.invars]
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            return list(results) if eqn.primitive.multiple_results else [results]

        try:
            compiled = jax.jit(run, keep_unused=True).lower(*arguments.values()).compile()
        except ValueError:  # Its devices are not those of the mesh, which then decides.
            return known.setdefault(question, [])
        is_free = not any(inputs) and all(
            len(x.device_set) == 1 and x.memory_kind == "device" for x in compiled.output_shardings
        )
        known[question] = [] if is_free else [Format(None, x) for x in compiled.output_shardings]
    return known[question]
