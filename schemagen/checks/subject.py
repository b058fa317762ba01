"""What the checks look at: a schema, its lock, and the lock's leaves as the schema routes them."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from schemagen.checks.findings import Finding
from schemagen.checks.rules import UNIGNORABLE
from schemagen.compiler.load import InvalidSchemaError, LoadedSchema, load_schema
from schemagen.compiler.project import Project
from schemagen.core import layouts
from schemagen.core.documents import MAX_BYTES, Lock, decode_lock, history_of
from schemagen.core.errors import DamageError
from schemagen.core.inventory import Leaf
from schemagen.core.paths import spell
from schemagen.core.routing import Router
from schemagen.core.vartypes import NNX_LINEAGE

# Findings of one rule about one schema's leaves; the rest are counted.
_MAX_LEAF_FINDINGS = 25


class Subject:
    def __init__(self, schema: LoadedSchema) -> None:
        self.schema = schema
        self.spec = schema.spec
        self.lock_bytes = b""
        self.lock: Lock | None = None
        self.lock_error: str | None = None
        if schema.lock_file.exists():
            self._read_lock()
        self.router = Router(self.spec, self.lock.lineage if self.lock else NNX_LINEAGE)

    def _read_lock(self) -> None:
        # One byte over the limit is enough for the decoder to refuse it.
        size = min(self.schema.lock_file.stat().st_size, MAX_BYTES) + 1
        with self.schema.lock_file.open("rb") as file:
            self.lock_bytes = file.read(size)
        try:
            self.lock = decode_lock(self.lock_bytes, "the lock")
        except DamageError as error:
            self.lock_error = f"{error}. Run `schemagen lock` to write it again"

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
        factory = self.schema.options.factory
        if self.lock is None:
            if factory and not self.lock_error:
                return "there is no lock"
            return None
        locked = self.lock.inventory
        if self.lock.factory != factory:
            return f"the lock traces {self.lock.factory}, but the factory is now {factory}"
        if self.new_types:
            return f"the lock does not know the type {self.new_types[0]}"
        layout_fits = layouts.named(locked.layout).own_tree or locked.layout == self.spec.layout
        if not layout_fits or locked.schema != self.spec.name:
            return f"the lock is for schema {locked.schema} with layout {locked.layout}"
        for old, new in zip(locked.leaves, self.leaves, strict=True):
            if old is not new:
                return f"{spell(old.path)} is no longer in the collection that the lock gives"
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
        """A lock has one line for each leaf, below the line that opens their list."""
        opening = self.lock_bytes.find(b'"leaves": [')
        first = self.lock_bytes.count(b"\n", 0, opening) + 2
        return {leaf.path: first + number for number, leaf in enumerate(self.leaves)}

    def without_ignored(self, findings: Iterable[Finding]) -> list[Finding]:
        ignored = set(self.schema.options.ignore) - UNIGNORABLE
        return [finding for finding in findings if finding.rule not in ignored]


def load_all(project: Project) -> tuple[list[LoadedSchema], list[Finding]]:
    """The valid schemas, and a finding for each other one. Call within `project.importable()`."""
    schemas, findings = [], []
    for file in project.schema_files():
        try:
            schemas.append(load_schema(project, file))
        except InvalidSchemaError as error:
            findings.append(Finding(error.file, error.line, "invalid-schema", str(error)))
    return schemas, list(dict.fromkeys(findings))
