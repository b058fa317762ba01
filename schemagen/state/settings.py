"""Settings: small values that the program chooses, and that training may or may not change.

They are the static values (plain attributes that are not leaves), the leaves that libraries use for
options, and the saved scalars that may be hyperparameters. A setting's *initial value* is the one
that the factory gave it. An *option* is a leaf with `Leaf.setting`, such as the rate of an Equinox
Dropout or a constant of `optax.inject_hyperparams`.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from schemagen.arrays import encodings
from schemagen.history.changes import History, Static
from schemagen.plan import dtypes
from schemagen.plan.comparison import are_equal
from schemagen.plan.inventory import Leaf
from schemagen.plan.masking import Secrets
from schemagen.plan.paths import Path, format_path, quote
from schemagen.plan.routing import Router
from schemagen.plan.spec import ARRAY, Role
from schemagen.state import statics, tagged
from schemagen.state.containers import ContainerFinder
from schemagen.state.flat import Flat, Slot
from schemagen.state.metrics import counted_steps

if TYPE_CHECKING:
    from schemagen.state.target import Target


class InitialValues(NamedTuple):
    """The value that a target gives each setting, as JSON.

    Attributes:
        unsaved: the static values, and the Ephemeral leaves that are options.
        saved: the saved scalars that a resume compares.
        is_trained: whether the target is a state whose step is past 0. Its values then need not
            be the factory's.
    """

    unsaved: Mapping[Path, Any]
    saved: Mapping[Path, Any]
    is_trained: bool = False


def find(flat: Flat) -> list[int]:
    """Returns the numbers of the slots in which Equinox or optax keep an option."""
    containers = ContainerFinder(flat.root)
    numbers = []
    for number, slot in enumerate(flat.slots):
        if _is_layer_option(slot, containers) or _is_injected_constant(slot, containers):
            numbers.append(number)
    return numbers


def _is_layer_option(slot: Slot, containers: ContainerFinder) -> bool:
    """Returns whether a slot holds a Python float or bool in a field of an Equinox layer."""
    if type(slot.leaf) not in (float, bool) or "equinox" not in sys.modules:
        return False
    owner = containers.at(slot.path[:-1])
    if not isinstance(owner, sys.modules["equinox"].Module):
        return False
    # A module with an optimizer in it is a training state, whose numbers may be running averages.
    return not any(map(is_optax_state, jax.tree.leaves(owner, is_leaf=is_optax_state)))


def is_optax_state(node: object) -> bool:
    """Returns whether the class of `node` is defined by optax."""
    return type(node).__module__.partition(".")[0] == "optax"


def _is_injected_constant(slot: Slot, containers: ContainerFinder) -> bool:
    """Returns whether a slot holds an unscheduled value of `optax.inject_hyperparams`."""
    if slot.path[-2:-1] != ("hyperparams",) or "optax" not in sys.modules:
        return False
    owner = containers.at(slot.path[:-2])
    if not isinstance(owner, sys.modules["optax"].InjectStatefulHyperparamsState):
        return False
    return slot.path[-1] not in owner.hyperparams_states


def is_mode(leaf: Leaf) -> bool:
    """Returns whether `eqx.nn.inference_mode` sets this leaf, and its role is not Aux."""
    return leaf.setting and leaf.path[-1] == "inference" and leaf.role is not Role.AUX


def is_compared(leaf: Leaf) -> bool:
    """Returns whether a resume compares this saved leaf's initial value with the factory's."""
    if leaf.role not in (Role.PARAMS, Role.OPT_STATE) or is_mode(leaf):
        return False
    # These dtypes mean Python scalars, which no optimizer updates.
    if leaf.setting or leaf.dtype in ("bool", "int", "float"):
        return leaf.setting or not leaf.shape
    return leaf.role is Role.OPT_STATE and not leaf.shape and dtypes.is_floating(leaf.dtype)


def is_unsaved_option(leaf: Leaf) -> bool:
    """Returns whether a leaf is an Ephemeral option, stored only once training changes it."""
    return leaf.setting and leaf.role is Role.EPHEMERAL and leaf.dtype != "bool"


def declared_role(router: Router, path: Path) -> Role | None:
    """Returns the role that the schema gives a static value, or None if it gives none.

    An Ephemeral need only cover the value's path, while an Aux must name the whole path.
    """
    for claim in router.claims(path, ARRAY):
        role = claim.collection.role
        if role is Role.EPHEMERAL or (role is Role.AUX and len(claim.prefix) == len(path)):
            return role
    return None


def plain(value: Any) -> Any:
    """Returns a leaf as JSON: a list for an ensemble, and None if this host cannot read it."""
    if isinstance(value, jax.Array):
        if value.is_deleted() or not (value.is_fully_addressable or value.is_fully_replicated):
            return None
    elif isinstance(value, jax.ShapeDtypeStruct):
        return None
    array = np.asarray(value)
    return (array.astype(np.float64) if array.dtype.kind == "V" else array).tolist()


def as_leaf(value: Any, leaf: Leaf, slot: Slot) -> Any:
    """Converts a JSON value from `plain` back to the type, shape and dtype of a slot's leaf."""
    if type(slot.value) in (bool, int, float):
        return value
    if isinstance(slot.value, np.ndarray | np.generic):
        array = np.broadcast_to(np.asarray(value, slot.value.dtype), leaf.shape).copy()
        return array if isinstance(slot.value, np.ndarray) else array[()]
    if getattr(slot.value, "weak_type", False):
        return jax.numpy.full(leaf.shape, value)
    return jax.numpy.full(leaf.shape, np.asarray(value, encodings.numpy_dtype(leaf.dtype)))


def initial_values(target: "Target", leaves: Sequence[Leaf]) -> InitialValues:
    """Reads each setting's initial value from a target. An abstract or donated one has none."""

    def read(numbers: list[int]) -> dict[Path, Any]:
        values = {number: target.flat.slots[number].value for number in numbers}
        if target.traced is not None and numbers:
            values = target.initial(numbers)
        found = {leaves[number].path: plain(value) for number, value in values.items()}
        return {path: value for path, value in found.items() if value is not None}

    is_trained = target.factory is None and _has_counted(target.flat, leaves)
    options = read([number for number, leaf in enumerate(leaves) if is_unsaved_option(leaf)])
    compared = [number for number, leaf in enumerate(leaves) if is_compared(leaf)]
    saved = {} if is_trained else read(compared)
    return InitialValues(statics.find(target.flat) | options, saved, is_trained)


def with_recorded(initial: InitialValues, history: History) -> InitialValues:
    """Returns `initial`, corrected by the initial values that the run's history has recorded.

    A target whose step is past 0 may no longer hold them. If training has lowered a dropout rate
    from 0.1 to 0.05, such a target holds 0.05, and the history supplies the initial value, 0.1.
    """
    recorded = {}
    for path, static in history.statics.items():
        if initial.is_trained or are_equal(initial.unsaved.get(path), static.value):
            recorded[path] = static.initial
    saved = history.initial_scalars if initial.is_trained else initial.saved
    return InitialValues({**initial.unsaved, **recorded}, saved)


def _has_counted(flat: Flat, leaves: Sequence[Leaf]) -> bool:
    """Returns whether the state's `Step` leaf is past 0."""
    for slot, leaf in zip(flat.slots, leaves, strict=True):
        if leaf.role is Role.STEP and plain(slot.value) is not None:
            return counted_steps(leaf, slot.value) > 0
    return False


def are_close(first: Any, second: Any) -> bool:
    """Returns whether two leaves' JSON is equal as float32, which `jit` makes of a Python float."""
    with np.errstate(over="ignore"):
        rounded = jax.tree.map(lambda x: float(np.float32(x)), [first, second])
    return are_equal(*rounded)


def changed_statics(
    flat: Flat, leaves: Sequence[Leaf], initial: Mapping[Path, Any], router: Router
) -> dict[Path, Static]:
    """Returns the unsaved values that differ from their initial ones, or that an Aux names."""
    changed = {}
    for slot, leaf in zip(flat.slots, leaves, strict=True):
        is_number = leaf.role is Role.EPHEMERAL and leaf.dtype != dtypes.OPAQUE
        if is_number and initial.get(leaf.path) is not None:
            value = plain(slot.value)
            if value is not None and not are_close(initial[leaf.path], value):
                changed[leaf.path] = Static(initial[leaf.path], value)
    secrets = Secrets.of(router.spec)
    for path, value in statics.find(flat).items():
        role = declared_role(router, path)
        is_wanted = role is Role.AUX or (role is None and not are_equal(initial.get(path), value))
        if is_wanted and not _has_secret([initial.get(path), value], path, secrets):
            changed[path] = Static(initial.get(path), value)
    return changed


def _has_secret(values: list[Any], path: Path, secrets: Secrets) -> bool:
    return any(repr(secrets.mask(x, path)) != repr(x) for x in tagged.readable(values))


def undeclared(changed: Mapping[Path, Static], router: Router) -> list[Path]:
    """Returns the paths of the changed values that need a role in the schema, and have none.

    Only the schema can say whether a flipped bool is state or a mode, such as train or eval, and
    whether a text that looks like an access token is state or a secret.
    """
    secrets = Secrets.of(router.spec)
    paths = []
    for path, static in changed.items():
        is_flipped = _bools(static.initial) != _bools(static.value)
        is_unclear = is_flipped or _has_token(static, path, secrets)
        if is_unclear and declared_role(router, path) is None:
            paths.append(path)
    return paths


def without_secrets(changed: Mapping[Path, Static], router: Router) -> dict[Path, Static]:
    """Returns `changed` without texts that look like secret tokens, unless an Aux names them."""
    secrets = Secrets.of(router.spec)
    return {
        path: static
        for path, static in changed.items()
        if declared_role(router, path) is Role.AUX or not _has_token(static, path, secrets)
    }


def _bools(value: Any) -> list[bool]:
    return [item for item in jax.tree.leaves(value) if isinstance(item, bool)]


def _has_token(static: Static, path: Path, secrets: Secrets) -> bool:
    texts = [item for item in jax.tree.leaves(static) if isinstance(item, str)]
    return any(secrets.readable_part(text, path) != text for text in texts)


def how_to_declare(paths: Iterable[Path]) -> str:
    """Returns advice on declaring the values at `paths` as Ephemeral or as Aux."""
    under = f"under=[{', '.join(quote(format_path(path)) for path in paths)}]"
    return (
        f"If a resume should keep what the code gives, as for a mode, add `modes: Ephemeral = "
        f"Ephemeral({under})` to the schema. If it should put the stored value back, add "
        f"`flags: Aux = Aux({under})`. Then run `schemagen build`."
    )
