"""Turns the manifest of an earlier release into one of today's, as it is read.

No other module knows what those releases stored. It raises what `decode_manifest` calls damage.
"""

from dataclasses import replace
from typing import Any

from schemagen.fields import Json
from schemagen.history.changes import History, with_secrets_masked
from schemagen.history.masking import MASK, Secrets

LAST_OLD_FORMAT = 2


def upgrade(body: Json, digest: str) -> Json:
    """`digest` is the manifest's, which serves as the id of its step."""
    notes = dict(body.get("notes") or {})  # Release 0.1 wrote none.
    notes["lineage"] = {"step": digest[:16], "set_aside": notes.pop("rollbacks", [])}
    notes["holders"] = _holders(notes, body)
    # An interpolation was stored as its text, which may hold the default of a secret.
    notes["config"] = _without_interpolations(notes.get("config"))
    extras = {name: _extra(row) for name, row in body["extras"].items()}
    return body | {"notes": notes, "extras": extras, "complete": body.get("complete") is True}


def mask_secrets(history: History) -> History:
    """The config was stored as it was. A schema's `not_secret` may yet ask for a masked value."""
    return replace(with_secrets_masked(history, Secrets()), unmasked_config=history.config)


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
    """Only the state of a loader was tagged JSON."""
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


def _without_interpolations(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_interpolations(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_interpolations(item) for item in value]
    return MASK if isinstance(value, str) and "${" in value else value
