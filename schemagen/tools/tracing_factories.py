"""Runs the functions that build a state and a config, to write a lock or to fit a schema."""

import contextlib
import hashlib
import json
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from schemagen.errors import SchemaError, StateError, UsageError, summarize
from schemagen.history.configs import Config
from schemagen.plan import layouts, masking
from schemagen.plan.comparison import are_equal
from schemagen.plan.inventory import Inventory, Leaf, Metadata, UnroutedState
from schemagen.plan.metadata import JAX_FLAGS, config_leaves, declared_leaves, in_config
from schemagen.plan.paths import Path, any_covers, covers, format_path, quote, starts_with
from schemagen.plan.spec import NNX_ANCESTRY, Role, Spec
from schemagen.schema.locks import Lock, migrations_of
from schemagen.state import settings, statics
from schemagen.state.config_values import jax_flags, read_config
from schemagen.state.containers import to_path
from schemagen.state.flat import Flat
from schemagen.state.leaves import is_nnx
from schemagen.state.settings import is_optax_state
from schemagen.state.survey import Rules
from schemagen.state.target import Target


class DefaultsError(SchemaError):
    """The class or function that `Options(config=...)` names gives no defaults to lock."""


def trace(factory_name: str) -> Flat:
    """Imports and traces the factory named `module:function`, and returns its flattened state."""
    return _trace(factory_name).flat


def _trace(factory_name: str) -> Target:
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
        return _open(build)
    except StateError as error:
        if error.__cause__:
            cause = summarize(error.__cause__)
            raise StateError(f"The factory {factory_name} raised {cause}") from error
        raise StateError(f"The factory {factory_name} failed. {error}") from error


def _open(build: Callable[[], Any]) -> Target:
    """Traces `build`, with NNX's eager sharding off if NNX is in use."""
    if "flax.nnx" not in sys.modules:
        try:
            return Target(build)
        except StateError:
            if "flax.nnx" not in sys.modules:
                raise
            # The call imported NNX and may have failed for lack of a mesh, so try again below.

    from flax import nnx

    with nnx.use_eager_sharding(False):  # A lock records no shardings, so it needs no mesh.
        return Target(build)


@contextlib.contextmanager
def flags_kept() -> Iterator[Mapping[str, object]]:
    """Yields the JAX flags as the environment sets them, and puts them back after the block."""
    before = jax_flags()
    try:
        yield before
    finally:
        for name, value in jax_flags().items():
            if value != before[name]:
                jax.config.update(name, before[name])


def trace_lock(
    spec: Spec, factory_name: str, config_name: str | None, flags: Mapping[str, object]
) -> Lock:
    """Traces a factory, routes its leaves by `spec`, and returns the lock that records them.

    `flags` are those of `flags_kept`. The lock records the ones that the user's code has changed.
    """
    usable = spec
    if layouts.named(spec.layout).obstacle(spec):
        # `lint` reports a layout that cannot hold the schema, and needs a lock to run on.
        usable = replace(spec, layout="native")
    rules = Rules(usable, lambda: _custom_types(spec))
    target = _trace(factory_name)
    flat = target.flat
    inventory = rules.survey(flat, strict=False).inventory
    if inventory.layout == usable.layout:  # Otherwise a TrainState has imposed its own tree.
        inventory = replace(inventory, layout=spec.layout)
    initial = _initial_scalars(target, inventory.leaves, factory_name)
    leaves = [leaf._replace(weak=False, value=initial.get(leaf.path)) for leaf in inventory.leaves]

    described = _default_config(spec, config_name) if config_name else Metadata()
    set_by_code: dict[Path, str] = {
        (name,): str(x) for name, x in jax_flags().items() if x != flags[name]
    }
    classes = statics.optimizer_classes(flat, leaves)
    described = described._replace(
        extras=declared_leaves(spec.extras),
        names={**described.names, **in_config(set_by_code), **classes},
        orders=statics.orders(flat),
    )
    inventory = replace(inventory, leaves=tuple(leaves), metadata=described)
    named = _static_only_selectors(spec, flat, inventory)
    return Lock(inventory, rules.ancestry, migrations_of(spec), factory_name, named, config_name)


def _initial_scalars(target: Target, leaves: Sequence[Leaf], factory_name: str) -> dict[Path, str]:
    """Returns as JSON text what the factory gives the saved scalars that a resume compares.

    Like a resume, it passes over a value that the factory never gives twice.
    """
    if not any(map(settings.is_compared, leaves)):
        return {}
    first = settings.initial_values(target, leaves).saved
    again = settings.initial_values(_trace(factory_name), leaves).saved
    stable = {path: value for path, value in first.items() if are_equal(again.get(path), value)}
    return {path: json.dumps(jax.tree.map(_shortest, value)) for path, value in stable.items()}


def _shortest(number: object) -> object:
    """Returns a float with the fewest digits that give the same float32, such as 0.001."""
    if not isinstance(number, float):
        return number
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def _default_config(spec: Spec, name: str) -> Metadata:
    """Describes the default config, without the values that a lock must not or need not hold."""
    config = _call_config(spec, name)
    assert config.values is not None
    unstable = config.changes_since(_call_config(spec, name).values, config.names)
    if unstable:
        keys = ", ".join(quote(format_path(change.key)) for change in unstable)
        raise DefaultsError(
            f"{name} gives other defaults at each call, so no run could resume with them; add "
            f"`may_change=[{keys}]` to the Options"
        )
    # A value from the environment differs from one machine to the next.
    unlocked = [*config.may_change, *config.secrets.digested]
    salt = hashlib.sha256(spec.name.encode()).hexdigest()[:16]  # Fixed, so that the lock is too.
    values = config.secrets.conceal(masking.without(config.values, unlocked), salt)
    names = {key: x for key, x in config.names.items() if format_path(key) not in JAX_FLAGS}
    guarded = {key: x for key, x in names.items() if not any_covers(unlocked, key)}
    return Metadata(config=config_leaves(values), names=in_config(guarded))


def _call_config(spec: Spec, name: str) -> Config:
    try:
        defaults = pkgutil.resolve_name(name)()
    except (Exception, SystemExit) as error:
        raise DefaultsError(
            f"{name} must give the default config when it is called without arguments, but it "
            f"raised {summarize(error)}. Give each field a default, or name a function that does"
        ) from None
    if defaults is None:
        raise DefaultsError(f"{name} returned None; make it return the default config")
    try:
        return read_config(defaults, spec)
    except UsageError as error:
        advice = str(error).replace("pass `may_change", "add `may_change")
        raise DefaultsError(advice.replace("to `open_manager`", "to the Options")) from None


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
    optax_states = _optax_states(flat)
    averages = [path for path in optax_states if _is_average(path, optax_states, leaves)]
    optimizers = [path for path in optax_states if path not in averages]
    untrained, early_stoppings = _untrained(flat), _early_stoppings(flat)
    return UnroutedState(leaves, rules.ancestry, optimizers, untrained, early_stoppings, averages)


def _optax_states(flat: Flat) -> dict[Path, object]:
    """Returns the Optax states that lie outside every NNX object, by their paths."""

    def is_state(node: object) -> bool:
        return is_optax_state(node) and type(node).__name__ != "LookaheadParams"

    nodes = jax.tree.leaves_with_path(flat.root, is_leaf=lambda x: is_state(x) or is_nnx(x))
    return {to_path(keys): node for keys, node in nodes if is_state(node)}


def _is_average(path: Path, optax_states: Mapping[Path, object], leaves: Sequence[Leaf]) -> bool:
    """Returns whether a state of Optax is an `optax.ema` that lies beside the weights.

    Among other states of Optax it is part of an optimizer, and averages the updates.
    """
    if type(optax_states[path]).__name__ != "EmaState" or not path:
        return False
    beside = [leaf.path for leaf in leaves if starts_with(leaf.path, path[:-1])]
    return not all(any(starts_with(x, state) for state in optax_states) for x in beside)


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
