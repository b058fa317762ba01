"""Layouts: where each saved leaf goes in the on-disk tree."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from schemagen.core.errors import SchemaError
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, covers, is_index, spell, starts_with
from schemagen.core.spec import MODEL, Role, Spec
from schemagen.core.vartypes import Lineage, is_a

AUX_KEY = "nnx_aux"


class Roots(NamedTuple):
    """The logical paths of what a Linen tree calls `params`, `opt_state` and `step`."""

    model: Path
    opt_state: Path
    step: Path


def item_name(layout: str) -> str:
    return "state" if layout == "native" else "items"


def layout_obstacle(spec: Spec) -> str | None:
    """Why the layout cannot hold this schema, if it cannot."""
    if spec.layout == "native":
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
    return f'layout "{spec.layout}" cannot hold this schema: {cause}. Use layout="native"'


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


def placer(spec: Spec, leaves: Sequence[Leaf], lineage: Lineage) -> Callable[[Leaf], Path | None]:
    """Gives a leaf's place. Under "linen", the runtime adds the moments' `params` level."""
    if obstacle := layout_obstacle(spec):
        raise SchemaError(f"Schema {spec.name!r}: {obstacle}.")
    roots = find_roots(spec, leaves)

    def place(leaf: Leaf) -> Path | None:
        if leaf.role is None or not leaf.role.saved or 0 in leaf.shape:  # Orbax refuses size zero.
            return None
        if spec.layout == "native":
            return (leaf.collection,) if leaf.role is Role.STEP else (leaf.collection, *leaf.path)
        if leaf.role is Role.STEP:
            return ("step",)
        if leaf.role is Role.OPT_STATE:
            inner = leaf.path[len(roots.opt_state) :]
            return ("opt_state", *(_maxtext_moment(inner) if spec.layout == "maxtext" else inner))
        if starts_with(leaf.path, roots.model):
            inner = leaf.path[len(roots.model) :]
            if leaf.role is Role.PARAMS:
                return ("params", "params", *inner)
            if spec.layout == "linen" and is_a(lineage, leaf.type, "nnx.BatchStat"):
                return ("batch_stats", *inner)
        return (AUX_KEY, *leaf.path)

    return place


def _maxtext_moment(path: Path) -> Path:
    """MaxText gives Linen's `params` level only to `mu` and `nu`, at the top of the chain."""
    depth = 2 if path and is_index(path[0]) else 1
    if len(path) > depth and path[depth - 1] in ("mu", "nu"):
        return (*path[:depth], "params", *path[depth:])
    return path


def array_name(disk: Path) -> str:
    """The name under which Orbax stores an array."""
    return ".".join(disk)


def collisions(leaves: Sequence[Leaf]) -> list[tuple[Leaf, str]]:
    """Leaves that Orbax would store under one name, which gives both one value."""
    owners: dict[str, Leaf] = {}
    found = []
    for leaf in leaves:
        if leaf.disk is not None:
            name = array_name(leaf.disk)
            if (first := owners.setdefault(name, leaf)) is not leaf:
                both = f"{spell(first.path)} and {spell(leaf.path)}"
                found.append((leaf, f"{both} would both be stored as {name!r}; rename one"))
    return found
