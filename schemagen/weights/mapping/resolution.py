"""Resolves a mapping against the leaves of a state or a lock, for import, export and lint.

A mapping is a list of entries, such as `Tensor` and `Skip`. A *tie* is one leaf that is paired with
several equal tensors, or one tensor with several equal leaves.
"""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from schemagen.errors import MismatchError, count, did_you_mean, listing
from schemagen.plan import dtypes
from schemagen.plan.edits import Add, Cast, Edit
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import (
    VARIABLE,
    Convert,
    Entry,
    Lora,
    MisfitError,
    Pad,
    Skip,
    Tensor,
    as_prefix,
    choose,
)
from schemagen.plan.paths import Path, any_covers, covers, format_path
from schemagen.plan.spec import Role, Spec
from schemagen.weights.mapping.pairing import Pairing, Part, pair

WEIGHTS = (Role.PARAMS, Role.FROZEN)


class Adapter(NamedTuple):
    """The two LoRA factors of a kernel, whose update is `scale * a @ b`."""

    a: Leaf
    b: Leaf
    scale: float
    batch: int  # How many leading axes, such as scanned layers, all three leaves share.


class TensorUse(NamedTuple):
    """One use of a tensor: its pairing, and its position among that pairing's tensors."""

    pairing: Pairing
    position: tuple[int, ...]  # The tensor's index along each stacked axis.


@dataclass
class Resolution:
    """The result of applying a mapping to leaves: their tensors, adapters and problems."""

    entries: Sequence[Entry]
    leaves: Sequence[Leaf]  # Those that can be mapped.
    pairings: dict[Path, list[Pairing]] = field(default_factory=dict)  # Several mean a tie.
    adapters: dict[Path, list[Adapter]] = field(default_factory=dict)  # By kernel.
    padded: dict[Path, Leaf] = field(default_factory=dict)  # The leaves at their padded size.
    converts: dict[Path, Convert] = field(default_factory=dict)
    unmapped: list[Leaf] = field(default_factory=list)  # Params and Frozen that no entry covers.
    misfits: list[str] = field(default_factory=list)  # Messages about entries that do not fit.
    unused: list[Entry] = field(default_factory=list)  # The entries that match no leaf.

    def by_tensor(self) -> dict[str, list[TensorUse]]:
        """Returns the uses of each tensor, by the tensor's name."""
        claims = defaultdict(list)
        for tied in self.pairings.values():
            for pairing in tied:
                for position, name in pairing.tensors.items():
                    claims[name].append(TensorUse(pairing, position))
        return dict(claims)

    def factors(self) -> set[Path]:
        """Returns the paths of the factors `a` and `b` of every adapter."""
        paths = set()
        for adapters in self.adapters.values():
            for adapter in adapters:
                paths |= {adapter.a.path, adapter.b.path}
        return paths

    def skip_of(self, name: str) -> Skip | None:
        """Returns the first Skip that matches a tensor's name, or None."""
        for entry in self.entries:
            if isinstance(entry, Skip) and entry.name.match(name) is not None:
                return entry
        return None

    @property
    def problems(self) -> list[str]:
        """One message for each entry that does not fit, and each weight without a tensor."""
        return [*self.misfits, *map(describe_unmapped, self.unmapped)]


def entries_for(spec: Spec, mapping: str | None, leaves: Sequence[Leaf]) -> Sequence[Entry]:
    """Returns the entries of the chosen mapping.

    If the schema has no mapping, each leaf of the model gets a tensor named after its path.
    """
    if spec.mappings or mapping:
        return spec.mappings[choose(spec.mappings, mapping)]
    per_run = {each.name for each in spec.collections if not each.warm_start}
    paths = []
    for leaf in leaves:
        # Random state gets no tensor. An array of uint32 pairs may be data, so it counts as keys
        # only if it is one pair, or if its collection is not warm-started.
        is_raw_key = leaf.is_raw_key and (leaf.shape == (2,) or leaf.collection in per_run)
        if leaf.role in WEIGHTS or (leaf.role is Role.AUX and not (leaf.is_random or is_raw_key)):
            paths.append(leaf.path)
    return [Tensor(".".join(path), format_path(path)) for path in paths]


def describe_unmapped(leaf: Leaf) -> str:
    """Returns the message for a leaf that has no tensor, with the ways to fix that."""
    path = format_path(leaf.path)
    return f"{path}: {leaf.form} has no tensor; map it with a Tensor, or add `{Add(path)}`"


def require_fit(problems: Sequence[str], what: str) -> None:
    """Raises one MismatchError that lists the mapping's `problems` with `what`, if any."""
    if problems:
        message = f"The mapping does not fit {what}: {count(len(problems), 'problem')}."
        raise MismatchError(message + listing(problems, 30), problems)


def absent_ties(tied: Sequence[Pairing], names: Container[str]) -> list[Pairing]:
    """Returns those of a leaf's tied pairings whose tensors the files omit as duplicates.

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
    """Returns the path prefix of the leaves that an edit covers."""
    return as_prefix(format_path(edit.patterns().old))


def resolve_mapping(entries: Sequence[Entry], leaves: Sequence[Leaf]) -> Resolution:
    """Finds the tensors and adapters of each leaf, and whatever does not fit."""
    leaves = [leaf for leaf in leaves if _can_be_mapped(leaf)]
    result = Resolution(entries, leaves)
    spelled = {format_path(leaf.path): leaf for leaf in leaves}
    adds = [prefix_of(entry) for entry in entries if isinstance(entry, Add)]
    unpadded = _without_padding(result, spelled)
    mapped: set[Path] = set()
    factors: set[Path] = set()
    for entry in entries:
        if isinstance(entry, Tensor):
            found = _pair_all(result, entry, unpadded, adds)
            mapped |= found
        elif isinstance(entry, Lora):
            found = _adapt_all(result, entry, spelled)
            factors |= found
        else:
            continue
        if not found:
            result.unused.append(entry)
    added = _resolve_edits(result, mapped)
    _resolve_converts(result)
    _check_adjustments(result, mapped)

    for path in sorted(factors & mapped):
        result.misfits.append(
            f"{format_path(path)} is a factor of a Lora, and a Tensor maps it too"
        )
    for path in sorted(result.adapters.keys() - mapped):
        result.misfits.append(f"{format_path(path)} has a Lora, but no Tensor to merge it into")
    result.misfits += _clashes(result)

    accounted = mapped | added | factors
    for leaf in leaves:
        if leaf.role in WEIGHTS and leaf.path not in accounted:
            result.unmapped.append(leaf)
    return result


def _can_be_mapped(leaf: Leaf) -> bool:
    return leaf.role is not Role.EPHEMERAL and not dtypes.is_key(leaf.dtype)


def _without_padding(result: Resolution, leaves: Mapping[str, Leaf]) -> Mapping[str, Leaf]:
    """Returns the leaves, with each padded one cut to the shape that its tensors fill.

    It records those leaves in `result.padded`, and any Pad that does not fit in `result.misfits`.
    """
    pads = [entry for entry in result.entries if isinstance(entry, Pad)]
    if not pads:
        return leaves
    unpadded = dict(leaves)
    for text, leaf in leaves.items():
        covering = [pad for pad in pads if covers(pad.prefix, leaf.path)]
        if not covering or not _has_tensor(result, text):
            continue
        try:
            shape = _unpadded_shape(leaf, covering)
        except MisfitError as error:
            result.misfits.append(str(error))
            continue
        if shape != leaf.shape:
            unpadded[text] = leaf._replace(shape=shape)
            result.padded[leaf.path] = leaf
    return unpadded


def _has_tensor(result: Resolution, path: str) -> bool:
    """Returns whether a Tensor matches a path. A Pad ignores other leaves, such as factors."""
    tensors = [entry for entry in result.entries if isinstance(entry, Tensor)]
    return any(tensor.path.match(path) is not None for tensor in tensors)


def _unpadded_shape(leaf: Leaf, pads: Sequence[Pad]) -> dtypes.Shape:
    shape = list(leaf.shape)
    where = f"{format_path(leaf.path)}, {leaf.form}"
    pad_of_axis: dict[int, Pad] = {}
    for pad in pads:
        if not -len(shape) <= pad.axis < len(shape):
            raise MisfitError(f"{pad} does not fit {where}: it has no such axis")
        axis = pad.axis % len(shape)
        if axis in pad_of_axis:
            raise MisfitError(f"{pad_of_axis[axis]} and {pad} both pad one axis of {where}")
        if pad.size > shape[axis]:
            raise MisfitError(f"{pad} does not fit {where}: that axis is shorter than {pad.size}")
        pad_of_axis[axis] = pad
        shape[axis] = pad.size
    return tuple(shape)


def _resolve_converts(result: Resolution) -> None:
    """Records each leaf's Convert, in the resolution and in the leaf's pairings."""
    for entry in result.entries:
        if not isinstance(entry, Convert):
            continue
        for path, tied in result.pairings.items():
            if not covers(entry.prefix, path):
                continue
            if path in result.converts:
                first = result.converts[path]
                result.misfits.append(f"{first} and {entry} both convert {format_path(path)}")
            result.converts[path] = entry
            tied[:] = [pairing._replace(convert=entry) for pairing in tied]


def _check_adjustments(result: Resolution, mapped: Set[Path]) -> None:
    """Records a misfit for each Pad or Convert that covers no leaf with a tensor."""
    for entry in result.entries:
        if not isinstance(entry, Pad | Convert):
            continue
        covered = {leaf.path for leaf in result.leaves if covers(entry.prefix, leaf.path)}
        if not covered:
            result.misfits.append(_covers_nothing(result, entry, entry.prefix))
        elif covered.isdisjoint(mapped):
            result.misfits.append(f"{entry} covers no leaf that a Tensor maps")


def _covers_nothing(result: Resolution, entry: Entry, prefix: Path) -> str:
    """Returns the message for an entry that matches no leaf.

    That is an error, since a mistyped path would leave the intended leaf with wrong values.
    """
    prefixes = {format_path(leaf.path[: len(prefix)]) for leaf in result.leaves}
    return f"{entry} matches no leaf{did_you_mean(format_path(prefix), prefixes)}"


def _resolve_edits(result: Resolution, mapped: Set[Path]) -> set[Path]:
    """Checks each Add and Cast, and returns the leaves that an Add covers."""
    added = set()
    for entry in result.entries:
        if not isinstance(entry, Add | Cast):
            continue
        prefix = prefix_of(entry)
        covered = {leaf.path for leaf in result.leaves if covers(prefix, leaf.path)}
        if not covered and isinstance(entry, Cast):
            result.misfits.append(_covers_nothing(result, entry, prefix))
        elif not covered:
            result.unused.append(entry)
        elif isinstance(entry, Add):
            added |= covered
            if covered <= mapped:
                result.misfits.append(f"{entry} covers only leaves that a Tensor maps")
    return added


def _pair_all(
    result: Resolution, entry: Tensor, leaves: Mapping[str, Leaf], adds: Sequence[Path]
) -> set[Path]:
    """Pairs a Tensor with its leaves, and returns all that it matches, whether or not they fit."""
    exceptions = [prefix for prefix in adds if _is_exception(prefix, entry)]
    matched = set()
    splits = defaultdict(list)  # The leaves that share their tensors.
    for text, leaf in leaves.items():
        values = entry.path.match(text)
        if values is None or any_covers(exceptions, leaf.path):
            continue
        matched.add(leaf.path)
        carried = tuple(value for variable, value in values.items() if variable not in entry.split)
        splits[carried].append(Part(leaf, values))

    misfit_by_cause: dict[str, str] = {}
    for parts in splits.values():
        try:
            for pairing in pair(entry, parts):
                result.pairings.setdefault(pairing.leaf.path, []).append(pairing)
        except MisfitError as error:
            where = f"{format_path(parts[0].leaf.path)}, {parts[0].leaf.form}"
            misfit_by_cause.setdefault(str(error), f"{entry} does not fit {where}: {error}")
    result.misfits += misfit_by_cause.values()
    return matched


def _is_exception(add: Path, entry: Tensor) -> bool:
    """Returns whether an Add overrides an entry, as `Add("layers/3")` does "layers/{l}/w"."""
    for in_entry, in_add in zip(entry.path.text.split("/"), add, strict=False):
        if VARIABLE.search(in_entry) and "*" not in in_add:
            return True
    return False


def _adapt_all(result: Resolution, entry: Lora, leaves: Mapping[str, Leaf]) -> set[Path]:
    """Records the adapters of a Lora entry, and returns the factors that it matches."""
    factors = set()
    for text, kernel in leaves.items():
        values = entry.kernel.match(text)
        if values is None:
            continue
        a = leaves.get(entry.a.fill(values))
        b = leaves.get(entry.b.fill(values))
        if a and b:
            factors |= {a.path, b.path}
            _add_adapter(result, entry, kernel, a, b)
        elif a:
            factors.add(a.path)
            result.misfits.append(f"{entry}: no leaf is {entry.b.fill(values)}")
        elif b:
            factors.add(b.path)
            result.misfits.append(f"{entry}: no leaf is {entry.a.fill(values)}")
    return factors


def _add_adapter(result: Resolution, entry: Lora, kernel: Leaf, a: Leaf, b: Leaf) -> None:
    path = format_path(kernel.path)
    adapters = result.adapters.setdefault(kernel.path, [])
    batch = _batch_axes(kernel, a, b)
    if batch is None:
        result.misfits.append(f"{entry}: {a.form} @ {b.form} is not {path}, {kernel.form}")
    elif any(other.a == a and other.b == b for other in adapters):
        result.misfits.append(f"{entry} would merge the adapter of {path} a second time")
    else:
        adapters.append(Adapter(a, b, entry.scale, batch))


def _batch_axes(kernel: Leaf, a: Leaf, b: Leaf) -> int | None:
    """Returns how many leading axes the leaves share, or None if `a @ b` does not fit.

    It is 1 for a kernel (12, 8, 4) of 12 scanned layers, with `a` (12, 8, 2) and `b` (12, 2, 4).
    """
    if not dtypes.is_floating(kernel.dtype):
        return None
    for batch in range(min(len(a.shape), len(b.shape)) - 1):
        same_batch = a.shape[:batch] == b.shape[:batch] == kernel.shape[:batch]
        same_rank = a.shape[-1] == b.shape[batch]
        rows = math.prod(a.shape[batch:-1])
        columns = math.prod(b.shape[batch + 1 :])
        if same_batch and same_rank and _flattens_to(kernel.shape[batch:], rows, columns):
            return batch
    return None


def _flattens_to(shape: dtypes.Shape, rows: int, columns: int) -> bool:
    """Returns whether a shape flattens to (rows, columns), as one with an axis of heads may."""
    for cut in range(len(shape) + 1):
        if math.prod(shape[:cut]) == rows and math.prod(shape[cut:]) == columns:
            return True
    return False


def _clashes(result: Resolution) -> list[str]:
    """Returns a message for each two entries that claim the same tensor or leaf without a tie.

    Entries tie weights by writing the shared name, or the shared path, the same way.
    """
    clashes: dict[tuple[int, int], str] = {}  # One message for each pair of entries.

    def report(first: Entry, second: Entry, what: str) -> None:
        clashes.setdefault((id(first), id(second)), f"{first} and {second} both claim {what}")

    for name, claims in result.by_tensor().items():
        first = claims[0].pairing
        skip = result.skip_of(name)
        if skip:
            report(first.entry, skip, name)
        for claim in claims[1:]:
            other = claim.pairing
            same_part = other.entry is first.entry and other.window == first.window
            if other.leaf is first.leaf or same_part:
                report(first.entry, other.entry, name)
            elif other.entry.name.outline != first.entry.name.outline:
                report(first.entry, other.entry, f"{name}. To tie weights, give both the same name")
            elif other.shape != first.shape:
                report(first.entry, other.entry, f"{name}, with different shapes")
    for path, (first, *tied) in result.pairings.items():
        for other in tied:
            if other.entry.path.outline != first.entry.path.outline:
                advice = "To tie weights, give both the same path"
                report(first.entry, other.entry, f"{format_path(path)}. {advice}")
    return list(clashes.values())
