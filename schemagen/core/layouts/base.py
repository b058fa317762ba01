"""What all layouts share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, covers, spell, starts_with
from schemagen.core.spec import MODEL, Role, Spec
from schemagen.core.vartypes import Lineage

AUX_KEY = "nnx_aux"


class Roots(NamedTuple):
    """The logical paths of what a Linen tree calls `params`, `opt_state` and `step`."""

    model: Path
    opt_state: Path
    step: Path


@dataclass(frozen=True)
class Layout:
    name: str
    place: Callable[[Leaf, Roots, Lineage], Path]
    item: str = "items"  # The name of the Orbax item.
    one_model: bool = False  # Room for one model and one optimizer, whose step is an int32.
    typed_keys: bool = False  # Its readers expect PRNG keys, where the others get key data.
    aux_item: bool = False  # `nnx_aux` is an item of its own.
    own_tree: bool = False  # The state's class decides the tree, whatever the schema's layout.
    passes_through: bool = False  # The selectors are for another kind of state.

    def obstacle(self, spec: Spec) -> str | None:
        """Why the layout cannot hold this schema, if it cannot."""
        if not self.one_model:
            return None
        optimizers = [p for c in spec.with_role(Role.OPT_STATE) for p in c.prefixes]
        if len(optimizers) > 1 or any("*" in prefix for prefix in optimizers):
            cause = "it has room for one optimizer, at one path"
        elif not spec.with_role(Role.PARAMS):
            cause = "it needs a Params collection"
        elif len(_model_roots(spec)) > 1:
            cause = 'it has room for one model, and none of the Params is under "model"'
        else:
            return None
        return f'layout "{self.name}" cannot hold this schema: {cause}. Use layout="native"'


def _model_roots(spec: Spec) -> list[Path]:
    declared = spec.with_role(Role.PARAMS) or spec.with_role(Role.FROZEN)
    roots = sorted({prefix[:1] for c in declared for prefix in c.prefixes})
    return [MODEL] if MODEL in roots or ("*",) in roots else roots


def find_roots(spec: Spec, leaves: Sequence[Leaf]) -> Roots:
    model = next(iter(_model_roots(spec)), MODEL)
    weights = [leaf.path for leaf in leaves if leaf.role in (Role.PARAMS, Role.FROZEN)]
    has_optimizer = any(leaf.role is Role.OPT_STATE or leaf.role is Role.STEP for leaf in leaves)
    if not model and has_optimizer and any(covers(MODEL, path) for path in weights):
        model = MODEL

    moments = [leaf.path for leaf in leaves if leaf.role is Role.OPT_STATE]
    declared = next((c.prefixes[0] for c in spec.with_role(Role.OPT_STATE)), ())
    candidates = [(*declared, "opt_state"), declared]
    if not declared or declared[-1] == "opt_state":
        candidates.insert(0, declared or ("optimizer", "opt_state"))
    holding = (root for root in candidates if all(starts_with(path, root) for path in moments))

    steps = [leaf.path for leaf in leaves if leaf.role is Role.STEP]
    steps += [c.prefixes[0] for c in spec.with_role(Role.STEP) if c.under]
    return Roots(model, next(holding, ()), steps[0] if steps else ("optimizer", "step"))


def array_name(disk: Path) -> str:
    """The name under which Orbax stores an array."""
    return ".".join(disk)


def collisions(leaves: Sequence[Leaf], *, for_orbax: bool = True) -> list[tuple[Leaf, str]]:
    """Leaves that would be stored under one name, which gives both one value.

    Orbax takes "a/" for "a". Our own reader tells them apart, so such a step still restores.
    """
    owners: dict[str, Leaf] = {}
    found = []
    for leaf in leaves:
        if leaf.disk is not None:
            name = array_name(leaf.disk)
            if for_orbax:
                name = name.rstrip("/")
            if (first := owners.setdefault(name, leaf)) is not leaf:
                both = f"{spell(first.path)} and {spell(leaf.path)}"
                found.append((leaf, f"{both} would both be stored as {name!r}; rename one"))
    return found
