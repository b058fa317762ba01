"""A base: another run, or published weights, from which a state takes some of its leaves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from schemagen import hosts
from schemagen.checkpoint.restore.origins import Origin, published_origin, read_step, with_adapter
from schemagen.errors import UsageError, listing, warn
from schemagen.history.changes import BaseRecord
from schemagen.history.retention import Best
from schemagen.history.step_numbers import as_choice
from schemagen.plan.edits import Edit
from schemagen.plan.inventory import Inventory
from schemagen.plan.mapping.entries import choose
from schemagen.plan.paths import spell
from schemagen.plan.spec import Role, Spec
from schemagen.storage.files import Directory
from schemagen.storage.names import step_number
from schemagen.storage.run import Run
from schemagen.weights.mapping.resolution import resolve_mapping
from schemagen.weights.published import is_published

T = TypeVar("T")


@dataclass(frozen=True)
class Base:
    """A checkpoint or published weights for `base=` or `init_from=`, with how to read them.

    Args:
        directory: a run, a step, a bare Orbax tree, or any source of `import_weights`.
        step: a number or a `Best`. The default is the latest.
        edits: how its leaves become the target's.
        only: the collections that `init_from=` loads. The default is all but OptState and Step.
        mapping: for published weights, the name of the schema's mapping, if it has several.
        adapter: for published weights, a PEFT adapter that fills the leaves of the `Lora` entries.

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


def as_base(source: Directory | Base | None) -> Base | None:
    if source is None or isinstance(source, Base):
        return source
    return Base(source)


def validate_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    listed = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    for edit in listed:
        if not isinstance(edit, Edit):
            raise UsageError(
                f"`edits` is a list of Rename, Add, Drop and the like, not of {edit!r}."
            )
    return listed


def is_mapped(base: Base) -> bool:
    return base.mapping is not None or is_published(base.directory)


def read_base(
    base: Base,
    spec: Spec,
    wanted: Inventory,
    read: Callable[[Origin], T],
    channel: hosts.Channel = hosts.main,
) -> T:
    edits = validate_edits(base.edits)
    if not channel.first(lambda: is_mapped(base)):
        if base.adapter is not None:
            raise UsageError(
                f"`adapter=` goes with published weights, and {base.directory} has none."
            )
        run, step = Run(base.directory), as_choice(base.step)
        return read_step(run, step, lambda origin: read(origin._replace(edits=edits)), channel)
    if base.step is not None:
        raise UsageError(f"Published weights have no steps; leave `step` out for {base.directory}.")
    entries = spec.mappings[choose(spec.mappings, base.mapping)]

    def open_origin() -> Origin:
        origin = published_origin(base.directory, entries, wanted, edits)
        if base.adapter is None:
            return origin
        return with_adapter(origin, base.adapter, entries, wanted, edits)

    return read(channel.each(open_origin))


def record_of(origin: Origin) -> BaseRecord:
    if origin.part is not None or origin.copy is None:  # Published weights have no steps.
        return BaseRecord(origin.name, None)
    return BaseRecord(origin.name, step_number(origin.copy.place.name))


def warn_of_unused(base: Base, spec: Spec, wanted: Inventory) -> None:
    """For a start from `base` alone, whose mapping may give more than Frozen leaves."""
    if not is_mapped(base):
        return
    entries = spec.mappings[choose(spec.mappings, base.mapping)]
    resolution = resolve_mapping(entries, wanted.leaves)
    given = set(resolution.pairings)
    if base.adapter is not None:
        given |= resolution.factors()
    unused = []
    for leaf in resolution.leaves:
        if leaf.path in given and leaf.role is not Role.FROZEN:
            unused.append(spell(leaf.path))
    if unused:
        warn(
            f"`base=` fills only Frozen leaves. Pass {base.directory} as `init_from=` to load "
            f"these too, which now keep their initial value:{listing(unused, 8)}"
        )
