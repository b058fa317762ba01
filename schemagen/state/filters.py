"""Filters for NNX that ask the router, so that what is trained cannot drift from what is saved."""

from dataclasses import dataclass, field, replace
from typing import Any

from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, parse_pattern
from schemagen.plan.spec import MODEL, Spec
from schemagen.state.survey import Rules


@dataclass(frozen=True)
class Filter:
    """Selects one collection's leaves within the module that lies at one of `roots`."""

    rules: Rules = field(repr=False)
    collection: str
    roots: tuple[Path, ...]

    def at(self, path: str) -> "Filter":
        """The same filter for the module at `path`; `at("")` is for the whole state."""
        return replace(self, roots=(parse_pattern(path),))

    def __call__(self, keys: tuple[Any, ...], node: Any) -> bool:
        router = self.rules.router
        type_name = self.rules.type_name(node)
        for root in self.roots:
            path = root + tuple(map(str, keys))
            claimants = [claim.collection.name for claim in router.claims(path, type_name)]
            if self.collection not in claimants:
                continue
            if len(claimants) > 1:
                router.refuse_lost([Leaf(path, (), "", type_name)])
            return True
        return False

    def __deepcopy__(self, memo: object) -> "Filter":
        return self  # An optimizer holds it, and copies of one must stay equal.


def default_roots(spec: Spec, name: str) -> tuple[Path, ...]:
    """The model, if the collection reaches into it; else the collection's own top-level modules."""
    roots = {}
    for collection in spec.collections:
        roots[collection.name] = {prefix[:1] for prefix in collection.prefixes}
    own = roots[name]
    reaches_everywhere = () in own or ("*",) in own
    has_model = any(MODEL in declared for declared in roots.values())
    if MODEL in own or (reaches_everywhere and has_model):
        return (MODEL,)
    return tuple(sorted(own))
