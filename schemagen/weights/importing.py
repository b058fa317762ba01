"""Presents published weights to a restore, through a mapping."""

from collections.abc import Container, Sequence
from dataclasses import replace

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.base import Reader
from schemagen.checkpoint.restore.base import Base
from schemagen.checkpoint.restore.origins import Copy, Origin
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.mapping.entries import Entry, choose
from schemagen.plan.spec import Role, Spec
from schemagen.weights.mapping.matching import match
from schemagen.weights.mapping.resolution import entries_for, resolve_mapping
from schemagen.weights.published import (
    is_published,
    logical_tensors,
    open_published,
    peft,
    private_files,
)
from schemagen.weights.published.reader import SafetensorsReader


def needs_mapping(base: Base) -> bool:
    """Returns whether `base` names published weights, and not a checkpoint."""
    return base.mapping is not None or is_published(base.directory)


def open_origin(base: Base, spec: Spec, wanted: Inventory, edits: Sequence[Edit]) -> Origin:
    published = open_published(base.directory)
    entries = _entries(base, spec, wanted, published.forms)
    resolution = resolve_mapping(entries, wanted.leaves)
    name = str(base.directory)
    files = logical_tensors(published, resolution)
    if not spec.mappings and not resolution.by_tensor().keys() & files.forms.keys():
        choose(spec.mappings, None)  # They are no export of this state, so they need a mapping.
    found = match(entries, wanted.leaves, files.forms, name, edits, files.scaled.keys())
    leaves, all_edits = list(found.leaves), found.edits
    reader: Reader = SafetensorsReader(files, found.pairings)
    if base.adapter is not None:
        factors = peft.read_factors(base.adapter, resolution, files)
        all_edits = (*peft.casts_of(factors, resolution, edits, base.adapter), *all_edits)
        for path, factor in factors.items():
            leaves.append(Leaf(path, factor.shape, str(factor.dtype), role=None, disk=path))
        reader = peft.WithFactors(reader, factors)
    return Origin(
        name,
        # The mapping is written for today's leaves, so no migration applies.
        Manifest(replace(wanted, leaves=tuple(leaves))),
        open=lambda: reader,
        copy=Copy(files.folder),
        edits=all_edits,
        part={leaf.path for leaf in leaves},
        private_files=private_files(base.directory, files),
    )


def gives_trained_leaves(base: Base, spec: Spec, wanted: Inventory) -> bool:
    """Whether its mapping fills more than the Frozen leaves."""
    tensors = () if spec.mappings else open_published(base.directory).forms
    entries = _entries(base, spec, wanted, tensors)
    resolution = resolve_mapping(entries, wanted.leaves)
    given = set(resolution.pairings)
    if base.adapter is not None:
        given |= resolution.factors()
    return any(leaf.path in given and leaf.role is not Role.FROZEN for leaf in resolution.leaves)


def _entries(base: Base, spec: Spec, wanted: Inventory, tensors: Container[str]) -> Sequence[Entry]:
    """Returns the mapping. Weights without one fill only those Aux leaves that they have."""
    leaves = [x for x in wanted.leaves if x.role is not Role.AUX or ".".join(x.path) in tensors]
    return entries_for(spec, base.mapping, leaves)
