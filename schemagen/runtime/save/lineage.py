"""The history of a run, for a writer that has not restored it."""

from schemagen.core import history
from schemagen.core.history import History
from schemagen.runtime import hosts
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.steps import read_info

# What a resume in this process has added to a run's history, until a step stores it. A script may
# resume with a manager, and make its only save with the `save` function.
_unsaved: dict[Place, History] = {}


def remember(run: Run, resumed: History) -> None:
    _unsaved[run.place] = resumed


def forget(run: Run) -> None:
    _unsaved.pop(run.place, None)


def latest_history(run: Run) -> History:
    """All hosts call it. Only host 0 seals a manifest, so only its result counts."""
    return hosts.main.each(lambda: _read(run) if hosts.main.service.host == 0 else History())


def _read(run: Run) -> History:
    resumed = _unsaved.get(run.place)
    resumed_from = resumed.parent.step if resumed and resumed.parent else None
    for found in run.scan(run.entries()):
        if not found.is_committed:
            continue
        if resumed is not None and resumed_from == found.place.name:
            return resumed
        resumed = None  # Another process has saved since.
        _, manifest = read_info(found) or (None, None)
        if manifest is not None:  # Else it is damaged or another writer's, and tells nothing.
            return history.as_of(found.place.name, manifest.history, manifest.inventory)
    if resumed is not None and resumed_from is None:
        return resumed
    return History()
