"""Frozen leaves: from a base or from the target, held against the checksums of a step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from schemagen.core.edits import Edit
from schemagen.core.errors import DamageError, MismatchError, UsageError, listing, warn
from schemagen.core.explain import mismatch_error
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.mappings import resolution
from schemagen.core.mappings.entries import choose
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Plan, Request
from schemagen.core.resolve import resolve
from schemagen.core.retention import Best
from schemagen.core.sources import Source
from schemagen.core.spec import Role, Spec
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums
from schemagen.runtime.restore.loading import load
from schemagen.runtime.restore.origins import Origin, published_origin, read_step
from schemagen.runtime.state.flat import Values
from schemagen.runtime.state.steps import as_choice
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.published import is_published
from schemagen.runtime.store.run import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Base:
    """A checkpoint or published weights for `base=` or `init_from=`, with how to read them.

    Args:
        directory: a run, a step, a bare Orbax tree, or any source of `import_weights`.
        step: a number or a `Best`. The default is the latest.
        edits: how its leaves become the target's.
        only: the collections that `init_from=` loads. The default is all but OptState and Step.
        mapping: for published weights, the name of the schema's mapping, if it has several.

    >>> from schemagen import Cast
    >>> Base("runs/pretrain", step=9000, edits=[Cast("model", "bfloat16")]).step
    9000
    """

    directory: Directory
    step: int | Best | None = None
    edits: Sequence[Edit] = ()
    only: Sequence[str] | None = None
    mapping: str | None = None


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


def is_mapped(base: Base) -> bool:
    return base.mapping is not None or is_published(base.directory)


def read_base(
    base: Base,
    spec: Spec,
    wanted: Inventory,
    read: Callable[[Origin], T],
    channel: hosts.Channel = hosts.main,
) -> T:
    edits = validate_edits(base.edits)
    if not channel.first(lambda: is_mapped(base)):
        run, step = Run(base.directory), as_choice(base.step)
        return read_step(run, step, lambda origin: read(origin._replace(edits=edits)), channel)
    if base.step is not None:
        raise UsageError(f"Published weights have no steps; leave `step` out for {base.directory}.")
    entries = spec.mappings[choose(spec.mappings, base.mapping)]
    return read(channel.each(lambda: published_origin(base.directory, entries, wanted, edits)))


def plan_base(
    origin: Origin, spec: Spec, wanted: Inventory, frozen: Mapping[Path, Source | None]
) -> Plan:
    def vouched(leaf: Leaf) -> Leaf:
        source = frozen.get(leaf.path)
        if source and leaf.dtype in (source.leaf.dtype, *source.casts):
            return leaf._replace(checksum=source.leaf.checksum)
        return leaf

    leaves = replace(wanted, leaves=tuple(map(vouched, wanted.leaves)))
    part = frozen.keys() if origin.part is None else frozen.keys() & origin.part
    plan = resolve(Request(spec, origin.manifest.inventory, leaves, origin.edits, part=part))
    if plan.problems:
        raise mismatch_error(plan, f"The base {origin.name}")
    return plan


def load_base(
    base: Base, spec: Spec, wanted: Inventory, target: Target, frozen: Mapping[Path, Source | None]
) -> tuple[Values, list[str]]:
    """The `frozen` leaves, and those of them that differ from what the run was trained on."""
    trained = {path: source.leaf for path, source in frozen.items() if source}

    def read(origin: Origin) -> tuple[Values, list[str]]:
        plan = hosts.main.each(lambda: plan_base(origin, spec, wanted, frozen))
        loaded = {x.wanted.path for x in plan.loads}
        found, wrong = load(origin, plan, target, {x: trained[x] for x in trained.keys() & loaded})
        if added := {path: frozen[path] for path in trained.keys() - loaded}:
            own, differing = _from_target(added, wanted, target)
            return found | own, wrong + differing
        return found, wrong

    try:
        return read_base(base, spec, wanted, read)
    except DamageError as error:
        raise DamagedBaseError(f"The base is damaged. {error}", error.problems) from error


def warn_of_unused(base: Base, spec: Spec, wanted: Inventory) -> None:
    """For a start from `base` alone, whose mapping may give more than Frozen leaves."""
    if not is_mapped(base):
        return
    found = resolution.resolve_mapping(
        spec.mappings[choose(spec.mappings, base.mapping)], wanted.leaves
    )
    mapped = (x for x in found.leaves if x.path in found.pairings)
    if unused := [spell(leaf.path) for leaf in mapped if leaf.role is not Role.FROZEN]:
        warn(
            f"`base=` fills only Frozen leaves. Pass {base.directory} as `init_from=` to load "
            f"these too, which now keep their initial value:{listing(unused, 8)}"
        )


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
