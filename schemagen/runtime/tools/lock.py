"""Traces a schema's factory to the lock that `lint` and `breaking` read."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flax import nnx

from schemagen.core import layouts
from schemagen.core.documents import Lock, history_of
from schemagen.core.errors import StateError, summarize
from schemagen.core.inventory import Leaf
from schemagen.core.spec import Spec
from schemagen.core.vartypes import NNX_LINEAGE, Lineage
from schemagen.runtime.state.kinds import Flat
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


def trace_leaves(factory_name: str) -> tuple[list[Leaf], Lineage]:
    """The leaves of a state that has no schema yet."""
    rules = Rules(Spec("", ()))
    return rules.list_leaves(_trace(factory_name)), rules.lineage
