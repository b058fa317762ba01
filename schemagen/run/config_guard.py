"""Holds the config of a resume against the one that the step was saved with."""

from typing import NamedTuple

from schemagen.errors import ConfigError
from schemagen.history import changes, configs
from schemagen.history.changes import Config, History
from schemagen.plan.paths import Path, any_covers


class ConfigGuard(NamedTuple):
    config: Config
    may_change: tuple[Path, ...]
    accept: tuple[Path, ...] = ()

    def require_unchanged(self, stored: History, where: str) -> None:
        unguarded = self.may_change + self.accept
        is_left_out = stored.config is not None and self.config.values is None
        if is_left_out and not any_covers(unguarded, configs.WHOLE):
            raise ConfigError(
                f"{where} has a config, and this manager has none, so a changed setting would go "
                "unnoticed. Pass `config=` to `open_manager`. "
                + configs.accept_advice([configs.WHOLE])
            )
        found = changes.compare_config(stored, self.config, unguarded)
        # A key that is only new or only gone has no two values to compare. Both are a rename.
        refused = found.changed + (found.unmatched if found.added and found.removed else [])
        if refused:
            raise configs.changed_error(refused, where)

    def accepts_a_change(self, stored: History) -> bool:
        found = changes.compare_config(stored, self.config, self.may_change)
        return any(any_covers(self.accept, each.key) for each in found.changed + found.unmatched)
