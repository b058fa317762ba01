"""The router: which collection a leaf belongs to."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from schemagen.core.dtypes import OPAQUE
from schemagen.core.errors import RoutingError, count, listing
from schemagen.core.inventory import Leaf
from schemagen.core.layouts import Layout
from schemagen.core.layouts.train_state import default_role
from schemagen.core.paths import Path, covers, spell
from schemagen.core.spec import MODEL, Collection, Role, Spec, describe_selector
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

    def assign(self, leaves: Iterable[Leaf], layout: Layout) -> list[Leaf]:
        """The leaves with their collections. One that has none, or two, has no role."""
        routed = [self._assign(leaf, layout) for leaf in leaves]
        if layout.own_tree and not any(leaf.role is Role.STEP for leaf in routed):
            step = self._labelled(Role.STEP)
            is_step = (x.path == ("step",) and x.role is Role.AUX for x in routed)
            routed = [x._replace(**step) if y else x for x, y in zip(routed, is_step, strict=True)]
        return routed

    def _assign(self, leaf: Leaf, layout: Layout) -> Leaf:
        claims = () if layout.passes_through else self.claims(leaf.path, leaf.type)
        owner = claims[0].collection if len(claims) == 1 else None
        if owner and (leaf.dtype != OPAQUE or owner.role is Role.EPHEMERAL):
            same = leaf.collection == owner.name and leaf.role is owner.role
            return leaf if same else leaf._replace(collection=owner.name, role=owner.role)
        if leaf.dtype == OPAQUE or leaf.newly_saved or leaf.is_dropped:
            return leaf._replace(collection="", role=Role.EPHEMERAL)
        if layout.own_tree:
            role = (layout.passes_through and leaf.role) or default_role(leaf.path)
            return leaf._replace(**self._labelled(role))
        return leaf._replace(collection="", role=None)

    def _labelled(self, role: Role) -> dict[str, Any]:
        """The role's first collection, or else a name that the schema does not use."""
        name = role.name.lower()
        while any(collection.name == name for collection in self.spec.collections):
            name += "_"
        return {"collection": next((c.name for c in self.spec.with_role(role)), name), "role": role}

    def is_written_for(self, leaves: Iterable[Leaf]) -> bool:
        """Whether the schema says which of these leaves are weights, or are not to be saved."""
        telling = (Role.PARAMS, Role.FROZEN, Role.EPHEMERAL)
        return any(
            c.collection.role in telling for x in leaves for c in self.claims(x.path, x.type)
        )

    def refuse_lost(self, leaves: Sequence[Leaf]) -> None:
        if lost := [(leaf.path, leaf.type) for leaf in leaves if leaf.role is None]:
            raise self._error(lost)

    def why_dropped(self, leaf: Leaf) -> str:
        if leaf.dtype != OPAQUE:
            return f"matches no collection; add `{self.mend(leaf.path, leaf.type)}`"
        types = () if leaf.type == ARRAY else (leaf.type,)
        line = Collection("scratch", Role.EPHEMERAL, types, (spell(leaf.path),))
        return f"fits no numeric array; make a pytree of it, pass it in `extras`, or add `{line}`"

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
        is_bare_model = all(len(self.claims(MODEL + path, kind)) == 1 for path, kind in lost[:1000])
        hint = ""
        if is_bare_model and not any(self.claims(*leaf) or leaf[1] == ARRAY for leaf in lost):
            hint = (
                '\nIf this is the model alone, pass {"model": model}. To load it from a whole '
                "run, also name its collections in `only=`."
            )
        error = RoutingError(
            f"Schema {self.spec.name!r} cannot route {count(len(lost), 'leaf')}:"
            f"{listing(problems, 15)}{hint}\nIt declares:{listing(declared, 10)}\n"
            f"Add a line that says what they are, for example:{listing(mends, 5)}",
            problems,
        )
        error.has_ties = any(self.claims(*leaf) for leaf in lost)
        return error
