"""Resolves a mapping against the leaves of a state or a lock. Import, export and lint share it."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from schemagen.core import dtypes
from schemagen.core.edits import Add, Cast, Edit
from schemagen.core.errors import MismatchError, count, listing
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import Entry, Lora, Skip, Tensor
from schemagen.core.mappings.pairing import Pairing, Part, pair
from schemagen.core.mappings.patterns import MisfitError
from schemagen.core.mappings.templates import VARIABLE
from schemagen.core.paths import Path, covers, parse_pattern, spell
from schemagen.core.spec import Role

WEIGHTS = (Role.PARAMS, Role.FROZEN)


class Adapter(NamedTuple):
    a: Leaf
    b: Leaf
    scale: float
    batch: int  # How many leading axes, such as scanned layers, all three leaves share.


@dataclass
class Resolution:
    entries: Sequence[Entry]
    leaves: Sequence[Leaf]  # Those that can be mapped.
    pairings: dict[Path, list[Pairing]] = field(default_factory=dict)  # Several are tied.
    adapters: dict[Path, list[Adapter]] = field(default_factory=dict)  # By kernel.
    unmapped: list[Leaf] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    unused: list[Entry] = field(default_factory=list)

    def by_tensor(self) -> dict[str, list[tuple[Pairing, tuple[int, ...]]]]:
        """For each tensor, the pairings that it takes part in, with its index in each."""
        claims = defaultdict(list)
        for pairing in (x for pairings in self.pairings.values() for x in pairings):
            for index, name in pairing.tensors.items():
                claims[name].append((pairing, index))
        return dict(claims)

    def skip_of(self, name: str) -> Skip | None:
        skips = (entry for entry in self.entries if isinstance(entry, Skip))
        return next((skip for skip in skips if skip.name.match(name) is not None), None)

    @property
    def problems(self) -> list[str]:
        return [*self.misfits, *map(describe_unmapped, self.unmapped)]


def describe_unmapped(leaf: Leaf) -> str:
    path = spell(leaf.path)
    return f"{path}: {leaf.form} has no tensor; map it with a Tensor, or add `{Add(path)}`"


def require_fit(problems: Sequence[str], what: str) -> None:
    if problems:
        message = f"The mapping does not fit {what}: {count(len(problems), 'problem')}."
        raise MismatchError(message + listing(problems, 30), problems)


def absent_ties(tied: Sequence[Pairing], names: Container[str]) -> list[Pairing]:
    """Those of a leaf's pairings whose tensors the files leave out, as they hold a tied one.

    `names` are the tensors in the files. If they hold none of the pairings, the leaf is missing
    rather than tied, and the result is empty.
    """
    absent = []
    for pairing in tied:
        if not any(name in names for name in pairing.tensors.values()):
            absent.append(pairing)
    if len(absent) == len(tied):
        return []
    return absent


def prefix_of(edit: Edit) -> Path:
    """Within a mapping, an edit may write `{x}` for `*`."""
    return parse_pattern(VARIABLE.sub("*", spell(edit.patterns().old)))


def resolve_mapping(entries: Sequence[Entry], leaves: Sequence[Leaf]) -> Resolution:
    leaves = [x for x in leaves if x.role is not Role.EPHEMERAL and not dtypes.is_key(x.dtype)]
    result = Resolution(entries, leaves)
    spelled = {spell(leaf.path): leaf for leaf in leaves}
    adds = [prefix_of(entry) for entry in entries if isinstance(entry, Add)]
    mapped: set[Path] = set()
    factors: set[Path] = set()
    for entry in entries:
        if isinstance(entry, Tensor):
            found = _pair_all(result, entry, spelled, adds)
            mapped |= found
        elif isinstance(entry, Lora):
            found = _adapt_all(result, entry, spelled)
            factors |= found
        else:
            continue
        if not found:
            result.unused.append(entry)

    added = set()
    for entry in entries:
        if isinstance(entry, Add | Cast):
            prefix = prefix_of(entry)
            covered = {leaf.path for leaf in leaves if covers(prefix, leaf.path)}
            if not covered:
                result.unused.append(entry)
            elif isinstance(entry, Add):
                added |= covered
                if covered <= mapped:
                    result.misfits.append(f"{entry} covers only leaves that a Tensor maps")
    for path in sorted(factors & mapped):
        result.misfits.append(f"{spell(path)} is a factor of a Lora, and a Tensor maps it too")
    for path in sorted(result.adapters.keys() - mapped):
        result.misfits.append(f"{spell(path)} has a Lora, but no Tensor to merge it into")
    accounted = mapped | added | factors
    result.unmapped = [x for x in leaves if x.role in WEIGHTS and x.path not in accounted]
    _check_claims(result)
    return result


def _pair_all(
    result: Resolution, entry: Tensor, leaves: dict[str, Leaf], adds: Sequence[Path]
) -> set[Path]:
    """Returns the leaves that the entry matches, whether or not it fits them."""
    # An Add that spells out what this entry leaves open is an exception to it.
    segments = entry.path.text.split("/")
    exceptions = [
        prefix
        for prefix in adds
        if any(VARIABLE.search(x) and "*" not in y for x, y in zip(segments, prefix, strict=False))
    ]
    groups = defaultdict(list)
    for text, leaf in leaves.items():
        values = entry.path.match(text)
        if values is not None and not any(covers(prefix, leaf.path) for prefix in exceptions):
            carried = tuple(value for key, value in values.items() if key not in entry.split)
            groups[carried].append(Part(leaf, values))
    reasons: dict[str, str] = {}
    for parts in groups.values():
        try:
            for pairing in pair(entry, parts):
                result.pairings.setdefault(pairing.leaf.path, []).append(pairing)
        except MisfitError as error:
            where = f"{spell(parts[0].leaf.path)}, {parts[0].leaf.form}"
            reasons.setdefault(str(error), f"{entry} does not fit {where}: {error}")
    result.misfits += reasons.values()
    return {part.leaf.path for parts in groups.values() for part in parts}


def _adapt_all(result: Resolution, entry: Lora, leaves: dict[str, Leaf]) -> set[Path]:
    """Returns the factors that the entry matches."""
    factors = set()
    for text, kernel in leaves.items():
        if (values := entry.kernel.match(text)) is None:
            continue
        a, b = (leaves.get(factor.fill(values)) for factor in (entry.a, entry.b))
        factors |= {leaf.path for leaf in (a, b) if leaf}
        if a and b:
            adapters = result.adapters.setdefault(kernel.path, [])
            if (batch := _batch_axes(kernel, a, b)) is None:
                result.misfits.append(f"{entry}: {a.form} @ {b.form} is not {text}, {kernel.form}")
            elif any((a, b) == (other.a, other.b) for other in adapters):
                result.misfits.append(f"{entry} would merge the adapter of {text} a second time")
            else:
                adapters.append(Adapter(a, b, entry.scale, batch))
        elif a or b:
            result.misfits.append(f"{entry}: no leaf is {(entry.b if a else entry.a).fill(values)}")
    return factors


def _batch_axes(kernel: Leaf, a: Leaf, b: Leaf) -> int | None:
    """A kernel may keep its heads apart where the factors do not."""
    for batch in range(min(len(a.shape), len(b.shape)) - 1):
        rest = kernel.shape[batch:]
        sides = math.prod(a.shape[batch:-1]), math.prod(b.shape[batch + 1 :])
        cuts = [(math.prod(rest[:cut]), math.prod(rest[cut:])) for cut in range(len(rest) + 1)]
        shared = a.shape[:batch] == b.shape[:batch] == kernel.shape[:batch]
        if shared and a.shape[-1] == b.shape[batch] and sides in cuts:
            return batch if dtypes.is_floating(kernel.dtype) else None
    return None


def _check_claims(result: Resolution) -> None:
    """Sharing is deliberate only where two entries spell the shared side alike."""
    clashes: dict[tuple[int, int], str] = {}

    def clash(first: Entry, second: Entry, what: str, side: str = "") -> None:
        advice = f". To tie weights, give both the same {side}" if side else ""
        clashes.setdefault(
            (id(first), id(second)), f"{first} and {second} both claim {what}{advice}"
        )

    for name, ((first, _), *others) in result.by_tensor().items():
        if skip := result.skip_of(name):
            clash(first.entry, skip, name)
        for other, _ in others:
            is_split = other.entry is first.entry and other.window != first.window
            if other.leaf is first.leaf or (other.entry is first.entry and not is_split):
                clash(first.entry, other.entry, name)
            elif other.entry.name.outline != first.entry.name.outline:
                clash(first.entry, other.entry, name, "name")
            elif other.shape != first.shape:
                clash(first.entry, other.entry, f"{name}, with different shapes")
    for path, (first, *tied) in result.pairings.items():
        for other in tied:
            if other.entry.path.outline != first.entry.path.outline:
                clash(first.entry, other.entry, spell(path), "path")
    result.misfits += clashes.values()
