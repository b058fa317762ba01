"""Recomputes, from the loaded weights, the leaves that a factory derives from its parameters.

Otherwise an EMA, or a schedule-free optimizer's `z`, would keep the random initial weights. Such a
leaf is a *copy*, and the model's own weight is its *original*. Both go by their slot numbers.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp

from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.moments import mirror, moment_trees
from schemagen.plan.paths import Path
from schemagen.plan.spec import MODEL, Role, Spec
from schemagen.state import jaxprs
from schemagen.state.flat import Values
from schemagen.state.target import Target
from schemagen.state.tracing import Traced

_WEIGHTS = (Role.PARAMS, Role.FROZEN)
_MODEL_ROOTS = (MODEL, ("params",))


def derive(target: Target, spec: Spec, leaves: Sequence[Leaf], loaded: Values) -> Values:
    """Returns values for the leaves that were not loaded but follow from loaded weights."""
    weights = {number: loaded[number] for number in loaded if leaves[number].role in _WEIGHTS}
    missing = [number for number in range(len(leaves)) if number not in loaded]
    if not weights or not missing:
        return {}
    with target.scope():
        if target.traced is None:
            derived = _derive_from_live_state(target, spec, leaves, weights, missing)
        else:
            derived = _derive_from_trace(target, spec, leaves, weights, missing)
    return target.place(derived)


def _find_originals(spec: Spec, leaves: Sequence[Leaf]) -> set[int]:
    """Returns the weights that have optimizer moments, or lie under `model` or `params`."""
    optimized: set[Path] = set()
    for tree in moment_trees(leaves, spec):
        # With several roots, the moments fit alike modules, and do not tell which is the original.
        if len(tree.roots) == 1:
            optimized.update(tree.owners(moment)[0] for moment in tree.moments)
    originals = set()
    for number, leaf in enumerate(leaves):
        is_in_model = leaf.path in optimized or leaf.path[:1] in _MODEL_ROOTS
        if is_in_model and leaf.role in _WEIGHTS:
            originals.add(number)
    return originals


def _derive_from_trace(
    target: Target, spec: Spec, leaves: Sequence[Leaf], weights: Values, missing: Sequence[int]
) -> Values:
    """Runs the factory's trace again, with the loaded weights in place of the initial ones.

    If the factory returns `{"params": w, "ema": w}` and only `params` was loaded, `ema` gets the
    loaded value. Both slots hold one array there, so they share one variable of the trace.
    """
    traced = target.traced
    assert traced is not None
    variables = traced.variables
    weights = {number: weights[number] for number in weights if number in variables}
    weight_variables = {variables[number] for number in weights}
    dependents = jaxprs.dependents_of(traced.program.jaxpr, weight_variables)
    wanted = [number for number in missing if variables.get(number) in dependents]
    if not wanted:
        return {}
    overrides = _choose_overrides(traced, weights, wanted, _find_originals(spec, leaves))

    def compute(arrays: list[Any]) -> list[Any]:
        values = jaxprs.evaluate(traced.program, [], dict(zip(overrides, arrays, strict=True)))
        return [jnp.copy(values[variables[number]]) for number in wanted]

    shardings = [target.sharding(number) for number in wanted]
    computed = jax.jit(compute, out_shardings=shardings)(list(overrides.values()))
    return dict(zip(wanted, computed, strict=True))


def _choose_overrides(
    traced: Traced, weights: Values, wanted: Sequence[int], originals: Set[int]
) -> dict[Any, Any]:
    """Returns the loaded weights by variable, but never lets a copy override its original."""
    variables = traced.variables
    # An original that was not loaded keeps its initial value, even if a copy of it was loaded.
    stay_initial = {variables[number] for number in wanted if number in originals}
    stay_initial |= jaxprs.casts_of(traced.program.jaxpr, stay_initial)
    overrides = {}
    for number, weight in weights.items():
        if number not in originals and variables[number] not in stay_initial:
            overrides[variables[number]] = weight
    # The originals come last, since a loaded copy may share their variable.
    for number, weight in weights.items():
        if number in originals:
            overrides[variables[number]] = weight
    return overrides


def _derive_from_live_state(
    target: Target, spec: Spec, leaves: Sequence[Leaf], weights: Values, missing: Sequence[int]
) -> Values:
    """Derives the copies of weights in a target that has no trace.

    A tree counts as a copy if its paths mirror the weights and it equals their old values.
    """
    old = [slot.value for slot in target.flat.slots]
    live_floats = {}
    for number, leaf in enumerate(leaves):
        is_live = isinstance(old[number], jax.Array) and not old[number].is_deleted()
        if is_live and dtypes.is_floating(leaf.dtype):
            live_floats[leaf.path] = number
    candidates = set(missing) - _find_originals(spec, leaves)

    derived: Values = {}
    for tree in _mirrored_trees(leaves, live_floats, candidates):
        original_of = {copy: original for copy, original in tree if original in weights}
        with jax.set_mesh(None):  # The old values may lie on another mesh than the target's.
            are_copies = _are_copies(original_of, old)
        if not are_copies:
            continue
        for copy, original in original_of.items():
            derived.setdefault(copy, jnp.array(weights[original], old[copy].dtype))
    return derived


def _mirrored_trees(
    leaves: Sequence[Leaf], numbers: Mapping[Path, int], candidates: Set[int]
) -> Iterator[list[tuple[int, int]]]:
    """Yields the (copy, original) pairs of each tree of `candidates` that mirrors other leaves."""
    copies = [leaves[number] for number in numbers.values() if number in candidates]
    others = [leaves[number] for number in numbers.values() if number not in candidates]
    # `mirror` matches paths alone, so it finds an EMA just as it finds an optimizer's moments.
    for tree in mirror(copies, others):
        for root in range(len(tree.roots)):
            yield [(numbers[leaf.path], numbers[tree.owners(leaf)[root]]) for leaf in tree.moments]


def _are_copies(original_of: Mapping[int, int], values: Sequence[Any]) -> bool:
    """Returns whether each copy equals its original, and at least one is not constant.

    Constant arrays prove nothing: a moment of zeros equals a bias of zeros.
    """
    for copy, original in original_of.items():
        expected = values[original].astype(values[copy].dtype)
        if not jnp.array_equal(values[copy], expected):
            return False
    arrays = [values[copy] for copy in original_of]
    return any(array.size and jnp.ptp(array) != 0 for array in arrays)
