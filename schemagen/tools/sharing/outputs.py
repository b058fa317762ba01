"""Whether a run may take a step that was made from another run's."""

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers import describe
from schemagen.errors import UsageError
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import is_index
from schemagen.plan.spec import Role
from schemagen.storage.files import Place
from schemagen.storage.run import Run


def require_fit(run: Run, step: int, manifest: Manifest) -> None:
    _require_outside_steps(run.place)
    latest = run.require_new(step, run.entries())
    if latest is None:
        return
    theirs = describe(latest.place).manifest.inventory
    outlines = [manifest.inventory.outline(), *manifest.history.outlines]
    is_earlier_form = theirs.outline() in outlines or theirs.is_older_version_of(manifest.inventory)
    if not is_earlier_form or not _roles(theirs) <= _roles(manifest.inventory):
        raise UsageError(
            f"{latest.place} has other leaves than the new step, which would become the latest of "
            "that run and keep it from resuming. Write to a new folder."
        )


def _roles(inventory: Inventory) -> set[Role | None]:
    """Those that a step which lacks them would take from the run."""
    return {leaf.role for leaf in inventory.leaves} - {Role.FROZEN}


def _require_outside_steps(out: Place) -> None:
    """A run takes a numbered folder for a step of its own, and deletes all that is in it."""
    place = out
    while place.parent != place:
        if is_index(place.name) and Run(place.parent.url).latest() is not None:
            raise UsageError(
                f"{place} is the place of a step of the run {place.parent}, so {out} cannot be a "
                "run. Write to a folder that lies beside that run."
            )
        place = place.parent
