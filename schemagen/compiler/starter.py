"""Proposes a first schema, for the usual training state or for a given one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from schemagen.compiler.emit import render
from schemagen.core import dtypes
from schemagen.core.inventory import Leaf, Sketch
from schemagen.core.moments import mirror
from schemagen.core.paths import Path, is_index, spell, starts_with
from schemagen.core.spec import MODEL, Collection, Role
from schemagen.core.vartypes import ARRAY, is_a

_CACHES = ("nnx.Cache", "nnx.Intermediate")

USUAL = (
    Collection("params", Role.PARAMS, ("nnx.Param",), ("model",)),
    Collection("opt_state", Role.OPT_STATE, (), ("optimizer/opt_state",)),
    Collection("step", Role.STEP, (), ("optimizer/step",)),
    Collection("nnx_aux", Role.AUX, (), ("model",)),
    Collection("caches", Role.EPHEMERAL, _CACHES, ("model",)),
)


def starter(name: str, collections: Sequence[Collection], factory: str | None) -> str:
    return render(
        "starter.py.jinja",
        imports=sorted({"Options", "Schema", *(c.role.value for c in collections)}, key=str.lower),
        class_name="".join(map(str.capitalize, re.split("_+", name))) + "State",
        factory=factory,
        collections=collections,
    )


def fit(state: Sketch) -> list[Collection]:
    """Collections that route every leaf that can be saved."""
    leaves = [leaf for leaf in state.leaves if leaf.dtype != dtypes.OPAQUE]
    optimizers, step = _optimizers(state, leaves)
    owned = [*optimizers, *filter(None, [step])]
    rest = [x for x in leaves if not any(starts_with(x.path, prefix) for prefix in owned)]

    # Without an optimizer or a `model` beside it, the state is the model itself.
    has_roots = bool(owned) or any(starts_with(leaf.path, MODEL) for leaf in rest)
    roots: dict[Path, list[Leaf]] = defaultdict(list)
    for leaf in rest:
        roots[leaf.path[:1] if has_roots else ()].append(leaf)
    typed = [root for root in roots if any(leaf.type != ARRAY for leaf in roots[root])]
    moments = [x for x in leaves if any(starts_with(x.path, prefix) for prefix in optimizers)]
    trees = mirror([x for x in moments if not dtypes.is_integer(x.dtype)], rest)
    mirrored = {owner[:1] for tree in trees for x in tree.moments for owner in tree.owners(x)}
    plain = [
        r for r in roots if r not in typed and (r in mirrored or r in (MODEL, ("params",), ()))
    ]

    collections = list(_variables(state, {root: roots[root] for root in typed}))
    if plain:
        collections.append(_declare("weights" if collections else "params", Role.PARAMS, (), plain))
    if optimizers:
        collections.append(_declare("opt_state", Role.OPT_STATE, (), optimizers))
    if step:
        collections.append(_declare("step", Role.STEP, (), [step]))
    if others := [root for root in roots if root not in plain]:
        collections.append(_declare("nnx_aux" if typed else "aux", Role.AUX, (), others))
    if typed:
        collections.append(_declare("caches", Role.EPHEMERAL, _CACHES, typed))
    return collections


def _declare(name: str, role: Role, types: Sequence[str], under: Sequence[Path]) -> Collection:
    return Collection(name, role, tuple(types), tuple(spell(path) for path in under if path))


def _optimizers(state: Sketch, leaves: Sequence[Leaf]) -> tuple[list[Path], Path | None]:
    """Where the optimizers' states lie, and the leaf that counts the steps."""
    integers = [leaf for leaf in leaves if dtypes.is_integer(leaf.dtype)]
    # An nnx.Optimizer is known by its counter, the one leaf whose type is exactly OptState.
    counters = [x.path for x in integers if x.type == "nnx.OptState" and x.path[-1] == "step"]
    # Of several optimizers the first counts the steps; the other counters are plain state.
    states = [(*path[:-1], "opt_state") for path in counters[:1]] + [x[:-1] for x in counters[1:]]
    for path in state.optax_states:
        while path[1:] and is_index(path[-1]):  # A link of a chain.
            path = path[:-1]
        if path not in states and any(starts_with(leaf.path, path) for leaf in leaves):
            states.append(path)
    fields = [x.path for x in integers if len(x.path) == 1 and x.shape == () and x.type == ARRAY]
    counts = [x.path for x in integers if x.path[-1] == "count"]
    counts = [path for path in counts if any(starts_with(path, prefix) for prefix in states)]
    named = [x.path for x in integers if x.path == ("step",)]
    lone = fields if len(fields) == 1 and state.optax_states else []
    return states, next(iter(counters + named + lone + counts), None)


def _variables(state: Sketch, roots: Mapping[Path, Sequence[Leaf]]) -> Iterator[Collection]:
    """The Params. Where only adapters are trained, the rest of their module is a Frozen base."""
    params = {
        root: weights
        for root, leaves in roots.items()
        if (weights := [x for x in leaves if is_a(state.lineage, x.type, "nnx.Param")])
    }
    every = [leaf for weights in params.values() for leaf in weights]
    trained = {leaf.type for leaf in every if leaf.path not in state.untrained}
    idle = {leaf.type for leaf in every if leaf.path in state.untrained}
    adapted = [root for root in params if root == MODEL or len(params) == 1]
    if adapted and trained and idle and not trained & (idle | {"nnx.Param"}):
        yield _declare("params", Role.PARAMS, sorted(trained), adapted)
        yield _declare("base", Role.FROZEN, ["nnx.Param"], adapted)
        if others := [root for root in params if root not in adapted]:
            yield _declare("other_params", Role.PARAMS, ["nnx.Param"], others)
    elif params:
        yield _declare("params", Role.PARAMS, ["nnx.Param"], list(params))
