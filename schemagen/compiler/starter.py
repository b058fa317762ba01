"""Proposes a first schema, for the usual training state or for a given one."""

import re
from collections import defaultdict
from collections.abc import Sequence

from schemagen.compiler.emit import render
from schemagen.core import dtypes
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, spell, starts_with
from schemagen.core.spec import MODEL, Collection, Role
from schemagen.core.vartypes import Lineage, is_a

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


def fit(leaves: Sequence[Leaf], lineage: Lineage) -> list[Collection]:
    """Collections that route every one of `leaves`."""
    # An nnx.Optimizer is known by its counter, the one leaf whose type is exactly OptState.
    counters = [x for x in leaves if x.type == "nnx.OptState" and x.path[-1] == "step"]
    counters = [x for x in counters if x.shape == () and dtypes.is_integer(x.dtype)]
    optimizers = [counter.path[:-1] for counter in counters]
    owned = [(*path, key) for path in optimizers for key in ("opt_state", "step")]
    rest = [x for x in leaves if not any(starts_with(x.path, prefix) for prefix in owned)]

    # Without an optimizer or a `model` beside it, the state is the model itself.
    has_roots = bool(optimizers) or any(starts_with(leaf.path, MODEL) for leaf in rest)
    roots: dict[Path, list[Leaf]] = defaultdict(list)
    for leaf in rest:
        roots[leaf.path[:1] if has_roots else ()].append(leaf)
    trained = [r for r in roots if any(is_a(lineage, x.type, "nnx.Param") for x in roots[r])]

    def under(paths: Sequence[Path]) -> tuple[str, ...]:
        return tuple(spell(path) for path in paths if path)

    collections = [Collection("params", Role.PARAMS, ("nnx.Param",), under(trained))] * bool(
        trained
    )
    if optimizers:
        # Of several optimizers the first counts the steps; the other counters are plain state.
        states = [(*optimizers[0], "opt_state"), *optimizers[1:]]
        collections.append(Collection("opt_state", Role.OPT_STATE, (), under(states)))
        collections.append(Collection("step", Role.STEP, (), under([counters[0].path])))
    if roots:
        collections.append(Collection("nnx_aux", Role.AUX, (), under(list(roots))))
        collections.append(Collection("caches", Role.EPHEMERAL, _CACHES, under(list(roots))))
    return collections
