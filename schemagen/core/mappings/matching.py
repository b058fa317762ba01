"""Holds a mapping against the tensors of some files, and presents them to the planner as leaves."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from schemagen.core import dtypes
from schemagen.core.dtypes import Shape
from schemagen.core.edits import Add, Cast, Drop, Edit, Resize
from schemagen.core.errors import UsageError
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.draft import generalize
from schemagen.core.mappings.entries import Entry, Skip, Tensor
from schemagen.core.mappings.pairing import Pairing
from schemagen.core.mappings.resolution import Resolution, prefix_of, require_fit, resolve_mapping
from schemagen.core.paths import Path, covers, spell
from schemagen.core.pathtree import PathTree

_MAX_EXPLAINED = 50


class Form(NamedTuple):
    shape: Shape
    dtype: str


class Pairings(NamedTuple):
    leaves: tuple[Leaf, ...]  # As the files hold them.
    pairings: Mapping[Path, Sequence[Pairing]]
    edits: tuple[Edit, ...]  # For the planner.


def match(
    entries: Sequence[Entry],
    wanted: Sequence[Leaf],
    tensors: Mapping[str, Form],
    where: str,
    edits: Sequence[Edit] = (),
) -> Pairings:
    for edit in edits:
        if not isinstance(edit, Add | Cast | Drop | Resize):
            raise UsageError(f"{edit} cannot go with a mapping; change the mapping instead.")

    reach = {
        k: _covered([x for x in edits if isinstance(x, k)], wanted) for k in (Add, Drop, Resize)
    }
    for edit in edits:
        if isinstance(edit, Cast) and not _covered([edit], wanted):
            raise UsageError(f"{edit} matches no leaf of the target.")

    def covered(kind: type[Add | Drop | Resize], leaf: Leaf) -> bool:
        return leaf.path in reach[kind]

    resolution = resolve_mapping(entries, wanted)
    if any(isinstance(edit, Resize) for edit in edits):
        shapes = {
            path: first.leaf_shape_for(tensors[name].shape)
            for path, (first, *_) in resolution.pairings.items()
            for name in list(first.tensors.values())[:1]
            if name in tensors and covered(Resize, first.leaf)
        }
        resolution = resolve_mapping(
            entries, [x._replace(shape=shapes.get(x.path, x.shape)) for x in wanted]
        )
    resolution.unmapped = [leaf for leaf in resolution.unmapped if not covered(Add, leaf)]

    problems, leaves, pairings = resolution.problems, [], {}
    for path, tied in resolution.pairings.items():
        # Files leave out one of two tied tensors.
        held = [x for x in tied if any(name in tensors for name in x.tensors.values())]
        if not held and covered(Add, tied[0].leaf) and not covered(Drop, tied[0].leaf):
            continue
        pairings[path] = held = held or tied[:1]
        kinds = {
            tensors[name].dtype for x in held for name in x.tensors.values() if name in tensors
        }
        if not covered(Drop, held[0].leaf):
            problems += [problem for pairing in held for problem in _faults(pairing, tensors)]
        if len(kinds) > 1:
            problems.append(f"{spell(path)}: its tensors mix {' and '.join(sorted(kinds))}")
        leaf = held[0].leaf  # Even if it is Frozen here, the files hold its values.
        leaves.append(Leaf(path, leaf.shape, min(kinds, default=""), role=None, disk=path))

    types = {leaf.path: leaf.dtype for leaf in resolution.leaves}
    casts = [(prefix_of(x), x.dtype) for x in (*entries, *edits) if isinstance(x, Cast)]
    allowed = []
    for leaf in leaves:
        dtype = types[leaf.path]
        if not leaf.dtype or dtypes.interchangeable(leaf.dtype, dtype):
            continue
        cast = Cast(spell(leaf.path), dtypes.PYTHON_SCALARS.get(dtype, dtype))
        if dtypes.widens(leaf.dtype, dtype) or any(
            covers(prefix, leaf.path) for prefix, to in casts if to == dtype
        ):
            allowed.append(cast)
        elif not covered(Drop, leaf):
            problems.append(
                f"{spell(leaf.path)} is {dtype}, which cannot hold every {leaf.dtype} of its "
                f"tensor; if rounding is meant, add `{cast}`"
            )
    if not resolution.misfits:  # An entry that does not fit leaves its tensors without a leaf.
        problems += unaccounted(resolution, tensors)
    require_fit(list(dict.fromkeys(problems)), where)
    return Pairings(
        tuple(leaves), pairings, (*allowed, *(x for x in edits if not isinstance(x, Cast)))
    )


def _covered(edits: Iterable[Edit], leaves: Sequence[Leaf]) -> set[Path]:
    remaining = PathTree((leaf.path, leaf) for leaf in leaves)
    return {found.path for edit in edits for found in remaining.take(prefix_of(edit))}


def _faults(pairing: Pairing, tensors: Mapping[str, Form]) -> list[str]:
    path, names = spell(pairing.leaf.path), pairing.tensors.values()
    if missing := [name for name in names if name not in tensors]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        unlisted = [x for x in pairing.entry.stacked if x not in pairing.entry.values]
        hint = (
            f"; if they do not count from 0, list them as {unlisted[0]}=[...]" if unlisted else ""
        )
        return [f"{path} needs the tensor {missing[0]}{more}, which the files lack{hint}"]
    return [
        f"{name} is {dtypes.describe(*tensors[name])}, but {pairing.entry} needs "
        f"{list(pairing.shape)} for {path}, {pairing.leaf.form}"
        for name in names
        if tensors[name].shape != pairing.shape
    ][:1]


def unaccounted(resolution: Resolution, names: Iterable[str]) -> list[str]:
    """Each kind of tensor that no entry takes, with the nearest entry and the line to add."""
    claimed, kinds = resolution.by_tensor(), defaultdict(list)
    for name in names:
        if name not in claimed and not resolution.skip_of(name):
            kinds[generalize(name, ".")].append(name)
    entries = {x.name.text: x for x in resolution.entries if isinstance(x, Tensor | Skip)}
    lines = []
    for number, (kind, (name, *more)) in enumerate(kinds.items()):
        line = f"{name}{f' and {len(more)} more like it' if more else ''}: no leaf takes it"
        if number < _MAX_EXPLAINED:
            matching = [text for text, x in entries.items() if x.name.match(name) is not None]
            for text in matching[:1] or difflib.get_close_matches(kind, entries, n=1, cutoff=0):
                line += f"; the nearest entry is {entries[text]}"
                line += ", but the state has no place for this one" if matching else ""
            line += f". Map it, or add `{Skip(name if matching else kind)}`"
        lines.append(line)
    return lines
