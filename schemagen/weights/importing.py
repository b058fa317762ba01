"""Presents published weights to a restore as the leaves of a checkpoint, through a mapping.

This module implements `WeightsReader`. It settles which leaves the weights fill, and `reader.py`
reads their values. A tensor's *form* is its shape and dtype.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.base import Reader
from schemagen.checkpoint.restore.options import Base
from schemagen.checkpoint.restore.origins import Origin, StoredCopy
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.mappings import Entry, no_mapping_error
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
from schemagen.weights.reader import SafetensorsReader


def needs_mapping(base: Base) -> bool:
    """Returns whether `base` names published weights, and not a checkpoint."""
    return base.mapping is not None or is_published(base.directory)


def open_origin(base: Base, spec: Spec, wanted: Inventory, edits: Sequence[Edit]) -> Origin:
    """Opens the published weights of `base`, and any adapter, as the origin of a restore."""
    published = open_published(base.directory)
    entries = _entries(base, spec, wanted, published.forms)
    resolution = resolve_mapping(entries, wanted.leaves)
    files = logical_tensors(published, resolution)  # FP8 codes and their scales become one tensor.
    if not spec.mappings and resolution.by_tensor().keys().isdisjoint(files.forms):
        # No tensor is named like a leaf, so this is no export of the same state.
        raise no_mapping_error()

    name = str(base.directory)
    matched = match(entries, wanted.leaves, files.forms, name, edits, files.scaled.keys())
    leaves = list(matched.leaves)
    all_edits = matched.edits
    reader: Reader = SafetensorsReader(files, matched.pairings)
    if base.adapter is not None:
        factors = peft.read_factors(base.adapter, resolution, files)
        factor_casts = peft.casts_of(factors, resolution, edits, base.adapter)
        all_edits = (*factor_casts, *all_edits)
        for path, factor in factors.items():
            leaves.append(Leaf(path, factor.shape, str(factor.dtype), role=None, disk=path))
        reader = peft.WithFactors(reader, factors)

    # The mapping is written for today's leaves, so no migration applies.
    manifest = Manifest(replace(wanted, leaves=tuple(leaves)))
    return Origin(
        name,
        manifest,
        open=lambda: reader,
        copy=StoredCopy(files.folder),
        edits=all_edits,
        only_leaves={leaf.path for leaf in leaves},
        private_files=private_files(base.directory, files),
    )


def gives_trained_leaves(base: Base, spec: Spec, wanted: Inventory) -> bool:
    """Returns whether the mapping of `base` fills any leaf that is not Frozen."""
    tensors: Container[str] = ()
    if not spec.mappings:  # A declared mapping tells without opening the files.
        tensors = open_published(base.directory).forms
    entries = _entries(base, spec, wanted, tensors)
    resolution = resolve_mapping(entries, wanted.leaves)
    filled = set(resolution.pairings)
    if base.adapter is not None:
        filled |= resolution.factors()
    return any(leaf.path in filled and leaf.role is not Role.FROZEN for leaf in resolution.leaves)


def _entries(base: Base, spec: Spec, wanted: Inventory, tensors: Container[str]) -> Sequence[Entry]:
    """Returns the entries of the mapping.

    Without a declared mapping, an Aux leaf gets an entry only if `tensors` has its name.
    """
    leaves = []
    for leaf in wanted.leaves:
        if leaf.role is not Role.AUX or ".".join(leaf.path) in tensors:
            leaves.append(leaf)
    return entries_for(spec, base.mapping, leaves)
