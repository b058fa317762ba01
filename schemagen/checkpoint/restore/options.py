"""What a caller asks of a restore."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from schemagen.checkpoint.restore.base import Base, as_base, validate_edits
from schemagen.errors import UsageError, did_you_mean
from schemagen.plan.edits import Edit
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role, Spec
from schemagen.state.extras import Extras, validate
from schemagen.storage.files import Directory, Place


@dataclass(frozen=True)
class RestoreOptions:
    only: frozenset[str] | None = None
    edits: tuple[Edit, ...] = ()
    base: Base | None = None
    extras: Extras = field(default_factory=dict)
    init_from: Base | None = None
    fork_from: Base | None = None
    is_resume: bool = False  # Then the edits that the step has been through are skipped.
    fresh: frozenset[str] = frozenset()  # The extras that start anew.
    unread: frozenset[Path] = frozenset()  # The leaves that keep their initial value.
    run: Place | None = None  # Where the holders of a local step lie.

    @classmethod
    def parse(
        cls,
        spec: Spec,
        *,
        only: Iterable[str] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: Extras | None = None,
        init_from: Directory | Base | None = None,
        fork_from: Directory | Base | None = None,
        fresh: Iterable[str] | None = (),
    ) -> "RestoreOptions":
        if init_from is not None and fork_from is not None:
            raise UsageError("Pass `init_from` for a warm start or `fork_from` to go on, not both.")
        return cls(
            fork_from=as_base(fork_from),
            only=_validate_only(only, spec),
            edits=validate_edits(edits),
            base=as_base(base),
            extras=validate(extras),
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
