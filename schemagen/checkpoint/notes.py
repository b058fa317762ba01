"""The `notes` of a manifest: what a step says of itself, and the history that it stores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from schemagen.errors import UsageError
from schemagen.fields import Json, get_field, get_optional, require_strings
from schemagen.history.changes import Accepted, BaseRecord, History, Holder
from schemagen.history.retention import Best, FormerPolicy, Policy
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, parse, spell
from schemagen.plan.spec import Role


@dataclass(frozen=True)
class Notes:
    metrics: Mapping[str, float] = field(default_factory=dict)
    has_nan: bool | None = None  # In Params or OptState. None if the writer did not look.
    has_new_infinity: bool = False
    provenance: Json = field(default_factory=dict)
    drifted: tuple[str, ...] = ()  # The leaves whose copies differed. The step has the first.


def encode_notes(notes: Notes, history: History) -> Json:
    holders: dict[str, dict[str, str | None]] = {}
    for path, holder in history.holders.items():
        disk = None if holder.disk is None else spell(holder.disk)
        holders.setdefault(holder.step, {})[spell(path)] = disk
    former = []
    for policy, last_step in history.former_policies:
        former.append({"policy": asdict(policy), "last_step": last_step})
    infinities = None
    if history.infinities is not None:
        infinities = {spell(path): count for path, count in history.infinities.items()}
    base = history.base._asdict() if history.base else None
    return {
        **asdict(notes),
        "applied": history.applied,
        "holder": next(iter(holders), ""),  # For a reader that knows of only one.
        "holders": holders,
        "base": base,
        "policy": asdict(history.policy) if history.policy else None,
        "former_policies": former,
        "rollbacks": history.rollbacks,
        "infinities": infinities,
        "outlines": history.outlines,
        "config": history.config,
        "accepted": [describe_accepted(change) for change in history.accepted],
    }


def describe_accepted(change: Accepted) -> Json:
    return change._asdict() | {"key": spell(change.key)}


def decode_notes(row: Any, inventory: Inventory) -> tuple[Notes, History]:
    """Raises ValueError. The oldest steps have no notes, and older ones lack some keys."""
    if row is None:
        return Notes(), History()
    try:
        return _decode_notes(row), _decode_history(row, inventory)
    except (AttributeError, KeyError, TypeError, UsageError):
        raise ValueError("its notes are malformed") from None


def _decode_notes(row: Json) -> Notes:
    metrics = get_field(row, "metrics", dict)
    if any(type(value) not in (int, float) for value in metrics.values()):
        raise ValueError("a metric is no number")
    has_new_infinity = get_optional(row, "has_new_infinity", bool) or False
    provenance = get_optional(row, "provenance", dict) or {}
    drifted = tuple(require_strings(row.get("drifted", ())))
    return Notes(metrics, get_optional(row, "has_nan", bool), has_new_infinity, provenance, drifted)


def _decode_history(row: Json, inventory: Inventory) -> History:
    former = []
    for entry in row.get("former_policies", ()):
        last_step = get_field(entry, "last_step", int)
        former.append(FormerPolicy(_decode_policy(entry["policy"]), last_step))
    policy = get_optional(row, "policy", dict)
    return History(
        applied=tuple(require_strings(row["applied"])),
        holders=_decode_holders(row, inventory),
        base=_decode_base(get_optional(row, "base", dict)),
        policy=None if policy is None else _decode_policy(policy),
        former_policies=tuple(former),
        rollbacks=tuple(require_strings(row["rollbacks"])),
        infinities=_decode_counts(get_optional(row, "infinities", dict)),
        outlines=tuple(require_strings(row.get("outlines", ()))),
        config=get_optional(row, "config", dict),
        accepted=tuple(map(_decode_accepted, row.get("accepted", ()))),
    )


def _decode_accepted(row: Json) -> Accepted:
    key = parse(get_field(row, "key", str))
    return Accepted(get_field(row, "step", int), key, row["old"], row["new"])


def _decode_policy(row: Json) -> Policy:
    bests = tuple(Best(**best) for best in row["keep_best"])
    return Policy(row["keep"], row["keep_every"], bests)


def _decode_base(row: Json | None) -> BaseRecord | None:
    if row is None:
        return None
    return BaseRecord(get_field(row, "location", str), get_optional(row, "step", int))


def _decode_counts(row: Json | None) -> dict[Path, int] | None:
    if row is None:
        return None
    return {parse(path): get_field(row, path, int) for path in row}


def _decode_holders(row: Json, inventory: Inventory) -> dict[Path, Holder]:
    if "holders" not in row:  # One step was named for all Frozen leaves, or none.
        step = get_field(row, "holder", str)
        frozen = inventory.with_role(Role.FROZEN) if step else []
        return {leaf.path: Holder(_require_name(step), None) for leaf in frozen}
    holders = {}
    for step, leaves in row["holders"].items():
        for path in leaves:
            disk = get_optional(leaves, path, str)
            holders[parse(path)] = Holder(_require_name(step), parse(disk) if disk else None)
    return holders


def _require_name(step: str) -> str:
    if "/" in step or step in ("", ".", ".."):
        raise ValueError(f"{step[:200]!r} is no name of a step")
    return step
