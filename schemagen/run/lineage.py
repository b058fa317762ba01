"""The history that a writer goes on from. Only host 0 seals a manifest, so only its own counts."""

from dataclasses import replace
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint.step_info import read_info
from schemagen.history import changes as history
from schemagen.history.changes import History
from schemagen.plan.spec import Role, Spec
from schemagen.storage.files import Place
from schemagen.storage.listing import Found
from schemagen.storage.run import Run, first_committed


class _Unsaved(NamedTuple):
    history: History
    spec: Spec
    follows: str  # It holds only while the run's latest step has this name, which is "" for none.


# For each run, the history of the state that this process last took from it, until a step stores
# that. A script may resume in one way, and make its only save with the `save` function.
_unsaved: dict[Place, _Unsaved] = {}


def go_on_from(run: Run, spec: Spec, resumed: History, *, may_be_a_look: bool) -> History:
    """After a manager's resume, which may be from an earlier step or from a local copy."""
    if hosts.main.service.host != 0:
        return resumed
    # Unlike `Run.latest`, this passes over a newer step that is in doubt.
    latest = first_committed(run.scan(run.entries()))
    if _is_behind(resumed, latest):
        resumed = history.with_retention_of(resumed, stored_history(run))
    # Other writers must not descend from an old step that was only evaluated.
    follows = _parent_name(resumed) if may_be_a_look else _name(latest)
    _unsaved[run.place] = _Unsaved(resumed, spec, follows)
    return resumed


def note_restore(run: Run, spec: Spec, restored: History, stored: History) -> None:
    """The `restore` function may only be a look, so its edits do not count as applied."""
    if spec.with_role(Role.FROZEN) and run.place not in _unsaved:
        unedited = replace(restored, applied=stored.applied)
        _unsaved[run.place] = _Unsaved(unedited, spec, _parent_name(restored))


def forget(run: Run) -> None:
    _unsaved.pop(run.place, None)


def latest_history(run: Run, spec: Spec) -> History:
    """For the `save` function, or a manager that has not resumed. Another may have resumed."""
    if hosts.main.service.host != 0:
        return History()
    unsaved = _unsaved.get(run.place)
    if unsaved is None or unsaved.follows != _name(run.latest()):
        return history.with_secrets_masked(stored_history(run), spec.secret_rule)
    if unsaved.spec == spec:
        return unsaved.history
    # Under another schema, other leaves may be Frozen.
    stored = history.with_secrets_masked(stored_history(run), spec.secret_rule)
    return replace(stored, applied=unsaved.history.applied)


def _name(step: Found | None) -> str:
    return step.place.name if step else ""


def _parent_name(resumed: History) -> str:
    return resumed.parent.step if resumed.parent else ""


def _is_behind(resumed: History, latest: Found | None) -> bool:
    if latest is None or resumed.parent is None or not resumed.parent.step:
        return False
    return latest.number > resumed.parent.number


def stored_history(run: Run) -> History:
    for found in run.scan(run.entries()):
        described = read_info(found) if found.is_committed else None
        # A step that is damaged, or another writer's, tells nothing.
        if described is not None and described.manifest is not None:
            return described.manifest.history_after(found.place.name, found.number)
    return History()
