"""`schemagen show SCHEMA|CHECKPOINT`."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from schemagen.checks.subject import Subject
from schemagen.cli import CLEAN
from schemagen.cli._shared import find_schema
from schemagen.compiler.project import find_project
from schemagen.core.errors import CheckpointNotFoundError, count, did_you_mean
from schemagen.core.inventory import Leaf
from schemagen.core.paths import sort_key, spell


def run(arguments: Namespace) -> int:
    project, name = find_project(Path.cwd()), arguments.subject
    if subject := find_schema(project, name):
        lines = _schema(subject, arguments.leaves)
    elif "://" in name or Path(name).expanduser().exists():
        lines = _checkpoint(name, arguments.leaves)
    else:
        hint = did_you_mean(name, (file.stem for file in project.schema_files()))
        raise CheckpointNotFoundError(f"{name!r} is neither a schema nor a directory{hint}")
    print("\n".join(lines))
    return CLEAN


def _schema(subject: Subject, with_leaves: bool) -> Iterator[str]:
    spec = subject.spec
    yield f"Schema {spec.name}, version {spec.version}, layout {spec.layout}"
    if subject.lock is None:
        yield from (f"  {collection}" for collection in spec.collections)
        yield "Name a factory and run `schemagen lock` to see its leaves."
        return
    groups: dict[str, list[Leaf]] = {f"{c.name} ({c.role.value})": [] for c in spec.collections}
    yield from _tree(_group(subject.leaves, groups), with_leaves)
    if reason := subject.outdated_leaves():
        yield f"The lock is stale: {reason}."


def _checkpoint(directory: str, with_leaves: bool) -> Iterator[str]:
    from schemagen.runtime.store.readers import describe
    from schemagen.runtime.store.run import Run

    path = Run(directory).find(None)
    manifest = describe(path).manifest
    stored = manifest.inventory
    origin = f"schema {stored.schema}, version {stored.version}, layout {stored.layout}"
    yield f"{path}: {origin if stored.schema else 'no manifest; paths are those on disk'}"
    yield from _tree(_group(stored.leaves, {}), with_leaves)
    if manifest.extras:
        yield f"Extras: {', '.join(manifest.extras)}"


def _group(leaves: Sequence[Leaf], groups: dict[str, list[Leaf]]) -> dict[str, list[Leaf]]:
    for leaf in leaves:
        label = f"{leaf.collection} ({leaf.role.value})" if leaf.role else spell(leaf.path[:1])
        groups.setdefault(label if leaf.role or leaf.disk else "(not routed)", []).append(leaf)
    return groups


def _tree(groups: Mapping[str, Sequence[Leaf]], with_leaves: bool) -> Iterator[str]:
    width = max(map(len, groups), default=0)
    for number, (label, leaves) in enumerate(groups.items(), 1):
        branch, stem = ("└──", "   ") if number == len(groups) else ("├──", "│  ")
        size = _size(sum(leaf.byte_size for leaf in leaves))
        yield f"{branch} {label:<{width}}  {count(len(leaves), 'leaf'):>14}  {size:>10}"
        for leaf in sorted(leaves, key=lambda leaf: sort_key(leaf.path)) if with_leaves else ():
            yield f"{stem}   {spell(leaf.path)}  {leaf.form}"


def _size(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{min(size, 1 << 200) / (1 << power):.1f} {unit}"
    return f"{size} B"
