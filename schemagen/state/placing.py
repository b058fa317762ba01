"""Works out where a factory would put each array, from its trace and without running it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format, Layout
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.sharding import Mesh, NamedSharding, Sharding

from schemagen.arrays import placement
from schemagen.state import jaxprs

Placed = Format | None  # None for an array that is free to go anywhere.


def infer(jaxpr: Jaxpr, consts: Sequence[Any], mesh: Mesh | None) -> list[Placed]:
    """For each output. A called factory runs op by op, so each op is asked in turn."""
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
    """Empty if all are free. Layers repeat their ops, so the compiler's `answers` are kept."""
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
    """Where an array lies after `jax.device_put(array, where)`."""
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
        if jax.P.UNCONSTRAINED in tuple(where.spec):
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
    """The places that `jit(out_shardings=)` names."""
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
    """Two ops with the same description place their outputs alike."""
    inner = [id(jaxpr) for jaxpr in jaxprs_in_params(eqn.params)]
    forms = [var.aval for var in eqn.invars]
    return repr((eqn.primitive, inner or eqn.params, forms, inputs))


def _ask_the_compiler(eqn: JaxprEqn, inputs: Sequence[Placed]) -> list[Placed]:
    arguments = {}
    for var, place in zip(eqn.invars, inputs, strict=True):
        if not isinstance(var, Literal):
            arguments[var] = _abstract_array(var.aval, place)

    def run(*values: Any) -> list[Any]:
        given = dict(zip(arguments, values, strict=True))
        return jaxprs.evaluate(eqn, [jaxprs.read(given, var) for var in eqn.invars])

    try:
        compiled = jax.jit(run, keep_unused=True).lower(*arguments.values()).compile()
    except ValueError:  # Its devices are not those of the mesh, which then decides.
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
