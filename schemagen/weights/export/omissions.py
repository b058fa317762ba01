"""The trained values that an export would lack. It is refused unless `leave_out` names them."""

from collections.abc import Iterable, Set
from dataclasses import replace

from schemagen.errors import MismatchError, UsageError, did_you_mean, listing
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, any_covers, covers, parse_patterns, quote, spell
from schemagen.plan.spec import Role
from schemagen.weights.export.settings import Settings, as_texts
from schemagen.weights.mapping.resolution import Resolution


def parse_leave_out(settings: Settings, resolution: Resolution) -> tuple[Path, ...]:
    patterns = parse_patterns(as_texts(settings.leave_out, "leave_out"))
    for pattern in patterns:
        if not any(covers(pattern, leaf.path) for leaf in resolution.leaves):
            prefixes = {spell(leaf.path[: len(pattern)]) for leaf in resolution.leaves}
            hint = did_you_mean(spell(pattern), prefixes) or "."
            raise UsageError(f"`leave_out` names {spell(pattern)!r}, which covers no leaf{hint}")
    return patterns


def without(resolution: Resolution, leave_out: tuple[Path, ...]) -> Resolution:
    """Returns the resolution without the tensors of the leaves that `leave_out` covers."""
    for name, claims in resolution.by_tensor().items():
        if len({any_covers(leave_out, claim.pairing.leaf.path) for claim in claims}) > 1:
            raise UsageError(f"`leave_out` covers only some of the leaves that make up {name}.")
    pairings = {
        path: x for path, x in resolution.pairings.items() if not any_covers(leave_out, path)
    }
    adapters = {path: x for path, x in resolution.adapters.items() if path in pairings}
    unmapped = [leaf for leaf in resolution.unmapped if not any_covers(leave_out, leaf.path)]
    return replace(resolution, pairings=pairings, adapters=adapters, unmapped=unmapped)


def lacking_leaves(resolution: Resolution, once_trained: Set[Path], kept: Set[Path]) -> list[Path]:
    """Those that training may have changed and are not `kept`. `once_trained` ones are Frozen."""

    def is_trained(leaf: Leaf) -> bool:
        if leaf.role is Role.FROZEN:
            return leaf.path in once_trained
        is_statistic = leaf.role is Role.AUX and dtypes.is_floating(leaf.dtype)
        return leaf.role is Role.PARAMS or leaf.path in resolution.pairings or is_statistic

    return [leaf.path for leaf in resolution.leaves if is_trained(leaf) and leaf.path not in kept]


def require_allowed(lacking: Iterable[Path], leave_out: tuple[Path, ...], advice: str) -> None:
    paths = [spell(path) for path in lacking if not any_covers(leave_out, path)]
    if paths:
        raise MismatchError(
            f"The export would lack what training did to these leaves. {advice} If you mean to "
            f"leave them out, pass `leave_out=[{', '.join(map(quote, paths[:4]))}]`, or "
            f"`--leave-out` to the command:{listing(paths)}",
            paths,
        )
