"""Traces the function that builds a state, to write a lock or to fit a starter schema."""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from schemagen.errors import StateError, summarize
from schemagen.plan import layouts
from schemagen.plan.inventory import Inventory, UnroutedState
from schemagen.plan.paths import Path, covers, format_path
from schemagen.plan.spec import NNX_ANCESTRY, Role, Spec
from schemagen.schema.locks import Lock, migrations_of
from schemagen.state import statics
from schemagen.state.containers import to_path
from schemagen.state.flat import Flat
from schemagen.state.leaves import is_nnx
from schemagen.state.settings import is_optax_state
from schemagen.state.survey import Rules
from schemagen.state.target import Target


def trace(factory_name: str) -> Flat:
    """Imports and traces the factory named `module:function`, and returns its flattened state."""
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
        return _flatten(build)
    except StateError as error:
        if error.__cause__:
            cause = summarize(error.__cause__)
            raise StateError(f"The factory {factory_name} raised {cause}") from error
        raise StateError(f"The factory {factory_name} failed. {error}") from error


def _flatten(build: Callable[[], Any]) -> Flat:
    """Traces `build` and flattens its state, with NNX's eager sharding off if NNX is in use."""
    if "flax.nnx" not in sys.modules:
        try:
            return Target(build).flat
        except StateError:
            if "flax.nnx" not in sys.modules:
                raise
            # The call imported NNX and may have failed for lack of a mesh, so try again below.

    from flax import nnx

    with nnx.use_eager_sharding(False):  # A lock records no shardings, so it needs no mesh.
        return Target(build).flat


def trace_lock(spec: Spec, factory_name: str) -> Lock:
    """Traces a factory, routes its leaves by `spec`, and returns the lock that records them."""
    usable = spec
    if layouts.named(spec.layout).obstacle(spec):
        # `lint` reports a layout that cannot hold the schema, and needs a lock to run on.
        usable = replace(spec, layout="native")
    rules = Rules(usable, lambda: _custom_types(spec))
    flat = trace(factory_name)
    inventory = rules.survey(flat, strict=False).inventory
    if inventory.layout == usable.layout:  # Otherwise a TrainState has imposed its own tree.
        inventory = replace(inventory, layout=spec.layout)
    leaves = tuple(leaf._replace(weak=False) for leaf in inventory.leaves)
    inventory = replace(inventory, leaves=leaves)
    named = _static_only_selectors(spec, flat, inventory)
    return Lock(inventory, rules.ancestry, migrations_of(spec), factory_name, named)


def _static_only_selectors(spec: Spec, flat: Flat, inventory: Inventory) -> tuple[str, ...]:
    """Returns the paths of the Aux and Ephemeral selectors that cover static values alone.

    An example is `Aux(under="model/warmed_up")`, where that is a plain bool of a module.
    """
    prefixes = spec.prefixes_of(Role.AUX) + spec.prefixes_of(Role.EPHEMERAL)
    idle = [each for each in prefixes if not any(covers(each, x.path) for x in inventory.leaves)]
    paths = statics.find(flat) if idle else {}
    return tuple(
        sorted({format_path(each) for each in idle if any(covers(each, x) for x in paths)})
    )


def _custom_types(spec: Spec) -> dict[str, Any]:
    """Imports the Variable types that the schema names, other than Flax's own."""
    types = {}
    for collection in spec.collections:
        for name in collection.types:
            if name not in NNX_ANCESTRY:
                types[name] = pkgutil.resolve_name(name)
    return types


def unrouted_state_of(flat: Flat) -> UnroutedState:
    """Describes a state that has no schema yet, so that `init` can fit one to it."""
    rules = Rules(Spec("", ()))  # An empty schema will do, since no leaf is routed.
    leaves = rules.list_leaves(flat)
    return UnroutedState(
        leaves, rules.ancestry, _optax_states(flat), _untrained(flat), _early_stoppings(flat)
    )


def _optax_states(flat: Flat) -> list[Path]:
    """Returns the paths of the Optax states that lie outside every NNX object."""

    def is_leaf(node: object) -> bool:
        return is_optax_state(node) or is_nnx(node)

    nodes = jax.tree.leaves_with_path(flat.root, is_leaf=is_leaf)
    return [to_path(keys) for keys, node in nodes if is_optax_state(node)]


def _early_stoppings(flat: Flat) -> list[Path]:
    module = sys.modules.get("flax.training.early_stopping")
    if module is None:
        return []
    return [x.path for x in flat.containers if isinstance(x.item, module.EarlyStopping)]


def _untrained(flat: Flat) -> set[Path]:
    """Returns the paths of the leaves that no NNX optimizer trains, if the state has one."""
    modules = [flat.tree.leaves[position] for position in flat.tree.graph_positions]
    if not modules:
        return set()

    from flax import nnx

    filters = []
    for _, node in nnx.iter_graph(modules, graph=True):
        if isinstance(node, nnx.Optimizer):
            filters.append(nnx.filterlib.to_predicate(node.wrt))
    if not filters:
        return set()
    untrained = set()
    for slot in flat.slots:
        if not any(trains(slot.node.keys[1:], slot.node.item) for trains in filters):
            untrained.add(slot.path)
    return untrained
