"""Converts the manifest of an earlier release to the current format, as it is read.

No other module knows what those releases stored. Malformed input raises built-in errors, which
`decode_manifest` reports as damage.
"""

import re
from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

from schemagen.fields import Json
from schemagen.history.changes import History, with_secrets_masked
from schemagen.plan.masking import MASK, Secrets

_LAST_UNMASKED_FORMAT = 2
# Release 0.4 stored only the type of these values of a config.
_UNRECORDED = re.compile(r"<(date|datetime|time|timedelta|Decimal|Fraction|UUID|slice|\w*Url)>")


def upgrade(body: Json, digest: str) -> Json:
    """Returns a manifest in the current format, with an id from `digest` if it had none."""
    if body["format"] <= _LAST_UNMASKED_FORMAT:
        body = _to_format_3(body, digest)
    saved = {leaf["path"] for leaf in body["leaves"]}
    notes = upgrade_history(body["notes"], saved)
    notes["classes"] = _names(notes.get("classes", {}))
    return body | {"notes": notes}


def upgrade_history(notes: Json, saved: Set[str] = frozenset()) -> Json:
    """Returns a history of release 0.4 in today's form. `saved` has the paths of the leaves.

    That release recorded every static value, with a second item if training had changed it. So
    `[0.1, 0.01]` is an initial value and a changed one, and goes to `statics`. `[0.1]` is dropped.
    For a path in `saved`, only the initial value is kept, in `first_scalars`.
    """
    statics, first_scalars = {}, {}
    for path, values in (notes.get("settings") or {}).items():
        if path in saved:
            first_scalars[path] = values[0]
        elif len(values) > 1 and not _holds_array(values):
            statics[path] = values
    names = _names(notes.get("traits", {}))
    names.pop("config", None)  # The class of the config's root.
    config = _masking(notes.get("config"), _UNRECORDED.fullmatch)
    upgraded = {"statics": statics, "first_scalars": first_scalars, "names": names}
    return notes | upgraded | {"config": config}


def mask_secrets(history: History, old_format: int) -> History:
    """Masks the secrets in the config of a history that was stored in `old_format`.

    If that format had no masking, the original is kept aside, since a schema's `not_secret` may ask
    for it.
    """
    masked = with_secrets_masked(history, Secrets())
    is_unmasked = old_format <= _LAST_UNMASKED_FORMAT
    return replace(masked, unmasked_config=history.config if is_unmasked else None)


def _names(traits: Json) -> Json:
    """Keeps the flags and the names of classes, and leaves out what closures held."""
    return {key: values[""] for key, (_, values) in traits.items() if "" in values}


def _holds_array(value: Any) -> bool:
    """Returns whether a static value is really a copy of some leaves, as in `eqx.nn.State`."""
    if isinstance(value, dict):
        return not value.keys().isdisjoint({"jax", "numpy"}) or _holds_array(list(value.values()))
    return isinstance(value, list) and any(map(_holds_array, value))


def _to_format_3(body: Json, digest: str) -> Json:
    notes = dict(body.get("notes") or {})  # Release 0.1 wrote none.
    notes["lineage"] = {"step": digest[:16], "set_aside": notes.pop("rollbacks", [])}
    notes["holders"] = _holders(notes, body)
    # An interpolation was stored as its text, which may hold the default of a secret.
    notes["config"] = _masking(notes.get("config"), lambda text: "${" in text)
    extras = {name: _extra(row) for name, row in body["extras"].items()}
    return body | {"notes": notes, "extras": extras, "complete": body.get("complete") is True}


def _holders(notes: Json, body: Json) -> Json:
    if "holders" in notes:  # Release 0.3 had null for an array that migrations must find.
        return {
            step: {path: disk or "" for path, disk in held.items()}
            for step, held in notes["holders"].items()
        }
    if not notes.get("holder"):
        return {}
    # Release 0.2 named one step for all Frozen leaves.
    frozen = [
        leaf for leaf in body["leaves"] if body["collections"][leaf["collection"]] == "Frozen"
    ]
    return {notes["holder"]: {leaf["path"]: "" for leaf in frozen}}


def _extra(row: Json) -> Json:
    """Upgrades a stored extra. The old formats used tagged JSON only for a loader's state."""
    kind, states = row["kind"], row["states"]
    if kind == "bytes":
        states = [{"bytes": state} for state in states]
    elif kind != "state_dict":
        states = [_tagged(state) for state in states]
    kind = {"bytes": "iterator", "state_dict": "loader"}.get(kind, kind)
    return row | {"kind": kind, "states": states}


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {"dict": [[key, _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    return value


def _masking(value: Any, is_masked: Callable[[str], object]) -> Any:
    if isinstance(value, dict):
        return {name: _masking(inner, is_masked) for name, inner in value.items()}
    if isinstance(value, list):
        return [_masking(item, is_masked) for item in value]
    return MASK if isinstance(value, str) and is_masked(value) else value
