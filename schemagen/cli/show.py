"""`schemagen show SCHEMA|CHECKPOINT`. It prints one document, as JSON or as text."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from schemagen.checks.findings import printable
from schemagen.checks.subject import Subject
from schemagen.cli import CLEAN
from schemagen.cli._shared import find_schema, print_json, project_of
from schemagen.core.documents import Json
from schemagen.core.errors import CheckpointNotFoundError, count, did_you_mean
from schemagen.core.inventory import Leaf
from schemagen.core.paths import sort_key, spell
from schemagen.core.retention import Policy


def run(arguments: Namespace) -> int:
    project, name = project_of(arguments), arguments.subject
    if subject := find_schema(project, name):
        document, lines = _schema(subject, arguments.leaves)
    elif "://" in name or Path(name).expanduser().exists():
        document, lines = _checkpoint(name, arguments.leaves)
    else:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise CheckpointNotFoundError(f"{name!r} is neither a schema nor a directory{hint}")
    if arguments.format == "json":
        print_json(document)
    else:
        print("\n".join(map(printable, lines)))
    return CLEAN


def _schema(subject: Subject, with_leaves: bool) -> tuple[Json, list[str]]:
    spec = subject.spec
    groups = _collections(
        subject.leaves, with_leaves, [(c.name, c.role.value) for c in spec.collections]
    )
    document = {"schema": spec.name, "version": spec.version, "layout": spec.layout}
    lines = [f"Schema {spec.name}, version {spec.version}, layout {spec.layout}"]
    if subject.lock is None:
        lines += [f"  {collection}" for collection in spec.collections]
        lines.append("Name a factory and run `schemagen lock` to see its leaves.")
    else:
        lines += _tree(groups)
        lines += [
            f"The lock is stale: {reason}." for reason in [subject.outdated_leaves()] if reason
        ]
    return document | {"collections": groups}, lines


def _checkpoint(directory: str, with_leaves: bool) -> tuple[Json, list[str]]:
    from schemagen.runtime import hosts
    from schemagen.runtime.restore.origins import read_step
    from schemagen.runtime.store.listing import is_checkpoint
    from schemagen.runtime.store.run import Run
    from schemagen.runtime.tools.runs import overview

    run = Run(directory)
    path, manifest = read_step(
        run, None, lambda origin: (origin.name, origin.manifest), hosts.alone
    )
    stored, groups = manifest.inventory, _collections(manifest.inventory.leaves, with_leaves)
    document: Json = {"path": path, "schema": stored.schema, "version": stored.version}
    document |= {"layout": stored.layout, "collections": groups, "extras": list(manifest.extras)}
    origin = f"schema {stored.schema}, version {stored.version}, layout {stored.layout}"
    lines = [f"{path}: {origin if stored.schema else 'no manifest; paths are those on disk'}"]
    lines += _tree(groups)
    if not is_checkpoint(run.place, run.place.list()):
        steps, unfinished, aside = overview(run, manifest.notes.policy or Policy())
        document["steps"] = [
            {"step": x.step, "path": str(x.path), "time": x.time.isoformat(timespec="seconds")}
            | {"nbytes": x.nbytes, "metrics": x.metrics, "has_nan": x.has_nan, "kept": reasons}
            for x, reasons in steps
        ]
        document |= {"unfinished": unfinished, "set_aside": aside}
        lines += _table(document["steps"])
    for key, label in (
        ("extras", "Extras"),
        ("unfinished", "Unfinished"),
        ("set_aside", "Set aside"),
    ):
        lines += [f"{label}: {', '.join(document[key])}"] if document.get(key) else []
    return document, lines


def _collections(
    leaves: Sequence[Leaf], with_leaves: bool, declared: Sequence[tuple[str, str]] = ()
) -> list[Json]:
    groups: dict[tuple[str, str | None], list[Leaf]] = {key: [] for key in declared}
    for leaf in sorted(leaves, key=lambda leaf: sort_key(leaf.path)):
        name = leaf.collection or (spell(leaf.path[:1]) if leaf.disk else "(not routed)")
        role = leaf.role.value if leaf.role and leaf.collection else None
        groups.setdefault((name, role), []).append(leaf)
    return [
        {"name": name, "role": role, "count": len(group), "nbytes": sum(x.byte_size for x in group)}
        | ({"leaves": {spell(leaf.path): leaf.form for leaf in group}} if with_leaves else {})
        for (name, role), group in groups.items()
    ]


def _tree(groups: Sequence[Json]) -> Iterator[str]:
    labels = [f"{x['name']} ({x['role']})" if x["role"] else x["name"] for x in groups]
    width = max(map(len, labels), default=0)
    for label, group in zip(labels, groups, strict=True):
        branch, stem = ("└──", "   ") if group is groups[-1] else ("├──", "│  ")
        leaves, size = count(group["count"], "leaf"), _size(group["nbytes"])
        yield f"{branch} {label:<{width}}  {leaves:>14}  {size:>10}"
        yield from (f"{stem}   {path}  {form}" for path, form in group.get("leaves", {}).items())


def _table(steps: Sequence[Json]) -> Iterator[str]:
    rows = [["Step", "Time (UTC)", "Size", "Metrics", "Kept as"]]
    for step in steps:
        metrics = [f"{name}={value:.6g}" for name, value in step["metrics"].items()]
        metrics += ["(NaN in the state)"] if step["has_nan"] else []
        when = step["time"][:19].replace("T", " ")
        rows.append(
            [
                str(step["step"]),
                when,
                _size(step["nbytes"]),
                " ".join(metrics),
                ", ".join(step["kept"]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _size(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{min(size, 1 << 200) / (1 << power):.1f} {unit}"
    return f"{size} B"
