"""Whether a step is whole, together with the steps that hold its Frozen values."""

from schemagen import hosts
from schemagen.checkpoint import holders, readers, record
from schemagen.checkpoint.manifest import Manifest
from schemagen.errors import DamageError, count, listing
from schemagen.plan.paths import spell
from schemagen.plan.spec import Role
from schemagen.storage import names
from schemagen.storage.files import Place
from schemagen.storage.run import Run, require_no_pointer
from schemagen.tools.verify import verify


class Verifier:
    """It reads each step once, however many others need it."""

    def __init__(self) -> None:
        self._damage: dict[Place, list[str]] = {}

    def damage(self, step: Place, manifest: Manifest) -> list[str]:
        return self._own_damage(step) + self._holders_damage(step.parent, manifest)

    def _own_damage(self, step: Place) -> list[str]:
        if step not in self._damage:
            self._damage[step] = verify(step, readers.describe(step))
        return self._damage[step]

    def _holders_damage(self, run: Place, manifest: Manifest) -> list[str]:
        frozen = {leaf.path: leaf for leaf in manifest.inventory.with_role(Role.FROZEN)}
        damage = []
        for place, held in holders.find_holders(run, manifest, frozen):
            name = place.name
            needed = f"{count(len(held), 'leaf')} that it has Frozen, such as {spell(min(held))},"
            if holders.manifest_of(run, name) is None:
                damage.append(f"step {name} held the values of {needed} and is gone or unreadable")
            elif self._own_damage(run / name):
                damage.append(f"step {name} holds the values of {needed} and is damaged")
        return damage


def roll_back(run: Run, step: int) -> list[str]:
    """Sets the later steps aside, once `step` has proved whole. Returns their new names."""
    place = run.find(step)
    with record.announced(run, step, hosts.alone):
        manifest = readers.describe(place).manifest
        damage = Verifier().damage(place, manifest)
        if damage:
            require_no_pointer(place)
            raise DamageError(f"{place} is damaged, so nothing was moved:{listing(damage)}", damage)
        later = record.to_set_aside(run.scan(run.entries(), step + 1), step)
        record.begin_branch(run, manifest.history_after(place.name, step), is_durable=True)
        return [run.commits.set_aside(found.place, names.ROLLED_BACK) for found in later]
