"""How a life has left its runs: the latest step of each, whoever wrote it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from schemagen import hosts
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.origins import Copy, read_copy
from schemagen.plan.dtypes import OPAQUE
from schemagen.state import folders
from schemagen.storage import listing, names
from schemagen.storage.files import locate
from schemagen.storage.listing import Found
from schemagen.storage.run import Run
from schemagen.tools.check_resume.lives import PLACEHOLDER

Ends = dict[str, tuple[int, Manifest]]  # By the run's name.


def runs_in(folder: Path) -> Iterator[tuple[str, Run]]:
    """Each with the name that the user knows it by."""
    for parent, children, _ in os.walk(folder):
        numbered = [name for name in children if names.saved_under(name) is not None]
        run = Run(parent)
        steps = [name for name in numbered if _is_step(run, name)]
        children[:] = [name for name in children if name not in steps and not _is_draft(name)]
        if steps:
            yield PLACEHOLDER + parent.removeprefix(str(folder)), run


def _is_step(run: Run, name: str) -> bool:
    return listing.is_checkpoint(run.place / name, (run.place / name).list())


def _is_draft(name: str) -> bool:
    return names.STAGING_SUFFIX in name


def ends_of(folder: Path) -> Ends:
    ends = {}
    for name, run in runs_in(folder):
        latest = run.latest()
        if latest is not None and not _is_local(latest):
            ends[name] = latest.number, summarize_step(Path(latest.place.url))
    return ends


def summarize_step(step: Path) -> Manifest:
    """Another writer's step gets its checksums here, from a few chunks at a time."""
    place = locate(step)
    origin = read_copy(Copy(place), lambda origin: origin, hosts.alone)
    manifest = origin.manifest
    if manifest.inventory.has_checksums:
        return manifest
    from schemagen.tools.sharing.leaf_values import StoredLeaf, checksum_of  # They import JAX.

    inventory = manifest.without_plain_items()
    reader = origin.open()
    sums = {}
    for leaf in inventory.leaves:
        if leaf.dtype != OPAQUE and 0 not in leaf.shape:
            sums[leaf.path] = checksum_of(StoredLeaf(origin, reader, leaf), leaf.shape)
    leaves = tuple(leaf._replace(checksum=sums.get(leaf.path)) for leaf in inventory.leaves)
    extras = dict(manifest.extras)
    for name, extra in manifest.extras.items():
        if extra.kind == "item":
            extras[name] = replace(
                extra, states=[folders.digests(folders.read(place / name, extra))]
            )
    return replace(manifest, inventory=replace(inventory, leaves=leaves), extras=extras)


def _is_local(step: Found) -> bool:
    return "process_metadata" in (step.place.list() or {})
