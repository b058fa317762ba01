"""Traces a schema's factory to the lock that `lint` and `breaking` read."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from schemagen.core import layouts
from schemagen.core.documents import Lock, history_of
from schemagen.core.errors import StateError, summarize
from schemagen.core.inventory import Sketch
from schemagen.core.spec import Spec
from schemagen.core.vartypes import NNX_LINEAGE
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.state.flat import Flat
from schemagen.runtime.state.kinds.graph import is_nnx
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target


def _trace(factory_name: str) -> Flat:
    try:
        factory: Callable[[], Any] = pkgutil.resolve_name(factory_name)
    except (Exception, SystemExit) as error:
        raise StateError(f"Cannot import the factory {factory_name}. {summarize(error)}") from error

    def build() -> Any:
        try:
            return factory()
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from None

    try:
        with nnx.use_eager_sharding(False):  # A lock records no shardings, so it needs no mesh.
            return Target(build).flat
    except StateError as error:
        cause = f"raised {summarize(error.__cause__)}" if error.__cause__ else f"failed. {error}"
        raise StateError(f"The factory {factory_name} {cause}") from error


def trace_lock(spec: Spec, factory_name: str) -> Lock:
    custom = {name for c in spec.collections for name in c.types} - NNX_LINEAGE.keys()
    # `lint` reports a layout that cannot hold the schema, and needs a lock to run on.
    usable = replace(spec, layout="native") if layouts.named(spec.layout).obstacle(spec) else spec
    rules = Rules(usable, lambda: {name: pkgutil.resolve_name(name) for name in custom})
    inventory = rules.survey(_trace(factory_name), strict=False).inventory
    leaves = tuple(leaf._replace(weak=False) for leaf in inventory.leaves)
    layout = spec.layout if inventory.layout == usable.layout else inventory.layout
    return Lock(
        replace(inventory, leaves=leaves, layout=layout),
        rules.lineage,
        history_of(spec),
        factory_name,
    )


def sketch(factory_name: str) -> Sketch:
    """What there is to know of a state that has no schema yet."""
    rules, flat = Rules(Spec("", ())), _trace(factory_name)
    leaves = rules.list_leaves(flat)

    def is_optax(node: object) -> bool:
        return type(node).__module__.partition(".")[0] == "optax"

    outer = jax.tree.leaves_with_path(flat.root, is_leaf=lambda x: is_optax(x) or is_nnx(x))
    states = [to_path(keys) for keys, node in outer if is_optax(node)]
    modules = [flat.kind.leaves[at] for at in flat.kind.objects]
    optimizers = (x for _, x in nnx.iter_graph(modules, graph=True) if isinstance(x, nnx.Optimizer))
    filters = [nnx.filterlib.to_predicate(optimizer.wrt) for optimizer in optimizers]
    untrained = {
        slot.path
        for slot in flat.slots
        if filters and not any(trains(slot.node.keys[1:], slot.node.item) for trains in filters)
    }
    return Sketch(leaves, rules.lineage, states, untrained)
