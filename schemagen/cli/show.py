"""The `show` command, which prints a schema, a checkpoint, a run or a sweep, as text or as JSON."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from schemagen import hosts
from schemagen.checkpoint.manifest import Manifest, describe_change
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.restore.origins import read_step
from schemagen.checkpoint.step_info import READERS
from schemagen.cli import CLEAN
from schemagen.cli.common import (
    Page,
    find_schema,
    group_leaves,
    print_json,
    project_of,
    size,
    table,
    tree,
)
from schemagen.errors import CheckpointNotFoundError, did_you_mean, printable
from schemagen.fields import Json
from schemagen.history.changes import ConfigChange, History
from schemagen.plan import comparison
from schemagen.plan.paths import format_path
from schemagen.schema.locks import UNNAMED
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import is_checkpoint
from schemagen.storage.run import Run
from schemagen.threads import map_ahead
from schemagen.tools.labels import labelled_by_run
from schemagen.tools.runs import Row, overview
from schemagen.tools.sweeps import Score, differing_keys, runs_below, summarize_run

if TYPE_CHECKING:
    from schemagen.schema.checks.subject import Subject


def run_show(arguments: Namespace) -> int:
    """Prints the schema of the given name, or else the checkpoint or run at that path."""
    project, name = project_of(arguments), arguments.subject
    subject = find_schema(project, name)
    if subject is not None:
        page = _show_schema(subject, arguments.leaves)
    elif "://" in name or Path(name).expanduser().exists():
        page = _show_checkpoint(name, arguments.leaves)
    else:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise CheckpointNotFoundError(f"{name!r} is neither a schema nor a directory{hint}")
    if arguments.format == "json":
        print_json(page.document)
    else:
        print("\n".join(map(printable, page.lines)))
    return CLEAN


def _show_schema(subject: "Subject", with_leaves: bool) -> Page:
    spec = subject.spec
    document: Json = {"schema": spec.name, "version": spec.version, "layout": spec.layout}
    lines = [f"Schema {spec.name}, version {spec.version}, layout {spec.layout}"]
    if subject.variant == UNNAMED:
        page = _show_variant(subject, with_leaves)
        return Page(document | page.document, lines + page.lines)

    document["variants"] = {}
    for variant in subject.variants():
        factory = subject.schema.factories[variant.variant]
        page = _show_variant(variant, with_leaves)
        document["variants"][variant.variant] = {"factory": factory, **page.document}
        lines += ["", f"Variant {variant.variant}, from {factory}", *page.lines]
    return Page(document, lines)


def _show_variant(subject: "Subject", with_leaves: bool) -> Page:
    collections = subject.spec.collections
    groups = group_leaves(subject.leaves, with_leaves, collections)
    if subject.lock is None:
        lines = [f"  {collection}" for collection in collections]
        lines.append("Name a factory and run `schemagen lock` to see its leaves.")
        return Page({"collections": groups}, lines)
    lines = tree(groups)
    reason = subject.outdated_leaves()
    if reason:
        lines.append(f"The lock is stale: {reason}.")
    return Page({"collections": groups}, lines)


_DUE = "due for deletion, if it fits the model"


def _show_checkpoint(directory: str, with_leaves: bool) -> Page:
    """Describes a checkpoint, or a run's latest checkpoint followed by a table of them all."""
    run = Run(directory)
    runs = runs_below(run.place)
    if runs:
        return _show_sweep(run.place, runs)
    origin = read_step(run, None, labelled_by_run, hosts.alone)
    page = _show_manifest(origin.name, origin.manifest, with_leaves)
    if is_checkpoint(run.place, run.place.list()):
        return page
    steps = _show_run(run, RunHead(run).history())
    return Page(page.document | steps.document, page.lines + steps.lines)


def _show_manifest(path: str, manifest: Manifest, with_leaves: bool) -> Page:
    stored, history = manifest.inventory, manifest.history
    groups = group_leaves(stored.leaves, with_leaves)
    holders = sorted({holder.step for holder in history.frozen.holders.values()})
    accepted = [change for change in history.config_changes if change.is_accepted]
    not_compared = [change for change in history.config_changes if not change.is_accepted]
    document: Json = {
        "path": path,
        "schema": stored.schema,
        "version": stored.version,
        "layout": stored.layout,
        "collections": groups,
        "metrics": manifest.metrics,
        "extras": list(manifest.extras),
        "base": history.frozen.base._asdict() if history.frozen.base else None,
        "origin": history.origin._asdict() if history.origin else None,
        "holders": holders,
        "extra_values": {name: extra.readable() for name, extra in manifest.extras.items()},
        "config": history.config,
        "accepted": list(map(describe_change, accepted)),
        "not_compared": list(map(describe_change, not_compared)),
        "run": history.lineage.run or None,
        "id": history.lineage.step or None,
        "parent": history.lineage.parent or None,
        "provenance": manifest.notes.provenance,
        "drifted": manifest.notes.drifted,
        "thinned": bool(manifest.thinned),
    }
    heading = f"schema {stored.schema}, version {stored.version}, layout {stored.layout}"
    if not stored.guarantees.state_paths:
        lacking = "schema" if stored.has_checksums else "manifest"
        heading = f"no {lacking}; paths are those on disk"
    elif not stored.has_checksums:
        heading = f"another writer's, with the paths and roles of schema {stored.schema}"
    lines = [f"{path}: {heading}", *tree(groups)]
    if history.frozen.base is not None and any(leaf.is_checksum_only for leaf in stored.leaves):
        lines.append(f"Base: {history.frozen.base}")
    if manifest.thinned:
        lines.append("It is thinned: its OptState was deleted.")
    if history.origin is not None:
        lines.append(f"Origin: {history.origin}")
    lines += _listed("Frozen values lie in step", holders)
    lines += _listed("Copies differed, and the first is stored", list(manifest.notes.drifted))
    lines += _listed("Extras", list(manifest.extras))
    for name, value in document["extra_values"].items():
        lines.append(f"  {name}: {comparison.display(value)}")
    lines += _listed("Metrics", _metrics(manifest.metrics))
    lines += _section("Config", history.config)
    lines += _changes("Accepted changes", accepted)
    lines += _changes("Changes that were not compared", not_compared)
    lines += _section("Provenance", manifest.notes.provenance)
    return Page(document, lines)


def _changes(title: str, changes: list[ConfigChange]) -> list[str]:
    lines = [f"{title}:"] if changes else []
    for step, key, old, new, _ in changes:
        values = f"from {comparison.display(old)} to {comparison.display(new)}"
        lines.append(f"  after step {step}, {format_path(key)} {values}")
    return lines


def _section(title: str, values: Json | None) -> list[str]:
    if not values:
        return []
    settings = comparison.flatten(values)
    return [
        f"{title}:",
        *(f"  {format_path(key)}: {comparison.display(value)}" for key, value in settings),
    ]


def _show_run(run: Run, history: History) -> Page:
    found = overview(run, history)
    document = {
        "steps": [_as_json(row) for row in found.steps],
        "unfinished": found.unfinished,
        "set_aside": list(found.set_aside),
        "set_aside_nbytes": found.set_aside,
    }
    heading = ["Step", "Time (UTC)", "Size", "Metrics", "Kept as"]
    lines = table([heading, *map(_as_cells, found.steps)])
    lines += _listed("Unfinished", found.unfinished)
    lines += _listed("Set aside", [f"{name} ({size(x)})" for name, x in found.set_aside.items()])
    return Page(document, lines)


def _as_json(row: Row) -> Json:
    return {
        "step": row.info.step,
        "path": str(row.info.path),
        "time": row.info.time.isoformat(timespec="seconds"),
        "nbytes": row.nbytes,
        "metrics": row.info.metrics,
        "has_nan": row.facts.has_nan,
        "has_new_infinity": row.facts.has_new_infinity,
        "thinned": row.facts.is_thinned,
        "kept": row.reasons or [_DUE],
    }


def _as_cells(row: Row) -> list[str]:
    metrics = _metrics(row.info.metrics)
    if row.facts.has_nan:
        metrics.append("(NaN in the state)")
    elif row.facts.has_new_infinity:
        metrics.append("(a new infinity in the state)")
    return [
        str(row.info.step),
        row.info.time.strftime("%Y-%m-%d %H:%M:%S"),
        size(row.nbytes),
        " ".join(metrics),
        (", ".join(row.reasons) or _DUE) + (" (thinned)" if row.facts.is_thinned else ""),
    ]


def _metrics(metrics: Mapping[str, float]) -> list[str]:
    return [f"{name}={value:.6g}" for name, value in metrics.items()]


def _show_sweep(folder: StoragePath, places: list[StoragePath]) -> Page:
    """Describes each run below a folder in one row, with the config keys in which they differ."""
    runs = list(map_ahead(summarize_run, places, READERS if folder.is_remote else 0))
    keys = differing_keys(runs)
    rows = []
    cells = [["Run", "Step", "Size", "Best metrics", *map(format_path, keys)]]
    for run in runs:
        name = run.place.url.removeprefix(folder.url).lstrip("/")
        rows.append(
            {
                "run": name,
                "path": run.place.url,
                "step": run.step,
                "nbytes": run.nbytes,
                "metrics": {metric: score.value for metric, score in run.scores.items()},
                "best_steps": {metric: x.step for metric, x in run.scores.items() if x.is_best},
                "config": {format_path(key): run.config[key] for key in keys if key in run.config},
                "error": run.error,
            }
        )
        scores = ", ".join(_describe_score(*pair) for pair in run.scores.items())
        values = [comparison.display(run.config[key]) if key in run.config else "" for key in keys]
        step = "" if run.step is None else str(run.step)
        cells.append([name, step, size(run.nbytes), scores, *values])
    return Page({"runs": rows}, table(cells) + [run.error for run in runs if run.error])


def _describe_score(metric: str, score: Score) -> str:
    where = f"at {score.step}" if score.is_best else "(latest)"
    return f"{metric}={score.value:.6g} {where}"


def _listed(label: str, names: list[str]) -> list[str]:
    if not names:
        return []
    return [f"{label}: {', '.join(names)}"]
