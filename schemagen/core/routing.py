"""The router: which collection a leaf belongs to."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from schemagen.core.errors import RoutingError, count, listing
from schemagen.core.paths import Path, covers, spell
from schemagen.core.spec import Collection, Role, Spec, describe_selector
from schemagen.core.vartypes import ARRAY, BARE_ARRAY, Lineage, is_a


class Selector(NamedTuple):
    """One type and one prefix of a collection."""

    collection: Collection
    type: str | None
    prefix: Path

    def __str__(self) -> str:
        return f"{self.collection.name} ({describe_selector(self.type, self.prefix)})"


class Router:
    """Of the selectors that match a leaf, the winner is at least as narrow as each other one."""

    def __init__(self, spec: Spec, lineage: Lineage) -> None:
        self.spec = spec
        self.lineage = lineage
        self.selectors = [
            Selector(collection, type_name, prefix)
            for collection in sorted(spec.collections, key=lambda c: c.name)
            for type_name in collection.types or (None,)
            for prefix in collection.prefixes
        ]
        self._depth = max((len(selector.prefix) for selector in self.selectors), default=0)
        self._decided: dict[tuple[str, Path], tuple[Selector, ...]] = {}

    def has_type(self, type_name: str | None, selector: Selector) -> bool:
        if selector.type is None:
            return True
        return type_name is not None and is_a(self.lineage, type_name, selector.type)

    def within(self, narrow: Selector, wide: Selector) -> bool:
        return self.has_type(narrow.type, wide) and covers(wide.prefix, narrow.prefix)

    def claims(self, path: Path, type_name: str) -> tuple[Selector, ...]:
        """The narrowest selectors that match, one per collection. More than one is a tie."""
        key = (type_name, path[: self._depth])
        if key not in self._decided:
            matching = [
                s for s in self.selectors if self.has_type(type_name, s) and covers(s.prefix, path)
            ]
            narrowest = {
                s.collection.name: s
                for s in matching
                if not any(self.within(t, s) and not self.within(s, t) for t in matching)
            }
            self._decided[key] = tuple(narrowest.values())
        return self._decided[key]

    def route(self, leaves: Iterable[tuple[Path, str]]) -> list[Collection]:
        """The collection of each `(path, type name)`; raises if any has none, or two."""
        routed, lost = [], []
        for path, type_name in leaves:
            if len(claims := self.claims(path, type_name)) == 1:
                routed.append(claims[0].collection)
            else:
                lost.append((path, type_name))
        if lost:
            raise self._error(lost)
        return routed

    def diagnose(self, path: Path, type_name: str) -> str:
        """Why a leaf cannot be routed."""
        leaf = f"{spell(path)} ({type_name})"
        if claims := self.claims(path, type_name):
            return f"{leaf} is ambiguous between {' and '.join(map(str, claims))}"
        return f"{leaf} matches no collection"

    def mend(self, path: Path, type_name: str) -> str:
        """A line for the schema that would route this leaf."""
        claims = self.claims(path, type_name)
        role = Role.AUX
        if is_a(self.lineage, type_name, "nnx.OptState"):
            role = Role.OPT_STATE
        elif claims and is_a(self.lineage, type_name, "nnx.Param"):
            role = Role.PARAMS
        elif any(claim.collection.role is Role.EPHEMERAL and claim.type for claim in claims):
            role = Role.EPHEMERAL
        depth = max((len(claim.prefix) for claim in claims), default=1)
        typed = bool(claims) and type_name not in (ARRAY, BARE_ARRAY)
        if any(len(c.prefix) == depth and (c.type == type_name or not typed) for c in claims):
            depth += 1  # The same selector again would only tie.
        name = path[0] if path and path[0].isidentifier() else "other"
        if any(collection.name == name for collection in self.spec.collections):
            name = f"{name}_{role.name.lower()}"
        return str(Collection(name, role, (type_name,) if typed else (), (spell(path[:depth]),)))

    def _error(self, lost: Sequence[tuple[Path, str]]) -> RoutingError:
        problems = [self.diagnose(*leaf) for leaf in lost]
        mends = list(dict.fromkeys(self.mend(*leaf) for leaf in lost[:1000]))
        declared = [str(collection) for collection in self.spec.collections]
        error = RoutingError(
            f"Schema {self.spec.name!r} cannot route {count(len(lost), 'leaf')}:"
            f"{listing(problems, 15)}\nIt declares:{listing(declared, 10)}\n"
            f"Add a line that says what they are, for example:{listing(mends, 5)}",
            problems,
        )
        error.has_ties = any(self.claims(*leaf) for leaf in lost)
        return error
