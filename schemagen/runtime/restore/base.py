"""Frozen leaves: from a base or from the target, held against the checksums of a step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from schemagen.core.edits import Edit
from schemagen.core.errors import DamageError, MismatchError, UsageError, listing, warn
from schemagen.core.explain import mismatch_error
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Plan, Request
from schemagen.core.resolve import resolve
from schemagen.core.retention import Best
from schemagen.core.sources import Source
from schemagen.core.spec import Role, Spec
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums
from schemagen.runtime.restore.loading import load
from schemagen.runtime.restore.origins import Origin, read_step
from schemagen.runtime.state.flat import Values
from schemagen.runtime.state.steps import as_choice
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.run import Run


@dataclass(frozen=True)
class Base:
    """Another run's checkpoint, for `base=` or `init_from=`, where its path alone does not say enough.

    Args:
        directory: a run, a step or a bare Orbax tree.
        step: a number or a `Best`. The default is the latest.
        edits: how its leaves become the target's.
        only: the collections that `init_from=` loads. The default is all but OptState and Step.

    >>> from schemagen import Cast
    >>> Base("runs/pretrain", step=9000, edits=[Cast("model", "bfloat16")]).step
    9000
    """

    directory: Directory
    step: int | Best | None = None
    edits: Sequence[Edit] = ()
    only: Sequence[str] | None = None


class DamagedBaseError(DamageError):
    """Says nothing against the run's own steps, so a resume does not fall back from it."""


def validate_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    listed = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    for edit in listed:
        if not isinstance(edit, Edit):
            raise UsageError(
                f"`edits` is a list of Rename, Add, Drop and the like, not of {edit!r}."
            )
    return listed


def load_base(
    base: Base, spec: Spec, wanted: Inventory, target: Target, frozen: Mapping[Path, Source | None]
) -> tuple[Values, list[str]]:
    """The `frozen` leaves, and those of them that differ from what the run was trained on."""
    trained = {path: source.leaf for path, source in frozen.items() if source}

    def vouched(leaf: Leaf) -> Leaf:
        source = frozen.get(leaf.path)
        if source and leaf.dtype in (source.leaf.dtype, *source.casts):
            return leaf._replace(checksum=source.leaf.checksum)
        return leaf

    def plan_base(origin: Origin) -> Plan:
        leaves = replace(wanted, leaves=tuple(map(vouched, wanted.leaves)))
        edits = validate_edits(base.edits)
        plan = resolve(Request(spec, origin.manifest.inventory, leaves, edits, part=frozen.keys()))
        if plan.problems:
            raise mismatch_error(plan, f"The base {origin.name}")
        return plan

    def read(origin: Origin) -> tuple[Values, list[str]]:
        return load(origin, hosts.main.each(lambda: plan_base(origin)), target, trained)

    try:
        return read_step(Run(base.directory), as_choice(base.step), read)
    except DamageError as error:
        raise DamagedBaseError(f"The base is damaged. {error}", error.problems) from error


def frozen_values(
    plan: Plan, target: Target, base: Base | None, fallback: Base | None, where: str
) -> Values:
    """Without a `base`, the `fallback` serves if the target's own leaves are the wrong ones."""
    request = plan.request
    if base is not None:
        found, wrong = load_base(base, request.spec, request.wanted, target, plan.frozen)
    elif absent := [spell(path) for path, source in plan.frozen.items() if source is None]:
        message = f"{where} lacks these Frozen leaves; pass `base=` to load them:"
        raise MismatchError(message + listing(absent), absent)
    else:
        found, wrong = _from_target(plan.frozen, request.wanted, target)
        if wrong and fallback is not None:
            return frozen_values(plan, target, fallback, None, where)
    if wrong:
        holder = f"the base {base.directory}" if base else "the target"
        raise MismatchError(
            f"{where} was trained on other Frozen weights than {holder} has. Pass the "
            f"checkpoint that it was trained on as `base=`. These differ:{listing(wrong)}",
            wrong,
        )
    return found


def unrequested_values(plan: Plan, target: Target, where: str) -> Values:
    """The target's own Frozen leaves, where `only` leaves them out and there is no base."""
    request = plan.request
    frozen = {
        leaf.path: source
        for leaf in request.wanted.leaves
        if leaf.role is Role.FROZEN and not request.asks_for(leaf) and leaf.path not in plan.frozen
        if (source := plan.sources.get(leaf.path)) and source.leaf.role is Role.FROZEN
    }
    found, wrong = _from_target(frozen, request.wanted, target) if frozen else ({}, [])
    if wrong:
        warn(
            f"{where} was trained on a base, and the target's Frozen weights are not that base. "
            f"Pass its checkpoint as `base=`. These keep their initial value:{listing(wrong, 8)}"
        )
    return found


def _from_target(
    frozen: Mapping[Path, Source | None], wanted: Inventory, target: Target
) -> tuple[Values, list[str]]:
    leaves = {n: x for n, x in enumerate(wanted.leaves) if x.path in frozen}
    expected = {path: source.leaf.checksum for path, source in frozen.items() if source}

    def attempt(target: Target) -> tuple[Values, list[str]]:
        found = hosts.main.each(lambda: target.initial(list(leaves)))

        def differing(shares: list[dict[int, checksums.Sums]]) -> list[str]:
            totals = {
                x.path: checksums.total(sums[n] for sums in shares) for n, x in leaves.items()
            }
            return [spell(path) for path, total in totals.items() if total != expected[path]]

        return found, hosts.main.agree(lambda: checksums.checksum_in_place(found), differing)

    found, wrong = attempt(target)
    # A traced initialiser can differ from the function itself in the last bit.
    return attempt(hosts.main.each(target.called)) if wrong and target.traced else (found, wrong)
