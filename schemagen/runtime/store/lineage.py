"""The history that a writer goes on from. Only host 0 seals a manifest, so only its own counts."""

from dataclasses import replace
from typing import NamedTuple

from schemagen.core import history
from schemagen.core.history import History
from schemagen.core.spec import Role, Spec
from schemagen.runtime import hosts
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.steps import read_info


class _Unsaved(NamedTuple):
    history: History
    spec: Spec


# For each run, the history of the state that this process last took from it, until a step stores
# that. A script may resume in one way, and make its only save with the `save` function.
_unsaved: dict[Place, _Unsaved] = {}


def go_on_from(run: Run, spec: Spec, resumed: History) -> History:
    """After a manager's resume, which may be from an earlier step than the latest."""
    if hosts.main.service.host == 0 and _is_behind(run, resumed):
        resumed = history.with_retention_of(resumed, stored_history(run))
    _unsaved[run.place] = _Unsaved(resumed, spec)
    return resumed


def note_restore(run: Run, spec: Spec, restored: History, stored: History) -> None:
    """The `restore` function may only be a look, so its edits do not count as applied."""
    if spec.with_role(Role.FROZEN) and run.place not in _unsaved:
        _unsaved[run.place] = _Unsaved(replace(restored, applied=stored.applied), spec)


def forget(run: Run) -> None:
    _unsaved.pop(run.place, None)


def latest_history(run: Run, spec: Spec) -> History:
    """For a writer that has not restored the run itself."""
    if hosts.main.service.host != 0:
        return History()
    unsaved = _unsaved.get(run.place)
    if unsaved is None or not _follows_latest(run, unsaved.history):
        return stored_history(run)
    if unsaved.spec == spec:
        return unsaved.history
    # Under another schema, other leaves may be Frozen.
    return replace(stored_history(run), applied=unsaved.history.applied)


def _follows_latest(run: Run, resumed: History) -> bool:
    latest = run.latest()
    resumed_from = resumed.parent.step if resumed.parent else ""
    return resumed_from == (latest.place.name if latest else "")


def _is_behind(run: Run, resumed: History) -> bool:
    if resumed.parent is None or not resumed.parent.step:
        return False
    later = run.scan(run.entries(), lowest=resumed.parent.number + 1)
    return any(found.is_committed for found in later)


def stored_history(run: Run) -> History:
    for found in run.scan(run.entries()):
        described = read_info(found) if found.is_committed else None
        # A step that is damaged, or another writer's, tells nothing.
        if described is not None and described.manifest is not None:
            return described.manifest.history_after(found.place.name, found.number)
    return History()
