"""The guards of a resume, which refuse a checkpoint that the run must not go on from.

A checkpoint may fit the state, and yet have another config, leaves that differed between devices,
or missing extras. A plain `restore` reads it all the same. All hosts make these calls together.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from schemagen import hosts
from schemagen.checkpoint import record
from schemagen.checkpoint.restore.origins import Origin
from schemagen.checkpoint.restore.restore import Outcome, Restore
from schemagen.checkpoint.restore.settings import ResumeTerms
from schemagen.errors import DamageError, MismatchError, listing, warn
from schemagen.history import changes
from schemagen.history.changes import History
from schemagen.history.configs import Config
from schemagen.plan.edits import Edit
from schemagen.plan.explain import refusal_of
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, any_covers, parse, parse_patterns
from schemagen.plan.planner import Request, plan
from schemagen.plan.spec import Spec
from schemagen.run.search import Read
from schemagen.state.settings import InitialValues
from schemagen.storage import names
from schemagen.storage.files import StoragePath
from schemagen.storage.listing import StepFolder
from schemagen.storage.run import Run


def guarded_read(
    restore: Restore, run: Run, config: Config, accept: tuple[Path, ...], initial: InitialValues
) -> Read:
    """Returns a function that reads a checkpoint only if the run may go on from it.

    `accept` has the keys of the config, and the paths of the settings, that may differ.
    """
    spec = restore.rules.spec

    def read(origin: Origin) -> Outcome:
        origin = _with_inherited_history(origin)
        stored = origin.manifest.history.config
        hosts.main.each(lambda: config.require_passed(stored, accept, origin.name))
        _require_no_drift(origin, spec)
        _require_all_extras(origin, restore.options.fresh)
        terms = ResumeTerms(initial, accept, config)
        outcome = restore.run(origin, terms=terms)
        _warn_of_divergence(origin, run)
        return outcome

    return read


def require_same_config(history: History, config: Config, spec: Spec, where: str) -> History:
    """Refuses a changed config, for a manager that saves without a resume.

    It returns the history, with the config's keys where the schema's migrations put them.
    """
    config.require_passed(history.config, (), where)
    migrations: tuple[Edit, ...] = ()
    if history.parent is not None and history.parent.inventory.schema == spec.name:
        migrations = spec.edits_since(history.parent.inventory.version)
    request = Request(
        spec,
        Inventory((), metadata=changes.config_metadata(history)),
        Inventory((), metadata=config.metadata),
        may_change=config.may_change,
        secrets=config.secrets,
        migrations=migrations,
    )
    planned = plan(request)
    if planned.problems:
        raise refusal_of(planned, where)
    return changes.with_edited_config(history, planned)


def _with_inherited_history(origin: Origin) -> Origin:
    """Gives another writer's checkpoint the history and the plain extras of our last one.

    Say that schemagen saved step 100, and the user's old Orbax code went on to step 200. A resume
    from 200 then has the config and the lineage of step 100.
    """
    is_ours = bool(origin.manifest.history.lineage.step)  # Only ours have an id.
    if origin.copy is None or is_ours:
        return origin
    place = origin.copy.place
    newest = hosts.main.on_host_0(lambda: record.newest_manifest(_scan_before(place, place.parent)))
    if newest is None:
        return origin
    _, ours = newest
    theirs = origin.manifest
    plain = {name: extra for name, extra in ours.extras.items() if extra.kind == "value"}
    history = changes.across_another_writer(ours.history, theirs.history)
    manifest = replace(theirs, history=history, extras={**plain, **theirs.extras})
    return origin._replace(manifest=manifest)


def _require_no_drift(origin: Origin, spec: Spec) -> None:
    """Raises if a leaf differed between devices when it was saved, unless the schema allows it."""
    allowed = parse_patterns(spec.may_drift)
    drifted = origin.manifest.notes.drifted
    refused = [path for path in drifted if not any_covers(allowed, parse(path))]
    if refused:
        raise MismatchError(
            f"The copies of these leaves differed between devices, and {origin.name} has only the "
            "first. If that will do, list them in the schema's `Options(may_drift=[...])`. "
            f"Otherwise mend the cause, and roll back to an earlier step:{listing(refused)}",
            refused,
        )


def _require_all_extras(origin: Origin, fresh: frozenset[str]) -> None:
    """Raises if an extra could not be stored, unless it is to start `fresh`."""
    lacking = [name for name in origin.manifest.notes.lacking_extras if name not in fresh]
    if lacking:
        raise DamageError(
            f"{origin.name} lacks extras that could not be stored: {', '.join(lacking)}. To resume "
            f"from it all the same, pass `fresh={lacking}`.",
            lacking,
        )


def _warn_of_divergence(origin: Origin, run: Run) -> None:
    """Warns if the checkpoint holds NaN, or more infinities than the one before it.

    The warning names the last checkpoint that has neither.
    """
    # The step 0 is a dummy, since `has_diverged` does not depend on it.
    if origin.copy is None or not origin.manifest.facts(0).has_diverged:
        return
    place = origin.copy.place
    folder = run.place if origin.copy.replica else place.parent
    sound = hosts.main.on_host_0(lambda: _first_sound_step(_scan_before(place, folder)))
    advice = "No earlier checkpoint is known to be sound."
    if sound is not None:
        advice = f"The last sound checkpoint is step {sound}; `rollback({sound})` goes back to it."
    warn(f"{origin.name} holds NaN or a new infinity. {advice}")


def _first_sound_step(checkpoints: Iterable[StepFolder]) -> int | None:
    for found in checkpoints:
        manifest = record.manifest_of(found) if found.is_committed else None
        if manifest is not None and manifest.facts(found.number).is_sound and not manifest.thinned:
            return found.number
    return None


def _scan_before(checkpoint: StoragePath, folder: StoragePath) -> Iterator[StepFolder]:
    """Yields the checkpoints in `folder` that have a lower step than `checkpoint`, newest first."""
    step = names.step_number(checkpoint.name)
    if step is None:
        return
    run = Run(folder.url, step_name=names.format_of(checkpoint.name))
    entries = folder.list() or {}
    earlier = {}
    for name, entry in entries.items():
        number = run.number_of(name)
        if number is not None and number < step:
            earlier[name] = entry
    yield from run.scan(earlier)
