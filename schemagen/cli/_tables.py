"""Lays out the trees and tables that `show` prints."""

from collections.abc import Sequence
from typing import NamedTuple

from schemagen.errors import count
from schemagen.fields import Json
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import sort_key, spell
from schemagen.plan.spec import Collection


class Page(NamedTuple):
    """The same content for a program and for a reader."""

    document: Json
    lines: list[str]


class _Group(NamedTuple):
    name: str
    role: str | None

    @classmethod
    def of(cls, leaf: Leaf) -> "_Group":
        if leaf.collection:
            return cls(leaf.collection, leaf.role.value if leaf.role else None)
        return cls(spell(leaf.path[:1]) if leaf.disk else "(not routed)", None)


def group_leaves(
    leaves: Sequence[Leaf], with_leaves: bool, declared: Sequence[Collection] = ()
) -> list[Json]:
    groups: dict[_Group, list[Leaf]] = {_Group(each.name, each.role.value): [] for each in declared}
    for leaf in sorted(leaves, key=lambda leaf: sort_key(leaf.path)):
        groups.setdefault(_Group.of(leaf), []).append(leaf)
    rows = []
    for group, members in groups.items():
        nbytes = sum(leaf.byte_size for leaf in members)
        row: Json = {**group._asdict(), "count": len(members), "nbytes": nbytes}
        if with_leaves:
            row["leaves"] = {spell(leaf.path): leaf.form for leaf in members}
        rows.append(row)
    return rows


def tree(groups: Sequence[Json]) -> list[str]:
    labels = [_label(group) for group in groups]
    width = max(map(len, labels), default=0)
    lines = []
    for label, group in zip(labels, groups, strict=True):
        branch, stem = ("└──", "   ") if group is groups[-1] else ("├──", "│  ")
        leaves = count(group["count"], "leaf")
        lines.append(f"{branch} {label:<{width}}  {leaves:>14}  {size(group['nbytes']):>10}")
        lines += [f"{stem}   {path}  {form}" for path, form in group.get("leaves", {}).items()]
    return lines


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def size(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{min(nbytes, 1 << 200) / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def _label(group: Json) -> str:
    if group["role"] is None:
        return str(group["name"])
    return f"{group['name']} ({group['role']})"
