"""The options of a restore, and the base from which a state takes some of its leaves."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from schemagen import hosts
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.step_info import read_info
from schemagen.errors import UsageError, did_you_mean
from schemagen.history.frozen import BaseRecord
from schemagen.history.retention import Best, as_choice
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role, Spec
from schemagen.state.extras import Extras, with_defaults
from schemagen.storage.files import Directory, StoragePath
from schemagen.storage.listing import Status
from schemagen.storage.names import step_number
from schemagen.storage.run import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Base:
    """A checkpoint or published weights for `base=` or `init_from=`, with how to read them.

    Args:
        directory: a run, a checkpoint, a bare Orbax tree, or any source of `import_weights`.
        step: a number or a `Best`. The default is the latest.
        edits: how its leaves become the target's.
        only: the collections that `init_from=` loads. The default is all but OptState and Step.
        mapping: for published weights, the name of the schema's mapping, if it has several.
        adapter: for published weights, a PEFT adapter that fills the leaves of the `Lora` entries.
        borrow: never write its Frozen values into this run, even if the base may be deleted.

    >>> from schemagen import Cast
    >>> Base("runs/pretrain", step=9000, edits=[Cast("model", "bfloat16")]).step
    9000
    """

    directory: Directory
    step: int | Best | None = None
    edits: Sequence[Edit] = ()
    only: Sequence[str] | None = None
    mapping: str | None = None
    adapter: Directory | None = None
    borrow: bool = False


class WeightsReader(Protocol):
    """What a restore needs to know of published weights. `weights/importing.py` implements it."""

    def needs_mapping(self, base: Base) -> bool:
        """Returns whether `base` names published weights, and not a checkpoint."""

    def open_origin(
        self, base: Base, spec: Spec, wanted: Inventory, edits: Sequence[Edit]
    ) -> Origin:
        """Presents the published tensors as the leaves of a checkpoint, through the mapping."""

    def gives_trained_leaves(self, base: Base, spec: Spec, wanted: Inventory) -> bool:
        """Returns whether the mapping fills more than the Frozen leaves."""


def as_base(source: Directory | Base | None) -> Base | None:
    """Wraps a directory in a `Base`, and returns a `Base` or None unchanged."""
    if source is None or isinstance(source, Base):
        return source
    return Base(source)


def _validate_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    listed = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    for edit in listed:
        if not isinstance(edit, Edit):
            raise UsageError(
                f"`edits` is a list of Rename, Add, Drop and the like, not of {edit!r}."
            )
    return listed


def read_base(
    base: Base,
    spec: Spec,
    wanted: Inventory,
    read: Callable[[Origin], T],
    weights: WeightsReader,
    channel: hosts.Channel = hosts.main,
) -> T:
    """Opens a base, whether a checkpoint or published weights, and returns `read` of it."""
    edits = _validate_edits(base.edits)
    if not channel.on_host_0(lambda: weights.needs_mapping(base)):
        if base.adapter is not None:
            raise UsageError(
                f"`adapter=` goes with published weights, and {base.directory} has none."
            )
        run, step = Run(base.directory), as_choice(base.step)
        return read_step(run, step, lambda origin: read(origin._replace(edits=edits)), channel)
    if base.step is not None:
        raise UsageError(f"Published weights have no steps; leave `step` out for {base.directory}.")
    return read(channel.each(lambda: weights.open_origin(base, spec, wanted, edits)))


def record_of(origin: Origin) -> BaseRecord:
    """Returns the location and the step by which a run's history remembers its base."""
    if origin.only_leaves is not None or origin.copy is None:  # Published weights have no steps.
        return BaseRecord(origin.name, None)
    return BaseRecord(origin.name, step_number(origin.copy.place.name))


def will_last(base: Base, origin: Origin) -> bool:
    """Returns whether the base's checkpoint can be relied on never to be deleted by retention.

    Another writer's run does not record its policy, so it is relied on only with `borrow`.
    """
    if base.borrow or record_of(origin).step is None:
        return True
    assert origin.copy is not None
    if origin.manifest.inventory.is_foreign:
        return False
    latest = Run(origin.copy.place.parent.url).latest()
    described = read_info(latest) if latest else None
    if described is None or described.manifest is None:
        return False
    policy = described.manifest.history.policy
    return policy is None or policy.keeps_all


def at_recorded_step(base: Base, record: BaseRecord | None, weights: WeightsReader) -> Base:
    """Pins a base to the step that the run first read, if that checkpoint still exists.

    The base's own run may have trained on since, which changes its latest and best checkpoints.
    """
    if record is None or record.step is None or not isinstance(base.step, Best | None):
        return base

    def is_there() -> bool:
        if weights.needs_mapping(base):
            return False
        run = Run(base.directory)
        step = run.place / posixpath.basename(record.location)
        return step.list() is not None and run.commits.status(step) is Status.COMMITTED

    return replace(base, step=record.step) if hosts.main.on_host_0(is_there) else base


@dataclass(frozen=True)
class RestoreOptions:
    """The validated options of a restore or a resume."""

    only: frozenset[str] | None = None  # The collections to read, or None for all.
    edits: tuple[Edit, ...] = ()
    base: Base | None = None
    extras: Extras = field(default_factory=dict)
    init_from: Base | None = None
    fork_from: Base | None = None
    is_resume: bool = False  # A resume skips the edits that the checkpoint has been through.
    fresh: frozenset[str] = frozenset()  # The extras that start anew.
    unread: frozenset[Path] = frozenset()  # The leaves that keep their initial value.
    run: StoragePath | None = None  # The run that holds a local checkpoint's Frozen values.

    @classmethod
    def parse(
        cls,
        spec: Spec,
        *,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: object = None,
        init_from: Directory | Base | None = None,
        fork_from: Directory | Base | None = None,
        fresh: Iterable[str] | None = (),
    ) -> "RestoreOptions":
        """Validates the arguments that a user passed, and returns them as options."""
        if init_from is not None and fork_from is not None:
            raise UsageError("Pass `init_from` for a warm start or `fork_from` to go on, not both.")
        return cls(
            fork_from=as_base(fork_from),
            only=_validate_only(only, spec),
            edits=_validate_edits(edits),
            base=as_base(base),
            extras=with_defaults(spec, extras),
            init_from=as_base(init_from),
            fresh=frozenset([fresh] if isinstance(fresh, str) else fresh or ()),
        )


def _validate_only(only: Iterable[str] | None, spec: Spec) -> frozenset[str] | None:
    if only is None:
        return None
    names = frozenset([only] if isinstance(only, str) else only)
    if not names:
        raise UsageError("`only` is empty, so nothing would be restored.")
    known = [each.name for each in spec.collections if each.role is not Role.EPHEMERAL]
    unknown = names.difference(known)
    if unknown:
        name = min(map(str, unknown))
        hint = did_you_mean(name, known) or f"; choose from {', '.join(known)}"
        raise UsageError(f"`only` names {name!r}, which is no stored collection{hint}")
    return names
