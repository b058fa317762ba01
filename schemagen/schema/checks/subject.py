"""What the checks look at: a schema, its variants, and its lock's leaves as it routes them."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from schemagen.errors import DamageError
from schemagen.fields import MAX_BYTES
from schemagen.plan import layouts
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import format_path
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.routing import Router
from schemagen.plan.spec import NNX_ANCESTRY, TypeAncestry
from schemagen.schema.checks.findings import UNIGNORABLE, Finding
from schemagen.schema.compiler.load import InvalidSchemaError, LoadedSchema, load_schema
from schemagen.schema.compiler.project import Project
from schemagen.schema.locks import UNNAMED, Lock, decode_locks, history_of

# Findings of one rule about one schema's leaves; the rest are counted.
_MAX_LEAF_FINDINGS = 25


class LockFile:
    """A schema's lock as it lies on disk. It has no variants if it is missing or unreadable."""

    def __init__(self, path: Path) -> None:
        self.data = b""
        self.variants: dict[str, Lock] = {}
        self.error: str | None = None
        if not path.exists():
            return
        # One byte over the limit is enough for the decoder to refuse it.
        size = min(path.stat().st_size, MAX_BYTES) + 1
        with path.open("rb") as file:
            self.data = file.read(size)
        try:
            self.variants = decode_locks(self.data, "the lock")
        except DamageError as error:
            self.error = f"{error}. Run `schemagen lock` to write it again"

    @property
    def factories(self) -> dict[str, str]:
        return {name: lock.factory for name, lock in self.variants.items()}

    @property
    def lineage(self) -> TypeAncestry:
        """The file lists the types of all variants together."""
        if not self.variants:
            return NNX_ANCESTRY
        return self.variants[min(self.variants)].lineage

    def first_leaf_line(self, variant: str) -> int:
        """Each leaf has one line, below the line that opens the list of its variant."""
        opening = -1
        for _ in range(list(self.variants).index(variant) + 1):
            opening = self.data.find(b'"leaves": [', opening + 1)
        return self.data.count(b"\n", 0, opening) + 2


class Subject:
    """One variant of a schema: the first, unless another is named."""

    def __init__(
        self, schema: LoadedSchema, variant: str | None = None, lock_file: LockFile | None = None
    ) -> None:
        self.schema = schema
        self.spec = schema.spec
        self._names = list(schema.factories) or [UNNAMED]
        self.variant = variant or self._names[0]
        self.lock_file = lock_file or LockFile(schema.lock_file)
        self.lock = self.lock_file.variants.get(self.variant)
        self.lock_error = self.lock_file.error
        self.router = Router(self.spec, self.lock_file.lineage)

    def variants(self) -> list["Subject"]:
        """All of the schema's variants, this one first."""
        others = [name for name in self._names if name != self.variant]
        return [self, *(Subject(self.schema, name, self.lock_file) for name in others)]

    @functools.cached_property
    def inventory(self) -> Inventory:
        """The state that a restore would fill, as far as the lock tells."""
        assert self.lock is not None
        routed = tuple(leaf for leaf in self.leaves if leaf.role is not None)
        return replace(self.lock.inventory, leaves=routed)

    @functools.cached_property
    def new_types(self) -> list[str]:
        """Types that the schema names and the lock does not know, so that it cannot route."""
        named: set[str] = set()
        for collection in self.spec.collections:
            named.update(collection.types)
        return sorted(named - self.router.lineage.keys())

    @property
    def is_routed(self) -> bool:
        """A TrainState passes through a schema that was not written for it."""
        if self.lock is None or self.new_types:
            return False
        return not layouts.named(self.lock.inventory.layout).passes_through

    @functools.cached_property
    def leaves(self) -> Sequence[Leaf]:
        """The lock's leaves under today's selectors. One that cannot be routed has no role."""
        if self.lock is None:
            return ()
        locked = self.lock.inventory
        if not self.is_routed:
            return locked.leaves
        routed = self.router.assign(locked.leaves, layouts.named(locked.layout))
        leaves = []
        for old, new in zip(locked.leaves, routed, strict=True):
            if old is new or old == new:
                leaves.append(old)
            else:  # In another collection, it may have another place on disk.
                leaves.append(new._replace(disk=None))
        return leaves

    def outdated_leaves(self) -> str | None:
        """Why the lock may no longer list this schema's leaves as they are."""
        traced, factories = self.lock_file.factories, self.schema.factories
        if traced and traced != factories:
            return f"the lock traces {_spell(traced)}, but the factory is now {_spell(factories)}"
        if self.lock is None:
            if factories and not self.lock_error:
                return "there is no lock"
            return None
        locked = self.lock.inventory
        if self.new_types:
            return f"the lock does not know the type {self.new_types[0]}"
        layout_fits = layouts.named(locked.layout).own_tree or locked.layout == self.spec.layout
        if not layout_fits or locked.schema != self.spec.name:
            return f"the lock is for schema {locked.schema} with layout {locked.layout}"
        for old, new in zip(locked.leaves, self.leaves, strict=True):
            if old is not new:
                return f"{format_path(old.path)} is no longer in the collection that the lock gives"
        return None

    def outdated_history(self) -> str | None:
        if self.lock is None:
            return None
        same_version = self.lock.inventory.version == self.spec.version
        if same_version and self.lock.history == history_of(self.spec):
            return None
        return "the lock has another version or other migrations than the schema"

    def at(self, field: str, rule: str, message: str) -> Finding:
        """A finding on a field's line of the schema."""
        return Finding(self.schema.file, self.schema.line_of(field), rule, message)

    def at_lock(self, rule: str, message: str) -> Finding:
        if self.schema.lock_file.exists():
            return Finding(self.schema.lock_file, 1, rule, message)
        return self.at("options", rule, message)

    def at_leaves(self, rule: str, faults: Iterable[tuple[Leaf | None, str]]) -> Iterator[Finding]:
        """Findings on the leaves' lines of the lock."""
        listed = list(faults)
        for leaf, message in listed[:_MAX_LEAF_FINDINGS]:
            line = self._lines.get(leaf.path, 1) if leaf else 1
            yield Finding(self.schema.lock_file, line, rule, message)
        if len(listed) > _MAX_LEAF_FINDINGS:
            yield self.at_lock(rule, f"and {len(listed) - _MAX_LEAF_FINDINGS:,} more")

    @functools.cached_property
    def _lines(self) -> dict[tuple[str, ...], int]:
        first = self.lock_file.first_leaf_line(self.variant)
        return {leaf.path: first + number for number, leaf in enumerate(self.leaves)}

    def without_ignored(self, findings: Iterable[Finding]) -> list[Finding]:
        ignored = set(self.schema.options.ignore) - UNIGNORABLE
        return [finding for finding in findings if finding.rule not in ignored]


def _spell(factories: Mapping[str, str]) -> str:
    if not factories:
        return "None"
    if UNNAMED in factories:
        return factories[UNNAMED]
    return json.dumps(dict(factories), ensure_ascii=False, sort_keys=True)


def load_all(project: Project) -> tuple[list[LoadedSchema], list[Finding]]:
    """The valid schemas, and a finding for each other one. Call within `project.importable()`."""
    schemas, findings = [], []
    for file in project.schema_files():
        try:
            schemas.append(load_schema(project, file))
        except InvalidSchemaError as error:
            findings.append(Finding(error.file, error.line, "invalid-schema", str(error)))
    return schemas, list(dict.fromkeys(findings))


# A selector or an entry of a mapping is of use if one variant needs it.
_ONLY_IF_SHARED = frozenset({"unused-selector", "unused-entry"})


def merge_findings(by_variant: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Reports each finding once. It names its variants, unless it is the same in all."""
    if len(by_variant) == 1:
        (findings,) = by_variant.values()
        return list(findings)
    groups: dict[tuple[str, str], dict[str, Finding]] = defaultdict(dict)
    for variant, findings in by_variant.items():
        for finding in findings:
            groups[finding.rule, finding.topic or finding.message].setdefault(variant, finding)

    merged = []
    for (rule, _), group in groups.items():
        if len(group) == len(by_variant) or rule not in _ONLY_IF_SHARED:
            merged.append(_merge_group(group, len(by_variant)))
    return merged


def _merge_group(group: Mapping[str, Finding], variant_count: int) -> Finding:
    first, *_ = group.values()
    same = [name for name, finding in group.items() if finding.message == first.message]
    if len(same) == variant_count:
        return first
    label = _name_variants(same)
    similar = [name for name in group if name not in same]
    if similar:
        label += f"; likewise in {', '.join(similar)}"
    return first._replace(message=f"{first.message} ({label})")


def _name_variants(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"variant {names[0]}"
    return f"variants {', '.join(names)}"


def plan_restore(subject: Subject, stored: Inventory) -> Plan:
    return resolve(Request(subject.spec, stored, subject.inventory))


def closest_variant(variants: Sequence[Subject], stored: Inventory) -> Subject:
    """The one that a checkpoint fits best. Each must have a lock, if there are several."""
    if len(variants) == 1:
        return variants[0]

    def distance(subject: Subject) -> tuple[int, int]:
        plan = plan_restore(subject, stored)
        return len(plan.problems), count_changes(plan)

    return min(variants, key=distance)


def count_changes(plan: Plan) -> int:
    """How many leaves a restore would not take whole from the checkpoint."""
    resized = sum(load.resized for load in plan.loads)
    return resized + len(plan.cast) + len(plan.initialized) + len(plan.ignored)
