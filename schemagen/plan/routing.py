"""The router: which collection a leaf belongs to."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from schemagen.errors import RoutingError, count, listing
from schemagen.plan.dtypes import OPAQUE
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import Layout, default_role
from schemagen.plan.paths import Path, covers, format_path
from schemagen.plan.spec import (
    ARRAY,
    BARE_ARRAY,
    MODEL,
    Collection,
    Role,
    Spec,
    TypeAncestry,
    describe_selector,
    is_a,
)

_SAMPLE = 1000  # How many of the unrouted leaves an error bases its advice on.


class Selector(NamedTuple):
    """One type and one prefix of a collection."""

    collection: Collection
    type: str | None  # None matches any leaf.
    prefix: Path  # Empty for the whole state.

    def __str__(self) -> str:
        return f"{self.collection.name} ({describe_selector(self.type, self.prefix)})"


class Router:
    """The rule that assigns leaves to a schema's collections.

    Among the selectors that match a leaf, the winner is at least as narrow as each other one. So
    "nnx.Param under model" beats "any leaf under model", but ties with "any leaf under model/head".
    """

    def __init__(self, spec: Spec, ancestry: TypeAncestry) -> None:
        self.spec = spec
        self.ancestry = ancestry
        self.selectors: list[Selector] = []
        for collection in sorted(spec.collections, key=lambda collection: collection.name):
            for type_name in collection.types or (None,):
                for prefix in collection.prefixes:
                    self.selectors.append(Selector(collection, type_name, prefix))
        # No selector looks deeper than this, so leaves that agree so far share one decision.
        self._depth = max((len(selector.prefix) for selector in self.selectors), default=0)
        self._decided: dict[tuple[str, Path], tuple[Selector, ...]] = {}

    def has_type(self, type_name: str | None, selector: Selector) -> bool:
        """Returns whether a selector accepts leaves of this type."""
        if selector.type is None:
            return True
        return type_name is not None and is_a(self.ancestry, type_name, selector.type)

    def within(self, narrow: Selector, wide: Selector) -> bool:
        """Returns whether `wide` matches every leaf that `narrow` matches."""
        return self.has_type(narrow.type, wide) and covers(wide.prefix, narrow.prefix)

    def claims(self, path: Path, type_name: str) -> tuple[Selector, ...]:
        """Returns the narrowest selectors that match, one per collection. Several are a tie."""
        key = (type_name, path[: self._depth])
        if key not in self._decided:
            self._decided[key] = self._decide(path, type_name)
        return self._decided[key]

    def _decide(self, path: Path, type_name: str) -> tuple[Selector, ...]:
        matching = []
        for selector in self.selectors:
            if self.has_type(type_name, selector) and covers(selector.prefix, path):
                matching.append(selector)
        narrowest = {}
        for selector in matching:
            if not any(self._beats(rival, selector) for rival in matching):
                narrowest[selector.collection.name] = selector
        return tuple(narrowest.values())

    def _beats(self, rival: Selector, selector: Selector) -> bool:
        return self.within(rival, selector) and not self.within(selector, rival)

    def assign(self, leaves: Iterable[Leaf], layout: Layout) -> list[Leaf]:
        """Returns the leaves with their collections. A leaf with none or two gets no role."""
        routed = [self._assign(leaf, layout) for leaf in leaves]
        if layout.own_tree and not any(leaf.role is Role.STEP for leaf in routed):
            # A TrainState counts its steps in `step`, even if the schema does not say so.
            for number, leaf in enumerate(routed):
                if leaf.path == ("step",) and leaf.role is Role.AUX:
                    routed[number] = self._with_role(leaf, Role.STEP)
        return routed

    def _assign(self, leaf: Leaf, layout: Layout) -> Leaf:
        claims = () if layout.passes_through else self.claims(leaf.path, leaf.type)
        if len(claims) == 1:
            owner = claims[0].collection
            if leaf.dtype != OPAQUE or owner.role is Role.EPHEMERAL:
                if leaf.collection == owner.name and leaf.role is owner.role:
                    return leaf  # Copying every leaf of a large lock would slow lint down.
                return leaf._replace(collection=owner.name, role=owner.role)
        if leaf.dtype == OPAQUE or leaf.is_dropped:  # Ephemeral in no collection marks it dropped.
            return leaf._replace(collection="", role=Role.EPHEMERAL)
        if not layout.own_tree:
            return leaf._replace(collection="", role=None)
        if layout.passes_through and leaf.role:
            return self._with_role(leaf, leaf.role)
        return self._with_role(leaf, default_role(leaf.path))

    def _with_role(self, leaf: Leaf, role: Role) -> Leaf:
        """Puts a leaf in the role's first collection, or in a made-up one if the role has none."""
        collections = self.spec.with_role(role)
        if collections:
            return leaf._replace(collection=collections[0].name, role=role)
        name = role.name.lower()
        while self._has_collection(name):
            name += "_"
        return leaf._replace(collection=name, role=role)

    def _has_collection(self, name: str) -> bool:
        return any(collection.name == name for collection in self.spec.collections)

    def is_written_for(self, leaves: Iterable[Leaf]) -> bool:
        """Returns whether the schema selects any of these leaves as weights or as Ephemeral."""
        for leaf in leaves:
            for claim in self.claims(leaf.path, leaf.type):
                if claim.collection.role in (Role.PARAMS, Role.FROZEN, Role.EPHEMERAL):
                    return True
        return False

    def refuse_lost(self, leaves: Sequence[Leaf]) -> None:
        """Raises RoutingError if any of the routed leaves has no role."""
        lost = [leaf for leaf in leaves if leaf.role is None]
        if lost:
            raise self._error(lost)

    def why_dropped(self, leaf: Leaf) -> str:
        """Returns why a leaf is not saved and what to do, as the end of a sentence about it."""
        if leaf.dtype != OPAQUE:
            return f"matches no collection; add `{self.mend(leaf.path, leaf.type)}`"
        types = () if leaf.type == ARRAY else (leaf.type,)
        line = Collection("scratch", Role.EPHEMERAL, types, (format_path(leaf.path),))
        return f"fits no numeric array; make a pytree of it, pass it in `extras`, or add `{line}`"

    def diagnose(self, path: Path, type_name: str) -> str:
        """Returns a sentence that says why a leaf cannot be routed."""
        leaf = f"{format_path(path)} ({type_name})"
        claims = self.claims(path, type_name)
        if claims:
            return f"{leaf} is ambiguous between {' and '.join(map(str, claims))}"
        return f"{leaf} matches no collection"

    def mend(self, path: Path, type_name: str) -> str:
        """Returns a line for the schema that would route this leaf."""
        claims = self.claims(path, type_name)
        role = self._likely_role(type_name, claims)
        types: tuple[str, ...] = ()
        if claims and type_name not in (ARRAY, BARE_ARRAY):
            types = (type_name,)

        depth = max((len(claim.prefix) for claim in claims), default=1)
        deepest_types = [claim.type for claim in claims if len(claim.prefix) == depth]
        if type_name in deepest_types or (deepest_types and not types):
            depth += 1  # The same selector again would only tie.

        name = "other"
        if path and path[0].isidentifier():
            name = path[0]
        if self._has_collection(name):
            name = f"{name}_{role.name.lower()}"
        return str(Collection(name, role, types, (format_path(path[:depth]),)))

    def _likely_role(self, type_name: str, claims: Sequence[Selector]) -> Role:
        if is_a(self.ancestry, type_name, "nnx.OptState"):
            return Role.OPT_STATE
        if claims and is_a(self.ancestry, type_name, "nnx.Param"):
            return Role.PARAMS
        if any(claim.collection.role is Role.EPHEMERAL and claim.type for claim in claims):
            return Role.EPHEMERAL
        return Role.AUX

    def _error(self, lost: Sequence[Leaf]) -> RoutingError:
        problems = [self.diagnose(leaf.path, leaf.type) for leaf in lost]
        mends = list(dict.fromkeys(self.mend(leaf.path, leaf.type) for leaf in lost[:_SAMPLE]))
        declared = [str(collection) for collection in self.spec.collections]
        has_ties = any(self.claims(leaf.path, leaf.type) for leaf in lost)
        hint = ""
        if not has_ties and self._looks_like_bare_model(lost):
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
        error.has_ties = has_ties
        return error

    def _looks_like_bare_model(self, lost: Sequence[Leaf]) -> bool:
        """Returns whether these are Variables that could be routed if they lay under "model"."""
        if any(leaf.type == ARRAY for leaf in lost):
            return False
        return all(len(self.claims(MODEL + leaf.path, leaf.type)) == 1 for leaf in lost[:_SAMPLE])
