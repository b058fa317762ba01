"""Filters for NNX that ask the router, so that what is trained cannot drift from what is saved."""

from dataclasses import dataclass, field, replace
from typing import Any

from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, parse_pattern
from schemagen.core.spec import MODEL, Spec
from schemagen.runtime.state.survey import Rules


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
        router, type_name = self.rules.router, self.rules.type_name(node)
        for root in self.roots:
            path = root + tuple(map(str, keys))
            claims = router.claims(path, type_name)
            if any(claim.collection.name == self.collection for claim in claims):
                if len(claims) > 1:
                    router.refuse_lost([Leaf(path, (), "", type_name)])
                return True
        return False

    def __deepcopy__(self, memo: object) -> "Filter":
        return self  # An optimizer holds it, and copies of one must stay equal.


def default_roots(spec: Spec, name: str) -> tuple[Path, ...]:
    """The model, if the collection reaches into it; else the collection's own top-level modules."""
    (collection,) = (c for c in spec.collections if c.name == name)
    own = {prefix[:1] for prefix in collection.prefixes}
    declared = {prefix[:1] for c in spec.collections for prefix in c.prefixes}
    if MODEL in own or (own & {(), ("*",)} and MODEL in declared):
        return (MODEL,)
    return tuple(sorted(own))
