"""A job's config, with the rules by which it is stored and compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from schemagen.fields import Json
from schemagen.plan import masking
from schemagen.plan.comparison import Change, compare, refusal
from schemagen.plan.inventory import Metadata
from schemagen.plan.metadata import config_leaves, in_config
from schemagen.plan.paths import Path, any_covers

WHOLE: Path = ("config",)  # Passing this key in `accept=` allows a job without a config.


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

    @property
    def metadata(self) -> Metadata:
        """The config as the planner takes it."""
        return Metadata(config=config_leaves(self.values), names=in_config(self.names))

    def require_passed(self, stored: Json | None, accept: Sequence[Path], where: str) -> None:
        """Raises ConfigError if a checkpoint has the config `stored`, and this job has none."""
        is_left_out = stored is not None and self.values is None
        if is_left_out and not any_covers([*self.may_change, *accept], WHOLE):
            cause = f"{where} has a config, so a changed setting would go unnoticed without one"
            raise refusal(cause, {WHOLE: "config: absent now"}, "Pass `config=` to `open_manager`.")
