"""The options of an export, and the check that it omits no trained value by accident."""

import math
import os
import re
from collections.abc import Iterable, Set
from dataclasses import replace
from typing import NamedTuple

from schemagen.errors import MismatchError, UsageError, did_you_mean, listing
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, any_covers, covers, format_path, parse_patterns, quote
from schemagen.plan.spec import Role
from schemagen.storage.files import Directory
from schemagen.weights.mapping.resolution import Resolution
from schemagen.weights.published.headers import DTYPES

SOURCE_DTYPE = "source"

_SIZE = re.compile(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?P<prefix>[KMGT])(?P<binary>I?)B\s*")


class ExportOptions(NamedTuple):
    """The options of an export as the user gave them, not yet validated."""

    dtype: object = None  # None gives each tensor its leaf's dtype, unless a merge needs float32.
    like: Directory | None = None  # The published model whose config and tokenizer are copied.
    max_shard_size: int | str = "5GB"
    adapter: bool = False
    also: Iterable[Directory] | None = ()  # More files to copy along with those of `like`.
    leave_out: Iterable[str] | None = ()


def as_texts(given: Iterable[Directory] | None, name: str) -> list[str]:
    """Returns the paths in the argument `name` as strings. One path counts as a list of one."""
    if given is None:
        return []
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for path in listed:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"`{name}` is a list of paths, and {path!r} is none.")
    return [os.fspath(path) for path in listed]


def validate_dtype(options: ExportOptions) -> str | None:
    """Returns the name of the dtype to export in, "source", or None if none was given."""
    if options.dtype is None:
        return None
    name = str(getattr(options.dtype, "__name__", options.dtype))
    known = [*filter(dtypes.is_floating, DTYPES.values()), SOURCE_DTYPE]
    if name not in known:
        raise UsageError(f"`dtype` is one of {', '.join(known)}, not {name!r}.")
    if name == SOURCE_DTYPE and options.like is None:
        raise UsageError('`dtype="source"` takes the types of `like=`, so pass that too.')
    return name


def validate_size(size: int | str) -> float:
    """Returns `max_shard_size` in bytes, from a number or a text such as "2GB"."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.upper())
        if match:
            base = 1024 if match["binary"] else 1000
            power = "KMGT".index(match["prefix"]) + 1
            return float(match["number"]) * math.pow(base, power)
        if size.isdecimal():
            size = int(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
        raise UsageError(f'`max_shard_size` is a number of bytes or such as "2GB", not {size!r}.')
    return size


def parse_leave_out(options: ExportOptions, resolution: Resolution) -> tuple[Path, ...]:
    """Returns the patterns of `leave_out`, or raises if one covers no leaf."""
    patterns = parse_patterns(as_texts(options.leave_out, "leave_out"))
    for pattern in patterns:
        if not any(covers(pattern, leaf.path) for leaf in resolution.leaves):
            prefixes = {format_path(leaf.path[: len(pattern)]) for leaf in resolution.leaves}
            hint = did_you_mean(format_path(pattern), prefixes) or "."
            raise UsageError(
                f"`leave_out` names {format_path(pattern)!r}, which covers no leaf{hint}"
            )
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


def lacking_leaves(
    resolution: Resolution, once_trained: Set[Path], exported: Set[Path]
) -> list[Path]:
    """Returns the leaves that training may have changed, but that are not among the `exported`.

    `once_trained` are the Frozen leaves that the run trained before it froze them.
    """

    def may_have_changed(leaf: Leaf) -> bool:
        if leaf.role is Role.FROZEN:
            return leaf.path in once_trained
        is_statistic = leaf.role is Role.AUX and dtypes.is_floating(leaf.dtype)
        return leaf.role is Role.PARAMS or leaf.path in resolution.pairings or is_statistic

    return [
        leaf.path
        for leaf in resolution.leaves
        if may_have_changed(leaf) and leaf.path not in exported
    ]


def require_allowed(lacking: Iterable[Path], leave_out: tuple[Path, ...], advice: str) -> None:
    """Raises unless `leave_out` covers every trained leaf that the export would lack."""
    paths = [format_path(path) for path in lacking if not any_covers(leave_out, path)]
    if paths:
        raise MismatchError(
            f"The export would lack what training did to these leaves. {advice} If you mean to "
            f"leave them out, pass `leave_out=[{', '.join(map(quote, paths[:4]))}]`, or "
            f"`--leave-out` to the command:{listing(paths)}",
            paths,
        )
