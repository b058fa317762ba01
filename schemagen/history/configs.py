"""A job's config, with the rules by which it is stored and compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from schemagen.fields import Json
from schemagen.plan import masking
from schemagen.plan.comparison import ABSENT, Change, compare, refusal
from schemagen.plan.paths import Path, any_covers

WHOLE: Path = ("config",)  # Passing this key in `accept=` allows a job without a config.

MAY_CHANGE_ADVICE = (
    "List a key that may always differ in `open_manager(may_change=[...])`, or in the schema's "
    "`Options(may_change=[...])`."
)


@dataclass(frozen=True)
class Config:
    """The user's description of a job, such as its learning rate, as passed in `config=`.

    Attributes:
        values: the user's config as JSON, or None if there is none. Its secrets are masked, but
            the texts that a checkpoint stores as digests are still readable.
        names: the JAX flags, and the class of each nested object, by key.
        may_change: the keys that are not compared.
        secrets: which values to hide.
    """

    values: Json | None = field(repr=False)
    names: Mapping[Path, str]
    may_change: tuple[Path, ...]
    secrets: masking.Secrets

    def changes_since(self, values: Json | None, names: Mapping[Path, str]) -> list[Change]:
        """Returns the guarded keys that differ from a checkpoint's, with values safe to show.

        A key is *guarded* unless `may_change` covers it. `values` is the checkpoint's config, or
        None if it has none. If either side has none, only `names` are compared.
        """
        stored: dict[Path, Any] = dict(names)
        present: dict[Path, Any] = dict(self.names)
        if values is not None and self.values is not None:
            stored[()], present[()] = values, self.values
        salt = masking.salt_for(values)
        changes = []
        for key, old, new in compare(stored, present, self.may_change):
            changes.append(Change(key, old, self.secrets.conceal(new, salt, key)))
        return changes

    def require_accepted(
        self, values: Json | None, names: Mapping[Path, str], accept: Sequence[Path], where: str
    ) -> list[Change]:
        """Returns the accepted changes, and raises ConfigError for other changed or lost keys."""
        is_left_out = values is not None and self.values is None
        if is_left_out and not any_covers([*self.may_change, *accept], WHOLE):
            cause = f"{where} has a config, so a changed setting would go unnoticed without one"
            raise refusal(cause, {WHOLE: "config: absent now"}, "Pass `config=` to `open_manager`.")
        changes = self.changes_since(values, names)
        accepted = [change for change in changes if any_covers(accept, change.key)]
        # A key that the checkpoint's config lacks is new, and needs no acceptance.
        refused = {x.key: x for x in changes if x.old is not ABSENT and x not in accepted}
        if not refused:
            return accepted
        advice = MAY_CHANGE_ADVICE
        if masking.has_digest(list(refused.values())):
            advice += " List a token that you rotate in `Options(secrets=[...])`."
        cause = f"{where} was saved with another config, so this would be another run"
        raise refusal(cause, refused, advice)
