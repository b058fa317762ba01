"""Restores one copy of one step: describe, plan, read, check, and only then touch the target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from etils import epath

from schemagen.core.documents import Manifest
from schemagen.core.edits import Edit
from schemagen.core.errors import (
    DamageError,
    MismatchError,
    UsageError,
    did_you_mean,
    listing,
)
from schemagen.core.explain import mismatch_error
from schemagen.core.inventory import Inventory
from schemagen.core.paths import Path, spell
from schemagen.core.plan import Plan, Request
from schemagen.core.resolve import resolve
from schemagen.core.spec import Role
from schemagen.runtime import hosts
from schemagen.runtime.arrays import checksums
from schemagen.runtime.hosts.replicas import Replica
from schemagen.runtime.restore.broadcast import broadcast
from schemagen.runtime.restore.loading import adopt, make_tasks, read_pieces
from schemagen.runtime.restore.results import Report, Restored, warn_of_gaps
from schemagen.runtime.state.extras import Extras, Resumption, validate
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.state.target import Target
from schemagen.runtime.store.listing import step_number, step_of
from schemagen.runtime.store.readers.base import Checked, Checkpoint, Reader, Tally, find_damage
from schemagen.runtime.store.readers.orbax import describe
from schemagen.runtime.store.run import Directory, Run


@dataclass(frozen=True)
class Base:
    """A checkpoint of Frozen leaves, for `base=`, that needs a `step` or `edits` of its own."""

    directory: Directory
    step: int | None = None
    edits: Sequence[Edit] = ()


class DamagedBaseError(DamageError):
    """Says nothing against the run's own steps, so a resume does not fall back from it."""


class Copy(NamedTuple):
    """A stored step. With `replica`, it lies on the local disks of that replica's hosts."""

    path: epath.Path
    replica: Replica | None = None

    @property
    def hosts(self) -> frozenset[int]:
        return self.replica.hosts if self.replica else frozenset(range(jax.process_count()))


class Source(NamedTuple):
    """Whatever a restore reads from."""

    name: str
    manifest: Manifest
    open: Callable[[], Reader]
    copy: Copy | None = None  # None for a tree in memory.


def find(directory: Directory, step: int | None) -> Copy:
    return Copy(epath.Path(hosts.main.first(lambda: str(step_of(Run(directory).find(step))))))


class Restore:
    """One target and one set of options, which may be tried on several copies."""

    def __init__(
        self,
        rules: Rules,
        target: Target,
        *,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        trusts_target: bool = False,
    ) -> None:
        """With `trusts_target`, Frozen leaves that have no checksum need no base."""
        self.rules, self.target, self._trusts_target = rules, target, trusts_target
        self.wanted = target.survey(rules).inventory
        self.only = _validate_only(only, rules)
        self.edits = _validate_edits(edits)
        self.extras = validate(extras)
        self.base = base if base is None or isinstance(base, Base) else Base(base)
        if base is not None and not rules.spec.with_role(Role.FROZEN):
            raise UsageError(
                f"`base=` fills Frozen leaves, and schema {rules.spec.name!r} has none."
            )

    def plan(self, stored: Inventory, where: str) -> Plan:
        """Raises unless the plan can be carried out."""
        request = Request(self.rules.spec, stored, self.wanted, self.edits, self.only)
        plan = resolve(replace(request, has_base=self.base is not None))
        if plan.problems:
            raise mismatch_error(plan, where)
        filled = {load.wanted.path for load in plan.loads}
        self.target.require_values(self._others(filled | set(plan.frozen if self.base else ())))
        return plan

    def run(self, copy: Copy) -> Restored:
        return self.read(_describe(copy))

    def read(self, source: Source) -> Restored:
        path = source.copy and source.copy.path
        plan = hosts.main.each(lambda: self.plan(source.manifest.inventory, source.name))
        resumption = hosts.main.each(lambda: Resumption(source.manifest.extras, self.extras, path))
        found = self._load(source, plan)
        step = self._step(found)
        if plan.frozen and not self._trusts_target:
            found |= self._frozen(plan, source.name)
        found = self.complete(found)
        unclaimed = resumption.unclaimed if self.only is None else []
        warn_of_gaps(plan, source.name, unclaimed)
        hosts.main.each(resumption.apply)
        changes = (plan.initialized, plan.ignored, plan.migrated, plan.cast)
        return Restored(
            self.target.finish(found),
            ((path and step_number(path)) or 0) if step is None else step,
            path,
            resumption.values,
            Report(*(tuple(map(spell, paths)) for paths in changes)),
        )

    def initialize(self) -> Restored:
        """The state of a run that has no checkpoint yet."""
        leaves = self.wanted.persistent().leaves
        frozen = {x.path for x in leaves if x.role is Role.FROZEN and self.base is not None}
        self.target.require_values(self._others(frozen))
        found = self._load_base(frozen) if frozen else {}
        loaded = {self.wanted.leaves[number].path for number in found}
        report = Report(initialized=tuple(spell(x.path) for x in leaves if x.path not in loaded))
        found = self.complete(found)
        step = self._step(found) or 0
        return Restored(self.target.finish(found), step, None, dict(self.extras), report)

    def complete(self, found: dict[int, Any]) -> dict[int, Any]:
        """Adds the initial value of every other slot."""
        missing = [number for number in range(len(self.wanted.leaves)) if number not in found]
        return found | hosts.main.each(lambda: self.target.initial(missing))

    def _others(self, paths: set[Path]) -> list[int]:
        return [number for number, x in enumerate(self.wanted.leaves) if x.path not in paths]

    def _step(self, found: Mapping[int, Any]) -> int | None:
        return next(
            (int(v) for n, v in found.items() if self.wanted.leaves[n].role is Role.STEP), None
        )

    def _load(self, source: Source, plan: Plan) -> dict[int, Any]:
        tasks = hosts.main.each(lambda: make_tasks(self.target, self.wanted.leaves, plan.loads))
        replica = source.copy and source.copy.replica
        found: dict[int, Any] = {}

        def read() -> tuple[Tally, list[str]]:
            reader, overflows = Checked(source.open()), list[str]()
            found.update((t.number, x) for t in tasks if (x := adopt(t, reader.reader)) is not None)
            if replica is None or jax.process_index() in replica.hosts:
                unread = [task for task in tasks if task.number not in found]
                for task, pieces in read_pieces(reader, unread, overflows):
                    found[task.number] = pieces if replica else task.assemble(pieces)
            return reader.tally, overflows

        def check(results: list[tuple[Tally, list[str]]]) -> None:
            stored = {x.path: x for load in plan.loads for x in load.source.stored()}
            if damage := find_damage(stored.values(), [tally for tally, _ in results]):
                raise DamageError(f"{source.name} is damaged:{listing(damage)}", damage)
            if overflows := [line for _, lines in results for line in lines]:
                message = f"{source.name} cannot be converted:{listing(overflows)}"
                raise MismatchError(message, overflows)

        hosts.main.agree(read, check)
        if replica is None:
            return found
        return {t.number: t.assemble(pieces) for t, pieces in broadcast(replica, tasks, found)}

    def _load_base(self, paths: Iterable[Path]) -> dict[int, Any]:
        assert self.base is not None
        try:
            return self._read_base(self.base, set(paths))
        except DamageError as error:
            raise DamagedBaseError(f"The base is damaged. {error}", error.problems) from error

    def _read_base(self, base: Base, chosen: set[Path]) -> dict[int, Any]:
        source = _describe(find(base.directory, base.step))
        edits = _validate_edits(base.edits)
        request = Request(
            self.rules.spec, source.manifest.inventory, self.wanted, edits, part=chosen
        )

        def plan_base() -> Plan:
            plan = resolve(request)
            if plan.problems:
                raise mismatch_error(plan, f"The base {source.name}")
            return plan

        return self._load(source, hosts.main.each(plan_base))

    def _frozen(self, plan: Plan, where: str) -> dict[int, Any]:
        """The Frozen leaves, from the base or else the target, held against their checksums."""
        expected = {path: stored and stored.checksum for path, stored in plan.frozen.items()}
        leaves = {n: x for n, x in enumerate(self.wanted.leaves) if x.path in expected}
        if self.base is None and (absent := [spell(p) for p in expected if expected[p] is None]):
            message = f"{where} lacks these Frozen leaves; pass `base=` to load them:"
            raise MismatchError(message + listing(absent), absent)

        def differing(found: Mapping[int, Any]) -> list[str]:
            shares = hosts.main.gather(lambda: checksums.checksum_in_place(found))
            return [
                spell(leaf.path)
                for n, leaf in leaves.items()
                if expected[leaf.path] not in (None, checksums.total(sums[n] for sums in shares))
            ]

        found = self._load_base(expected) if self.base else {}
        rest = [number for number in leaves if number not in found]
        found |= hosts.main.each(lambda: self.target.initial(rest))
        wrong = differing(found)
        if wrong and self.base is None and self.target.traced:
            # A traced initialiser can differ from the function itself in the last bit.
            found = hosts.main.each(lambda: self.target.called().initial(list(leaves)))
            wrong = differing(found)
        if wrong:
            source = f"the base {self.base.directory}" if self.base else "the target"
            raise MismatchError(
                f"{where} was trained on other Frozen weights than {source} has. Pass the "
                f"checkpoint that it was trained on as `base=`. These differ:{listing(wrong)}",
                wrong,
            )
        return found


def _describe(copy: Copy) -> Source:
    """One host looks, so that all plan on the same description."""
    looks = jax.process_index() == min(copy.hosts)
    seen = hosts.main.gather(lambda: describe(copy.path) if looks else None)
    checkpoint: Checkpoint = next(filter(None, seen))
    return Source(str(copy.path), checkpoint.manifest, lambda: checkpoint.open(copy.path), copy)


def _validate_only(only: Iterable[str] | None, rules: Rules) -> frozenset[str] | None:
    if only is None:
        return None
    names = frozenset([only] if isinstance(only, str) else only)
    known = [c.name for c in rules.spec.collections if c.role is not Role.EPHEMERAL]
    for name in sorted(map(str, names.difference(known))):
        hint = did_you_mean(name, known) or f"; choose from {', '.join(known)}"
        raise UsageError(f"`only` names {name!r}, which is no stored collection{hint}")
    if not names:
        raise UsageError("`only` is empty, so nothing would be restored.")
    return names


def _validate_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    listed = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    for edit in listed:
        if not isinstance(edit, Edit):
            raise UsageError(
                f"`edits` is a list of Rename, Add, Drop and the like, not of {edit!r}."
            )
    return listed
