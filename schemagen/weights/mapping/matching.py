"""Checks a mapping against the tensors in some files, and gives them to the planner as leaves."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from schemagen.errors import UsageError
from schemagen.plan import dtypes
from schemagen.plan.dtypes import Shape
from schemagen.plan.edits import Add, Cast, Drop, Edit, Resize
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import Entry, Skip, Tensor
from schemagen.plan.paths import Path, PathTree, any_covers, format_path
from schemagen.weights.draft import generalize
from schemagen.weights.mapping.pairing import Pairing
from schemagen.weights.mapping.resolution import (
    Resolution,
    absent_ties,
    prefix_of,
    require_fit,
    resolve_mapping,
)

_MAX_EXPLAINED = 50  # Only this many unmapped kinds of tensor get advice.
_SCALED = "scaled FP8 value"  # Stands in for a dtype in `_Types.precision`, and in messages.

_EditT = TypeVar("_EditT", bound=Edit)


class Form(NamedTuple):
    """The shape and dtype of a tensor."""

    shape: Shape
    dtype: str


class Pairings(NamedTuple):
    """The result of `match`: the stored leaves, their tensors, and the edits to restore them."""

    leaves: tuple[Leaf, ...]  # As the files hold them.
    pairings: Mapping[Path, Sequence[Pairing]]
    edits: tuple[Edit, ...]  # For the planner.


class _Types(NamedTuple):
    """The dtypes of one leaf's tensors. Both are empty if the files lack the tensors."""

    read_as: str
    precision: str  # What the leaf must be able to hold, unless a Cast lets it round. "" passes.


class _Edited(NamedTuple):
    """The wanted leaves that the caller's edits cover."""

    added: set[Path]
    dropped: set[Path]
    resized: set[Path]


def match(
    entries: Sequence[Entry],
    wanted: Sequence[Leaf],
    tensors: Mapping[str, Form],
    where: str,
    edits: Sequence[Edit] = (),
    scaled: Set[str] = frozenset(),
) -> Pairings:
    """Pairs each wanted leaf with its tensors, or raises one error that lists every problem.

    The `scaled` tensors are stored quantised to FP8, and are read multiplied by their scales.
    """
    _check_edits(edits, wanted)
    edited = _Edited(
        added=_covered(_of_kind(Add, edits), wanted),
        dropped=_covered(_of_kind(Drop, edits), wanted),
        resized=_covered(_of_kind(Resize, edits), wanted),
    )
    resolution = resolve_mapping(entries, wanted)
    if edited.resized:
        resized = _with_stored_shapes(wanted, edited.resized, resolution, tensors)
        resolution = resolve_mapping(entries, resized)
    resolution.unmapped = [leaf for leaf in resolution.unmapped if leaf.path not in edited.added]

    problems = list(resolution.problems)
    pairings = _pairings_to_read(resolution, tensors, edited)
    wanted_dtypes = {leaf.path: leaf.dtype for leaf in resolution.leaves}
    may_round_to = defaultdict(list)
    for cast in _of_kind(Cast, [*entries, *edits]):
        may_round_to[cast.dtype].append(prefix_of(cast))

    leaves = []
    casts = []
    for path, tied in pairings.items():
        dtype = wanted_dtypes[path]
        stored = _stored_types(tied, tensors, scaled, problems)
        if tied[0].convert and stored.read_as:
            stored = _converted_types(stored, dtype)
        # The stored leaf has no role, since the files hold even a Frozen leaf's values.
        leaves.append(Leaf(path, tied[0].leaf.shape, stored.read_as, role=None, disk=path))
        cast = Cast(format_path(path), dtypes.PYTHON_SCALARS.get(dtype, dtype))
        if not _is_held_by(stored.precision, dtype) and not any_covers(may_round_to[dtype], path):
            if path not in edited.dropped:
                problems.append(_rounding_problem(path, stored.precision, dtype, cast))
        elif stored.read_as and not dtypes.interchangeable(stored.read_as, dtype):
            casts.append(cast)
        if path not in edited.dropped:
            problems += _misfits(tied, tensors)

    if not resolution.misfits:  # Else the tensors of a faulty entry would be reported too.
        problems += unaccounted(resolution, tensors)
    require_fit(list(dict.fromkeys(problems)), where)

    padding = [Resize(format_path(path)) for path in resolution.padded if path in pairings]
    other_edits = [edit for edit in edits if not isinstance(edit, Cast)]
    return Pairings(tuple(leaves), pairings, (*casts, *padding, *other_edits))


def _check_edits(edits: Sequence[Edit], wanted: Sequence[Leaf]) -> None:
    for edit in edits:
        if not isinstance(edit, Add | Cast | Drop | Resize):
            raise UsageError(f"{edit} cannot go with a mapping; change the mapping instead.")
    for cast in _of_kind(Cast, edits):
        if not _covered([cast], wanted):
            raise UsageError(f"{cast} matches no leaf of the target.")


def _of_kind(kind: type[_EditT], declared: Iterable[object]) -> list[_EditT]:
    return [edit for edit in declared if isinstance(edit, kind)]


def _covered(edits: Sequence[Edit], leaves: Sequence[Leaf]) -> set[Path]:
    """Returns the paths of the leaves that any of the edits covers."""
    covered: set[Path] = set()
    if not edits:
        return covered
    remaining = PathTree((leaf.path, leaf) for leaf in leaves)
    for edit in edits:
        covered.update(found.path for found in remaining.take(prefix_of(edit)))
    return covered


def _with_stored_shapes(
    wanted: Sequence[Leaf], resized: Set[Path], resolution: Resolution, tensors: Mapping[str, Form]
) -> list[Leaf]:
    """Returns the wanted leaves, with the `resized` ones in the shape that their tensors give."""
    leaves = []
    for leaf in wanted:
        if leaf.path in resized and leaf.path in resolution.pairings:
            pairing = resolution.pairings[leaf.path][0]
            names = list(pairing.tensors.values())
            if names and names[0] in tensors:
                leaf = leaf._replace(shape=pairing.leaf_shape_for(tensors[names[0]].shape))
        leaves.append(leaf)
    return leaves


def _pairings_to_read(
    resolution: Resolution, tensors: Mapping[str, Form], edited: _Edited
) -> dict[Path, list[Pairing]]:
    """Returns the pairings that the files must satisfy, without absent ties and added leaves."""
    pairings = {}
    for path, tied in resolution.pairings.items():
        if _present(tied, tensors):
            absent = absent_ties(tied, tensors)
            pairings[path] = [pairing for pairing in tied if pairing not in absent]
        elif path not in edited.added or path in edited.dropped:
            # The files have nothing for this leaf. One pairing lets an error name the missing
            # tensor, or gives a Drop something to match.
            pairings[path] = tied[:1]
    return pairings


def _present(tied: Sequence[Pairing], tensors: Mapping[str, Form]) -> list[str]:
    """Returns the names of a leaf's tensors that the files hold."""
    names = []
    for pairing in tied:
        names += [name for name in pairing.tensors.values() if name in tensors]
    return names


def _stored_types(
    tied: Sequence[Pairing], tensors: Mapping[str, Form], scaled: Set[str], problems: list[str]
) -> _Types:
    """Returns the dtypes of a leaf's tensors, and adds to `problems` if they are mixed."""
    names = _present(tied, tensors)
    plain = sorted({tensors[name].dtype for name in names if name not in scaled})
    if len(plain) > 1:
        problems.append(f"{format_path(tied[0].leaf.path)}: its tensors mix {' and '.join(plain)}")
    if scaled.isdisjoint(names):
        dtype = min(plain, default="")
        return _Types(read_as=dtype, precision=dtype)
    if plain and not _is_held_by(plain[0], "float32"):
        problems.append(f"{format_path(tied[0].leaf.path)}: its tensors mix FP8 and {plain[0]}")
    # An FP8 code has at most four significant bits, so `_SCALED` lets a 16-bit leaf take it too.
    return _Types(read_as="float32", precision=min(plain, default=_SCALED))


def _converted_types(stored: _Types, wanted: str) -> _Types:
    """Returns the dtypes of a leaf that has a Convert.

    A Convert computes floats in at least float32. Unless both sides are floats, precision is not
    checked here: the values that the function returns decide.
    """
    wanted = dtypes.PYTHON_SCALARS.get(wanted, wanted)
    if not dtypes.is_floating(wanted):
        return _Types(read_as=wanted, precision="")
    read_as = "float64" if "float64" in (stored.read_as, wanted) else "float32"
    if not dtypes.is_floating(stored.read_as):
        return _Types(read_as, precision="")
    return _Types(read_as, stored.precision)


def _is_held_by(stored: str, wanted: str) -> bool:
    """Returns whether a leaf of dtype `wanted` may take a `stored` tensor without a Cast."""
    if stored == _SCALED:
        return wanted in ("bfloat16", "float16", "float32", "float64")
    return not stored or dtypes.interchangeable(stored, wanted) or dtypes.widens(stored, wanted)


def _rounding_problem(path: Path, stored: str, wanted: str, cast: Cast) -> str:
    return (
        f"{format_path(path)} is {wanted}, which cannot hold every {stored} of its tensor; "
        f"if rounding is meant, add `{cast}`"
    )


def _misfits(tied: Sequence[Pairing], tensors: Mapping[str, Form]) -> list[str]:
    misfits = []
    for pairing in tied:
        misfit = _missing_tensors(pairing, tensors) or _wrong_shape(pairing, tensors)
        if misfit:
            misfits.append(misfit)
    return misfits


def _missing_tensors(pairing: Pairing, tensors: Mapping[str, Form]) -> str | None:
    missing = [name for name in pairing.tensors.values() if name not in tensors]
    if not missing:
        return None
    message = f"{format_path(pairing.leaf.path)} needs the tensor {missing[0]}"
    if len(missing) > 1:
        message += f" and {len(missing) - 1} more"
    message += ", which the files lack"
    for variable in pairing.entry.stacked:
        if variable not in pairing.entry.values:
            return f"{message}; if they do not count from 0, list them as {variable}=[...]"
    return message


def _wrong_shape(pairing: Pairing, tensors: Mapping[str, Form]) -> str | None:
    for name in pairing.tensors.values():
        form = tensors[name]
        if form.shape != pairing.shape:
            return (
                f"{name} is {dtypes.describe(form.shape, form.dtype)}, but {pairing.entry} needs "
                f"{list(pairing.shape)} for {format_path(pairing.leaf.path)}, {pairing.leaf.form}"
            )
    return None


def unaccounted(resolution: Resolution, names: Iterable[str]) -> list[str]:
    """Returns a message for each kind of tensor in `names` that no entry maps or skips.

    A message names the entry with the most similar name, and the line to add.
    """
    claimed = resolution.by_tensor()
    strays_by_kind = defaultdict(list)
    for name in names:
        if name not in claimed and not resolution.skip_of(name):
            strays_by_kind[generalize(name, ".")].append(name)

    entries: dict[str, Tensor | Skip] = {}
    for entry in resolution.entries:
        if isinstance(entry, Tensor | Skip):
            entries[entry.name.text] = entry

    lines: list[str] = []
    for kind, strays in strays_by_kind.items():
        line = strays[0]
        if len(strays) > 1:
            line += f" and {len(strays) - 1} more like it"
        line += ": no leaf takes it"
        if len(lines) < _MAX_EXPLAINED:
            line += _advice_for_stray(strays[0], kind, entries)
        lines.append(line)
    return lines


def _advice_for_stray(name: str, kind: str, entries: Mapping[str, Tensor | Skip]) -> str:
    for entry in entries.values():
        if entry.name.match(name) is not None:
            return (
                f"; the nearest entry is {entry}, but the state has no place for this one. "
                f"Map it, or add `{Skip(name)}`"
            )
    advice = f". Map it, or add `{Skip(kind)}`"
    nearest = difflib.get_close_matches(kind, entries, n=1, cutoff=0)
    if nearest:
        return f"; the nearest entry is {entries[nearest[0]]}{advice}"
    return advice
