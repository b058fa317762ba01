"""Holds the config of a resume against the one that the step was saved with."""

from typing import NamedTuple

from schemagen.errors import listing, warn
from schemagen.fields import Json
from schemagen.history import configs
from schemagen.plan.paths import Path, spell


class ConfigGuard(NamedTuple):
    config: Json | None
    unguarded: tuple[Path, ...]  # The patterns of `may_change` and of `accept`.

    def require_unchanged(self, stored: Json | None, where: str) -> None:
        if stored is None or self.config is None:
            return
        changed = configs.compare(stored, self.config, self.unguarded).changed
        if changed:
            raise configs.changed_error(changed, where)

    def warn_of_unmatched(self, stored: Json | None, where: str) -> None:
        """For the keys that cannot be compared."""
        if stored is None:
            return
        if self.config is None:
            warn(
                f"{where} has a config, and this manager has none, so a changed setting would go "
                "unnoticed. Pass `config=` to `open_manager`."
            )
            return
        found = configs.compare(stored, self.config, self.unguarded)
        lines = [f"{spell(key)} is new: {configs.display(value)}" for key, value in found.added]
        for key, value in found.removed:
            lines.append(f"{spell(key)} is gone: it was {configs.display(value)}")
        if lines:
            warn(
                f"The config has other keys than {where} was saved with. Check that the run "
                f"trains as before; naming them in `accept=` says so:{listing(lines)}"
            )
