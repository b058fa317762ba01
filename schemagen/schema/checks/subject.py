"""The input of the checks: one variant of a schema, with the leaves that its lock lists.

A variant is one of a schema's named factories, such as one model size. To route a leaf is to give
it a collection by the schema's selectors. This module also merges the findings of several variants,
and plans a restore into a variant from its lock alone.
"""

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
from schemagen.plan.metadata import declared_leaves
from schemagen.plan.paths import format_path, parse_patterns
from schemagen.plan.planner import Plan, Request
from schemagen.plan.resolve import resolve
from schemagen.plan.routing import Router
from schemagen.plan.spec import NNX_ANCESTRY, TypeAncestry
from schemagen.schema.checks.findings import UNIGNORABLE, Finding
from schemagen.schema.compiler.load import InvalidSchemaError, LoadedSchema, load_schema
from schemagen.schema.compiler.project import Project
from schemagen.schema.locks import UNNAMED, Lock, decode_locks, migrations_of

# The most findings that one rule lists about one schema's leaves. The rest are only counted.
_MAX_LEAF_FINDINGS = 25


class LockFile:
    """A schema's lock file, as bytes and decoded. A missing or unreadable file has no variants."""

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
        """The factory that was traced for each variant, by the variant's name."""
        return {name: lock.factory for name, lock in self.variants.items()}

    @property
    def ancestry(self) -> TypeAncestry:
        """The ancestors of each Variable type. All variants share one table, so any will do."""
        if not self.variants:
            return NNX_ANCESTRY
        return self.variants[min(self.variants)].ancestry

    def first_leaf_line(self, variant: str) -> int:
        """Returns the line number of a variant's first leaf in the file."""
        # Each variant has one list of leaves, which starts on the line below its opening.
        opening = -1
        for _ in range(list(self.variants).index(variant) + 1):
            opening = self.data.find(b'"leaves": [', opening + 1)
        return self.data.count(b"\n", 0, opening) + 2


class Subject:
    """One variant of a schema (by default the first) with its lock, as a check sees it."""

    def __init__(
        self, schema: LoadedSchema, variant: str | None = None, lock_file: LockFile | None = None
    ) -> None:
        self.schema = schema
        self.spec = schema.spec
        self._names = list(schema.factories) or [UNNAMED]
        self.variant = variant or self._names[0]
        self.lock_file = lock_file or LockFile(schema.lock_file)
        # None if the lock file is missing or unreadable, or lacks this variant.
        self.lock = self.lock_file.variants.get(self.variant)
        self.lock_error = self.lock_file.error
        self.router = Router(self.spec, self.lock_file.ancestry)

    def variants(self) -> list["Subject"]:
        """Returns a subject for each of the schema's variants, beginning with this one."""
        others = [name for name in self._names if name != self.variant]
        return [self, *(Subject(self.schema, name, self.lock_file) for name in others)]

    @functools.cached_property
    def inventory(self) -> Inventory:
        """The inventory that a restore would fill: the lock's leaves that today's schema routes."""
        assert self.lock is not None
        routed = tuple(leaf for leaf in self.leaves if leaf.role is not None)
        locked = self.lock.inventory
        described = locked.metadata._replace(extras=declared_leaves(self.spec.extras))
        return replace(locked, leaves=routed, metadata=described)

    @functools.cached_property
    def new_types(self) -> list[str]:
        """The types that the schema names and the lock lacks. Routing needs their ancestors."""
        named: set[str] = set()
        for collection in self.spec.collections:
            named.update(collection.types)
        return sorted(named - self.router.ancestry.keys())

    @property
    def is_routed(self) -> bool:
        """Whether today's selectors can be applied to the lock's leaves.

        That takes a lock that knows every selected type, and a layout that uses the selectors. The
        layout for a TrainState under a schema written for another kind of state ignores them.
        """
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
            else:  # The leaf changed collection, so its path on disk is no longer known.
                leaves.append(new._replace(disk=None))
        return leaves

    def outdated_leaves(self) -> str | None:
        """Returns why the lock's leaves may be out of date, or None if nothing suggests so."""
        traced, factories = self.lock_file.factories, self.schema.factories
        if traced and traced != factories:
            return (
                f"the lock traces {_format_factories(traced)}, "
                f"but the factory is now {_format_factories(factories)}"
            )
        if self.lock is None:
            if factories and not self.lock_error:
                return "there is no lock"
            return None
        locked = self.lock.inventory
        if self.lock.config_from != self.schema.options.config:
            config = self.schema.options.config
            return f"the lock has the config {self.lock.config_from}, but the schema's is {config}"
        if (locked.metadata.extras or ()) != declared_leaves(self.spec.extras):
            return "the lock has other extras than the schema"
        if self.new_types:
            return f"the lock does not know the type {self.new_types[0]}"
        layout_fits = layouts.named(locked.layout).own_tree or locked.layout == self.spec.layout
        if not layout_fits or locked.schema != self.spec.name:
            return f"the lock is for schema {locked.schema} with layout {locked.layout}"
        for old, new in zip(locked.leaves, self.leaves, strict=True):
            # `self.leaves` reuses the object of each leaf whose routing did not change.
            if old is not new:
                return f"{format_path(old.path)} is no longer in the collection that the lock gives"
        return None

    def outdated_history(self) -> str | None:
        """Returns a message if the lock's version or migrations are not the schema's, else None."""
        if self.lock is None:
            return None
        same_version = self.lock.inventory.version == self.spec.version
        if same_version and self.lock.migrations == migrations_of(self.spec):
            return None
        return "the lock has another version or other migrations than the schema"

    def at(self, field: str, rule: str, message: str) -> Finding:
        """Returns a finding on the line of the schema file that declares `field`."""
        return Finding(self.schema.file, self.schema.line_of(field), rule, message)

    def at_lock(self, rule: str, message: str) -> Finding:
        """Returns a finding on the lock file, or on the schema's options if there is no lock."""
        if self.schema.lock_file.exists():
            return Finding(self.schema.lock_file, 1, rule, message)
        return self.at("options", rule, message)

    def at_leaves(self, rule: str, faults: Iterable[tuple[Leaf | None, str]]) -> Iterator[Finding]:
        """Yields a finding for each (leaf, message) pair, on that leaf's line of the lock.

        A pair whose leaf is None goes on line 1. Past `_MAX_LEAF_FINDINGS`, one last finding counts
        the rest.
        """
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
        """Returns the findings, less those of the rules that the schema's `ignore` turns off."""
        ignored = set(self.schema.options.ignore) - UNIGNORABLE
        return [finding for finding in findings if finding.rule not in ignored]


def _format_factories(factories: Mapping[str, str]) -> str:
    if not factories:
        return "None"
    if UNNAMED in factories:
        return factories[UNNAMED]
    return json.dumps(dict(factories), ensure_ascii=False, sort_keys=True)


def load_all(project: Project) -> tuple[list[LoadedSchema], list[Finding]]:
    """Returns the project's valid schemas, and a finding for each invalid one.

    Call this within `project.importable()`.
    """
    schemas, findings = [], []
    for file in project.schema_files():
        try:
            schemas.append(load_schema(project, file))
        except InvalidSchemaError as error:
            findings.append(Finding(error.file, error.line, "invalid-schema", str(error)))
    return schemas, list(dict.fromkeys(findings))


# Reported only if every variant has the finding: a selector or entry that one needs is in use.
_ONLY_IF_SHARED = frozenset({"unused-selector", "unused-entry"})


def merge_findings(by_variant: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Merges the findings of a schema's variants, so that each is reported once.

    A finding that is not the same in all variants names those that it applies to. Its message then
    ends in "(variant small)", or "(variant small; likewise in large)" if only the topic is shared.
    """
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
    """Returns the plan for restoring a checkpoint with the inventory `stored` into `subject`."""
    may_change = parse_patterns(subject.spec.may_change)
    return resolve(Request(subject.spec, stored, subject.inventory, may_change=may_change))


def closest_variant(variants: Sequence[Subject], stored: Inventory) -> Subject:
    """Returns the variant that a checkpoint with the inventory `stored` fits best.

    If there are several variants, each must have a lock.
    """
    if len(variants) == 1:
        return variants[0]

    def distance(subject: Subject) -> tuple[int, int]:
        plan = plan_restore(subject, stored)
        return len(plan.problems), count_changes(plan)

    return min(variants, key=distance)


def count_changes(plan: Plan) -> int:
    """Counts the leaves that a restore would resize, cast, initialize or ignore."""
    resized = sum(load.resized for load in plan.loads)
    return resized + len(plan.cast) + len(plan.initialized) + len(plan.ignored)
