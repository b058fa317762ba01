"""Layouts, which say where each saved leaf goes in the on-disk tree.

A leaf's *logical* path is its path in the state, whatever its place on disk.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path, is_index, starts_with
from schemagen.plan.spec import MODEL, Role, Spec, TypeAncestry, is_a

AUX_KEY = "nnx_aux"  # The subtree for the leaves that a layout has no other place for.


class Roots(NamedTuple):
    """The logical paths of what a Linen tree calls `params`, `opt_state` and `step`."""

    model: Path
    opt_state: Path
    step: Path


@dataclass(frozen=True)
class Layout:
    """A rule for where leaves go in the on-disk tree, with what that tree's readers expect."""

    name: str
    place: Callable[[Leaf, Roots, TypeAncestry], Path]
    # The name of the main Orbax item. It is empty in the layout `ITEMS`, where the schema declares
    # the items and none is the main one. Each path on disk then begins with its item's name.
    item: str = "items"
    one_model: bool = False  # Room for one model and one optimizer, whose step is an int32.
    typed_keys: bool = False  # Stores typed PRNG keys, and not their key data.
    aux_item: bool = False  # `nnx_aux` is an item of its own.
    own_tree: bool = False  # The state's class decides the tree, whatever the schema's layout.
    passes_through: bool = False  # Ignores the selectors, which are for another kind of state.

    def obstacle(self, spec: Spec) -> str | None:
        """Returns why the layout cannot hold this schema, or None if it can."""
        if not self.one_model:
            return None
        optimizers = spec.prefixes_of(Role.OPT_STATE)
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
    """Returns the top-level paths under which the schema selects weights: at least one."""
    prefixes = spec.prefixes_of(Role.PARAMS) or spec.prefixes_of(Role.FROZEN)
    roots = {prefix[:1] for prefix in prefixes}
    if not roots or MODEL in roots or ("*",) in roots:
        return [MODEL]
    return sorted(roots)


def find_roots(spec: Spec, leaves: Sequence[Leaf]) -> Roots:
    """Returns where the model, the optimizer's state and the Step lie among `leaves`."""
    return Roots(_model_root(spec, leaves), _opt_state_root(spec, leaves), _step_path(spec, leaves))


def _model_root(spec: Spec, leaves: Sequence[Leaf]) -> Path:
    declared = _model_roots(spec)[0]
    if declared:  # The empty path is the state's root.
        return declared
    # The schema selects weights everywhere, so the state is the model, unless it has an optimizer.
    has_optimizer = any(leaf.role in (Role.OPT_STATE, Role.STEP) for leaf in leaves)
    weights = [leaf for leaf in leaves if leaf.role in (Role.PARAMS, Role.FROZEN)]
    if has_optimizer and any(starts_with(leaf.path, MODEL) for leaf in weights):
        return MODEL
    return ()


def _opt_state_root(spec: Spec, leaves: Sequence[Leaf]) -> Path:
    """Returns the first usual path that holds all of the optimizer's state, or else the root."""
    prefixes = spec.prefixes_of(Role.OPT_STATE)
    candidates: list[Path]
    if not prefixes or not prefixes[0]:
        candidates = [("optimizer", "opt_state"), ("opt_state",)]
    elif prefixes[0][-1] == "opt_state":
        candidates = [prefixes[0]]
    else:
        candidates = [(*prefixes[0], "opt_state"), prefixes[0]]
    paths = [leaf.path for leaf in leaves if leaf.role is Role.OPT_STATE]
    for root in candidates:
        if all(starts_with(path, root) for path in paths):
            return root
    return ()


def _step_path(spec: Spec, leaves: Sequence[Leaf]) -> Path:
    for leaf in leaves:
        if leaf.role is Role.STEP:
            return leaf.path
    for collection in spec.with_role(Role.STEP):
        if collection.under:
            return collection.prefixes[0]
    return ("optimizer", "step")


def array_name(disk: Path) -> str:
    """Returns the name under which Orbax stores an array."""
    return ".".join(disk)


def collisions(leaves: Sequence[Leaf], *, for_orbax: bool = True) -> list[tuple[Leaf, str]]:
    """Returns each leaf that would be stored under another leaf's name, with a message.

    The paths ("a.b", "c") and ("a", "b.c") both have the name "a.b.c", and would get one value.
    Orbax also takes "a/" for "a", which `for_orbax` counts as a collision. schemagen's own reader
    tells those apart, so such a checkpoint still restores.
    """
    owners: dict[str, Leaf] = {}
    found = []
    for leaf in leaves:
        if leaf.disk is None:
            continue
        name = array_name(leaf.disk)
        if for_orbax:
            name = name.rstrip("/")
        first = owners.setdefault(name, leaf)
        if first is not leaf:
            both = f"{format_path(first.path)} and {format_path(leaf.path)}"
            found.append((leaf, f"{both} would both be stored as {name!r}; rename one"))
    return found


def _place_native(leaf: Leaf, roots: Roots, ancestry: TypeAncestry) -> Path:
    if leaf.role is Role.STEP:
        return (leaf.collection,)
    return (leaf.collection, *leaf.path)


NATIVE = Layout("native", _place_native, item="state")


_FIELDS = {"params": Role.PARAMS, "opt_state": Role.OPT_STATE}


def default_role(path: Path) -> Role:
    """Returns the role of a TrainState's leaf that no selector matches.

    A TrainState is saved whole, unless its schema says otherwise.
    """
    return _FIELDS.get(path[0], Role.AUX)


def _place_train_state(leaf: Leaf, *_: object) -> Path:
    return leaf.disk or leaf.path


# A TrainState under a schema that was written for it.
TRAIN_STATE = Layout("train-state", _place_train_state, typed_keys=True, own_tree=True)
# A TrainState under any other schema, such as an NNX one. Its leaves then take their NNX paths.
AS_IS = Layout("as-is", _place_train_state, typed_keys=True, own_tree=True, passes_through=True)


def _place_items(leaf: Leaf, *_: object) -> Path:
    """Places a leaf that no item holds. The state's own containers place all the others."""
    return (AUX_KEY, *leaf.path)


# No item is the main one, so each leaf's place begins with the name of its item.
ITEMS = Layout("items", _place_items, item="", typed_keys=True)


def _place_linen(leaf: Leaf, roots: Roots, ancestry: TypeAncestry) -> Path:
    if leaf.role is Role.STEP:
        return ("step",)
    if leaf.role is Role.OPT_STATE:
        return ("opt_state", *leaf.path[len(roots.opt_state) :])
    if starts_with(leaf.path, roots.model):
        if leaf.role is Role.PARAMS:
            return ("params", "params", *leaf.path[len(roots.model) :])
        if is_a(ancestry, leaf.type, "nnx.BatchStat"):
            return ("batch_stats", *leaf.path[len(roots.model) :])
    return (AUX_KEY, *leaf.path)


LINEN = Layout("linen", _place_linen, one_model=True, aux_item=True)


def _place_maxtext(leaf: Leaf, roots: Roots, ancestry: TypeAncestry) -> Path:
    path = LINEN.place(leaf, roots, ancestry)
    if path[0] == "batch_stats":
        return (AUX_KEY, *leaf.path)
    if path[0] == "opt_state":
        return _with_params_level(path)
    return path


def _with_params_level(path: Path) -> Path:
    """Inserts MaxText's `params` level below `mu` and `nu`, at the top of the Optax chain only.

    `opt_state/0/mu/fc/kernel` becomes `opt_state/0/mu/params/fc/kernel`.
    """
    depth = 2  # As in opt_state/mu.
    if len(path) > 1 and is_index(path[1]):
        depth = 3  # As in opt_state/0/mu.
    if len(path) > depth and path[depth - 1] in ("mu", "nu"):
        return (*path[:depth], "params", *path[depth:])
    return path


MAXTEXT = Layout("maxtext", _place_maxtext, one_model=True, typed_keys=True)


_BY_NAME = {layout.name: layout for layout in (NATIVE, TRAIN_STATE, AS_IS, ITEMS, LINEN, MAXTEXT)}


def named(name: str) -> Layout:
    """Returns the layout of that name, or the native layout if the name is unknown.

    A manifest gives each leaf's path on disk, so an unknown layout can still be read.
    """
    return _BY_NAME.get(name, NATIVE)
