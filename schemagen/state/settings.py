"""Settings: leaves that the program chooses and training leaves alone, such as a dropout rate."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from schemagen.arrays import encodings
from schemagen.history.masking import Secrets
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role
from schemagen.state import statics, tagged
from schemagen.state.containers import Finder
from schemagen.state.counts import counted_steps
from schemagen.state.flat import Flat, Slot

if TYPE_CHECKING:
    from schemagen.state.target import Target


class Initial(NamedTuple):
    """What a target has for each small value that may be a setting or state."""

    values: Mapping[Path, Any]
    is_live: bool  # Whether the target is a state, and no function.
    is_trained: bool  # Then the values need not be the factory's.


def find(flat: Flat) -> list[int]:
    """The numbers of the slots that are known to hold a setting."""
    containers = Finder(flat.root)
    numbers = []
    for number, slot in enumerate(flat.slots):
        if _is_layer_option(slot, containers) or _is_injected_constant(slot, containers):
            numbers.append(number)
    return numbers


def _is_layer_option(slot: Slot, containers: Finder) -> bool:
    """Whether this is a Python float or bool in a field of an Equinox layer."""
    if type(slot.leaf) not in (float, bool) or "equinox" not in sys.modules:
        return False
    owner = containers.at(slot.path[:-1])
    if not isinstance(owner, sys.modules["equinox"].Module):
        return False
    # A module with an optimizer in it is a training state, whose numbers may be running averages.
    return not any(map(is_optax_state, jax.tree.leaves(owner, is_leaf=is_optax_state)))


def is_optax_state(node: object) -> bool:
    return type(node).__module__.partition(".")[0] == "optax"


def _is_injected_constant(slot: Slot, containers: Finder) -> bool:
    """Whether this is a hyperparameter of `optax.inject_hyperparams` that has no schedule."""
    if slot.path[-2:-1] != ("hyperparams",) or "optax" not in sys.modules:
        return False
    owner = containers.at(slot.path[:-2])
    if not isinstance(owner, sys.modules["optax"].InjectStatefulHyperparamsState):
        return False
    return slot.path[-1] not in owner.hyperparams_states


def is_mode(leaf: Leaf) -> bool:
    return leaf.setting and leaf.path[-1] in statics.MODES


def watched(leaves: Sequence[Leaf]) -> list[int]:
    """The known settings, and the saved float and bool scalars that are no weights."""
    return [number for number, leaf in enumerate(leaves) if _is_watched(leaf)]


def _is_watched(leaf: Leaf) -> bool:
    if leaf.setting:
        return not is_mode(leaf) and leaf.role is not Role.FROZEN
    if leaf.shape or not (dtypes.is_floating(leaf.dtype) or leaf.dtype == "bool"):
        return False
    is_python = leaf.dtype in ("float", "bool")  # No optimizer trains one of those.
    return leaf.role in (Role.AUX, Role.OPT_STATE) or (leaf.role is Role.PARAMS and is_python)


def plain(value: Any) -> Any:
    """As JSON has it. An ensemble's is a list, and None stands for what this host cannot read."""
    if isinstance(value, jax.Array):
        if value.is_deleted() or not (value.is_fully_addressable or value.is_fully_replicated):
            return None
    elif isinstance(value, jax.ShapeDtypeStruct):
        return None
    array = np.asarray(value)
    return (array.astype(np.float64) if array.dtype.kind == "V" else array).tolist()


def as_leaf(value: Any, leaf: Leaf, slot: Slot) -> Any:
    if type(slot.value) in (bool, int, float):
        return value
    if isinstance(slot.value, np.ndarray | np.generic):
        array = np.broadcast_to(np.asarray(value, slot.value.dtype), leaf.shape).copy()
        return array if isinstance(slot.value, np.ndarray) else array[()]
    if getattr(slot.value, "weak_type", False):
        return jax.numpy.full(leaf.shape, value)
    return jax.numpy.full(leaf.shape, np.asarray(value, encodings.numpy_dtype(leaf.dtype)))


def of_target(target: "Target", numbers: Iterable[int]) -> dict[int, Any]:
    """An abstract target has no values, and neither has one that was donated."""
    values = {number: target.flat.slots[number].value for number in numbers}
    if target.traced is not None and values:
        values = target.initial(list(values))
    read = {number: plain(value) for number, value in values.items()}
    return {number: value for number, value in read.items() if value is not None}


def initial_of(target: "Target", leaves: Sequence[Leaf], secrets: Secrets) -> Initial:
    is_trained = target.factory is None and _has_counted(target.flat, leaves)
    numbers = [n for n in watched(leaves) if not is_trained or leaves[n].role is Role.EPHEMERAL]
    values = {leaves[number].path: x for number, x in of_target(target, numbers).items()}
    return Initial(
        public_statics(target.flat, secrets) | values, target.factory is None, is_trained
    )


def _has_counted(flat: Flat, leaves: Sequence[Leaf]) -> bool:
    for slot, leaf in zip(flat.slots, leaves, strict=True):
        if leaf.role is Role.STEP and plain(slot.value) is not None:
            return counted_steps(leaf, slot.value) > 0
    return False


def public_statics(flat: Flat, secrets: Secrets) -> dict[Path, Any]:
    """A secret is never stored, so it is always the target's."""
    found = statics.find(flat)
    texts = [path for path, value in found.items() if isinstance(value, str | list | dict)]
    for path in texts:
        shown = tagged.readable(found[path])
        if repr(secrets.mask(shown, path)) != repr(shown):
            del found[path]
    return found


def unsaved_values(
    flat: Flat, leaves: Sequence[Leaf], known: Iterable[Path], secrets: Secrets
) -> dict[Path, Any]:
    """The statics and the Ephemeral settings. Those of the `known` that are gone have None."""
    saved = {leaf.path for leaf in leaves if leaf.role is not Role.EPHEMERAL}
    present, finder = public_statics(flat, secrets), Finder(flat.root)
    missing = [path for path in known if path not in saved and path not in present]
    values: dict[Path, Any] = {path: None for path in missing if finder.at(path) is None}
    for number in watched(leaves):
        if leaves[number].role is Role.EPHEMERAL:
            values[leaves[number].path] = plain(flat.slots[number].value)
    return values | present
