"""Finds where two attempts first differ, from their commits and their last checkpoints."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from schemagen import hosts
from schemagen.checkpoint.journal import Event
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.origins import StoredCopy, read_copy
from schemagen.errors import listing
from schemagen.plan.dtypes import OPAQUE
from schemagen.plan.paths import format_path
from schemagen.state.tagged import file_digests, read_folder
from schemagen.storage import names
from schemagen.storage.files import locate
from schemagen.storage.listing import StepFolder, is_checkpoint
from schemagen.storage.run import Run
from schemagen.tools.check_resume.attempts import PLACEHOLDER


class StepKey(NamedTuple):
    """Identifies one commit of a trainer, by its run and its step."""

    run: str
    step: int
    repeat: int  # How often the step was saved before: 0, unless the trainer has rolled back.


class Commit(Protocol):
    """A checkpoint that a trainer has committed, as its journal or its folder shows it."""

    def manifest(self) -> Manifest: ...


Commits = Mapping[StepKey, Commit]  # In the order in which they were made.


class Divergence(NamedTuple):
    """What differs at one step. Each line names a leaf, an extra or a metric."""

    key: StepKey
    leaves: list[str]
    extras: list[str]
    metrics: list[str]


class _LoaderState(NamedTuple):
    """The state of one data loader at one step."""

    name: str
    digest: int  # Only a hash, since the states of all steps could fill the memory.


def by_key(commits: Sequence[Event]) -> Commits:
    """Returns the commits by their keys, in the order in which they were made."""
    seen: Counter[tuple[str, int]] = Counter()
    keyed = {}
    for commit in commits:
        keyed[StepKey(commit.run, commit.step, seen[commit.run, commit.step])] = commit
        seen[commit.run, commit.step] += 1
    return keyed


def steps_by_run(commits: Commits) -> dict[str, list[int]]:
    """Returns the steps that each run has committed, in order."""
    steps: dict[str, list[int]] = {}
    for key in commits:
        steps.setdefault(key.run, []).append(key.step)
    return steps


def first_divergence(
    expected: Commits, found: Commits, ignored: Collection[str], recounted: Collection[str] = ()
) -> Divergence | None:
    """Returns the first difference among the steps that both sides have committed, if any.

    `ignored` names extras and metrics. A loader in `recounted` (see `recounted_loaders`) is
    listed only if something else differs too.
    """
    for key, commit in expected.items():
        if key not in found:
            continue
        divergence = diverge(key, commit.manifest(), found[key].manifest(), ignored, recounted)
        if divergence is not None:
            return divergence
    return None


def diverge(
    key: StepKey,
    first: Manifest,
    second: Manifest,
    ignored: Collection[str],
    recounted: Collection[str],
) -> Divergence | None:
    """Returns what differs between two manifests of the step `key`, or None if nothing does."""
    leaves = leaf_differences(first, second)
    extras = _differences(_extras(first), _extras(second), ignored)
    metrics = _differences(_metrics(first), _metrics(second), ignored, with_values=True)
    if leaves or metrics or set(extras).difference(recounted):
        return Divergence(key, leaves, extras, metrics)
    return None


def leaf_differences(first: Manifest, second: Manifest) -> list[str]:
    """Returns a line for each leaf whose shape, dtype or checksum differs."""
    return _differences(_leaves(first), _leaves(second))


def recounted_loaders(expected: Commits, found: Commits) -> set[str]:
    """Returns the loaders whose state differs, but is never one that belongs to another step.

    Such a difference may be harmless: after `load_state_dict`, Hugging Face's loaders yield the
    same batches but count them differently. But if a loader has at step 30 the state that
    `expected` has at step 10, it has started again, and is not returned.
    """
    states_by_step = {key: _loaders(commit.manifest()) for key, commit in expected.items()}
    known = set().union(*states_by_step.values())
    differing: set[_LoaderState] = set()
    for key in expected.keys() & found.keys():
        differing |= _loaders(found[key].manifest()) - states_by_step[key]
    misplaced = {state.name for state in differing & known}
    return {state.name for state in differing} - misplaced


def _loaders(manifest: Manifest) -> set[_LoaderState]:
    states = set()
    for name, text in _extras(manifest).items():
        if manifest.extras[name].kind == "loader":
            states.add(_LoaderState(name, hash(text)))
    return states


def _leaves(manifest: Manifest) -> dict[str, str]:
    leaves = manifest.inventory.leaves
    return {format_path(leaf.path): f"{leaf.form} {leaf.checksum}" for leaf in leaves}


def _extras(manifest: Manifest) -> dict[str, str]:
    extras = manifest.extras
    return {name: json.dumps(vars(extras[name]), sort_keys=True) for name in extras}


def _metrics(manifest: Manifest) -> dict[str, str]:
    """Returns the metrics as text, in which NaN equals itself and -0.0 is not 0.0."""
    return {name: repr(value) for name, value in manifest.notes.metrics.items()}


def _differences(
    expected: Mapping[str, str],
    found: Mapping[str, str],
    ignored: Collection[str] = (),
    *,
    with_values: bool = False,
) -> list[str]:
    lines = []
    for name in {**expected, **found}:
        if name in ignored or expected.get(name) == found.get(name):
            continue
        if name not in found:
            lines.append(f"{name} is missing")
        elif name not in expected:
            lines.append(f"{name} is new")
        elif with_values:
            lines.append(f"{name} is {found[name]}, not {expected[name]}")
        else:
            lines.append(name)
    return lines


def name_of(run: str, step: int) -> str:
    """Names a step for a message, with its run unless that is `{run}` itself."""
    if run == PLACEHOLDER:
        return f"step {step}"
    return f"step {step} of {run}"


def describe(divergence: Divergence) -> str:
    """Returns the lines that tell the user what differs."""
    lines = [f"The first to differ is {name_of(divergence.key.run, divergence.key.step)}."]
    parts = {
        "Leaves": divergence.leaves,
        "Extras": divergence.extras,
        "Metrics": divergence.metrics,
    }
    for title, differing in parts.items():
        if differing:
            lines.append(f"{title}:{listing(differing, 10)}")
    return "\n".join(lines)


Ends = dict[str, tuple[int, Manifest]]  # By the run's name.


def runs_in(folder: Path) -> Iterator[tuple[str, Run]]:
    """Yields each run below `folder`, with the name that the user knows it by."""
    for parent, children, _ in os.walk(folder):
        numbered = [name for name in children if names.saved_under(name) is not None]
        run = Run(parent)
        steps = [name for name in numbered if _is_step(run, name)]
        children[:] = [name for name in children if name not in steps and not _is_staging(name)]
        if steps:
            yield PLACEHOLDER + parent.removeprefix(str(folder)), run


def _is_step(run: Run, name: str) -> bool:
    return is_checkpoint(run.place / name, (run.place / name).list())


def _is_staging(name: str) -> bool:
    return names.STAGING_SUFFIX in name


def ends_of(folder: Path) -> Ends:
    """Returns the latest step of each run below `folder`, with its manifest."""
    ends = {}
    for name, run in runs_in(folder):
        latest = run.latest()
        if latest is not None and not _is_local(latest):
            ends[name] = latest.number, summarize_step(Path(latest.place.url))
    return ends


def summarize_step(step: Path) -> Manifest:
    """Returns a checkpoint's manifest, and computes the checksums if another writer saved it."""
    place = locate(step)
    origin = read_copy(StoredCopy(place), lambda origin: origin, hosts.alone)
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
            extras[name] = replace(extra, states=[file_digests(read_folder(place / name, extra))])
    return replace(manifest, inventory=replace(inventory, leaves=leaves), extras=extras)


def _is_local(step: StepFolder) -> bool:
    """Returns whether a checkpoint is a host's local one, of the emergency tier."""
    return "process_metadata" in (step.place.list() or {})
